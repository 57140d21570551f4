// One warp's step of 16 along K on kRows x kCols fragments, for each kind of arithmetic.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ffi/cuda/fragments.cuh"

namespace splitk {

// f16 and bf16, with 8-bit operands widened to them.
template <bool kBF16, bool kByteA, bool kByteB, int kRows, int kCols>
class HalfMath {
 public:
  using Acc = float;

  SPLITK_DEVICE HalfMath(const StagedParams& p, const Block& block, int row, int col)
      : a_(p, block, row), b_(p, block, col) {}

  SPLITK_DEVICE void Step(float (&sums)[kRows * kCols][4], int stage, int k) const {
    uint32_t a[kRows * 2][2], b[kCols][2];
    Load<kByteB>(b_, b, stage, k);
    Load<kByteA>(a_, a, stage, k);
#pragma unroll
    for (int f = 0; f < kRows * kCols; ++f) {
      const int i = f / kCols * 2, j = f % kCols;
      ptx::MmaHalf<kBF16>(sums[f], a[i][0], a[i + 1][0], a[i][1], a[i + 1][1], b[j][0], b[j][1]);
    }
  }

 private:
  template <bool kByte, class Reader, int kStrips>
  static SPLITK_DEVICE void Load(const Reader& reader, uint32_t (&r)[kStrips][2], int stage, int k) {
    if constexpr (kByte) {
      reader.template LoadWidened<kBF16>(r, stage, k);
    } else {
      reader.Load(r, stage, k);
    }
  }

  std::conditional_t<kByteA, ByteReader<kA>, HalfReader<kA>> a_;
  std::conditional_t<kByteB, ByteReader<kB>, HalfReader<kB>> b_;
};

template <int kRows, int kCols>
class Int8Math {
 public:
  using Acc = int32_t;

  SPLITK_DEVICE Int8Math(const StagedParams& p, const Block& block, int row, int col)
      : a_(p, block, row), b_(p, block, col) {}

  SPLITK_DEVICE void Step(int32_t (&sums)[kRows * kCols][4], int stage, int k) const {
    uint32_t a[kRows * 2], b[kCols];
    b_.Load(b, stage, k);
    a_.Load(a, stage, k);
#pragma unroll
    for (int f = 0; f < kRows * kCols; ++f) ptx::MmaInt8(sums[f], a[f / kCols * 2], a[f / kCols * 2 + 1], b[f % kCols]);
  }

 private:
  ByteReader<kA> a_;
  ByteReader<kB> b_;
};

template <class T>
class WideMath {
 public:
  using Acc = T;

  SPLITK_DEVICE WideMath(const StagedParams& p, const Block& block, int row, int col)
      : a_(p, kA, block, row), b_(p, kB, block, col) {}

 protected:
  WideReader<T> a_, b_;
};

// d += the product of strips `a` and `a + 1` with strip `b`, over 16 of K.
SPLITK_DEVICE void MultiplyTf32(float (&d)[4], const uint32_t (*a)[4], const uint32_t (&b)[4]) {
  ptx::MmaTf32(d, a[0][0], a[1][0], a[0][1], a[1][1], b[0], b[1]);
  ptx::MmaTf32(d, a[0][2], a[1][2], a[0][3], a[1][3], b[2], b[3]);
}

template <int kRows, int kCols>
struct Tf32Math : WideMath<float> {
  using WideMath::WideMath;

  SPLITK_DEVICE void Step(float (&sums)[kRows * kCols][4], int stage, int k) const {
    float x[kRows * 2][4], y[kCols][4];
    b_.Load(y, stage, k);
    a_.Load(x, stage, k);
    uint32_t a[kRows * 2][4], b[kCols][4];
#pragma unroll
    for (int i = 0; i < kCols * 4; ++i) b[i / 4][i % 4] = ptx::RoundToTf32(y[i / 4][i % 4]);
#pragma unroll
    for (int i = 0; i < kRows * 8; ++i) a[i / 4][i % 4] = ptx::RoundToTf32(x[i / 4][i % 4]);
#pragma unroll
    for (int f = 0; f < kRows * kCols; ++f) MultiplyTf32(sums[f], a + f / kCols * 2, b[f % kCols]);
  }
};

// f32 accuracy from three tf32 products: with x = high + low, all but low * low.
//  - `low` is scaled up, so that it keeps its bits when x is near the least normal number.
//  - The two cross terms are made apart and then added, so swapping the operands changes no bit.
//  - Each step's result is added outside the tensor core, which would truncate.
// Inf, NaN and numbers that round up to Inf all make a sum that is not finite, and the kernel then redoes it.
template <int kRows, int kCols>
struct Tf32x3Math : WideMath<float> {
  using WideMath::WideMath;
  static constexpr float kScale = 0x1p13f;

