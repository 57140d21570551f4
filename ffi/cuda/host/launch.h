// Turns a plan into kernel launches. Nothing here allocates or synchronises, so it can be recorded in a CUDA graph.
#pragma once

#include <cuda_runtime.h>

#include <span>

#include "ffi/layout/plan.h"

namespace splitk {

// Runs a problem that is not empty on the current device. A kReduce ignores the plan. `parts` are the problems
// that it stands for, if it is a joined stack.
void Launch(const Problem& problem, const Plan& plan, const Device& device, Workspace workspace, cudaStream_t stream,
            std::span<const Problem> parts = {});

}  // namespace splitk
