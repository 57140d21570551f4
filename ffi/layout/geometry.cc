#include "ffi/layout/geometry.h"

#include <algorithm>

#include "ffi/layout/items.h"
#include "ffi/layout/partition.h"
#include "ffi/layout/swizzle.h"
#include "ffi/layout/tiles.h"

namespace splitk {
namespace {

constexpr int kRegisters = 65536;
constexpr int kLargestSeparateSums = 36 * 1024;

bool Triangular(const Plan& plan) { return plan.mirror && plan.tile_rows == plan.tile_cols; }

int64_t TilesDown(const Problem& problem, const Plan& plan) {
  if (!problem.stack.present()) return CeilDiv(problem.m, plan.tile_rows);
  int64_t tiles = 0;
  for (int64_t rows : problem.stack.rows) tiles += CeilDiv(rows, plan.tile_rows);
  return tiles;
}

// Of one batch entry, or of one item.
int64_t TilesAcross(const Problem& problem, const Plan& plan) {
  return problem.ragged.cut == Cut::kN ? 1 : CeilDiv(problem.n, plan.tile_cols);
}

int WarpTiles(const Plan& plan) { return plan.tile_rows / plan.warp_rows * (plan.tile_cols / plan.warp_cols); }

int BlockRegisters(const Problem& problem, const Plan& plan) {
  const Tile tile = TileOf(problem, plan);
  const int warps = plan.kernel == Kernel::kWgmma ? plan.tile_rows / kFragmentRows
                    : StreamsCodes(plan.kernel)   ? WarpTiles(plan) * plan.k_warps
                                                  : kMathWarps;
  return tile.registers() * (kLoadWarps + warps) * 32;
}

// Whether a stage's copies start with an instruction or two.
bool AtOnce(const StagedOperand& o) { return o.copy == Copy::kTmaTensor || (o.copy == Copy::kTmaBulk && o.flat); }

// Whether each batch entry has data of its own. Groups along K do, though their axis has no stride.
bool Unshared(const Problem& problem, Role role) {
  const int64_t* strides = problem.batch.stride[role];
  return std::count(strides, strides + problem.batch.rank, 0) ==
         (problem.ragged.cut == Cut::kK && problem.ragged.held > 1);
}

StagedOperand Widest(const std::vector<Part>& parts, Role role) {
  return std::ranges::max(parts, {}, [&](const Part& part) { return part.role == role ? part.tile : 0; }).layout;
}

int LoopForLoads(const Problem& problem) {
  const DType type = problem.a.dtype;
  const bool one_type = type == problem.b.dtype && type == problem.type(kA) && type == problem.type(kB);
  if (!one_type || problem.loads[kB].weights.matrix.present) return -1;
  return type == problem.accumulator() ? kUsualLoads : type == DType::kBF16 ? kUsualBF16Loads : -1;
}

// Lays them one after another. With one tile on the diagonal, B's blocks are A's and take no room.
void PlaceParts(const Problem& problem, bool one_part, Geometry& g) {
  std::erase_if(g.parts, [&](const Part& part) { return one_part && part.role == kB && part.slot != kWeightsSlot; });
  g.stage_bytes = 0;
  for (Part& part : g.parts) {
    part.layout.offset = g.stage_bytes;
    g.stage_bytes += part.layout.bytes;
    part.layout.evict_first = g.tiles_m * g.tiles_n == 1 && Unshared(AsOperand(problem, part.role, part.slot), kA);
    g.in_order = g.in_order && AtOnce(part.layout);
  }
}

// In each stage after the operands, or in place of the buffers. The next stage stays aligned as the operands need it.
void PlaceTables(const Problem& problem, const Plan& plan, Geometry& g) {
  const Scaling& scaling = problem.scaling[kA];
  g.tables[0] = StagedTableOf(problem, plan, scaling.scales.matrix);
  g.tables[1] = StagedTableOf(problem, plan, scaling.zeros.matrix);
  for (StagedTable& table : g.tables) {
    int& used = StreamsCodes(plan.kernel) ? g.buffer_bytes : g.stage_bytes;
    table.offset = used;
    used += table.bytes;
  }
  g.stage_bytes = RoundUp(g.stage_bytes, g.a.swizzled || g.b.swizzled ? 8 * kSwizzledLine : kSwizzledLine);
}

void PlaceSums(const Plan& plan, Geometry& g) {
  const int ring_end = kBarrierBytes + plan.stages * g.stage_bytes + g.buffer_bytes;
  g.sums_overlaps = g.sums_bytes > kLargestSeparateSums;
  g.sums_offset = g.sums_overlaps ? kBarrierBytes : ring_end;
  g.shared_bytes = std::max(ring_end, g.sums_offset + g.sums_bytes);
}

}  // namespace

int64_t BlocksPerSlice(const Problem& problem, const Plan& plan) {
  const int64_t entries =
      problem.ragged.present() ? problem.entries / problem.ragged.held * ItemsOf(problem, plan).count : problem.entries;
  const int64_t tiles = entries * TileOrder::Count(RoundUp(TilesDown(problem, plan), 1 + plan.multicast),
                                                   TilesAcross(problem, plan), Triangular(plan));
  return plan.kernel == Kernel::kGemv ? CeilDiv(tiles, kGemvWarps) : tiles;
}

int ReducingBlocks(const Problem& problem, const Plan& plan) { return plan.cluster << problem.stack.gated; }

int ResidentByRegisters(const Problem& problem, const Plan& plan) { return kRegisters / BlockRegisters(problem, plan); }

bool ReduceKernelFitsBeside(const Problem& problem, const Plan& plan, const Geometry& g, const Device& device) {
  const int64_t resident =
      std::min<int64_t>(CeilDiv(g.blocks * plan.slices, device.multiprocessors), ResidentByRegisters(problem, plan));
  const int registers = kWorkspaceThreads * WorkspaceRegisters(SizeOf(problem.accumulator()));
  return device.hopper && resident * BlockRegisters(problem, plan) + registers <= kRegisters &&
         resident * (g.shared_bytes + kReservedBytes) + kWorkspaceSharedBytes <= device.shared_bytes;
}

// A cluster of more than two stays inside one group of multiprocessors, and cannot use a few of them at all. The groups
// differ from chip to chip, and asking the driver would make the bits differ too, so this is one H100's spread:
// 18, 18, 16, 16, 16, 16, 16 and 8 of 132.
int64_t ClusterCapacity(const Device& device, int cluster, int resident) {
  if (cluster <= 2) return int64_t{device.multiprocessors} * resident / cluster;
  int64_t clusters = 0;
  for (int group = 0, left = device.multiprocessors - 8; left > 0; ++group) {
    const int size = std::min(left, group < 2 ? 18 : 16);
    clusters += size >= cluster ? size * resident / cluster : 0;
    left -= size;
  }
  return clusters;
}

Geometry GeometryOf(const Problem& problem, const Plan& plan) {
  Geometry g;
  g.tiles_m = TilesDown(problem, plan);
  g.tiles_n = TilesAcross(problem, plan);
  g.triangular = Triangular(plan);
  g.blocks = BlocksPerSlice(problem, plan);
  if (plan.kernel == Kernel::kGemv) {
    g.a = InMemory(problem, kA);
    g.threads = kGemvWarps * 32;
    return g;
  }

  // With one tile on the diagonal, B is read from A's part of the stage.
  const bool one_part = plan.mirror && g.tiles_m * g.tiles_n == 1;
  const int a_rows = one_part ? std::max(plan.tile_rows, plan.tile_cols) : plan.tile_rows;
  if (plan.kernel == Kernel::kWgmma) {
    g.threads = kLoadThreads + plan.tile_rows / plan.warp_rows * 128;
    g.a = Boxed(problem, plan, kA, plan.tile_rows);
    g.b = Boxed(problem, plan, kB, plan.tile_cols);
    if (plan.multicast && !g.b.mn_major) g.b.box_lines /= 2;
    g.interleaved = g.a.element_bytes == 4 || (g.a.element_bytes == 1 && g.a.mn_major);
    if (TileOf(problem, plan).rewrites_b()) g.buffer_bytes = 2 * plan.tile_cols * plan.stage_k * sizeof(float);
  } else {
    const int parts = plan.kernel == Kernel::kFma ? 1
                      : TiledByWarp(plan.kernel)  ? WarpTiles(plan)
                                                  : plan.warp_rows / kFragmentRows;
    g.threads = kLoadThreads + parts * plan.k_warps * 32;
    if (plan.kernel == Kernel::kStagedWgmma) {
      const int planes = MathOf(problem, plan.kernel) == Math::kTf32x3 ? 2 : 1;
      g.buffer_bytes = 2 * plan.k_warps * planes * plan.warp_cols * kSwizzledLine;
    }
    if (plan.kernel == Kernel::kFusedMma) {
      g.parts = PartsOf(problem, plan, {a_rows, plan.tile_cols});
      g.a = Widest(g.parts, kA);
      g.b = Widest(g.parts, kB);
      g.common_index = LoopForLoads(problem);
    } else {
      g.a = ReadsCodes(plan.kernel) ? StagedCodes(problem, plan) : Staged(problem, plan, kA, a_rows);
      g.b = Staged(problem, plan, kB, plan.tile_cols);
    }
    g.interleaved = plan.kernel == Kernel::kFma || g.a.format.reading == Reading::kRowPairs ||
                    (g.a.format.reading == Reading::kMnMajorMatrices && g.a.element_bytes == 1);
    if (plan.kernel == Kernel::kMma) g.common_index = CommonIndex(TileOf(problem, plan), g.a.format, g.b.format);
    if (ReadsCodes(plan.kernel)) g.common_index = ScaledLoopIndex(problem, plan, g.a, g.b);
    if (one_part && parts == 1 && TileOf(problem, plan).reads_once()) g.common_index = kReadOnce;
  }
  if (g.a.swizzled || g.b.swizzled || g.buffer_bytes > 0) {
    // The pattern repeats every eight lines, and is tied to the address.
    for (StagedOperand* operand : {&g.a, &g.b}) operand->bytes = RoundUp(operand->bytes, 8 * kSwizzledLine);
  }
  g.b.offset = g.a.bytes;
  g.share_diagonal = g.triangular || (one_part && (plan.kernel != Kernel::kWgmma || a_rows == plan.tile_rows));
  if (one_part && g.share_diagonal) g.b.bytes = 0;
  g.stage_bytes = g.a.bytes + g.b.bytes;
  g.in_order = (plan.kernel != Kernel::kWgmma && AtOnce(g.a) && AtOnce(g.b));

  // The few blocks of a small square of tiles run in step, so their operands need not stay in L2 either.
  const bool in_step = !plan.mirror && std::min(g.tiles_m, g.tiles_n) > 1 && std::max(g.tiles_m, g.tiles_n) <= 3;
  g.a.evict_first = Unshared(problem, kA) && (in_step || (g.tiles_n == 1 && (!plan.mirror || one_part)));
  g.b.evict_first = Unshared(problem, kB) && (in_step || (g.tiles_m == 1 + plan.multicast && !plan.mirror));

  // A group of several items reads its weights again.
  if (problem.ragged.cut == Cut::kN && kPopularShares * EvenGroups(problem).n > plan.tile_cols) g.a.evict_first = false;

  if (!g.parts.empty()) PlaceParts(problem, one_part, g);
  if (ReadsCodes(plan.kernel)) PlaceTables(problem, plan, g);

  const int cluster = ReducingBlocks(problem, plan), sources = cluster * plan.k_warps;
  if (sources == 1 && plan.workspace) {
    g.exit = Exit::kToWorkspace;
  } else if (sources == 1 && plan.kernel == Kernel::kWgmma && !plan.mirror &&
             (problem.epilogue.plain || (TileOf(problem, plan).fuses_epilogue() && !problem.epilogue.c.present))) {
    g.exit = Exit::kToOutput;
  }
  // A group that is one chunk of K leaves through shared memory in any plan.
  if (g.exit == Exit::kThroughShared || problem.ragged.cut == Cut::kK) {
    const int fragments = CeilDiv(plan.tile_rows, kFragmentRows) * CeilDiv(plan.tile_cols, kFragmentCols);
    const int fragment_bytes = kFragmentRows * kFragmentCols * SizeOf(problem.accumulator());
    g.sums_bytes = CeilDiv(fragments, cluster) * sources * fragment_bytes;
  }
  PlaceSums(plan, g);
  return g;
}

void FitStages(const Problem& problem, int shared_bytes, int most_stages, Plan& plan, Geometry& g) {
  const int64_t slice_k = CeilDiv(CeilDiv(problem.k, kUnit), plan.slices) * kUnit;
  const int room = shared_bytes - kBarrierBytes - g.buffer_bytes - (g.sums_overlaps ? 0 : g.sums_bytes);
  const int64_t most = std::min<int64_t>({room / g.stage_bytes, CeilDiv(slice_k, plan.stage_k), most_stages});
  plan.stages = static_cast<int>(std::max<int64_t>(most, slice_k > plan.stage_k ? 2 : 1));
  PlaceSums(plan, g);
}

int64_t WorkspaceBytes(const Problem& problem, const Plan& plan) {
  if (!plan.workspace) return 0;
  const int groups = problem.ragged.cut == Cut::kK ? 1 : plan.slices / plan.cluster;
  return groups * WorkspaceBytesPerGroup(problem.ragged.present() ? SlotsOf(problem, plan) : problem);
}

int64_t WorkspaceBytesPerGroup(const Problem& problem) {
  return problem.entries * RoundUp(problem.m, kFragmentRows) * RoundUp(problem.n, kFragmentCols) *
         SizeOf(problem.accumulator());
}

}  // namespace splitk
