#include "ffi/cuda/host/launch.h"

#include <algorithm>
#include <bit>

#include "ffi/cuda/host/runtime.h"
#include "ffi/cuda/host/tensor_map.h"
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/params.h"
#include "ffi/layout/items.h"
#include "ffi/layout/reject.h"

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
  // Attributes are per device. They always get the same values, so threads cannot undo each other's.
  if (grid.shared_bytes > 0) {
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, device.shared_bytes),
          "asking for shared memory");
  }
  const bool clustered = grid.cluster_x * grid.cluster_y > 1;
  if (grid.cluster_y > kPortableCluster) {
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

Destination DestinationOf(const Problem& p) {
  Destination to{};
  to.m = static_cast<int>(p.m);
  to.n = static_cast<int>(p.n);
  to.fragment_rows = Divisor(CeilDiv(to.m, kFragmentRows));
  to.fragment_cols = Divisor(CeilDiv(to.n, kFragmentCols));
  to.group_fragments = static_cast<uint32_t>(p.entries * to.fragment_rows.value() * to.fragment_cols.value());
  to.slice_stride = p.kind == Kind::kPartials ? p.slice_stride : 0;
  to.epilogue = p.epilogue;
  to.batch = p.batch;
  return to;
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

GroupParams GroupParamsOf(const Problem& p, const Plan& plan, int threads) {
  const Ragged& ragged = p.ragged;
  const Items items = ItemsOf(p, plan);
  GroupParams groups{};
  groups.sizes = static_cast<const int32_t*>(ragged.sizes.matrix.data);
  groups.offset = static_cast<const int32_t*>(ragged.offset.matrix.data);
  groups.size_stride = ragged.sizes.matrix.col_stride;
  groups.count = static_cast<int>(ragged.count);
  groups.extent = static_cast<int>(CutExtent(p));
  groups.per_thread = CeilDiv(groups.count + 1, threads);
  groups.along_k = ragged.cut == Cut::kK;
  groups.invariant = p.options.batch_invariant && p.options.slices == 0;
  groups.held = static_cast<uint32_t>(ragged.held);
  groups.entries = static_cast<uint32_t>(p.entries / ragged.held);
  groups.marks = static_cast<uint32_t>(items.marks);
  groups.slots = static_cast<uint32_t>(items.slots);
  groups.items = Divisor(static_cast<uint32_t>(items.count));
  groups.length = Divisor(items.length);
  groups.run_units =
      Divisor(p.options.batch_invariant ? kMaxRunUnits : CeilDiv(CeilDiv(items.length, kUnit), plan.runs));
  std::ranges::copy(ragged.sizes.batch_stride, groups.sizes_stride);
  std::ranges::copy(ragged.offset.batch_stride, groups.offset_stride);
  return groups;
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

void LaunchReduce(const Problem& p, const Device& device, cudaStream_t stream) {
  int log2_sets = 0;
  while (p.k > kMaxCluster && log2_sets < 5 && p.k > 8 << log2_sets) ++log2_sets;
  PartialsParams params{};
  params.terms = static_cast<int>(p.k);
  params.terms_per_set = static_cast<int>(CeilDiv(p.k, 1 << log2_sets));
  params.log2_width = __builtin_ctz(kReduceThreads) - log2_sets;
  params.to = DestinationOf(p);
  params.partials = p.a;
  params.partial_stride = p.slice_stride;
  params.entries = static_cast<uint32_t>(p.entries);
  // The array is dense, so with N innermost every other stride is a multiple of N.
  params.vectorised = p.a.col_stride == 1 && p.n % 4 == 0 && reinterpret_cast<uintptr_t>(p.a.data) % 16 == 0;
  const int64_t blocks = CeilDiv(p.entries * p.m * CeilDiv(p.n, 4), 1 << params.log2_width);
  Start(ReducePartialsKernel(p.a.dtype), {blocks, 1, kReduceThreads}, params, device, stream);
}

WgmmaParams WgmmaParamsOf(const Problem& p, const Plan& plan, const Geometry& g) {
  WgmmaParams params{};
  for (Role role : {kA, kB}) {
    const StagedOperand& layout = role == kA ? g.a : g.b;
    params.steps[role] = MapOperand(p, role, layout, true, params.maps[role]);
    WgmmaSource& source = params.sources[role];
    source.bytes = layout.bytes;
    source.box_bytes = layout.box_bytes();
    source.boxes = layout.bytes / layout.box_bytes() / (role == kB && plan.multicast ? 2 : 1);
    source.line_bytes = layout.line_bytes;
    source.line_elements = layout.line_bytes / layout.element_bytes;
    source.element_bytes = layout.element_bytes;
    source.mn_major = layout.mn_major;
    source.evict_first = layout.evict_first;
  }
  params.a_dtype = p.a.dtype;
  return params;
}

StagedSource SourceOf(const Problem& p, Role role, const StagedOperand& layout, int tile) {
  StagedSource source{};
  source.layout = layout;
  source.data = static_cast<const char*>((role == kA ? p.a : p.b).data);
  source.end = source.data + p.elements(role) * layout.element_bytes;
  source.row_bytes = layout.mn_major ? layout.element_bytes : layout.line_stride;
  source.k_bytes = layout.mn_major ? layout.line_stride : layout.element_bytes;
  source.rows = static_cast<int>(role == kA ? p.m : p.n);
  source.tile = tile;
  source.segment = Divisor(layout.segmented ? layout.line_bytes / layout.element_bytes : INT32_MAX);
  return source;
}

void SetWarps(const Plan& plan, const Geometry& g, TiledParams& params) {
  const auto along = [&](int tile, int warp) {
    return Divisor(plan.kernel == Kernel::kFma ? FmaThreads(tile) : CeilDiv(tile, warp));
  };
  params.stage_k = plan.stage_k;
  params.common_index = g.common_index;
  params.warps_m = along(plan.tile_rows, plan.warp_rows);
  params.warps_n = along(plan.tile_cols, plan.warp_cols);
}

StagedParams StagedParamsOf(const Problem& p, const Plan& plan, const Geometry& g) {
  StagedParams params{};
  SetWarps(plan, g, params);
  for (Role role : {kA, kB}) {
    const StagedOperand& layout = role == kA ? g.a : g.b;
    params.steps[role] = MapOperand(p, role, layout, false, params.maps[role]);
    params.sources[role] = SourceOf(p, role, layout, role == kA ? plan.tile_rows : plan.tile_cols);
  }
  return params;
}

FusedParams FusedParamsOf(const Problem& p, const Plan& plan, const Geometry& g) {
  FusedParams params{};
  SetWarps(plan, g, params);
  for (Role role : {kA, kB}) {
    FusedOperand& operand = params.operands[role];
    operand.stored = (role == kA ? p.a : p.b).dtype;
    operand.type = p.type(role);
    operand.shift = p.loads[role].shift;
  }
  for (const Part& part : g.parts) {
    const Problem own = AsOperand(p, part.role, part.slot);
    FusedOperand& operand = params.operands[part.role];
    FusedPart& to = part.slot == kWeightsSlot ? operand.weights : operand.parts[part.slot];
    to.first_row = part.first_row;
    to.source = SourceOf(own, kA, part.layout, part.tile);
    std::ranges::copy(own.batch.stride[kA], to.batch_stride);
    if (part.slot == kWeightsSlot) {
      operand.weighted = true;
    } else {
      operand.steps[part.slot] = MapOperand(own, kA, part.layout, false, operand.maps[part.slot]);
      ++operand.blocks;
    }
  }
  return params;
}

TableSource TableSourceOf(const Problem& p, const LoadPart& part, const StagedTable& layout) {
  const Scaling& scaling = p.scaling[kA];
  const char* const data = static_cast<const char*>(part.matrix.data);
  const int head = reinterpret_cast<uintptr_t>(data) % 16, bits = BitsOf(layout.dtype);
  TableSource table{layout, data - head, nullptr, 8 * head, {}};
  int64_t last = (p.m - 1) / scaling.block_rows * layout.row_stride + (p.k - 1) / scaling.block_k * layout.k_stride;
  for (int axis = 0; axis < p.batch.rank; ++axis) {
    table.batch_stride[axis] = part.batch_stride[axis] * bits;
    last += table.batch_stride[axis] * (p.batch.size[axis].value() - 1);
  }
  table.end = data + CeilDiv(last + bits, 8);
  return table;
}

ScaledParams ScaledParamsOf(const Problem& p, const Problem& bytes, const Plan& plan, const Geometry& g) {
  if (!g.a.aligned) Reject("the address of the codes, ", p.a.data, ", is not a multiple of 16");
  ScaledParams params{};
  SetWarps(plan, g, params);
  const int a_tile = g.a.mn_major ? plan.tile_rows * BitsOf(p.a.dtype) / 8 : plan.tile_rows;
  params.steps[kA] = MapOperand(bytes, kA, g.a, false, params.maps[kA]);
  params.steps[kB] = MapOperand(p, kB, g.b, false, params.maps[kB]);
  params.sources[kA] = SourceOf(bytes, kA, g.a, a_tile);
  params.sources[kB] = SourceOf(p, kB, g.b, plan.tile_cols);

  const Scaling& scaling = p.scaling[kA];
  params.block_rows = Divisor(scaling.block_rows);
  params.block_k = Divisor(scaling.block_k);
  params.log2_block_k = std::bit_width<uint64_t>(scaling.block_k - 1);
  params.varies_along_k = VariesAlongK(p);
  params.has_zeros = scaling.zeros.matrix.present;
  params.tables[0] = TableSourceOf(p, scaling.scales, g.tables[0]);
  params.tables[1] = params.has_zeros ? TableSourceOf(p, scaling.zeros, g.tables[1]) : params.tables[0];
  return params;
}

const void* StagedKernel(const Problem& p, const Plan& plan) {
  if (plan.kernel == Kernel::kFma) return FmaKernel(p.a.dtype);
  const Tile tile = TileOf(p, plan);
  if (plan.kernel == Kernel::kStagedWgmma) return StagedWgmmaKernel(tile);
  if (tile.ragged) return MmaKernelRagged(tile);
  if (SizeOf(p.a.dtype) == 1) return MmaKernel8Bit(tile);
  return tile.math == Math::kF16 || tile.math == Math::kBF16 ? MmaKernel16Bit(tile) : MmaKernelWide(tile);
}

// The problem is already swapped as the plan says.
void LaunchProduct(const Problem& p, const Plan& plan, void* workspace, const Device& device, cudaStream_t stream) {
  const Geometry g = GeometryOf(p, plan);
  const int groups = plan.slices / plan.cluster;
  const int slices = p.ragged.cut == Cut::kK ? 1 : plan.slices;
  const Grid grid{g.blocks, slices, g.threads, g.shared_bytes, 1 + plan.multicast, plan.cluster};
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

  const auto start = [&](const void* kernel, auto&& params) {
    const int fragment_cols = CeilDiv(plan.tile_cols, kFragmentCols);
    params.schedule = {plan.tile_rows, plan.tile_cols, k,
                       plan.stages,    g.stage_bytes,  g.share_diagonal,
                       g.in_order,     plan.multicast, Partition(p.k, slices, plan.runs),
                       order};
    params.reducer = {
        Divisor(plan.cluster), Divisor(fragment_cols), CeilDiv(plan.tile_rows, kFragmentRows) * fragment_cols,
        plan.k_warps,          g.sums_offset,          g.exit,
        g.sums_overlaps};
    params.to = to;
    using Params = std::remove_reference_t<decltype(params)>;
    if (!p.ragged.present()) return Start(kernel, grid, params, device, stream);
    Start(kernel, grid, RaggedParams<Params>{params, GroupParamsOf(p, plan, g.threads)}, device, stream);
  };
  if (plan.kernel == Kernel::kWgmma) {
    start(WgmmaKernel(TileOf(p, plan)), WgmmaParamsOf(p, plan, g));
  } else if (plan.kernel == Kernel::kFusedMma) {
    start(FusedMmaKernel(TileOf(p, plan)), FusedParamsOf(p, plan, g));
  } else if (plan.kernel == Kernel::kScaledMma) {
    const Problem bytes = CodesAsBytes(p);
    to.batch = bytes.batch;
    start(ScaledMmaKernel(TileOf(p, plan)), ScaledParamsOf(p, bytes, plan, g));
  } else {
    start(StagedKernel(p, plan), StagedParamsOf(p, plan, g));
  }

  if (!plan.workspace) return;
  if (p.ragged.present()) return LaunchReduceGroups(p, plan, to, device, stream);
  LaunchReduceWorkspace(p, to, groups, ReduceKernelFitsBeside(p, plan, g, device), device, stream);
}

}  // namespace

void Launch(const Problem& problem, const Plan& plan, const Device& device, Workspace workspace, cudaStream_t stream) {
  if (problem.kind == Kind::kReduce) return LaunchReduce(problem, device, stream);
  if (problem.ragged.present() && (!OnMmaSync(plan.kernel) || problem.ragged.cut == (plan.swap ? Cut::kN : Cut::kM))) {
    Reject("groups must cut the columns or K of an mma kernel");
  }
  if (plan.kernel == Kernel::kScaledMma ? !problem.scaling[plan.swap ? kB : kA].present() : problem.is_scaled()) {
    Reject("a scaled operand must be the rows of the scaled_mma kernel, which takes no others");
  }
  if (plan.workspace_bytes > workspace.bytes) {
    Reject("the plan needs a workspace of ", plan.workspace_bytes, " bytes, got ", workspace.bytes);
  }
  if (plan.workspace && reinterpret_cast<uintptr_t>(workspace.data) % 16 != 0) {
    Reject("the workspace's address, ", workspace.data, ", is not a multiple of 16");
  }
  LaunchProduct(plan.swap ? Swapped(problem) : problem, plan, workspace.data, device, stream);
}

}  // namespace splitk
