#include "ffi/cuda/host/launch.h"

#include <algorithm>

#include "ffi/cuda/host/parameters.h"
#include "ffi/cuda/host/runtime.h"
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/params.h"
#include "ffi/layout/items.h"
#include "ffi/layout/reject.h"
#include "ffi/layout/stack.h"

namespace splitk {
namespace {

constexpr int kPortableCluster = 8;
constexpr int kLeastDiscardedBytes = 1 << 20;

struct Grid {
  int64_t x, y;
  int threads, shared_bytes = 0, cluster_x = 1, cluster_y = 1;
  bool dependent = false;  // May start before the previous kernel ends.
};

template <class Params>
void Start(const void* kernel, const Grid& grid, const Params& params, const Device& device, cudaStream_t stream) {
  if (!kernel) Reject("the plan names a tile that is not compiled");
  if (grid.x > INT32_MAX) Reject("the problem needs ", grid.x, " blocks, which is more than one launch has");
  if (grid.shared_bytes > 0) AllowSharedBytes(kernel, device.shared_bytes);
  const bool clustered = grid.cluster_x * grid.cluster_y > 1;
  if (grid.cluster_x * grid.cluster_y > kPortableCluster) {
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "asking for large clusters");
  }
  cudaLaunchAttribute attribute{};
  if (clustered) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {static_cast<unsigned>(grid.cluster_x), static_cast<unsigned>(grid.cluster_y), 1};
  } else {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  cudaLaunchConfig_t config{
      dim3(grid.x, grid.y), dim3(grid.threads),         static_cast<size_t>(grid.shared_bytes), stream,
      &attribute,           clustered || grid.dependent};
  // Some chips put two clusters on the same multiprocessors while others stay idle. Asking for over half of the shared
  // memory prevents that.
  if (const int over_half = device.shared_bytes / 2 + 1; clustered && grid.shared_bytes < over_half) {
    config.dynamicSmemBytes = over_half;
    if (!HoldsClusters(kernel, config, grid.cluster_x * grid.cluster_y)) config.dynamicSmemBytes = grid.shared_bytes;
  }
  void* arguments[] = {const_cast<Params*>(&params)};
  Check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

// Up to a cluster's worth of terms are added left to right, as a cluster adds them.
void LaunchReduceWorkspace(const Problem& p, const Destination& to, int terms, bool beside, const Device& device,
                           cudaStream_t stream) {
  const bool tree = terms > kMaxCluster && !p.options.batch_invariant;
  int log2_lanes = 2;
  while (tree && log2_lanes < 4 && terms > kTreeTermsPerLane << log2_lanes) ++log2_lanes;
  const bool discard =
      terms * WorkspaceBytesPerGroup(p) >= kLeastDiscardedBytes && reinterpret_cast<uintptr_t>(to.workspace) % 128 == 0;
  const int64_t blocks = (int64_t{to.group_fragments} * 32 << log2_lanes) / kWorkspaceThreads;
  // Blocks that wait for room would pile onto the first multiprocessors to finish, and queue there for L2. Asking for
  // shared memory spreads them over half of the chip.
  const int64_t each = CeilDiv(2 * blocks, device.multiprocessors);
  const bool spread = device.hopper && !beside && each < 4;
  const int shared_bytes = spread ? device.shared_bytes / (each + 1) + kReservedBytes : kWorkspaceSharedBytes;
  Start(ReduceWorkspaceKernel(p.accumulator(), tree), {blocks, 1, kWorkspaceThreads, shared_bytes, 1, 1, device.hopper},
        WorkspaceParams{terms, log2_lanes, discard, to}, device, stream);
}

void LaunchReduceGroups(const Problem& p, const Plan& plan, const Destination& to, const Device& device,
                        cudaStream_t stream) {
  constexpr int kWarps = kReduceThreads / 32;
  const GroupParams groups = GroupParamsOf(p, plan, kReduceThreads);
  const int terms = plan.slices / plan.cluster;
  const int64_t fragments = int64_t{to.fragment_rows.value()} * to.fragment_cols.value();
  const uint32_t owners = groups.along_k ? groups.marks : groups.items.value();
  // Warps share a fragment while it may have more terms than they load at once, and the blocks stay few.
  int ways = 1;
  while (!p.options.batch_invariant && ways < kWarps && terms > kGroupTermsAtOnce * ways &&
         groups.entries * fragments * owners * ways < 2 * kWarps * device.multiprocessors) {
    ways *= 2;
  }
  const uint32_t blocks = static_cast<uint32_t>(CeilDiv(fragments * ways, kWarps));
  const int shared_bytes = kBarrierBytes + kReduceThreads * 4 * SizeOf(p.accumulator());
  Start(ReduceGroupsKernel(p.accumulator()),
        {int64_t{groups.entries} * owners * blocks, 1, kReduceThreads, shared_bytes, 1, 1, device.hopper},
        GroupReduceParams{Divisor(blocks), Divisor(owners), __builtin_ctz(ways), terms, groups, to}, device, stream);
}

// Whether each result is just the sum of the next K partials.
bool SumsRows(const Problem& p) {
  const Matrix& out = p.epilogue.out;
  const auto follows = [&](int64_t size, int64_t stride, int64_t of_out) {
    return size == 1 || stride == of_out * p.k;
  };
  for (int axis = 0; axis < p.batch.rank; ++axis) {
    if (!follows(p.batch.size[axis].value(), p.batch.stride[kA][axis], p.batch.stride[kOut][axis])) return false;
  }
  return p.slice_stride == 1 && follows(p.m, p.a.row_stride, out.row_stride) &&
         follows(p.n, p.a.col_stride, out.col_stride) && p.epilogue.plain && out.dtype == p.accumulator() &&
         p.a.dtype != DType::kI32;
}

void LaunchReduce(const Problem& p, const Device& device, cudaStream_t stream) {
  int log2_sets = 0;
  while (p.k > kMaxCluster && 1 << log2_sets < kReduceThreads && p.k > 8 << log2_sets) ++log2_sets;
  if (SumsRows(p)) {
    const uint64_t rows = p.entries * p.m * p.n;
    return Start(ReduceRowsKernel(p.a.dtype),
                 {CeilDiv(p.entries * p.m * p.n, kReduceThreads >> log2_sets), 1, kReduceThreads},
                 RowsParams{static_cast<int>(p.k), log2_sets, rows, p.a.data, p.epilogue.out.data}, device, stream);
  }
  PartialsParams params{};
  params.terms = static_cast<int>(p.k);
  params.log2_sets = log2_sets;
  params.to = DestinationOf(p);
  params.partials = p.a;
  params.partial_stride = p.slice_stride;
  params.entries = static_cast<uint32_t>(p.entries);
  // The array is dense, so with N innermost every other stride is a multiple of N.
  params.vectorised = p.a.col_stride == 1 && p.n % 4 == 0 && reinterpret_cast<uintptr_t>(p.a.data) % 16 == 0;
  const int64_t blocks = CeilDiv(p.entries * p.m * CeilDiv(p.n, 4), kReduceThreads >> log2_sets);
  Start(ReducePartialsKernel(p.a.dtype), {blocks, 1, kReduceThreads}, params, device, stream);
}

const void* StagedKernel(const Problem& p, const Plan& plan) {
  if (plan.kernel == Kernel::kFma) return FmaKernel(p.a.dtype);
  const Tile tile = TileOf(p, plan);
  if (plan.kernel == Kernel::kStagedWgmma) return StagedWgmmaKernel(tile);
  if (tile.ragged) return MmaKernelRagged(tile);
  if (SizeOf(p.a.dtype) == 1) return MmaKernel8Bit(tile);
  return tile.math == Math::kF16 || tile.math == Math::kBF16 ? MmaKernel16Bit(tile) : MmaKernelWide(tile);
}

const void* KernelForCodes(const Tile& tile) {
  if (tile.kernel == Kernel::kScaledMma) return ScaledMmaKernel(tile);
  return tile.kernel == Kernel::kTmaMma ? TmaMmaKernel(tile) : ScaledWgmmaKernel(tile);
}

// The problem is already swapped as the plan says.
void LaunchProduct(const Problem& p, std::span<const Problem> parts, const Plan& plan, void* workspace,
                   const Device& device, cudaStream_t stream) {
  const Geometry g = GeometryOf(p, plan);
  if (p.stack.present() && !ReadsStack(p, plan, g)) Reject("the plan cannot read a stack");
  const int groups = plan.slices / plan.cluster;
  const int slices = p.ragged.cut == Cut::kK ? 1 : plan.slices;
  const Grid grid{g.blocks, slices, g.threads, g.shared_bytes, 1 + (plan.multicast || p.stack.gated), plan.cluster};
  const TileOrder order(plan.swizzle, CeilDiv(g.tiles_m, 1 + plan.multicast), g.tiles_n, g.triangular, plan.swap);
  const int k = static_cast<int>(p.k);
  Destination to = DestinationOf(p.ragged.present() ? SlotsOf(p, plan) : p);
  to.n = static_cast<int>(p.n);
  to.interleaved = g.interleaved;
  to.mirror = plan.mirror;
  to.workspace = plan.workspace ? workspace : nullptr;

  if (plan.kernel == Kernel::kGemv) {
    const uint32_t tiles = static_cast<uint32_t>(p.entries * g.tiles_m);
    const GemvParams params{order, tiles, k, plan.tile_rows, plan.tile_rows / plan.warp_rows, g.a.mn_major,
                            p.a,   p.b,   to};
    return Start(GemvKernel(p.a.dtype), grid, params, device, stream);
  }

  const bool prefetches = g.exit == Exit::kThroughShared && !plan.workspace && p.epilogue.operands() > 0;
  const auto start = [&](const void* kernel, auto&& params) {
    const int fragment_cols = CeilDiv(plan.tile_cols, kFragmentCols);
    params.schedule = {plan.tile_rows,
                       plan.tile_cols,
                       k,
                       plan.stages,
                       g.stage_bytes,
                       g.share_diagonal,
                       g.in_order,
                       plan.multicast,
                       p.stack.gated,
                       Partition(p.k, slices, plan.runs),
                       order,
                       StartsOf(p.stack, plan)};
    params.reducer = {Divisor(ReducingBlocks(p, plan)),
                      Divisor(fragment_cols),
                      CeilDiv(plan.tile_rows, kFragmentRows) * fragment_cols,
                      plan.k_warps,
                      g.sums_offset,
                      g.exit,
                      g.sums_overlaps,
                      prefetches};
    params.to = to;
    using Params = std::remove_reference_t<decltype(params)>;
    if (!p.ragged.present()) return Start(kernel, grid, params, device, stream);
    Start(kernel, grid, RaggedParams<Params>{params, GroupParamsOf(p, plan, g.threads)}, device, stream);
  };
  if (plan.kernel == Kernel::kWgmma) {
    start(WgmmaKernel(TileOf(p, plan)), WgmmaParamsOf(p, parts, plan, g));
  } else if (plan.kernel == Kernel::kFusedMma) {
    start(FusedMmaKernel(TileOf(p, plan)), FusedParamsOf(p, plan, g));
  } else if (ReadsCodes(plan.kernel)) {
    if (StreamsCodes(plan.kernel) && g.common_index < 0) Reject(NameOf(plan.kernel), " has no loop for these operands");
    const Problem bytes = CodesAsBytes(p);
    to.batch = bytes.batch;
    start(KernelForCodes(TileOf(p, plan)), ScaledParamsOf(p, bytes, parts, plan, g));
  } else {
    start(StagedKernel(p, plan), StagedParamsOf(p, plan, g));
  }

  if (!plan.workspace) return;
  if (p.ragged.present()) return LaunchReduceGroups(p, plan, to, device, stream);
  LaunchReduceWorkspace(p, to, groups, ReduceKernelFitsBeside(p, plan, g, device), device, stream);
}

}  // namespace

void Launch(const Problem& problem, const Plan& plan, const Device& device, Workspace workspace, cudaStream_t stream,
            std::span<const Problem> parts) {
  if (problem.kind == Kind::kReduce) return LaunchReduce(problem, device, stream);
  const bool cuts_columns = problem.ragged.cut == (plan.swap ? Cut::kM : Cut::kN);
  if (problem.ragged.present() && !(cuts_columns && plan.kernel == Kernel::kWgmma) &&
      !(TiledByWarp(plan.kernel) && (cuts_columns || problem.ragged.cut == Cut::kK))) {
    Reject("groups must cut the columns of a kernel with ragged tiles, or the K of an mma kernel");
  }
  if (problem.is_scaled() ? !ReadsCodes(plan.kernel) || !problem.scaling[plan.swap ? kB : kA].present()
                          : plan.kernel == Kernel::kScaledMma) {
    Reject("a scaled operand must be the rows of a kernel that reads codes, and scaled_mma takes no others");
  }
  if (plan.workspace_bytes > workspace.bytes) {
    Reject("the plan needs a workspace of ", plan.workspace_bytes, " bytes, got ", workspace.bytes);
  }
  if (plan.workspace && reinterpret_cast<uintptr_t>(workspace.data) % 16 != 0) {
    Reject("the workspace's address, ", workspace.data, ", is not a multiple of 16");
  }
  LaunchProduct(plan.swap ? Swapped(problem) : problem, parts, plan, workspace.data, device, stream);
}

}  // namespace splitk
