// Lists the ways to run a problem on a GPU.
#pragma once

#include <cstdint>
#include <vector>

#include "ffi/layout/plan.h"

namespace splitk {

// Every legal plan worth a look, with its estimated time. Throws std::invalid_argument if there is none.
std::vector<Plan> GpuCandidates(const Problem& problem, const Device& device, int64_t workspace_bytes);

}  // namespace splitk
