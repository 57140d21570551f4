// The second kernel of a product: adds the workspace's sums in a fixed order and applies the epilogue once.
//
// Layout. The workspace holds quads in register order (params.h), and neighbouring lanes share each quad's terms.
//
// Barriers. It starts while the first kernel still runs, by programmatic dependent launch, so everything before
// griddepcontrol.wait is free. After it there is one round of loads, a few shuffles, and one store for each thread.
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/output/store.cuh"

namespace splitk {
namespace {

// Adds the quads of each `lanes` neighbouring lanes. A lane gets element Lane() % 4 of the total.
template <class Acc>
SPLITK_DEVICE Acc AddAcrossLanes(const Quad<Acc>& q, int lanes) {
  const auto trade = [](Acc first, Acc second, int distance) {
    const bool upper = Lane() & distance;
    return Add(upper ? second : first, __shfl_xor_sync(~0u, upper ? first : second, distance));
  };
  Acc sum = trade(trade(q.v[0], q.v[1], 1), trade(q.v[2], q.v[3], 1), 2);
#pragma unroll
  for (int distance = 4; distance < 16; distance *= 2) {
    const Acc other = __shfl_xor_sync(~0u, sum, distance);
    if (distance < lanes) sum = Add(sum, other);
  }
  return sum;
}

// By the whole block, once it has read its quads of every term: a few whole lines of each.
template <class Acc>
SPLITK_DEVICE void DiscardTerms(const WorkspaceParams& p) {
  __syncthreads();
  constexpr int kLineQuads = 128 / sizeof(Quad<Acc>);
  const int log2_lines = __ffs(kWorkspaceThreads / kLineQuads) - 1 - p.log2_lanes;
  const Quad<Acc>* const line = static_cast<const Quad<Acc>*>(p.to.workspace) +
                                (uint64_t{blockIdx.x} * kWorkspaceThreads >> p.log2_lanes) +
                                (threadIdx.x & ((1 << log2_lines) - 1)) * kLineQuads;
#pragma unroll 1
  for (int term = threadIdx.x >> log2_lines; term < p.terms; term += kWorkspaceThreads >> log2_lines) {
    ptx::Discard(line + uint64_t{p.to.group_fragments} * 32 * term);
  }
}

template <class Acc, bool kTree>
__global__ __launch_bounds__(kWorkspaceThreads,
                             24 / sizeof(Acc)) void ReduceWorkspace(const __grid_constant__ WorkspaceParams p) {
  const Destination& to = p.to;
  const int lanes = 1 << p.log2_lanes, member = threadIdx.x & (lanes - 1);
  const uint64_t quad = (uint64_t{blockIdx.x} * kWorkspaceThreads + threadIdx.x) >> p.log2_lanes;
  uint32_t entry = quad / 32;
  const int col = to.fragment_cols.Pop(entry) * kFragmentCols, row = to.fragment_rows.Pop(entry) * kFragmentRows;
  const Place<4> whole(to, row, col, quad % 32);

  using Term = std::conditional_t<kTree, Quad<Acc>, Acc>;
  const uint32_t group_quads = to.group_fragments * 32;
  const uint64_t index = kTree ? quad + uint64_t{group_quads} * member : quad * 4 + member;
  const Term* const first = Keep(static_cast<const Term*>(to.workspace) + index);
  const uint32_t quads_apart = Keep(kTree ? group_quads << p.log2_lanes : group_quads);
  const uint64_t stride = sizeof(Quad<Acc>) / sizeof(Term) * quads_apart;
  const int terms = kTree ? (p.terms + lanes - 1 - member) >> p.log2_lanes : p.terms;
  const int count = Keep(whole.valid[0] | whole.valid[1] ? terms : 0);

  Acc sum[1];
#pragma unroll 1
  for (int mirrored = 0; mirrored <= to.mirror; ++mirrored) {
    const Place<1> place(to, member < 4 ? row : to.m, col, quad % 32, member % 4, mirrored);
    const PlaceWriter<Acc, 1> writer(to, entry, 0, place);
    if (!mirrored) {
      ptx::WaitForPrimaryGrid();
      if constexpr (kTree) {
        sum[0] = AddAcrossLanes(AddInOrder<kTreeTermsPerLane>(first, stride, count), lanes);
      } else {
        sum[0] = AddInOrder<kMaxCluster>(first, stride, count);
      }
    }
    writer(sum);
  }
  if (p.discard) DiscardTerms<Acc>(p);
}

}  // namespace

const void* ReduceWorkspaceKernel(DType accumulator, bool tree) {
  const auto of = [&](auto x) {
    return reinterpret_cast<const void*>(tree ? ReduceWorkspace<decltype(x), true>
                                              : ReduceWorkspace<decltype(x), false>);
  };
  return accumulator == DType::kI32 ? of(int32_t{}) : accumulator == DType::kF64 ? of(double{}) : of(float{});
}

}  // namespace splitk
