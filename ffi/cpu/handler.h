// The CPU's entry points.
#pragma once

#include <optional>

#include "ffi/call/call.h"
#include "ffi/layout/plan.h"
#include "xla/ffi/api/c_api.h"

namespace splitk::cpu {

XLA_FFI_Handler* HandlerOf(Kind kind);

// Runs a call on this thread, without XLA, with the planner's choice unless `plan` is given.
void RunDirectly(const Call& call, const std::optional<Plan>& plan, Workspace workspace);

}  // namespace splitk::cpu
