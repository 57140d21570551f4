// From quads to the output or the workspace. Lane 4g + t of a fragment holds rows g and g + 8 (2g and 2g + 1 when
// they are interleaved) of columns 2t and 2t + 1.
//
// This code runs once, after the last byte has arrived, so each instruction adds its whole latency to the call. That is
// why a writer works out its addresses and fetches the epilogue's operands when it is made, before the sums are there.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ffi/cuda/block.cuh"
#include "ffi/cuda/ptx/copy.cuh"
#include "ffi/planner/tiles.h"

namespace splitk {

// Whether the fragment that starts at (row, col) has anything to store.
SPLITK_DEVICE bool Wanted(const Destination& to, int row, int col) {
  return row < to.m && col < to.n && (!to.mirror || row < col + kFragmentCols);
}

// Lane 0's quad of the fragment at (row, col). Other fragments of that row follow it.
template <class Acc>
SPLITK_DEVICE Quad<Acc>* InWorkspace(const Destination& to, uint32_t group, uint32_t entry, uint32_t row,
                                     uint32_t col) {
  const uint32_t fragment = (entry * to.fragment_rows.value() + row / kFragmentRows) * to.fragment_cols.value();
  return static_cast<Quad<Acc>*>(to.workspace) +
         (uint64_t{group} * to.group_fragments + fragment + col / kFragmentCols) * 32;
}

// Where elements `first` to `first + kCount` of a lane's quad lie in the result, or with `mirrored`, where their mirror
// images do. It is the whole quad or one element.
template <int kCount>
struct Place {
  int row, col, row_step;
  bool mirrored;
  bool valid[kCount];

  // (row, col) is the fragment's first element.
  SPLITK_DEVICE Place(const Destination& to, int fragment_row, int fragment_col, int lane, int first = 0,
                      bool mirrored = false)
      : row_step(to.interleaved ? 1 : 8), mirrored(mirrored) {
    row = fragment_row + (lane / 4 << to.interleaved) + first / 2 * row_step;
    col = fragment_col + lane % 4 * 2 + first % 2;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int r = row + i / 2 * row_step, c = col + i % 2;
      valid[i] = (r < to.m) & (c < to.n) & (!to.mirror | (r + mirrored <= c));
    }
  }
};

// Elements of an epilogue's operand, as they were loaded.
template <class Real, int kCount>
struct Unconverted {
  Real bits[kCount];
  int type = static_cast<int>(DType::kF32);

  SPLITK_DEVICE explicit Unconverted(Real value = 0) {
    for (Real& element : bits) element = value;
  }

  SPLITK_DEVICE void Convert(Real* values) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = bits[i];
      if constexpr (std::is_same_v<Real, float>) {
        if (type == static_cast<int>(DType::kBF16)) values[i] = FromBF16(__float_as_uint(bits[i]));
        if (type == static_cast<int>(DType::kF16)) values[i] = FromF16(__float_as_uint(bits[i]));
      }
    }
  }
};

// A place's elements in one matrix.
template <int kCount>
class Address {
 public:
  Address() = default;

  // `offset` counts elements.
  SPLITK_DEVICE Address(const Matrix& matrix, int64_t offset, const Place<kCount>& place)
      : type_(static_cast<int>(matrix.dtype)) {
    const int size = SizeOf(matrix.dtype);
    const int64_t row_bytes = (place.mirrored ? matrix.col_stride : matrix.row_stride) * size;
    right_ = (place.mirrored ? matrix.row_stride : matrix.col_stride) * size;
    char* const first = static_cast<char*>(matrix.data) + offset * size + place.row * row_bytes + place.col * right_;
#pragma unroll
    for (int i = 0; i < kCount; ++i) at_[i] = first + i / 2 * row_bytes * place.row_step + i % 2 * right_;
  }

  SPLITK_DEVICE bool Holds(DType type) const { return type_ == static_cast<int>(type); }

