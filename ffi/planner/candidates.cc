// A plan is three choices, made in turn: the block's tile, the split of K, and the ring.
#include "ffi/planner/candidates.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <tuple>
#include <utility>

#include "ffi/layout/geometry.h"
#include "ffi/layout/items.h"
#include "ffi/layout/loads.h"
#include "ffi/layout/partition.h"
#include "ffi/layout/reject.h"
#include "ffi/layout/stack.h"
#include "ffi/layout/tiles.h"
#include "ffi/planner/cost.h"
#include "ffi/planner/ragged.h"

namespace splitk {
namespace {

constexpr int64_t kMaxGrid = 0x7fffffff;
constexpr double kHopeless = 1.5;  // No other ring would bring a plan back from this far behind.
constexpr int64_t kMaxGemvK = kMaxRunUnits * kUnit;

// Deep stages have less overhead, and shallow ones overlap better at the start and the end. wgmma's have one depth, so
// their number varies instead: a short ring keeps blocks in step. Those of tf32 are large, and released early.
struct RingChoice {
  int parts_of_memory, parts_of_slice;  // A stage is at most one of so many.
  int wgmma_stages, tf32_stages;
};
constexpr RingChoice kRingChoices[] = {{3, 2, kMaxStages, 8}, {5, 2, 8, 5}, {10, 4, 5, 3}};

// Whether `count` parts of `size` cover an axis with no part that a smaller tile could do without.
bool Snug(int64_t extent, int size, int count) {
  return CeilDiv(CeilDiv(extent, CeilDiv(extent, size * count)), size) == count;
}

class Lister {
 public:
  Lister(const Problem& problem, bool swap, const Device& device, int64_t workspace_bytes, std::vector<Plan>& plans)
      : p_(swap ? Swapped(problem) : problem),
        options_(problem.options),
        device_(device),
        units_(std::max<int64_t>(1, CeilDiv(p_.k, kUnit))),
        workspace_bytes_(workspace_bytes),
        plans_(plans) {
    base_.swap = swap;
    base_.tma = device.hopper;
    base_.mirror = p_.symmetric;
    base_.swizzle = options_.swizzle == Swizzle::kAuto ? Swizzle::kIdentity : options_.swizzle;
  }

  void ListTiles() {
    const bool plain = KernelOf(p_) == Kernel::kMma, boxes = device_.hopper && Mappable(p_, kA) && Mappable(p_, kB);
    if (plain && SizeOf(p_.b.dtype) == 1 && SizeOf(p_.a.dtype) != 1) return;
    const bool wgmma = plain && boxes && p_.ragged.cut != Cut::kK && WgmmaTakes(p_.a.dtype, p_.b.dtype, MnMajor(p_.b));
    const bool streams = boxes && !p_.has_loads() && BitsOf(p_.a.dtype) <= 8 && !MnMajor(p_.b) && p_.k % kUnit == 0;
    for (const Tile& tile : kTiles) {
      if (tile.math != MathOf(p_, tile.kernel) || tile.ragged != p_.ragged.present()) continue;
      if (tile.kernel == Kernel::kWgmma && wgmma) ListWgmma(tile);
      if (tile.kernel == Kernel::kTmaMma && streams) ListTmaMma(tile);
      if (tile.kernel == Kernel::kScaledWgmma && streams) ListScaledWgmma(tile);
      if (p_.stack.present()) continue;
      if (tile.kernel == KernelOf(p_)) ListMma(tile);
      if (tile.kernel == Kernel::kStagedWgmma && plain && device_.hopper) ListStagedWgmma(tile);
    }
    if (!plain || p_.ragged.present() || p_.stack.present()) return;
    // These two add in an order of their own.
    if (options_.batch_invariant || p_.a.dtype != p_.b.dtype || SizeOf(p_.a.dtype) == 1) return;
    if (!base_.swap) ListFma();
    ListGemv();
  }

 private:
  Plan Tiled(Kernel kernel, int warp_rows, int warp_cols, int warps_m, int warps_n) const {
    Plan plan = base_;
    plan.kernel = kernel;
    plan.warp_rows = warp_rows;
    plan.warp_cols = warp_cols;
    plan.tile_rows = warp_rows * warps_m;
    plan.tile_cols = warp_cols * warps_n;
    return plan;
  }

