#include "ffi/layout/parts.h"

#include <algorithm>

namespace splitk {

std::vector<Part> PartsOf(const Problem& problem, const Plan& plan, const int (&tiles)[2]) {
  std::vector<Part> parts;
  for (Role role : {kA, kB}) {
    const auto add = [&](int slot, int first_row) {
      const Problem own = AsOperand(problem, role, slot);
      const int tile = static_cast<int>(std::min<int64_t>(own.m, tiles[role]));
      Plan copying = plan;
      copying.tma = plan.tma && (slot != kWeightsSlot || own.a.col_stride == 1);  // Weights have no tensor map.
      parts.push_back({role, slot, first_row, tile, Staged(own, copying, kA, tile, first_row % tiles[role] == 0)});
      return first_row + static_cast<int>(own.m);
    };
    const OperandLoad& load = problem.loads[role];
    int row = 0, slot = 0;
    do row = add(slot, row);
    while (++slot < std::ssize(load.blocks));
    if (load.weights.matrix.present) add(kWeightsSlot, 0);
  }
  return parts;
}

Problem AsOperand(const Problem& problem, Role role, int slot) {
  Problem own = role == kA ? problem : Swapped(problem);
  if (const OperandLoad& load = problem.loads[role]; load.present()) {
    const LoadPart& part = slot == kWeightsSlot ? load.weights : load.blocks[slot];
    own.a = part.matrix;
    own.m = slot == kWeightsSlot ? 1 : part.rows;
    std::ranges::copy(part.batch_stride, own.batch.stride[kA]);
  }
  // A vector is MN-major too, with lines of one element, and so moves as one flat range.
  if (own.m == 1) own.a.row_stride = 1, own.a.col_stride = std::max<int64_t>(own.a.col_stride, 1);
  return own;
}

}  // namespace splitk