  static SPLITK_DEVICE void Split(const float (&x)[4], uint32_t (&high)[4], uint32_t (&low)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      high[i] = ptx::RoundToTf32(x[i]);
      low[i] = __float_as_uint((x[i] - __uint_as_float(high[i])) * kScale);
    }
  }

  SPLITK_DEVICE void Step(float (&sums)[kRows * kCols][4], int stage, int k) const {
    float x[kRows * 2][4], y[kCols][4];
    a_.Load(x, stage, k);
    b_.Load(y, stage, k);
    uint32_t a_high[kRows * 2][4], a_low[kRows * 2][4];
#pragma unroll
    for (int i = 0; i < kRows * 2; ++i) Split(x[i], a_high[i], a_low[i]);
#pragma unroll
    for (int j = 0; j < kCols; ++j) {
      uint32_t b_high[4], b_low[4];
      Split(y[j], b_high, b_low);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        float first[4] = {}, second[4] = {}, main[4] = {};
        MultiplyTf32(first, a_low + 2 * i, b_high);
        MultiplyTf32(second, a_high + 2 * i, b_low);
        MultiplyTf32(main, a_high + 2 * i, b_high);
#pragma unroll
        for (int e = 0; e < 4; ++e) sums[i * kCols + j][e] += fmaf(first[e] + second[e], 1 / kScale, main[e]);
      }
    }
  }
};

template <int kRows, int kCols>
struct DoubleMath : WideMath<double> {
  using WideMath::WideMath;
  // A large tile has the registers for one instruction's depth at a time.
  static constexpr int kValues = kRows * kCols > 8 ? 1 : kRows * kCols > 1 ? 2 : 4;

  SPLITK_DEVICE void Step(double (&sums)[kRows * kCols][4], int stage, int k) const {
#pragma unroll 1
    for (int part = 0; part < kStepK; part += 4 * kValues) {
      double a[kRows * 2][kValues], b[kCols][kValues];
      b_.Load(b, stage, k + part);
      a_.Load(a, stage, k + part);
#pragma unroll
      for (int v = 0; v < kValues; ++v) {
#pragma unroll
        for (int f = 0; f < kRows * kCols; ++f) {
          ptx::MmaDouble(sums[f], a[f / kCols * 2][v], a[f / kCols * 2 + 1][v], b[f % kCols][v]);
        }
      }
    }
  }
};

template <Math kMath, int kRows, int kCols>
SPLITK_DEVICE auto MakeWarpMath(const StagedParams& p, const Block& block, int row, int col) {
  if constexpr (kMath == Math::kTf32) {
    return Tf32Math<kRows, kCols>(p, block, row, col);
  } else if constexpr (kMath == Math::kTf32x3) {
    return Tf32x3Math<kRows, kCols>(p, block, row, col);
  } else if constexpr (kMath == Math::kF64) {
    return DoubleMath<kRows, kCols>(p, block, row, col);
  } else if constexpr (kMath == Math::kInt8) {
    return Int8Math<kRows, kCols>(p, block, row, col);
  } else {
    constexpr bool kBF16 = kMath == Math::kBF16 || kMath == Math::kByteBF16;
    constexpr bool kByteA = kMath != Math::kF16 && kMath != Math::kBF16;
    return HalfMath<kBF16, kByteA, kMath == Math::kFp8, kRows, kCols>(p, block, row, col);
  }
}

}  // namespace splitk
