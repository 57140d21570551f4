// One warp's step of 16 * kDepth along K on kRows x kCols fragments, for each kind of arithmetic.
#pragma once

#include <cstdint>
#include <tuple>
#include <type_traits>

#include "ffi/cuda/mma/read_bytes.cuh"
#include "ffi/cuda/mma/read_floats.cuh"
#include "ffi/cuda/mma/read_halves.cuh"

namespace splitk {

// In place of B's format, for a square tile on the diagonal of a Gram matrix: B is the registers that A was read into,
// and the fragments wholly under the diagonal are left out.
struct SameAsA {};

// The same in the fused kernel, where B is A without its weights. A's reader makes both, from one set of loads.
struct UnweightedA {};

template <class B>
SPLITK_DEVICE constexpr bool Needed(int fragment_row, int fragment_col) {
  return !(std::is_same_v<B, SameAsA> || std::is_same_v<B, UnweightedA>) ||
         fragment_row * kFragmentRows < (fragment_col + 1) * kFragmentCols;
}

// `load_b(format)` and `load_a()` fill `b` and `a`.
template <class B, class ARegisters, class BRegisters, class LoadA, class LoadB>
SPLITK_DEVICE void LoadBoth(const ARegisters& a, BRegisters& b, B b_format, LoadA load_a, LoadB load_b) {
  if constexpr (std::is_same_v<B, SameAsA>) {
    load_a();
    static_assert(sizeof(a) == sizeof(b));
    memcpy(b, a, sizeof(b));
  } else {
    load_b(b_format);
    load_a();
  }
}

// f16 and bf16, with 8-bit operands widened to them.
template <bool kBF16, bool kByteA, bool kByteB, int kRows, int kCols, int kDepth>
class HalfMath {
 public:
  using Acc = float;

  SPLITK_DEVICE HalfMath(const StagedParams& p, const Block& block, int row, int col)
      : a_(p, block, row), b_(p, block, col) {}

  template <class A, class B>
  SPLITK_DEVICE void Step(float (&sums)[kRows * kCols][4], A a_format, B b_format, int stage, int k) const {
    uint32_t a[kDepth][kRows * 2][2], b[kDepth][kCols][2];
    LoadBoth(
        a, b, b_format, [&] { Load<kByteA>(a_, a_format, a, stage, k); },
        [&](auto format) { Load<kByteB>(b_, format, b, stage, k); });
#pragma unroll
    for (int n = 0; n < kDepth * kRows * kCols; ++n) {
      const int d = n / (kRows * kCols), f = n % (kRows * kCols), i = f / kCols * 2, j = f % kCols;
      if (!Needed<B>(i / 2, j)) continue;
      ptx::MmaHalf<kBF16>(sums[f], a[d][i][0], a[d][i + 1][0], a[d][i][1], a[d][i + 1][1], b[d][j][0], b[d][j][1]);
    }
  }

 private:
  template <bool kByte, class Reader, class F, int kStrips>
  static SPLITK_DEVICE void Load(const Reader& reader, F format, uint32_t (&r)[kDepth][kStrips][2], int stage, int k) {
    if constexpr (kByte) {
      reader.template LoadWidened<kBF16>(format, r, stage, k);
    } else {
      reader.Load(format, r, stage, k);
    }
  }

  std::conditional_t<kByteA, ByteReader<kA>, HalfReader<kA>> a_;
  std::conditional_t<kByteB, ByteReader<kB>, HalfReader<kB, kByteA>> b_;
};

template <int kRows, int kCols, int kDepth>
class Int8Math {
 public:
  using Acc = int32_t;

  SPLITK_DEVICE Int8Math(const StagedParams& p, const Block& block, int row, int col)
      : a_(p, block, row), b_(p, block, col) {}

  template <class A, class B>
  SPLITK_DEVICE void Step(int32_t (&sums)[kRows * kCols][4], A a_format, B b_format, int stage, int k) const {
    uint32_t a[kDepth][kRows * 2], b[kDepth][kCols];
    b_.Load(b_format, b, stage, k);
    a_.Load(a_format, a, stage, k);
#pragma unroll
    for (int n = 0; n < kDepth * kRows * kCols; ++n) {
      const int d = n / (kRows * kCols), f = n % (kRows * kCols), i = f / kCols * 2;
      ptx::MmaInt8(sums[f], a[d][i], a[d][i + 1], b[d][f % kCols]);
    }
  }

