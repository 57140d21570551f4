#include "ffi/planner/cpu.h"

#include <algorithm>
#include <cmath>

#include "ffi/layout/partition.h"
#include "ffi/layout/reject.h"
#include "ffi/layout/swizzle.h"

namespace splitk {
namespace {

// Enough tasks to keep a large machine busy, if each still has enough work to pay for waking a thread.
constexpr int64_t kWantedTasks = 64;
constexpr double kLeastTaskWork = 1 << 20;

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
    if (slices > kMaxSlices || (plan.workspace && slices > workspace_bytes / p.sum_bytes())) return;
    plan.workspace_bytes = plan.workspace ? slices * p.sum_bytes() : 0;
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
  const int64_t slices = std::min(wanted, workspace_bytes / p.sum_bytes());
  if (slices > 1) add_bounded(slices);
  add_bounded(1);
}

}  // namespace

std::vector<Plan> CpuCandidates(const Problem& p, int64_t workspace_bytes) {
  if (p.ragged.present()) return CpuCandidates(EvenGroups(p), workspace_bytes);
  if (p.options.reduction == Reduction::kCluster) {
    Reject("reduction=\"cluster\" needs a Hopper GPU; on a CPU use \"auto\" or \"workspace\"");
  }
  std::vector<Plan> plans;
  const bool swap = Cycles(Swapped(p)) < Cycles(p);
  AddSliced(p, Tiled(p, swap), workspace_bytes, plans);
  AddSliced(p, Tiled(p, !swap), workspace_bytes, plans);
  if (plans.empty()) {
    Reject("the forced options need a workspace of ", std::max(p.options.slices, 1), " x ", p.sum_bytes(),
           " bytes, but it has ", workspace_bytes);
  }
  return plans;
}

}  // namespace splitk
