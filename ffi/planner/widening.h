// Counts the work of making a scaled operand's elements, from the instructions of cuda/mma/scaled.cu.
#pragma once

#include "ffi/planner/step.h"

namespace splitk {

// Of one warp's rows, for 16 of K. The problem is already swapped as the plan says.
Step WideningOf(const Problem& problem, const Plan& plan, const Geometry& geometry);

}  // namespace splitk
