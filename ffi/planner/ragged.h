// What the GPU's planner assumes of a ragged call, whose sizes it never sees. The problem is already swapped as the
// plan says.
#pragma once

#include <cstdint>
#include <vector>

#include "ffi/layout/plan.h"

namespace splitk {

// Rejects what the kernels do not take. That depends on types and options alone.
void CheckRagged(const Problem& problem);

// A problem with an entry for each busy item of some routing, all of one size, and the plan that its blocks follow.
struct StandIn {
  Problem problem;
  Plan plan;
  int64_t blocks;  // Per slice.
};

// Routings from even to skewed. A plan should be good on all of them.
std::vector<StandIn> StandInsOf(const Problem& problem, const Plan& plan);

}  // namespace splitk
