// Where a lane's sums lie in the result, and their addresses in it and in the epilogue's operands. Lane 4g + t of a
// fragment holds rows g and g + 8 (2g and 2g + 1 when they are interleaved) of columns 2t and 2t + 1.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ffi/cuda/pipeline/block.cuh"
#include "ffi/cuda/ptx/copy.cuh"

namespace splitk {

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

}  // namespace splitk