  bool SuitsColumns(int cols, int warps) const {
    if (p_.ragged.cut != Cut::kN) return Snug(p_.n, cols, warps);
    return warps == 1 || (std::has_single_bit<unsigned>(warps) &&
                          warps / 2 * cols < std::min(p_.n, kPopularShares * EvenGroups(p_).n));
  }

  // Many small tiles would read the operands too many times.
  bool Rereads(const Plan& plan) const {
    if (p_.ragged.cut == Cut::kN) return false;
    const auto times = [](int64_t extent, int tile) {
      return static_cast<double>(std::min<int64_t>(extent, 128)) / tile;
    };
    return times(p_.n, plan.tile_cols) * p_.m + times(p_.m, plan.tile_rows) * p_.n > 4.5 * (p_.m + p_.n);
  }

  // Columns cost wgmma little, so its tile holds a popular group whole if any does.
  int RaggedWgmmaColumns() const {
    const int64_t popular = std::min(p_.n, kPopularShares * EvenGroups(p_).n);
    return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(popular, 16, 64)));
  }

  void ListWgmma(const Tile& tile) {
    if (tile.math == Math::kSplitBF16 && options_.batch_invariant) return;  // No other tile rounds as it does.
    if (tile.ragged ? tile.cols != RaggedWgmmaColumns() : tile.cols > kFragmentCols && tile.cols / 2 >= p_.n) return;
    for (int warpgroups = 1; warpgroups <= (p_.m > tile.rows ? 2 : 1); ++warpgroups) {
      Plan plan = Tiled(Kernel::kWgmma, tile.rows, tile.cols, warpgroups, 1);
      const bool too_few_threads = tile.math == Math::kTf32 && tile.cols > 64 * warpgroups;  // To rewrite B.
      if (Rereads(plan) || too_few_threads) continue;
      ListSplits(plan);
      plan.multicast = tile.multicasts() && device_.largest_cluster > 1 && p_.m > plan.tile_rows && !plan.mirror;
      if (plan.multicast) ListSplits(plan);
    }
  }

  void ListStagedWgmma(const Tile& tile) {
    if (tile.math == Math::kTf32x3 && options_.batch_invariant) return;  // It adds in an order of its own.
    const auto even = [](int64_t extent, int most) { return RoundUp(CeilDiv(extent, CeilDiv(extent, most)), 16); };
    Plan plan = Tiled(tile.kernel, tile.rows, tile.cols, 1, 1);
    plan.tile_cols = even(p_.n, tile.cols);
    plan.tile_rows = plan.mirror ? plan.tile_cols : even(p_.m, tile.rows);
    plan.k_warps = options_.batch_invariant ? 1 : kMathWarps * kFragmentRows / tile.rows;
    const auto smaller_holds = [&](const Tile& other) {
      return other.kernel == tile.kernel && other.math == tile.math &&
             other.rows * other.cols < tile.rows * tile.cols && other.rows >= plan.tile_rows &&
             other.cols >= plan.tile_cols;
    };
    if (!Rereads(plan) && std::ranges::none_of(kTiles, smaller_holds)) ListSplits(plan);
  }

  void ListMma(const Tile& tile) {
    for (int warps_m = 1; warps_m <= kMathWarps; ++warps_m) {
      for (int warps_n = 1; warps_m * warps_n <= kMathWarps; ++warps_n) {
        if (!Snug(p_.m, tile.rows, warps_m) || !SuitsColumns(tile.cols, warps_n)) continue;
        Plan plan = Tiled(tile.kernel, tile.rows, tile.cols, warps_m, warps_n);
        plan.k_warps = options_.batch_invariant ? 1 : kMathWarps / (warps_m * warps_n);
        if (Rereads(plan)) continue;
        const size_t listed = plans_.size();
        ListSplits(plan);
        // A stage holds a turn of every warp. With large tables of scales that may not fit, and ragged tiles are too
        // few to have a smaller one.
        while ((p_.is_scaled() || tile.ragged) && plans_.size() == listed && (plan.k_warps /= 2) > 0) ListSplits(plan);
        // One warp for each scheduler may be enough, and then no sums have to meet in shared memory.
        if (plan.k_warps == 2 && warps_m * warps_n == 4) {
          plan.k_warps = 1;
          ListSplits(plan);
        }
      }
    }
  }

