// Stands in for ffi/cuda/host/runtime.cc and ffi/planner/memo.cc, and for the kernels that are not emulated.
#include <string_view>

#include "ffi/cuda/host/runtime.h"
#include "ffi/cuda/kernels.h"
#include "ffi/layout/reject.h"
#include "ffi/planner/memo.h"
#include "ffi/planner/planner.h"
#include "tests/emulator/machine/machine.h"

namespace splitk {

void Check(cudaError_t, const char*) {}

Device CurrentDevice() { return DeviceNamed(emulator::kHopper ? "H100" : "A100"); }

void AllowSharedBytes(const void* kernel, int bytes) {
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

// So that a block has just the shared memory that it needs, and the bounds are tight.
bool HoldsClusters(const void*, const cudaLaunchConfig_t&, int) { return false; }

Plan RememberedPlan(const Problem& problem, const Device& device, int64_t workspace_bytes) {
  for (const Plan& plan : Candidates(problem, device, workspace_bytes)) {
    if (std::string_view(NameOf(plan.kernel)).find("wgmma") == std::string_view::npos) return plan;
  }
  Reject("every plan needs wgmma, which is not emulated");
}

const void* WgmmaKernel(const Tile&) { Reject("wgmma is not emulated"); }
const void* StagedWgmmaKernel(const Tile&) { Reject("wgmma is not emulated"); }
const void* ScaledWgmmaKernel(const Tile&) { Reject("wgmma is not emulated"); }

}  // namespace splitk
