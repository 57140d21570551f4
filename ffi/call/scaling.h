// The part of Describe that checks a scaled operand.
#pragma once

#include "ffi/call/axes.h"

namespace splitk {

// Of operand kA or kB. It is not present if the call gives that operand no scales.
Scaling ScalingOf(const Call& call, const Axes& axes, Role role);

// Once the pair of types is known to have a kernel.
void CheckScalingTypes(const Problem& problem, Role role);

}  // namespace splitk