  // Half of the warps leave room for a second block.
  void ListTmaMma(const Tile& tile) {
    for (int warps_m = 1; warps_m * tile.rows <= kMaxBox; ++warps_m) {
      for (int warps_n = 1; warps_n <= (tile.cols > kFragmentCols ? 2 : 1); ++warps_n) {
        if (!Snug(p_.m, tile.rows, warps_m) || !SuitsColumns(tile.cols, warps_n)) continue;
        Plan plan = Tiled(tile.kernel, tile.rows, tile.cols, warps_m, warps_n);
        if (!tile.ragged && (p_.n > plan.tile_cols || tile.cols / 2 >= std::max<int64_t>(p_.n, kFragmentCols)))
          continue;
        int before = 0;
        for (int most = kMathWarps; most <= (tile.ragged ? kMathWarps : kTmaMathWarps); most *= 2) {
          plan.k_warps = std::bit_floor<unsigned>(most / (warps_m * warps_n));
          plan.k_warps = std::min(plan.k_warps, options_.batch_invariant ? 1 : kMathWarps);
          if (std::exchange(before, plan.k_warps) != plan.k_warps) ListSplits(plan);
        }
      }
    }
  }

  // The second warpgroup lies along M, N or K.
  void ListScaledWgmma(const Tile& tile) {
    for (const auto [along_m, along_n, along_k] : {std::array{1, 1, 1}, {2, 1, 1}, {1, 2, 1}, {1, 1, 2}}) {
      if (!Snug(p_.m, 4 * tile.rows, along_m) || !Snug(p_.n, tile.cols, along_n)) continue;
      if (along_k > 1 && options_.batch_invariant) continue;
      Plan plan = Tiled(tile.kernel, tile.rows, tile.cols, 4 * along_m, along_n);
      plan.k_warps = along_k;
      if (!Rereads(plan)) ListSplits(plan);
    }
  }

  void ListFma() {
    if (p_.m > 128 || p_.n > 128) return;
    Plan plan = Tiled(Kernel::kFma, kFmaTile, kFmaTile, CeilDiv(p_.m, kFmaTile), CeilDiv(p_.n, kFmaTile));
    plan.k_warps = kMathWarps;
    if (FmaThreads(plan.tile_rows) * FmaThreads(plan.tile_cols) <= 32) ListSplits(plan);
  }

  void ListGemv() {
    const bool forced = options_.slices > 1 || options_.reduction == Reduction::kWorkspace;
    if (p_.n != 1 || p_.k > kMaxGemvK || p_.symmetric || forced || p_.b.col_stride != 1) return;
    const int width = 16 / SizeOf(p_.a.dtype);
    const bool mn_major = MnMajor(p_.a);
    if (!Aligned(p_, kA) || (mn_major ? p_.m % width != 0 : p_.k % width != 0 || !Aligned(p_, kB))) return;
    if (options_.reduction == Reduction::kCluster && !device_.hopper) return;
    for (int lanes = 1; lanes <= (mn_major ? 32 : 1) && lanes / 2 * width < p_.m; lanes *= 2) {
      const Plan plan = Tiled(Kernel::kGemv, width, 1, lanes, 1);
      first_ring_ = plans_.size();
      Keep(plan, GeometryOf(p_, plan));
    }
  }

