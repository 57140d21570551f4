#include "ffi/planner/planner.h"

#include <algorithm>
#include <cctype>

#include "ffi/layout/reject.h"
#include "ffi/planner/candidates.h"
#include "ffi/planner/cpu.h"

namespace splitk {
namespace {

struct NamedDevice {
  const char* name;
  Device device;
};

constexpr NamedDevice kDevices[] = {
    {"cpu", {}},
    {"H100", {true, 132, 227 * 1024, true, 3400}},
    {"H100 PCIe", {true, 114, 227 * 1024, true, 2000}},
    {"H200", {true, 132, 227 * 1024, true, 4800}},
    {"A100", {true, 108, 163 * 1024, false, 2000}},
    {"A10", {true, 72, 99 * 1024, false, 600}},
    {"L4", {true, 58, 99 * 1024, false, 300}},
    {"L40S", {true, 142, 99 * 1024, false, 900}},
    {"RTX 3090", {true, 82, 99 * 1024, false, 900}},
    {"RTX 4090", {true, 128, 99 * 1024, false, 1000}},
    {"B200", {true, 148, 227 * 1024, false, 7700}},
};

bool Faster(const Plan& x, const Plan& y) { return x.microseconds < y.microseconds; }

}  // namespace

Device DeviceNamed(const std::string& name) {
  const auto same_letter = [](unsigned char x, unsigned char y) { return std::tolower(x) == std::tolower(y); };
  std::string known;
  for (const NamedDevice& entry : kDevices) {
    const std::string candidate = entry.name;
    if (std::equal(name.begin(), name.end(), candidate.begin(), candidate.end(), same_letter)) return entry.device;
    known += (known.empty() ? "" : ", ") + candidate;
  }
  Reject("unknown device \"", name, "\"; the known names are ", known);
}

std::vector<Plan> Candidates(const Problem& problem, const Device& device, int64_t workspace_bytes) {
  if (!device.gpu) return CpuCandidates(problem, workspace_bytes);
  std::vector<Plan> plans = GpuCandidates(problem, device, workspace_bytes);
  std::stable_sort(plans.begin(), plans.end(), Faster);
  return plans;
}

Plan MakePlan(const Problem& problem, const Device& device, int64_t workspace_bytes) {
  if (!device.gpu) return CpuCandidates(problem, workspace_bytes).front();
  const std::vector<Plan> plans = GpuCandidates(problem, device, workspace_bytes);
  return *std::min_element(plans.begin(), plans.end(), Faster);
}

}  // namespace splitk
