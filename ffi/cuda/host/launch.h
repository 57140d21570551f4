// Turns a plan into kernel launches. Nothing here allocates or synchronises, so it can be recorded in a CUDA graph.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "ffi/layout/plan.h"

namespace splitk {

struct Workspace {
  void* data = nullptr;
  int64_t bytes = 0;
};

// Runs any problem on the current device, with the planner's choice unless `plan` is given.
void Launch(const Problem& problem, const Plan* plan, Workspace workspace, cudaStream_t stream);

}  // namespace splitk
