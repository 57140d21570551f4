// The cost model: how long a plan takes, from what it asks of each part of the chip.
#pragma once

#include <array>

#include "ffi/layout/geometry.h"

namespace splitk {

enum Cost {
#define SPLITK_COST(name, value) name,
#include "ffi/planner/costs.inc"
#undef SPLITK_COST
  kCostCount
};

using Costs = std::array<double, kCostCount>;

constexpr Costs kFittedCosts = {
#define SPLITK_COST(name, value) value,
#include "ffi/planner/costs.inc"
#undef SPLITK_COST
};

// What an element of operand kA or kB takes in memory, with its share of the scales and zeros.
double BytesPerElement(const Problem& problem, Role role);

// The problem is already swapped as the plan says.
double Microseconds(const Problem& problem, const Device& device, const Plan& plan, const Geometry& geometry,
                    const Costs& costs = kFittedCosts);

}  // namespace splitk
