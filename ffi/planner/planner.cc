#include "ffi/cpu/planner.h"

#include "ffi/plan.h"
#include "ffi/reject.h"

namespace splitk {

Device DeviceNamed(const std::string& name) {
  if (name != "cpu") Reject("unknown device \"", name, "\"; the known names are cpu");
  return Device{};
}

std::vector<Plan> Candidates(const Problem& problem, const Device& device, int64_t workspace_bytes) {
  if (device.gpu) Reject("there is no planner for GPUs");
  return CpuCandidates(problem, workspace_bytes);
}

Plan MakePlan(const Problem& problem, const Device& device, int64_t workspace_bytes) {
  return Candidates(problem, device, workspace_bytes).front();
}

}  // namespace splitk
