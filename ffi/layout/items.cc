#include "ffi/layout/items.h"

#include <algorithm>

#include "ffi/layout/operands.h"
#include "ffi/layout/partition.h"

namespace splitk {

Items ItemsOf(const Problem& p, const Plan& plan) {
  Items items;
  if (p.ragged.cut == Cut::kK) {
    items.length = static_cast<int>(CeilDiv(std::max<int64_t>(CeilDiv(p.k, kUnit), 1), plan.slices) * kUnit);
    items.marks = std::max<int64_t>(p.k - 1, 0) / items.length;
    items.count = items.marks + p.ragged.held;
    items.slots = items.marks + std::min(items.marks, p.ragged.held);
  } else {
    // At worst, every group's last item has one column.
    items.length = plan.tile_cols;
    items.count = items.slots = (p.n + (items.length - 1) * std::min(p.ragged.count + 1, p.n)) / items.length;
  }
  return items;
}

Problem SlotsOf(const Problem& problem, const Plan& plan) {
  Problem slots = problem;
  slots.entries = problem.entries / problem.ragged.held * ItemsOf(problem, plan).slots;
  if (problem.ragged.cut != Cut::kK) slots.n = plan.tile_cols;
  slots.ragged = {};
  return slots;
}

bool CutsLines(const Problem& p, Role role) {
  return p.ragged.cut == (!MnMajor(role == kA ? p.a : p.b) ? Cut::kK : role == kA ? Cut::kM : Cut::kN);
}

}  // namespace splitk
