// The steps of the loops in layout/scaled_loops.h, on mma.sync.
#pragma once

#include <cstdint>

#include "ffi/cuda/mma/elements.cuh"

namespace splitk {

template <Math kMath, int kCols, int kDepth, bool kStreamed>
class CodeMath : public ElementMaker<kMath, kStreamed> {
  using Maker = ElementMaker<kMath, kStreamed>;

 public:
  using Maker::kBF16, Maker::kRows;
  using Sums = float[kRows * kCols][4];

  SPLITK_DEVICE CodeMath(const ScaledParams& p, int loop, const Block& block, int row, int col)
      : Maker(p, loop, block, row), b_(p, col, LoopIs<&ScaledLoop::permuted>(loop)) {}

  // `k` counts from the start of the stage.
  template <class L>
  SPLITK_DEVICE void Step(Sums& sums, const Origins& where, int k) const {
    static_assert(L::kUnrolled <= kDepth);
#pragma unroll 1
    for (int turn = 0; turn < kDepth / L::kUnrolled; ++turn, k += 16 * L::kUnrolled) {
      uint32_t a[L::kUnrolled][kCodeStrips][2], b[L::kUnrolled][kCols][2];
      this->template ReadCodes<L>(a, where.stage, k);
      b_.template Load<L::kPermuted, L::kBits>(b, where.stage, k);
#pragma unroll
      for (int d = 0; d < L::kUnrolled; d += L::kGroup) {
        const auto entries = this->template ReadEntries<L>(where.tables, where.tables_begin, where.begin + k + 16 * d);
        this->template Widen<L>(a + d, entries);
        if constexpr (L::kScales == Scales::kOfSums) {
          Sums group = {};
          Multiply<L::kGroup>(group, a + d, b + d);
#pragma unroll
          for (int i = 0; i < kRows * kCols * 4; ++i) {
            const int f = i / 4, e = i % 4;
            sums[f][e] = fmaf(group[f][e], __uint_as_float(entries.scales[f / kCols * 2 + e / 2][0]), sums[f][e]);
          }
        } else {
          Multiply<L::kGroup>(sums, a + d, b + d);
        }
      }
    }
  }

 protected:
  template <int kCount>
  static SPLITK_DEVICE void Multiply(Sums& sums, const uint32_t (*a)[kCodeStrips][2], const uint32_t (*b)[kCols][2]) {
#pragma unroll
    for (int n = 0; n < kCount * kRows * kCols; ++n) {
      const int d = n / (kRows * kCols), f = n % (kRows * kCols), i = f / kCols * 2, j = f % kCols;
      ptx::MmaHalf<kBF16>(sums[f], a[d][i][0], a[d][i + 1][0], a[d][i][1], a[d][i + 1][1], b[d][j][0], b[d][j][1]);
    }
  }

 private:
  const ActivationReader<kStreamed> b_;
};

}  // namespace splitk
