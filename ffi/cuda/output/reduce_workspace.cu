// The second kernel of a product: adds the workspace's sums in a fixed order and applies the epilogue once.
//
// Layout. The workspace holds quads in register order (params.h). A warp has eight neighbouring quads and four lanes
// for each, so that it loads whole lines. Where there are many terms, two or four warps share their quads.
//
// Barriers. It starts while the first kernel still runs, by programmatic dependent launch, so everything before
// griddepcontrol.wait is free. After it there is one round of loads, a few shuffles, a block barrier if warps share,
// and the stores.
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/output/store.cuh"

namespace splitk {
namespace {

constexpr int kWarpQuads = 8;

// Adds the quads of the `warps` * 4 lanes that share one. A lane gets element Lane() / 8 of the total.
template <class Acc>
SPLITK_DEVICE Acc AddAcrossLanes(const Quad<Acc>& q, int warps) {
  const auto trade = [](Acc first, Acc second, int distance) {
    const bool upper = Lane() & distance;
    return Add(upper ? second : first, __shfl_xor_sync(~0u, upper ? first : second, distance));
  };
  Acc sum = trade(trade(q.v[0], q.v[1], kWarpQuads), trade(q.v[2], q.v[3], kWarpQuads), 2 * kWarpQuads);
  if (warps == 1) return sum;
  Acc* const sums = reinterpret_cast<Acc*>(shared_memory);
  sums[threadIdx.x] = sum;
  __syncthreads();
  sum = Add(sum, sums[threadIdx.x ^ 32]);
  return warps == 2 ? sum : Add(sum, Add(sums[threadIdx.x ^ 64], sums[threadIdx.x ^ 96]));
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
__global__ __maxnreg__(WorkspaceRegisters(sizeof(Acc))) void ReduceWorkspace(
    const __grid_constant__ WorkspaceParams p) {
  const Destination& to = p.to;
  const int lanes = 1 << p.log2_lanes, member = threadIdx.x / kWarpQuads & (lanes - 1);
  const uint64_t thread = uint64_t{blockIdx.x} * kWorkspaceThreads + threadIdx.x;
  const uint64_t quad = (thread / kWarpQuads >> p.log2_lanes) * kWarpQuads + threadIdx.x % kWarpQuads;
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

  const auto writer = [&](bool mirrored) {
    return PlaceWriter<Acc, 1>(to, to.epilogue, entry, 0,
                               Place<1>(to, member < 4 ? row : to.m, col, quad % 32, member % 4, mirrored));
  };
  PlaceWriter<Acc, 1> write = writer(false), write_mirrored = write;
  if (to.mirror) write_mirrored = writer(true);

  ptx::WaitForPrimaryGrid();
  Acc sum[1];
  if constexpr (kTree) {
    sum[0] = AddAcrossLanes(AddInOrder<kTreeTermsPerLane>(first, stride, count), lanes / 4);
  } else {
    sum[0] = AddInOrder<kMaxCluster>(first, stride, count);
  }
#pragma unroll 1
  for (int mirrored = 0; mirrored <= to.mirror; ++mirrored, write = write_mirrored) write(sum);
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
