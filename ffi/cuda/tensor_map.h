// Describes an operand to TMA.
#pragma once

#include "ffi/cuda/params.h"

namespace splitk {

// Fills `map` with three axes, (along a line, lines, batch), and a box that is `layout`'s lines for one unit of K.
BoxedOperand MapOperand(const Problem& problem, Role role, const StagedOperand& layout, int tile, int variant, CUtensorMap& map);

}  // namespace splitk
