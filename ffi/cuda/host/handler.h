// The GPU's entry points.
#pragma once

#include <cuda_runtime.h>

#include <optional>

#include "ffi/call/xla_call.h"
#include "ffi/layout/plan.h"

namespace splitk {

XLA_FFI_Handler* CudaHandlerOf(Target target);

// How often XLA has called a handler. The replay of a CUDA graph calls none.
int64_t HandledCalls();

// Checks a call and puts it on a stream of the current device, with the planner's choice unless `plan` is given.
void Enqueue(const Call& call, const std::optional<Plan>& plan, Workspace workspace, cudaStream_t stream);

}  // namespace splitk
