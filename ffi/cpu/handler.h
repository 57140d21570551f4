// The CPU's entry points.
#pragma once

#include <optional>

#include "ffi/call/xla_call.h"
#include "ffi/layout/plan.h"

namespace splitk::cpu {

XLA_FFI_Handler* HandlerOf(Target target);

// Runs a call on this thread, without XLA, with the planner's choice unless `plan` is given.
void RunDirectly(const Call& call, const std::optional<Plan>& plan, Workspace workspace);

}  // namespace splitk::cpu
