// Batches of small matrix-vector products.
//
// Layout. A warp takes one tile of one entry, straight from global memory, so several entries share a block. The matrix
// is aligned, and every load of it is 16 bytes.
//
// Barriers. None: lanes add their sums by shuffles.
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/pipeline/block.cuh"
#include "ffi/cuda/pipeline/scalars.cuh"

namespace splitk {
namespace {

constexpr int kLoadsInFlight = 8;

template <class T>
__global__ __launch_bounds__(kGemvWarps * 32, 8) void BatchedGemv(const __grid_constant__ GemvParams p) {
  using Acc = AccumulatorOf<T>;
  constexpr int kWidth = 16 / sizeof(T);
  using Vector = Pack<T, kWidth>;
  const auto stream = [](const T* from) { return BitCast<Vector>(__ldcs(reinterpret_cast<const uint4*>(from))); };

  const uint32_t index = blockIdx.x * kGemvWarps + Warp();
  if (index >= p.tiles) return;
  const TileIndex tile = p.order(index);
  const int row = tile.row * p.tile_rows + Lane() % p.row_lanes * kWidth;
  const int k_lane = Lane() / p.row_lanes, k_lanes = 32 / p.row_lanes;
  const T* const a = static_cast<const T*>(p.a.data) + p.to.batch.Offset(kA, tile.entry) + row * p.a.row_stride;
  const T* const b = static_cast<const T*>(p.b.data) + p.to.batch.Offset(kB, tile.entry);

  // A lane holds the sums of kWidth rows, and its loads run along whichever axis is contiguous.
  Acc sums[kWidth] = {};
  if (row < p.to.m && p.mn_major) {
    const T* from = a + k_lane * p.a.col_stride;
    const int64_t step = k_lanes * p.a.col_stride;
#pragma unroll 1
    for (int k = k_lane; k < p.k; k += kLoadsInFlight * k_lanes) {
      Vector x[kLoadsInFlight] = {};
      T y[kLoadsInFlight] = {};
#pragma unroll
      for (int u = 0; u < kLoadsInFlight; ++u, from += step) {
        if (k + u * k_lanes < p.k) x[u] = stream(from), y[u] = b[k + u * k_lanes];
      }
#pragma unroll
      for (int u = 0; u < kLoadsInFlight; ++u) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sums[i] = fma(static_cast<Acc>(x[u].v[i]), static_cast<Acc>(y[u]), sums[i]);
      }
    }
  } else if (row < p.to.m) {
#pragma unroll 1
    for (int k = k_lane * kWidth; k < p.k; k += k_lanes * kWidth) {
      Vector x[kWidth] = {};
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (row + i < p.to.m) x[i] = stream(a + i * p.a.row_stride + k);
      }
      const Vector y = *reinterpret_cast<const Vector*>(b + k);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sums[i] = fma(static_cast<Acc>(x[i].v[j]), static_cast<Acc>(y.v[j]), sums[i]);
      }
    }
  }
#pragma unroll 1
  for (int distance = p.row_lanes; distance < 32; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i] += __shfl_xor_sync(~0u, sums[i], distance);
  }

  // Now every lane along K has all the sums, and they share the stores.
  const Writer<Acc> writer(p.to.epilogue, p.to.batch, tile.entry);
#pragma unroll 1
  for (int i = k_lane; i < kWidth && row + i < p.to.m; i += k_lanes) {
    Acc sum = 0;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) sum = i == j ? sums[j] : sum;
    writer(row + i, 0, sum);
  }
}

}  // namespace

const void* GemvKernel(DType operands) {
  return ForFloatType(operands, [](auto x) { return BatchedGemv<decltype(x)>; });
}

}  // namespace splitk
