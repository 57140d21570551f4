// The CUDA runtime, with errors as exceptions.
#pragma once

#include <cuda_runtime.h>

#include "ffi/layout/plan.h"

namespace splitk {

// Throws std::runtime_error with CUDA's message.
void Check(cudaError_t status, const char* doing);

// Throws if the GPU is too old, or if this build has no code for it.
Device DescribeDevice(int ordinal);
Device CurrentDevice();

// On the current GPU. Only a thread's first call for a kernel reaches the driver, so `bytes` must never change.
void AllowSharedBytes(const void* kernel, int bytes);

// Whether the current GPU holds all of a launch's clusters at once. The launch must leave room for only one block on
// each multiprocessor, so that the answer depends on the cluster's size alone. It differs between chips of one model.
bool HoldsClusters(const void* kernel, const cudaLaunchConfig_t& launch, int cluster_blocks);

}  // namespace splitk
