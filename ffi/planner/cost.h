// The cost model: what a plan should take, from how many bytes and instructions it moves through each part of the chip.
#pragma once

#include <array>

#include "ffi/layout/geometry.h"
#include "ffi/layout/plan.h"
#include "ffi/planner/correction.h"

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

struct Estimate {
  double microseconds;  // By the formulas alone.
  Features features;

  double Corrected() const { return microseconds * Correction(features); }
};

// The problem is already swapped as the plan says.
Estimate EstimateOf(const Problem& problem, const Device& device, const Plan& plan, const Geometry& geometry,
                    const Costs& costs);

}  // namespace splitk
