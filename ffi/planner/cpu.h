// Plans for the CPU back end. They do not depend on the machine or its thread count, so the order of a sum does not.
#pragma once

#include <cstdint>
#include <vector>

#include "ffi/layout/plan.h"

namespace splitk {

// Every plan that honours the options and fits the workspace, best first. Throws std::invalid_argument if none does.
std::vector<Plan> CpuCandidates(const Problem& problem, int64_t workspace_bytes);

}  // namespace splitk
