// The CUDA runtime, with errors as exceptions.
#pragma once

#include <cuda_runtime.h>

#include "ffi/plan.h"

namespace splitk {

// Throws std::runtime_error with CUDA's message.
void Check(cudaError_t status, const char* doing);

// Throws if the GPU is too old, or if this build has no code for it.
Device DescribeDevice(int ordinal);
Device CurrentDevice();

}  // namespace splitk