  void ListSplits(const Plan& plan) {
    const size_t first = plans_.size();
    const auto split = [&](int64_t cluster, int64_t groups, bool workspace) {
      const auto same = [&](const Plan& other) {
        return other.cluster == cluster && other.slices == cluster * groups && other.workspace == workspace;
      };
      if (Legal(plan, cluster, groups, workspace) && std::none_of(plans_.begin() + first, plans_.end(), same)) {
        ListRings(plan, cluster, groups, workspace);
      }
    };
    if (p_.ragged.cut == Cut::kK) return ListChunks(plan, [&](int64_t slices) { split(1, slices, slices > 1); });
    if (p_.kind == Kind::kPartials) return split(1, options_.slices, false);
    if (options_.slices > 0 || options_.batch_invariant) {
      const int slices = options_.slices > 0 ? options_.slices : InvariantRuns(p_.k);
      split(slices, 1, false);
      split(1, slices, true);
      if (options_.slices == 0) split(1, 1, options_.reduction == Reduction::kWorkspace);
      return;
    }

    const int64_t blocks = BusyBlocks(plan), chip = device_.multiprocessors;
    split(1, 1, options_.reduction == Reduction::kWorkspace);
    for (int slices : {2, 3, 4, 5, 6, 7, 8, 16}) {
      // A few waves of blocks, where one would leave much of the chip idle.
      if (blocks * slices > (blocks * 3 > chip ? 5 : 2) * chip || slices > units_) break;
      if (blocks * slices * 4 < chip && slices * 2 <= std::min<int64_t>(units_, kMaxCluster)) continue;
      split(slices, 1, false);
      if (blocks * 3 > chip) split(1, slices, true);
    }
    for (int cluster : {1, 2, 4, 8}) {
      const int64_t usable = ClusterCapacity(device_, cluster, 1) * cluster;
      for (int64_t fill : {usable / 2, usable * 3 / 4, usable, 2 * usable}) {
        if (cluster > 1 && fill == usable * 3 / 4) continue;
        const int64_t groups =
            std::min({fill / (blocks * cluster), units_ / cluster, workspace_bytes_ / Bytes(plan, 1)});
        if (groups > 1) split(cluster, groups, true);
      }
    }
  }

  // For groups along K: lengths of a chunk with which all the items, or one group's alone, make some waves of blocks.
  template <class Split>
  void ListChunks(const Plan& plan, Split split) const {
    if (options_.slices > 0) return split(options_.slices);
    split(1);
    if (options_.batch_invariant) return;
    const int64_t held = p_.ragged.held, tiles = BlocksPerSlice(p_, plan) / held;
    for (int quarters : {1, 2, 4, 8, 12, 16, 24, 32}) {
      const int64_t items = device_.multiprocessors * quarters / 4 / tiles;
      for (int64_t slices : {items - held + 1, items}) {
        slices = std::min(slices, units_);
        while (slices > 1 && Bytes(plan, slices) > workspace_bytes_) slices = slices * 7 / 8;
        if (slices > 1) split(slices);
      }
    }
  }

  // In each slice.
  int64_t BusyBlocks(const Plan& plan) const {
    return p_.ragged.present() ? StandInsOf(p_, plan).front().blocks : BlocksPerSlice(p_, plan);
  }

  // Of the workspace, for so many slices without clusters.
  int64_t Bytes(Plan plan, int64_t slices) const {
    plan.workspace = true, plan.cluster = 1, plan.slices = static_cast<int>(slices);
    return WorkspaceBytes(p_, plan);
  }

  bool Legal(const Plan& plan, int64_t cluster, int64_t groups, bool workspace) const {
    if (cluster > 1 && (plan.kernel == Kernel::kFma || plan.multicast)) return false;
    if (cluster << p_.stack.gated > std::max(device_.largest_cluster, 1) || (workspace && p_.stack.present()))
      return false;
    if (cluster * groups > kMaxSlices || (workspace && Bytes(plan, groups) > workspace_bytes_)) return false;
    if (p_.ragged.cut == Cut::kK) return true;
    if (options_.reduction == Reduction::kCluster) return device_.hopper && !workspace;
    return options_.reduction != Reduction::kWorkspace || (workspace && cluster == 1);
  }

  int RunsOf(const Plan& plan) const {
    if (plan.kernel == Kernel::kFma) return 1;
    if (options_.batch_invariant) {
      return options_.slices > 0 ? RunsPerSlice(p_.k, plan.slices, kMaxRunUnits) : InvariantRuns(p_.k) / plan.slices;
    }
    // Shorter runs are more accurate, and free where the total has registers. A tf32 chain has twice the links, which
    // shows most on the diagonal of a Gram matrix.
    const Tile tile = TileOf(p_, plan);
    int units = tile.total_in_registers() ? kMaxRunUnits / 2 : kMaxRunUnits;
    if (tile.math == Math::kTf32 && (tile.total_in_registers() || plan.mirror)) units /= 2;
    return RunsPerSlice(p_.k, plan.slices, units * plan.k_warps);
  }

