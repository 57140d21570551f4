// The slow path of f32 at highest precision.
#pragma once

#include "ffi/cuda/pipeline/staging.cuh"

namespace splitk {

// Redoes every sum of one run that is not finite in plain f32, straight from global memory, so that Inf, NaN and
// overflow behave as they do there. The warp's steps start at `steps.begin` and are `stride` apart.
template <int kRows, int kCols, int kStepK>
SPLITK_DEVICE void RedoNonFinite(float (&sums)[kRows * kCols][4], const StagedParams& p, const Block& block, int row,
                                 int col, Range steps, int stride) {
  constexpr int kCount = kRows * kCols * 4;
  // Sums outside the result come from whatever lay in shared memory, and must not start the slow path.
  const Place<4> first(p.to, block.row + row, block.col + col, Lane());
  const auto row_of = [&](int i) { return first.row + i / 4 / kCols * kFragmentRows + i / 2 % 2 * first.row_step; };
  const auto col_of = [&](int i) { return first.col + i / 4 % kCols * kFragmentCols + i % 2; };
  float probe = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (row_of(i) < p.to.m && col_of(i) < p.to.n) probe = fmaf(sums[i / 4][i % 4], 0.f, probe);
  }
  if (probe == 0) return;

  float copy[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) copy[i] = sums[i / 4][i % 4];
#pragma unroll 1
  for (int i = 0; i < kCount; ++i) {
    const int m = row_of(i), n = col_of(i);
    if (isfinite(copy[i]) || m >= p.to.m || n >= p.to.n) continue;
    const StagedSource &a = p.sources[kA], &b = p.sources[kB];
    const char* const a_row = RowAddress(a, p.to.batch, kA, block.entry, m);
    const char* const b_row = RowAddress(b, p.to.batch, kB, block.entry, n);
    float sum = 0;
#pragma unroll 1
    for (int step = steps.begin; step < steps.end && sum == sum; step += stride) {
      const int end = min(step + kStepK, steps.end);
#pragma unroll 4
      for (int k = step; k < end; ++k) {
        sum = fmaf(LoadAs<float>(a_row + k * a.k_bytes, a.layout.format.dtype, 0),
                   LoadAs<float>(b_row + k * b.k_bytes, b.layout.format.dtype, 0), sum);
      }
    }
    copy[i] = sum;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i / 4][i % 4] = copy[i];
}

}  // namespace splitk