  // By a whole warp. See Keep.
  SPLITK_DEVICE void KeepInRegisters() {
    type_ = Keep(type_);
    for (char*& at : at_) at = Keep(at);
  }

  SPLITK_DEVICE void MoveRight(int cols) {
    for (char*& at : at_) at += cols * right_;
  }

  SPLITK_DEVICE void Prefetch(const bool (&valid)[kCount]) const {
    ForEach<char>(valid, [](int, char* element) { ptx::Prefetch(element); });
  }

  // Only starts the loads: nothing here waits for them.
  template <class Real>
  SPLITK_DEVICE void Load(const bool (&valid)[kCount], Unconverted<Real, kCount>& to) const {
    to.type = type_;
    if (std::is_same_v<Real, double> || Holds(DType::kF32)) {
      ForEach<Real>(valid, [&](int i, Real* element) { to.bits[i] = *element; });
    } else if constexpr (std::is_same_v<Real, float>) {
      ForEach<uint16_t>(valid, [&](int i, uint16_t* element) { to.bits[i] = __uint_as_float(*element); });
    }
  }

  // Calls `stores` with a function that stores values of type T here, converted to the matrix's type.
  template <class T, class Stores>
  SPLITK_DEVICE void WithStore(Stores stores) const {
    const auto as = [&](auto convert) {
      stores([&](const bool (&valid)[kCount], const T(&values)[kCount]) {
        using Stored = decltype(convert(T{}));
        ForEach<Stored>(valid, [&](int i, Stored* element) { *element = convert(values[i]); });
      });
    };
    if constexpr (std::is_same_v<T, float>) {
      if (Holds(DType::kBF16)) return as([](float x) { return ToBF16(x); });
      if (Holds(DType::kF16)) return as([](float x) { return ToF16(x); });
    }
    as([](T x) { return x; });
  }

 private:
  template <class T, class Visit>
  SPLITK_DEVICE void ForEach(const bool (&valid)[kCount], Visit visit) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (valid[i]) visit(i, reinterpret_cast<T*>(at_[i]));
    }
  }

  char* at_[kCount];
  int64_t right_;
  int type_;
};

SPLITK_DEVICE int64_t EntryOffset(const Destination& to, Role role, uint32_t entry) {
  return entry == 0 ? 0 : to.batch.Offset(role, entry);
}

// Starts the epilogue's vectors on their way from memory, for a writer that is made later.
SPLITK_DEVICE void PrefetchVectors(const Destination& to, uint32_t entry, const Place<4>& place) {
  const Epilogue& e = to.epilogue;
  if (e.alpha.present) Address<4>(e.alpha, EntryOffset(to, kAlpha, entry), place).Prefetch(place.valid);
  if (e.bias.present) Address<4>(e.bias, EntryOffset(to, kBias, entry), place).Prefetch(place.valid);
}

template <class Real, int kCount>
SPLITK_DEVICE Terms<Real, kCount> TermsOf(const Destination& to, uint32_t entry, const Place<kCount>& place) {
  if (to.epilogue.plain) return {};
  return FetchTerms<Real, kCount>(to.epilogue, [&](const Matrix& matrix, Role role, Real(&loaded)[kCount]) {
    Unconverted<Real, kCount> elements;
    Address<kCount>(matrix, EntryOffset(to, role, entry), place).Load(place.valid, elements);
    elements.Convert(loaded);
  });
}

// The activation, or kPlain where there is no epilogue at all.
constexpr int kPlain = -1;
SPLITK_DEVICE int ActivationCode(const Epilogue& e) { return e.plain ? kPlain : static_cast<int>(e.activation); }

