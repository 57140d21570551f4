// From quads to the output or the workspace. Lane 4g + t of a fragment holds rows g and g + 8 (2g and 2g + 1 when
// they are interleaved) of columns 2t and 2t + 1.
//
// This code runs once, cold, after the last byte has arrived, so each instruction adds its whole latency to the call.
// That is why addresses are worked out apart from the stores, why every branch covers a whole quad, and why idle
// warps rehearse it on a row past the last, which brings the code into the caches and stores nothing.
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

// Where a lane's quad lies in the result, or with `mirrored`, where its mirror image does.
struct QuadPlace {
  int row, col, row_step;
  bool mirrored;
  bool valid[4];

  // (row, col) is the fragment's first element.
  SPLITK_DEVICE QuadPlace(const Destination& to, int fragment_row, int fragment_col, int lane, bool mirrored = false)
      : row(fragment_row + (lane / 4 << to.interleaved)),
        col(fragment_col + lane % 4 * 2),
        row_step(to.interleaved ? 1 : 8),
        mirrored(mirrored) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int r = row + i / 2 * row_step, c = col + i % 2;
      valid[i] = (r < to.m) & (c < to.n) & (!to.mirror | (r + mirrored <= c));
    }
  }
};

// A quad's four elements in one matrix.
class QuadAddress {
 public:
  // `offset` counts elements.
  SPLITK_DEVICE QuadAddress(const Matrix& matrix, int64_t offset, const QuadPlace& place) : type_(matrix.dtype) {
    const int size = SizeOf(type_);
    const int64_t row_bytes = (place.mirrored ? matrix.col_stride : matrix.row_stride) * size;
    right_ = (place.mirrored ? matrix.row_stride : matrix.col_stride) * size;
    down_ = row_bytes * place.row_step;
    first_ = static_cast<char*>(matrix.data) + offset * size + place.row * row_bytes + place.col * right_;
  }

  SPLITK_DEVICE void MoveRight(int cols) { first_ += cols * right_; }

  SPLITK_DEVICE void Prefetch(const bool (&valid)[4]) const {
    ForEach<char>(valid, [](int, char& element) { ptx::Prefetch(&element); });
  }

  template <class Real>
  SPLITK_DEVICE void Load(const bool (&valid)[4], Real (&values)[4]) const {
    if (std::is_same_v<Real, double> || type_ == DType::kF32) {
      return ForEach<Real>(valid, [&](int i, Real& element) { values[i] = element; });
    }
    uint16_t bits[4] = {};
    ForEach<uint16_t>(valid, [&](int i, uint16_t& element) { bits[i] = element; });
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = type_ == DType::kBF16 ? FromBF16(bits[i]) : FromF16(bits[i]);
  }

  // Calls `stores` with a function that stores four values of type T here, converted to the matrix's type.
  template <class T, class Stores>
  SPLITK_DEVICE void WithStore(Stores stores) const {
    const auto as = [&](auto convert) {
      stores([&](const bool (&valid)[4], const T(&values)[4]) {
        using Stored = decltype(convert(T{}));
        ForEach<Stored>(valid, [&](int i, Stored& element) { element = convert(values[i]); });
      });
    };
    if constexpr (std::is_same_v<T, float>) {
      if (type_ == DType::kBF16) return as([](float x) { return ToBF16(x); });
      if (type_ == DType::kF16) return as([](float x) { return ToF16(x); });
    }
    as([](T x) { return x; });
  }

 private:
  template <class T, class Visit>
  SPLITK_DEVICE void ForEach(const bool (&valid)[4], Visit visit) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (valid[i]) visit(i, *reinterpret_cast<T*>(first_ + i / 2 * down_ + i % 2 * right_));
    }
  }

  char* first_;
  int64_t down_, right_;
  DType type_;
};

// Applies the epilogue to one lane's quad and stores it.
template <class Acc>
class QuadWriter {
 public:
  // `offset` moves the output alone, in elements. Everything that does not need the sums happens here.
  SPLITK_DEVICE QuadWriter(const Destination& to, uint32_t entry, int64_t offset, int row, int col, int lane)
      : to_(to),
        entry_(entry),
        offset_(offset + Offset(kOut)),
        row_(row),
        col_(col),
        lane_(lane),
        place_(to, row, col, lane),
        out_(to.epilogue.out, offset_, place_) {}

  // Starts the epilogue's vectors on their way from memory.
  SPLITK_DEVICE void Prefetch() const {
    const Epilogue& e = to_.epilogue;
    if (e.plain) return;
    if (e.alpha.present) QuadAddress(e.alpha, Offset(kAlpha), place_).Prefetch(place_.valid);
    if (e.bias.present) QuadAddress(e.bias, Offset(kBias), place_).Prefetch(place_.valid);
  }

  SPLITK_DEVICE bool wanted() const { return place_.valid[0] | place_.valid[1]; }

  SPLITK_DEVICE void operator()(const Quad<Acc>& sums) const {
    QuadPlace place = place_;
    QuadAddress out = out_;
#pragma unroll 1
    while (true) {
      Write(place, out, sums);
      if (place.mirrored || !to_.mirror) return;
      place = QuadPlace(to_, row_, col_, lane_, true);
      out = QuadAddress(to_.epilogue.out, offset_, place);
    }
  }

 private:
  using Real = RealOf<Acc>;

  SPLITK_DEVICE int64_t Offset(Role role) const { return entry_ == 0 ? 0 : to_.batch.Offset(role, entry_); }

  SPLITK_DEVICE void Write(const QuadPlace& place, const QuadAddress& out, const Quad<Acc>& sums) const {
    if constexpr (std::is_integral_v<Acc>) {
      if (to_.epilogue.out.dtype == DType::kI32)
        return out.WithStore<Acc>([&](auto store) { store(place.valid, sums.v); });
    }
    Real values[4] = {Real(sums.v[0]), Real(sums.v[1]), Real(sums.v[2]), Real(sums.v[3])};
    if (__builtin_expect(!to_.epilogue.plain, 0)) {
      ApplyEpilogue(to_.epilogue, values, [&](const Matrix& matrix, Role role, Real(&loaded)[4]) {
        QuadAddress(matrix, Offset(role), place).Load(place.valid, loaded);
      });
    }
    out.WithStore<Real>([&](auto store) { store(place.valid, values); });
  }

  const Destination& to_;
  uint32_t entry_;
  int64_t offset_;
  int row_, col_, lane_;
  QuadPlace place_;
  QuadAddress out_;
};

// Stores a row of fragments straight from a warp's registers, when there is no epilogue and no mirror.
class RowWriter {
 public:
  SPLITK_DEVICE RowWriter(const Destination& to, uint32_t entry, int64_t offset, int row, int col)
      : place_(to, row, col, Lane()),
        out_(to.epilogue.out, offset + (entry == 0 ? 0 : to.batch.Offset(kOut, entry)), place_),
        cols_left_(to.n - place_.col) {}

  template <int kFragments>
  SPLITK_DEVICE void operator()(const float (&sums)[kFragments][4]) {
    out_.WithStore<float>([&](auto store) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        bool valid[4];
        float values[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          valid[i] = place_.valid[i & 2] & (f * kFragmentCols + i % 2 < cols_left_);
          values[i] = 0.f + sums[f][i];  // Every other path starts from zero too, and so never gives -0.
        }
        store(valid, values);
        out_.MoveRight(kFragmentCols);
      }
    });
  }

 private:
  QuadPlace place_;
  QuadAddress out_;
  int cols_left_;
};

}  // namespace splitk
