// The slow path of f32 at highest precision.
#pragma once

#include "ffi/cuda/pipeline/staging.cuh"

namespace splitk {

// A function from k to an element of one row of an operand, straight from global memory.
SPLITK_DEVICE auto RowOf(const StagedParams& p, Role role, uint32_t entry, int row) {
  const StagedSource& source = p.sources[role];
  const char* const first = RowAddress(source, p.to.batch, p.to.batch.stride[role], entry, row);
  return [first, &source](int k) { return LoadAs<float>(first + k * source.k_bytes, source.layout.format.dtype, 0); };
}

// Redoes every sum of one run that is not finite in plain f32, straight from global memory, so that Inf, NaN and
// overflow behave as they do there. The warp's steps start at `steps.begin` and are `stride` apart.
template <int kRows, int kCols, int kStepK, bool kRagged = false, class Params>
SPLITK_DEVICE void RedoNonFinite(float (&sums)[kRows * kCols][4], const Params& p, const Block& block, int row, int col,
                                 Range steps, int stride) {
  constexpr int kCount = kRows * kCols * 4;
  // Sums outside the result come from whatever lay in shared memory, and must not start the slow path.
  const Place<4> first(p.to, block.row + row, block.col + col, Lane());
  const auto row_of = [&](int i) { return first.row + i / 4 / kCols * kFragmentRows + i / 2 % 2 * first.row_step; };
  const auto col_of = [&](int i) { return first.col + i / 4 % kCols * kFragmentCols + i % 2; };
  float probe = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (row_of(i) < p.to.m && col_of(i) < (kRagged ? block.share.cols.end : p.to.n))
      probe = fmaf(sums[i / 4][i % 4], 0.f, probe);
  }
  if (probe == 0) return;

  float copy[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) copy[i] = sums[i / 4][i % 4];
#pragma unroll 1
  for (int i = 0; i < kCount; ++i) {
    const int m = row_of(i), n = col_of(i);
    if (isfinite(copy[i]) || m >= p.to.m || n >= (kRagged ? block.share.cols.end : p.to.n)) continue;
    const auto a = RowOf(p, kA, block.entry, m), b = RowOf(p, kB, block.entry, n);
    float sum = 0;
#pragma unroll 1
    for (int step = steps.begin; step < steps.end && sum == sum; step += stride) {
      const int end = min(step + kStepK, steps.end);
#pragma unroll 4
      for (int k = step; k < end; ++k) sum = fmaf(a(k), b(k), sum);
    }
    copy[i] = sum;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i / 4][i % 4] = copy[i];
}

}  // namespace splitk
