// XLA calls a handler again whenever its buffers move, and planning costs far more than a launch.
#pragma once

#include <cstdint>

#include "ffi/layout/plan.h"

namespace splitk {

// MakePlan, remembered per thread. It is a pure function, so this changes no result.
Plan RememberedPlan(const Problem& problem, const Device& device, int64_t workspace_bytes);

}  // namespace splitk
