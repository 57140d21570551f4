#include "ffi/cpu/planner.h"

#include <algorithm>
#include <cmath>

#include "ffi/partition.h"
#include "ffi/reject.h"
#include "ffi/swizzle.h"

namespace splitk {
namespace {

// Enough tasks to keep a large machine busy, if each still has enough work to pay for waking a thread.
constexpr int64_t kWantedTasks = 64;
constexpr double kLeastTaskWork = 1 << 20;

int64_t SliceBytes(const Problem& p) { return p.entries * p.m * p.n * SizeOf(p.accumulator()); }

// Equal tiles, so that the last one is not a sliver.
int TileSize(int64_t extent) {
  const int64_t tiles = CeilDiv(extent, kMaxCpuTile);
  return static_cast<int>(tiles == 1 ? extent : RoundUp(CeilDiv(extent, tiles), 16));
}

Plan Tiled(const Problem& p, bool swap) {
  Plan plan;
  plan.swap = swap;
  plan.mirror = p.symmetric;
  plan.tile_rows = TileSize(swap ? p.n : p.m);
  plan.tile_cols = TileSize(swap ? p.m : p.n);
  plan.swizzle = p.options.swizzle == Swizzle::kAuto ? Swizzle::kIdentity : p.options.swizzle;
  return plan;
}

// Roughly, per step along K, with N across 32-byte vectors. It only has to tell which way round is quicker.
double Cycles(const Problem& p) {
  const double rows = TileSize(p.m), cols = TileSize(p.n);
  const double vectors = CeilDiv(TileSize(p.n), 32 / SizeOf(p.accumulator()));
  // Two multiply-adds start in a cycle, but each waits four cycles for the last one on its accumulator.
  const double arithmetic = std::max(rows * vectors / 2, 4 * std::ceil(vectors / 2));
  const double transposition = p.b.row_stride > 1 ? cols : 0;
  return (arithmetic + transposition) * (p.m / rows) * (p.n / cols);
}

int64_t WantedSlices(const Problem& p, const Plan& plan) {
  const int64_t rows = CeilDiv(plan.swap ? p.n : p.m, plan.tile_rows);
  const int64_t cols = CeilDiv(plan.swap ? p.m : p.n, plan.tile_cols);
  const int64_t tiles = p.entries * TileOrder::Count(rows, cols, plan.mirror);
  // Loading an element costs about as much as 16 multiply-adds.
  const double work = (plan.tile_rows * plan.tile_cols + 16.0 * (plan.tile_rows + plan.tile_cols)) * p.k;
  // A slice of fewer than 16 units would spend too much of its time on storing and adding its sums.
  const int64_t most = std::min(static_cast<int64_t>(work / kLeastTaskWork), p.k / (16 * kUnit));
  return std::max<int64_t>(1, std::min(CeilDiv(kWantedTasks, tiles), most));
}

// Adds the plan with each way to cut K, best first.
void AddSliced(const Problem& p, Plan plan, int64_t workspace_bytes, std::vector<Plan>& plans) {
  const auto add = [&](int64_t slices, int runs) {
    plan.slices = static_cast<int>(slices);
    plan.runs = runs;
    plan.workspace = p.kind == Kind::kGemm && (slices > 1 || p.options.reduction == Reduction::kWorkspace);
    if (slices > kMaxSlices || (plan.workspace && slices > workspace_bytes / SliceBytes(p))) return;
    plan.workspace_bytes = plan.workspace ? slices * SliceBytes(p) : 0;
    plans.push_back(plan);
  };
  const auto add_bounded = [&](int64_t slices) {
    add(slices, RunsPerSlice(p.k, static_cast<int>(slices), kMaxRunUnits));
  };
  if (p.options.slices > 0) return add_bounded(p.options.slices);

  const int64_t wanted = WantedSlices(p, plan);
  if (p.options.batch_invariant) {
    const int runs = InvariantRuns(p.k);
    if (wanted > 1 && runs > 1) add(runs, 1);
    add(1, runs);
    if (wanted == 1 && runs > 1) add(runs, 1);
    return;
  }
  const int64_t slices = std::min(wanted, workspace_bytes / SliceBytes(p));
  if (slices > 1) add_bounded(slices);
  add_bounded(1);
}

}  // namespace

std::vector<Plan> CpuCandidates(const Problem& p, int64_t workspace_bytes) {
  if (p.options.reduction == Reduction::kCluster) {
    Reject("reduction=\"cluster\" needs a Hopper GPU; on a CPU use \"auto\" or \"workspace\"");
  }
  std::vector<Plan> plans;
  const bool swap = Cycles(Swapped(p)) < Cycles(p);
  AddSliced(p, Tiled(p, swap), workspace_bytes, plans);
  AddSliced(p, Tiled(p, !swap), workspace_bytes, plans);
  if (plans.empty()) {
    Reject("the forced options need a workspace of ", std::max(p.options.slices, 1), " x ", SliceBytes(p),
           " bytes, but it has ", workspace_bytes);
  }
  return plans;
}

void CheckCpuPlan(const Problem& p, const Plan& plan, int64_t workspace_bytes) {
  const auto check_range = [](const char* name, int64_t value, int64_t least, int64_t most) {
    if (value < least || value > most) Reject("the plan's ", name, " is ", value, ", not ", least, " to ", most);
  };
  if (plan.kernel != Kernel::kCpu) Reject("the CPU cannot run the ", NameOf(plan.kernel), " kernel");
  check_range("variant", plan.variant, kBestInstructions, kBaselineInstructions);
  check_range("tile_rows", plan.tile_rows, 1, kMaxCpuTile);
  check_range("tile_cols", plan.tile_cols, 1, kMaxCpuTile);
  check_range("slices", plan.slices, 1, kMaxSlices);
  check_range("runs", plan.runs, 1, CeilDiv(kMaxExtent, kUnit));
  check_range("cluster", plan.cluster, 1, 1);
  const int64_t rows = CeilDiv(plan.swap ? p.n : p.m, plan.tile_rows);
  const int64_t cols = CeilDiv(plan.swap ? p.m : p.n, plan.tile_cols);
  check_range("number of tiles", p.entries * rows * cols, 0, kMaxExtent);
  if (plan.mirror && !(p.symmetric && plan.tile_rows == plan.tile_cols)) {
    Reject("a mirrored plan needs a symmetric call and square tiles");
  }
  if (p.kind == Kind::kPartials) {
    check_range("slices", plan.slices, p.options.slices, p.options.slices);
    if (plan.workspace) Reject("partials has no workspace");
  } else if (!plan.workspace) {
    if (plan.slices > 1) Reject("a plan of ", plan.slices, " slices needs the workspace");
  } else if (plan.slices > workspace_bytes / SliceBytes(p)) {
    Reject("the plan needs a workspace of ", plan.slices, " x ", SliceBytes(p), " bytes, but it has ", workspace_bytes);
  }
}

}  // namespace splitk
