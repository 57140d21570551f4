// Describes an operand to TMA.
#pragma once

#include "ffi/cuda/params.h"

namespace splitk {

// Fills `map` with three axes, (along a line, lines, batch), and a box of `layout.box_lines` lines as wide as the pitch.
// For wgmma the lines are swizzled, and an operand's boxes follow each other along its rows; otherwise along K.
Boxes MapOperand(const Problem& problem, Role role, const StagedOperand& layout, bool wgmma, int variant, CUtensorMap& map, BatchSteps& steps);

}  // namespace splitk
