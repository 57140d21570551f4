// Describes an operand to TMA.
#pragma once

#include "ffi/cuda/params.h"

namespace splitk {

// Fills `map` with three axes, (along a line, lines, batch), and a box of `layout.box_lines` lines as wide as the pitch.
BoxedOperand MapOperand(const Problem& problem, Role role, const StagedOperand& layout, bool swizzled, CUtensorMap& map);

}  // namespace splitk
