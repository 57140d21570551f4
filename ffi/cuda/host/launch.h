// Turns a plan into kernel launches. Nothing here allocates or synchronises, so it can be recorded in a CUDA graph.
#pragma once

#include <cuda_runtime.h>

#include "ffi/layout/plan.h"

namespace splitk {

// Runs a problem that is not empty on the current device. A kReduce ignores the plan.
void Launch(const Problem& problem, const Plan& plan, const Device& device, Workspace workspace, cudaStream_t stream);

}  // namespace splitk
