#include "ffi/planner/ragged.h"

#include <algorithm>
#include <cmath>

#include "ffi/layout/geometry.h"
#include "ffi/layout/items.h"
#include "ffi/layout/reject.h"
#include "ffi/layout/tiles.h"

namespace splitk {
namespace {

constexpr int64_t kMaxGroups = 1 << 20;  // Every block reads all the sizes.

int64_t AtLeastOne(double count) { return static_cast<int64_t>(std::max(1.0, std::ceil(count))); }

// `items` for each batch entry, which have `length` of the cut axis each and share no operand.
StandIn Even(const Problem& problem, const Plan& plan, int64_t items, int64_t length) {
  StandIn even{problem, plan, 0};
  Problem& p = even.problem;
  (p.ragged.cut == Cut::kK ? p.k : p.n) = length;
  if (p.ragged.cut == Cut::kK) even.plan.slices = 1;
  p.entries = p.entries / p.ragged.held * items;
  p.batch = {.rank = 1, .size = {Divisor(std::min(p.entries, kMaxExtent))}, .stride = {{1}, {1}}};
  p.ragged = {};
  even.blocks = BlocksPerSlice(p, plan);
  p.ragged = problem.ragged;
  return even;
}

}  // namespace

void CheckRagged(const Problem& p) {
  const auto takes = [&](const Tile& tile) {
    return tile.ragged && tile.kernel == KernelOf(p) && tile.math == MathOf(p, tile.kernel);
  };
  if (std::ranges::none_of(kTiles, takes)) {
    Reject("the GPU has no ragged kernel for ", p.is_scaled() ? "scaled " : "", NameOf(p.type(kA)), " by ",
           NameOf(p.type(kB)));
  }
  if (p.ragged.count > kMaxGroups) Reject("there are ", p.ragged.count, " groups; the GPU takes at most ", kMaxGroups);
  if (p.ragged.cut != Cut::kK) return;
  if (p.options.reduction == Reduction::kCluster) Reject("the GPU has no reduction=\"cluster\" for groups along K");
  if (p.options.batch_invariant && p.options.slices > 1) {
    Reject("slices is ", p.options.slices, "; the GPU does not split a batch-invariant sum over a group along K");
  }
}

std::vector<StandIn> StandInsOf(const Problem& p, const Plan& plan) {
  const double count = std::max<int64_t>(p.ragged.count, 1), held = std::min(1.0, p.ragged.held / count);
  if (p.ragged.cut == Cut::kK) {
    // Every item is busy, or one group has everything.
    const Items items = ItemsOf(p, plan);
    const int64_t busy = p.ragged.held + std::llround(items.marks * held), k = std::max<int64_t>(p.k, 1);
    return {Even(p, plan, busy, AtLeastOne(k * held / busy)),
            Even(p, plan, items.marks + 1, CeilDiv(k, items.marks + 1))};
  }
  // The groups that have a column, if their popularity has a gamma distribution of this shape: even, and then skewed.
  std::vector<StandIn> stand_ins;
  for (double shape : {16.0, 1.0, 0.5}) {
    const double used = std::round(count * (1 - std::pow(1 + p.n / (count * shape), -shape)));
    stand_ins.push_back(Even(p, plan, AtLeastOne(used * held), CeilDiv(p.n, AtLeastOne(used))));
  }
  return stand_ins;
}

}  // namespace splitk
