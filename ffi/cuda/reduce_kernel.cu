// The second kernel: adds partial sums in a fixed order and applies the epilogue once.
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/scalars.cuh"
#include "ffi/cuda/store.cuh"

namespace splitk {
namespace {

constexpr int kLoadsInFlight = 8;

SPLITK_DEVICE uint32_t Position(const ReduceParams& p) { return threadIdx.x & ((1 << p.log2_width) - 1); }

// Adds `load(term)` over all terms. Returns whether this thread holds the result.
template <class Acc, class Load>
SPLITK_DEVICE bool AddTerms(const ReduceParams& p, bool wanted, Quad<Acc>& sum, Load load) {
  __shared__ Quad<Acc> stretches[kReduceThreads];
  const int lane = threadIdx.x >> p.log2_width, width = 1 << p.log2_width;
  const int begin = lane * p.terms_per_lane, end = wanted ? min(begin + p.terms_per_lane, p.terms) : 0;
  sum = {};
#pragma unroll 1
  for (int first = begin; first < end; first += kLoadsInFlight) {
    Quad<Acc> terms[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i < end) terms[i] = load(first + i);
    }
#pragma unroll
    for (const Quad<Acc>& term : terms) sum += term;
  }
  if (width == kReduceThreads) return wanted;
  stretches[threadIdx.x] = sum;
  __syncthreads();
  if (lane > 0 || !wanted) return false;
#pragma unroll 8
  for (int other = threadIdx.x + width; other < kReduceThreads; other += width) sum += stretches[other];
  return true;
}

// Launched while the first kernel still runs, so everything up to the first load is free.
template <class Acc>
__global__ __launch_bounds__(kReduceThreads) void ReduceWorkspace(const __grid_constant__ ReduceParams p) {
  const Destination& to = p.to;
  const uint64_t quad = (uint64_t{blockIdx.x} << p.log2_width) + Position(p);
  uint32_t entry = quad / 32;
  const int col = to.fragment_cols.Pop(entry) * kFragmentCols, row = to.fragment_rows.Pop(entry) * kFragmentRows;
  const bool inside = quad / 32 < to.group_fragments;
  const QuadWriter<Acc> writer(to, inside ? entry : 0, 0, row, col, quad % 32);
  const bool wanted = inside && writer.wanted();
  if (wanted) writer.Prefetch();
  const Quad<Acc>* const first = static_cast<const Quad<Acc>*>(to.workspace) + quad;
  ptx::WaitForPrimaryGrid();
  Quad<Acc> sum;
  if (AddTerms(p, wanted, sum, [&](int group) { return first[uint64_t{to.group_fragments} * 32 * group]; })) {
    writer(sum);
  }
}

// The caller's own partials. A thread takes four neighbouring columns.
template <class T>
__global__ __launch_bounds__(kReduceThreads) void ReducePartials(const __grid_constant__ ReduceParams p) {
  using Acc = AccumulatorOf<T>;
  const Destination& to = p.to;
  const uint64_t vector = (uint64_t{blockIdx.x} << p.log2_width) + Position(p);
  const uint32_t per_row = CeilDiv(to.n, 4);
  const int col = vector % per_row * 4, row = vector / per_row % to.m;
  const uint64_t entry = vector / per_row / to.m;
  const int count = min(4, to.n - col);
  const T* const first = static_cast<const T*>(p.partials.data) + to.batch.Offset(kA, entry) +
                         row * p.partials.row_stride + col * p.partials.col_stride;
  Quad<Acc> sum;
  const bool stores = AddTerms(p, entry < p.entries, sum, [&](int slice) {
    const T* const from = first + slice * p.partial_stride;
    Pack<T, 4> values = {};
    if (p.vectorised) {
      values = *reinterpret_cast<const Pack<T, 4>*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < count) values.v[i] = from[i * p.partials.col_stride];
      }
    }
    return Quad<Acc>{{Acc(values.v[0]), Acc(values.v[1]), Acc(values.v[2]), Acc(values.v[3])}};
  });
  if (!stores) return;
  const Writer<Acc> writer(to.epilogue, to.batch, entry);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < count) writer(row, col + i, sum.v[i]);
  }
}

}  // namespace

const void* ReduceWorkspaceKernel(DType accumulator) {
  if (accumulator == DType::kI32) return reinterpret_cast<const void*>(ReduceWorkspace<int32_t>);
  if (accumulator == DType::kF64) return reinterpret_cast<const void*>(ReduceWorkspace<double>);
  return reinterpret_cast<const void*>(ReduceWorkspace<float>);
}

const void* ReducePartialsKernel(DType partials) {
  if (partials == DType::kI32) return reinterpret_cast<const void*>(ReducePartials<int32_t>);
  return ForFloatType(partials, [](auto x) { return ReducePartials<decltype(x)>; });
}

}  // namespace splitk
