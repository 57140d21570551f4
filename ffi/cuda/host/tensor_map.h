// Describes an operand to TMA.
#pragma once

#include "ffi/cuda/params.h"

namespace splitk {

// Fills `map` with the axes (along a line, lines, batch), and a box of `layout.box_lines` lines as wide as the pitch.
// Without `whole_lines` there is one more axis, second, for a line's segments: where
// a box is wider than a segment TMA pads it with zeros, and reads nothing.
BatchSteps MapOperand(const Problem& problem, Role role, const StagedOperand& layout, bool whole_lines,
                      CUtensorMap& map);

}  // namespace splitk