 private:
  ByteReader<kA> a_;
  ByteReader<kB> b_;
};

// d += the product of strips a[0] and a[1] with strip b.
SPLITK_DEVICE void MultiplyTf32(float (&d)[4], const float (*a)[4], const float (&b)[4]) {
  const auto bits = [](float x) { return __float_as_uint(x); };
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    ptx::MmaTf32(d, bits(a[0][i]), bits(a[1][i]), bits(a[0][i + 1]), bits(a[1][i + 1]), bits(b[i]), bits(b[i + 1]));
  }
}

template <class Params, class Real, int kRows, int kCols>
class RealMath {
 public:
  using Acc = Real;

  SPLITK_DEVICE RealMath(const Params& p, const Block& block, int row, int col)
      : a_(p, block, row), b_(p, block, col) {}

 protected:
  template <class B>
  SPLITK_DEVICE const auto& b_reader(B) const {
    if constexpr (std::is_same_v<B, UnweightedA>) {
      return a_;
    } else {
      return b_;
    }
  }

  typename ReaderOf<Params, Real, kA, 2 * kRows>::Type a_;
  typename ReaderOf<Params, Real, kB, kCols>::Type b_;
};

template <class Params, int kRows, int kCols, int kDepth>
struct Tf32Math : RealMath<Params, float, kRows, kCols> {
  using RealMath<Params, float, kRows, kCols>::RealMath;

  template <class A, class B>
  SPLITK_DEVICE void Step(float (&sums)[kRows * kCols][4], A a_format, B b_format, int stage, int k) const {
    float a[kDepth][kRows * 2][4], b[kDepth][kCols][4];
    LoadBoth(
        a, b, b_format, [&] { this->a_.template Load<true>(a_format, a, stage, k); },
        [&](auto format) { this->b_reader(format).template Load<true>(format, b, stage, k); });
#pragma unroll
    for (int n = 0; n < kDepth * kRows * kCols; ++n) {
      const int d = n / (kRows * kCols), f = n % (kRows * kCols);
      if (Needed<B>(f / kCols, f % kCols)) MultiplyTf32(sums[f], a[d] + f / kCols * 2, b[d][f % kCols]);
    }
  }
};

// x = high + low / kLowScale. The scale lets `low` keep its bits when x is near the least normal number.
constexpr float kLowScale = 0x1p13f;

SPLITK_DEVICE void SplitTf32(float x, float& high, float& low) {
  high = ptx::RoundToTf32(x);
  low = (x - high) * kLowScale;
}

// f32 accuracy from three tf32 products: with x = high + low, all but low * low.
//  - The two cross terms are made apart and then added, so swapping the operands changes no bit.
//  - Each step's result is added outside the tensor core, which would truncate.
// Inf, NaN and numbers that round up to Inf all make a sum that is not finite, and the kernel then redoes it.
template <class Params, int kRows, int kCols, int kDepth>
struct Tf32x3Math : RealMath<Params, float, kRows, kCols> {
  using RealMath<Params, float, kRows, kCols>::RealMath;