  void ListRings(Plan plan, int cluster, int groups, bool workspace) {
    plan.cluster = cluster;
    plan.slices = cluster * groups;
    plan.workspace = workspace;
    plan.workspace_bytes = WorkspaceBytes(p_, plan);
    plan.runs = RunsOf(plan);
    first_ring_ = plans_.size();
    const int64_t blocks = BlocksPerSlice(p_, plan) * (p_.ragged.cut == Cut::kK ? 1 : plan.slices);
    const int together = ReducingBlocks(p_, plan);
    for (int share = 1; share <= std::max(ResidentByRegisters(p_, plan), 2); share *= 2) {
      // A part of the shared memory lets blocks share a multiprocessor, and keeps slow consumers in step.
      const bool crowded = blocks > ClusterCapacity(device_, together, share / 2) * together;
      if (share > (plan.kernel == Kernel::kWgmma ? 1 : 2) && !crowded) break;
      const int shared_bytes = (device_.shared_bytes + kReservedBytes) / share - kReservedBytes;
      if (!ListStages(plan, shared_bytes, blocks <= device_.multiprocessors)) return;
    }
  }

  // Returns whether other rings are worth trying. Each block may be `alone` on its multiprocessor.
  bool ListStages(Plan plan, int shared_bytes, bool alone) {
    const bool wgmma = plan.kernel == Kernel::kWgmma, tf32 = TileOf(p_, plan).math == Math::kTf32;
    for (const RingChoice& choice : kRingChoices) {
      const int depth = StageDepth(plan, shared_bytes / choice.parts_of_memory, choice.parts_of_slice);
      if (std::exchange(plan.stage_k, depth) == depth && !wgmma) continue;
      const int wgmma_stages = tf32 ? choice.tf32_stages : choice.wgmma_stages;
      Geometry geometry = GeometryOf(p_, plan);
      // More requests for codes only delay the start of the widening, and with two stages a lone block waits for each.
      const int most = wgmma ? wgmma_stages : StreamsCodes(plan.kernel) ? kLoadWarps : kMaxStages;
      FitStages(p_, shared_bytes, most, plan, geometry);
      if (plan.kernel == Kernel::kTmaMma && alone && plan.stages == 2 && p_.k > 2 * depth * plan.slices) continue;
      if (geometry.shared_bytes > shared_bytes || !Keep(plan, geometry)) continue;
      if (plans_.back().microseconds > kHopeless * fastest_) return false;
    }
    return true;
  }

  // A stage is a whole number of the warps' turns along K, and if possible at most `most_bytes` and one of `parts` of a
  // slice.
  int StageDepth(const Plan& plan, int most_bytes, int parts) const {
    if (plan.kernel == Kernel::kWgmma) return TileOf(p_, plan).step_k();
    const double a_size = BytesPerElement(p_, kA), a_bytes = std::min<int64_t>(p_.m, plan.tile_rows) * a_size;
    const int64_t b_bytes = std::min<int64_t>(p_.n, plan.tile_cols) * SizeOf(p_.b.dtype);
    const int64_t slice_k = CeilDiv(units_, plan.slices) * kUnit;
    int depth = plan.kernel == Kernel::kFma ? kUnit : TileOf(p_, plan).step_k() * plan.k_warps;
    if (ReadsCodes(plan.kernel)) depth = std::max(depth, kLeastScaledStage);
    if (StreamsCodes(plan.kernel) && !MnMajor(p_.a)) depth = std::max(depth, kSwizzledLine * 8 / BitsOf(p_.a.dtype));
    const auto padded = [&](const Matrix& matrix, double bytes, double of_tile) {
      return MnMajor(matrix) || p_.has_loads() ? bytes : of_tile;
    };
    const bool one_part = plan.mirror && p_.m <= plan.tile_rows && p_.n <= plan.tile_cols;
    const double bytes = padded(p_.a, a_bytes, plan.tile_rows * a_size) +
                         (one_part ? 0 : padded(p_.b, b_bytes, plan.tile_cols * SizeOf(p_.b.dtype)));
    while (2 * depth * bytes <= most_bytes && 2 * depth <= slice_k / parts) depth *= 2;
    return depth;
  }