// Applies the epilogue to a place's sums and stores them.
template <class Acc, int kCount>
class PlaceWriter {
 public:
  // By a whole warp. `offset` moves the output alone, in elements.
  SPLITK_DEVICE PlaceWriter(const Destination& to, uint32_t entry, int64_t offset, const Place<kCount>& place)
      : out_(to.epilogue.out, offset + EntryOffset(to, kOut, entry), place),
        terms_(TermsOf<Real>(to, entry, place)),
        activation_(Keep(ActivationCode(to.epilogue))) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) valid_ |= place.valid[i] << i;
    valid_ = Keep(valid_);
    out_.KeepInRegisters();
  }

  SPLITK_DEVICE void operator()(const Acc (&sums)[kCount]) const {
    bool valid[kCount];
    Real values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) valid[i] = valid_ >> i & 1, values[i] = sums[i];
    if constexpr (std::is_integral_v<Acc>) {
      if (out_.Holds(DType::kI32)) return out_.template WithStore<Acc>([&](auto store) { store(valid, sums); });
    }
    if (activation_ != kPlain) ApplyEpilogue(terms_, static_cast<Activation>(activation_), values);
    out_.template WithStore<Real>([&](auto store) { store(valid, values); });
  }

 private:
  using Real = RealOf<Acc>;

  Address<kCount> out_;
  Terms<Real, kCount> terms_;
  int activation_, valid_ = 0;
};

// Stores a row of fragments straight from a warp's registers, when there is no mirror. A short row is made ready
// before the main loop, which must not wait for its loads: they queue behind a whole ring of stages. So it takes no
// `c`. A long row has no registers to spare, and takes no epilogue at all.
template <int kFragments, bool kShort>
class RowWriter {
 public:
  SPLITK_DEVICE RowWriter() {}

  // By a whole warp.
  SPLITK_DEVICE RowWriter(const Destination& to, uint32_t entry, int64_t offset, int row, int col) {
    const Place<4> first(to, row, col, Lane());
    out_ = Address<4>(to.epilogue.out, offset + EntryOffset(to, kOut, entry), first);
    for (int i = 0; i < 2; ++i) cols_left_[i] = first.valid[2 * i] ? to.n - first.col : 0;
    if constexpr (kShort) {
      out_.KeepInRegisters();
      for (int& left : cols_left_) left = Keep(left);
      activation_ = Keep(ActivationCode(to.epilogue));
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        const Place<4> place(to, row, col + f * kFragmentCols, Lane());
        const auto load = [&](const Matrix& matrix, Role role, float otherwise) {
          Unconverted<float, 4> elements(otherwise);
          if (matrix.present) Address<4>(matrix, EntryOffset(to, role, entry), place).Load(place.valid, elements);
          return elements;
        };
        alpha_[f] = load(to.epilogue.alpha, kAlpha, to.epilogue.alpha_value);
        bias_[f] = load(to.epilogue.bias, kBias, -0.f);
      }
    }
  }

  SPLITK_DEVICE void operator()(float (&sums)[kFragments][4]) {
    // Every other path starts from zero too, and so never gives -0.
#pragma unroll
    for (int i = 0; i < kFragments * 4; ++i) sums[i / 4][i % 4] += 0.f;
    if constexpr (kShort) {
      if (activation_ != kPlain) {
        Terms<float, 4 * kFragments> terms;
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          alpha_[f].Convert(terms.alpha + 4 * f);
          bias_[f].Convert(terms.addend + 4 * f);
        }
        ApplyEpilogue(terms, static_cast<Activation>(activation_), reinterpret_cast<float (&)[4 * kFragments]>(sums));
      }
    }
    out_.WithStore<float>([&](auto store) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        bool valid[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) valid[i] = f * kFragmentCols + i % 2 < cols_left_[i / 2];
        store(valid, sums[f]);
        out_.MoveRight(kFragmentCols);
      }
    });
  }

 private:
  Address<4> out_;
  int cols_left_[2];  // In each of the lane's rows.
  int activation_;
  Unconverted<float, 4> alpha_[kShort ? kFragments : 1], bias_[kShort ? kFragments : 1];
};

}  // namespace splitk