  static SPLITK_DEVICE void Split(const float (&x)[4], float (&high)[4], float (&low)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) SplitTf32(x[i], high[i], low[i]);
  }

  template <class A, class B>
  SPLITK_DEVICE void Step(float (&sums)[kRows * kCols][4], A a_format, B b_format, int stage, int k) const {
    float a[kDepth][kRows * 2][4], b[kDepth][kCols][4];
    LoadBoth(
        a, b, b_format, [&] { this->a_.template Load<false>(a_format, a, stage, k); },
        [&](auto format) { this->b_reader(format).template Load<false>(format, b, stage, k); });
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      float a_high[kRows * 2][4], a_low[kRows * 2][4];
#pragma unroll
      for (int i = 0; i < kRows * 2; ++i) Split(a[d][i], a_high[i], a_low[i]);
#pragma unroll
      for (int j = 0; j < kCols; ++j) {
        float b_high[4], b_low[4];
        if constexpr (std::is_same_v<B, SameAsA>) {
          // A and B take their registers in different orders. ptxas would copy them again for every instruction.
          const auto copy = [](float x) { return __uint_as_float(__float_as_uint(x) ^ HiddenZero()); };
#pragma unroll
          for (int e = 0; e < 4; ++e) b_high[e] = copy(a_high[j][e]), b_low[e] = copy(a_low[j][e]);
        } else {
          Split(b[d][j], b_high, b_low);
        }
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          if (!Needed<B>(i, j)) continue;
          float first[4] = {}, second[4] = {}, main[4] = {};
          MultiplyTf32(first, a_low + 2 * i, b_high);
          MultiplyTf32(second, a_high + 2 * i, b_low);
          MultiplyTf32(main, a_high + 2 * i, b_high);
#pragma unroll
          for (int e = 0; e < 4; ++e) sums[i * kCols + j][e] += fmaf(first[e] + second[e], 1 / kLowScale, main[e]);
        }
      }
    }
  }
};

template <class Params, int kRows, int kCols, int kDepth>
class DoubleMath : public RealMath<Params, double, kRows, kCols> {
  int below_;  // How far under the diagonal of a symmetric result the tile starts.
  // A large tile has the registers for one instruction's depth at a time.
  static constexpr int kValues = kRows * kCols > 8 ? 1 : kRows * kCols > 2 ? 2 : 4;

 public:
  SPLITK_DEVICE DoubleMath(const Params& p, const Block& block, int row, int col)
      : RealMath<Params, double, kRows, kCols>(p, block, row, col),
        below_(Uniform(p.to.mirror ? block.row + row - block.col - col : -1)) {}

  template <class A, class B>
  SPLITK_DEVICE void Step(double (&sums)[kRows * kCols][4], A a_format, B b_format, int stage, int k) const {
    if constexpr (std::is_same_v<B, UnweightedA>) return Multiply<0>(sums, a_format, b_format, stage, k);
    // An instruction that is predicated off still takes its time, so each triangle has a loop of its own.
    if constexpr (kCols > 4) {
      if (below_ >= 32) return Multiply<32>(sums, a_format, b_format, stage, k);
    }
    if constexpr (kRows > 1) {
      if (below_ >= 0) return Multiply<0>(sums, a_format, b_format, stage, k);
    }
    Multiply<-kRows * kFragmentRows>(sums, a_format, b_format, stage, k);
  }

 private:
  // Leaves out the fragments that are wholly below the diagonal, for a tile that starts kBelow rows under it.
  template <int kBelow, class A, class B>
  SPLITK_DEVICE void Multiply(double (&sums)[kRows * kCols][4], A a_format, B b_format, int stage, int k) const {
#pragma unroll 1
    for (int part = 0; part < 16 * kDepth; part += 4 * kValues) {
      double a[kRows * 2][kValues], b[kCols][kValues];
      LoadBoth(
          a, b, b_format, [&] { this->a_.Load(a_format, a, stage, k + part); },
          [&](auto format) { this->b_reader(format).Load(format, b, stage, k + part); });
#pragma unroll
      for (int n = 0; n < kValues * kRows * kCols; ++n) {
        const int v = n / (kRows * kCols), f = n % (kRows * kCols), i = f / kCols, j = f % kCols;
        if (kBelow + i * kFragmentRows < (j + 1) * kFragmentCols)
          ptx::MmaDouble(sums[f], a[2 * i][v], a[2 * i + 1][v], b[j][v]);
      }
    }
  }
};

// In the order of Math's values.
template <class Params, Math kMath, int... kShape>
using WarpMathOf = std::tuple_element_t<
    static_cast<int>(kMath),
    std::tuple<HalfMath<false, false, false, kShape...>, HalfMath<true, false, false, kShape...>,
               Tf32Math<Params, kShape...>, Tf32x3Math<Params, kShape...>, DoubleMath<Params, kShape...>,
               HalfMath<false, true, false, kShape...>, HalfMath<true, true, false, kShape...>,
               HalfMath<false, true, true, kShape...>, Int8Math<kShape...>>>;

}  // namespace splitk