  bool Keep(Plan plan, const Geometry& geometry) {
    const auto same = [&](const Plan& o) {
      return std::tie(o.slices, o.cluster, o.workspace, o.stage_k, o.stages) ==
             std::tie(plan.slices, plan.cluster, plan.workspace, plan.stage_k, plan.stages);
    };
    if (p_.stack.present() && !ReadsStack(p_, plan, geometry)) return false;
    if (StreamsCodes(plan.kernel) && geometry.common_index < 0) return false;
    if (geometry.blocks > kMaxGrid || std::any_of(plans_.begin() + first_ring_, plans_.end(), same)) return false;
    plan.microseconds = Microseconds(p_, device_, plan, geometry);
    fastest_ = std::min(fastest_, plan.microseconds);
    plans_.push_back(plan);
    return true;
  }

  const Problem p_;
  const Options& options_;
  const Device& device_;
  const int64_t units_, workspace_bytes_;
  std::vector<Plan>& plans_;
  Plan base_;
  size_t first_ring_ = 0;  // The first plan with the current tile and split.
  double fastest_ = INFINITY;
};

void CheckLoads(const Problem& problem) {
  if (problem.options.batch_invariant) Reject("the GPU has no batch-invariant kernel for an operand with a load");
  for (Role role : {kA, kB}) {
    std::vector<DType> types;
    for (const LoadPart& block : problem.loads[role].blocks) types.push_back(block.matrix.dtype);
    if (types.empty()) types.push_back(problem.type(role));
    if (GpuReads(types, problem.accumulator())) continue;
    Reject("where an operand has a load, the GPU takes at most ", kMaxGpuBlocks,
           " blocks of one floating type, with at least half the width of the sums, but ", role == kA ? "a" : "b",
           " has ", types.size(), ", and the first is ", NameOf(types.front()));
  }
}

[[noreturn]] void Explain(const Problem& problem, const Device& device, int64_t workspace_bytes) {
  const Options& options = problem.options;
  if (options.reduction == Reduction::kCluster && !device.hopper) {
    Reject("reduction=\"cluster\" needs a Hopper GPU (H100 or H200); use \"auto\" or \"workspace\"");
  }
  if (options.reduction == Reduction::kCluster && options.slices > device.largest_cluster) {
    Reject("slices is ", options.slices, ", and a cluster on this GPU holds at most ", device.largest_cluster);
  }
  if (problem.ragged.present() && (options.slices > 1 || options.reduction == Reduction::kWorkspace)) {
    Reject("the forced options need a larger workspace than ", workspace_bytes, " bytes");
  }
  const int64_t needed = std::max(options.slices, 1) * WorkspaceBytesPerGroup(problem);
  if (problem.kind == Kind::kGemm && needed > workspace_bytes) {
    Reject("the forced options need a workspace of ", needed, " bytes, got ", workspace_bytes);
  }
  Reject("no kernel fits a GPU with ", device.shared_bytes, " bytes of shared memory per block");
}

}  // namespace

std::vector<Plan> GpuCandidates(const Problem& problem, const Device& device, int64_t workspace_bytes) {
  if (device.multiprocessors < 1) Reject("a GPU has at least one multiprocessor, got ", device.multiprocessors);
  if (problem.ragged.present()) CheckRagged(problem);
  if (problem.has_loads()) CheckLoads(problem);
  std::vector<Plan> plans;
  const auto list = [&](bool swap) { Lister(problem, swap, device, workspace_bytes, plans).ListTiles(); };
  if (problem.is_scaled()) {
    const bool swap = problem.scaling[kB].present();
    CheckScaled(swap ? Swapped(problem) : problem);
    list(swap);
  } else if (problem.stack.present()) {
    list(true);
  } else if (problem.ragged.present() && problem.ragged.cut != Cut::kK) {
    list(problem.ragged.cut == Cut::kM);
  } else {
    list(false);
    const bool swap_changes_nothing =
        problem.m == problem.n && problem.a.dtype == problem.b.dtype && MnMajor(problem.a) == MnMajor(problem.b);
    if (problem.has_loads() || !(problem.symmetric || swap_changes_nothing)) list(true);
  }
  if (plans.empty() && problem.stack.present()) plans.emplace_back().apart = true;
  if (plans.empty()) Explain(problem, device, workspace_bytes);
  return plans;
}

}  // namespace splitk
