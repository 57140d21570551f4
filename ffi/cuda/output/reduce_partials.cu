// The kernel of `reduce`: adds the caller's partials in a fixed order and applies the epilogue once.
//
// Layout. The partials may have any strides. A block is several sets of threads, which take turns at the slices.
// The order of the sum depends on their number alone, so invariant models add their rows with this kernel.
//
// Barriers. One or two for the whole block, after which the first sets add the others' sums from shared memory.
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/pipeline/block.cuh"
#include "ffi/cuda/pipeline/scalars.cuh"

namespace splitk {
namespace {

constexpr int kLoadsInFlight = 8;
constexpr int kSetsAtOnce = 16;
static_assert(kSetsAtOnce * kSetsAtOnce >= kReduceThreads);

// A thread takes four neighbouring columns.
template <class T>
__global__ __launch_bounds__(kReduceThreads) void ReducePartials(const __grid_constant__ PartialsParams p) {
  using Acc = AccumulatorOf<T>;
  const Destination& to = p.to;
  // Neighbouring lanes run along whichever axis is contiguous.
  const int sets = 1 << p.log2_sets, width = kReduceThreads >> p.log2_sets;
  const int set = p.partial_stride == 1 ? threadIdx.x & (sets - 1) : threadIdx.x * sets / kReduceThreads;
  const int in_set = p.partial_stride == 1 ? threadIdx.x >> p.log2_sets : threadIdx.x & (width - 1);
  const uint64_t vector = uint64_t{blockIdx.x} * width + in_set;
  const uint32_t per_row = CeilDiv(to.n, 4);
  const int col = vector % per_row * 4, row = vector / per_row % to.m;
  const uint64_t entry = vector / per_row / to.m;
  const int count = min(4, to.n - col);
  const T* const first = static_cast<const T*>(p.partials.data) + to.batch.Offset(kA, entry) +
                         row * p.partials.row_stride + col * p.partials.col_stride + set * p.partial_stride;
  const int terms = entry < p.entries ? (p.terms - set + sets - 1) >> p.log2_sets : 0;
  Quad<Acc> sum = AddInOrder<kLoadsInFlight>(first, sets * p.partial_stride, terms, [&](const T* from) {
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

  __shared__ Quad<Acc> of_sets[kReduceThreads];
  Quad<Acc>* const own = of_sets + set * width + in_set;
  for (int left = sets; left > 1;) {
    const int next = left > kSetsAtOnce ? kSetsAtOnce : 1;
    if (set >= next && set < left) *own = sum;
    __syncthreads();
    if (set < next) {
#pragma unroll 8
      for (int other = next; other < left; other += next) sum = Add(sum, own[other * width]);
    }
    left = next;
  }
  if (set > 0 || entry >= p.entries) return;
  const Writer<Acc> writer(to.epilogue, to.batch, entry);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < count) writer(row, col + i, sum.v[i]);
  }
}

}  // namespace

const void* ReducePartialsKernel(DType partials) {
  if (partials == DType::kI32) return reinterpret_cast<const void*>(ReducePartials<int32_t>);
  return ForFloatType(partials, [](auto x) { return ReducePartials<decltype(x)>; });
}

}  // namespace splitk
