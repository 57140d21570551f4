// The kernels of `reduce`, which add the caller's partials in a fixed order and apply the epilogue once.
//
// Layout. The partials may have any strides. A block is several sets of threads, which take turns at the slices.
// The order of the sum depends on their number alone, so invariant models add their rows this way. There the
// time is that of fetching the instructions, so plain sums of contiguous terms have a short kernel, with the same
// order.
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

// A thread's place in its block. Neighbouring lanes run along whichever axis is contiguous.
struct Member {
  int sets, width, set, in_set;

  SPLITK_DEVICE Member(int log2_sets, bool along_slices)
      : sets(1 << log2_sets),
        width(kReduceThreads >> log2_sets),
        set(along_slices ? threadIdx.x & (sets - 1) : threadIdx.x * sets / kReduceThreads),
        in_set(along_slices ? threadIdx.x >> log2_sets : threadIdx.x & (width - 1)) {}

  SPLITK_DEVICE uint64_t result() const { return uint64_t{blockIdx.x} * width + in_set; }
};

// By the whole block. The first set gets the total.
template <class Sum>
SPLITK_DEVICE Sum AddSets(Sum sum, const Member& m) {
  __shared__ Sum of_sets[kReduceThreads];
  Sum* const own = of_sets + m.set * m.width + m.in_set;
#pragma unroll 1
  for (int left = m.sets; left > 1;) {
    const int next = left > kSetsAtOnce ? kSetsAtOnce : 1;
    if (m.set >= next && m.set < left) *own = sum;
    __syncthreads();
    if (m.set < next) {
#pragma unroll
      for (int i = 1; i < kSetsAtOnce; ++i) {
        if (i * next < left) sum = Add(sum, own[i * next * m.width]);
      }
    }
    left = next;
  }
  return sum;
}

template <class T>
__global__ __launch_bounds__(kReduceThreads) void ReduceRows(const __grid_constant__ RowsParams p) {
  using Acc = AccumulatorOf<T>;
  const Member m(p.log2_sets, true);
  const uint64_t row = m.result();
  const int terms = row < p.rows ? (p.terms - m.set + m.sets - 1) >> p.log2_sets : 0;
  const T* const first = static_cast<const T*>(p.partials) + row * p.terms + m.set;
  const Acc sum = AddSets(AddInOrder<2 * kLoadsInFlight>(first, m.sets, terms, [](const T* x) { return Acc(*x); }), m);
  if (m.set == 0 && row < p.rows) static_cast<Acc*>(p.out)[row] = sum;
}

// A thread takes four neighbouring columns.
template <class T>
__global__ __launch_bounds__(kReduceThreads) void ReducePartials(const __grid_constant__ PartialsParams p) {
  using Acc = AccumulatorOf<T>;
  const Destination& to = p.to;
  const Member member(p.log2_sets, p.partial_stride == 1);
  const int set = member.set, sets = member.sets;
  const uint64_t vector = member.result();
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

  sum = AddSets(sum, member);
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

const void* ReduceRowsKernel(DType partials) {
  return ForFloatType(partials, [](auto x) { return ReduceRows<decltype(x)>; });
}

}  // namespace splitk
