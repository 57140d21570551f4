// Plans for the CPU back end. They do not depend on the machine or its thread count, so the order of a sum does not.
#pragma once

#include <cstdint>
#include <vector>

#include "ffi/plan.h"

namespace splitk {

// A tile's sums and one block of each operand stay in a core's L2 cache up to this many rows and columns.
constexpr int kMaxCpuTile = 144;

// The planner always asks for the best instruction set that the machine has. Tests ask for the baseline too.
enum CpuVariant : int { kBestInstructions = 0, kBaselineInstructions = 1 };

// Every plan that honours the options and fits the workspace, best first. Throws std::invalid_argument if none does.
std::vector<Plan> CpuCandidates(const Problem& problem, int64_t workspace_bytes);

// Throws std::invalid_argument unless the back end can run this plan, which may come from anywhere.
void CheckCpuPlan(const Problem& problem, const Plan& plan, int64_t workspace_bytes);

}  // namespace splitk
