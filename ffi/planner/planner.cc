#include "ffi/planner/planner.h"

#include <algorithm>
#include <cctype>
#include <cstring>

#include "ffi/layout/partition.h"
#include "ffi/layout/reject.h"
#include "ffi/planner/candidates.h"
#include "ffi/planner/cost.h"
#include "ffi/planner/cpu.h"

namespace splitk {
namespace {

struct NamedDevice {
  const char* name;
  Device device;
};

constexpr NamedDevice kDevices[] = {
    {"cpu", {}},
    {"H100", {true, 132, 227 * 1024, true, 3400, kMaxCluster}},
    {"H100 PCIe", {true, 114, 227 * 1024, true, 2000, kMaxCluster}},
    {"H100 NVL", {true, 132, 227 * 1024, true, 3900, kMaxCluster}},
    {"H200", {true, 132, 227 * 1024, true, 4800, kMaxCluster}},
    {"A100", {true, 108, 163 * 1024, false, 2000}},
    {"GH200", {true, 132, 227 * 1024, true, 4000, kMaxCluster}},
    {"A10", {true, 72, 99 * 1024, false, 600}},
    {"L4", {true, 58, 99 * 1024, false, 300}},
    {"L40S", {true, 142, 99 * 1024, false, 900}},
    {"RTX 3090", {true, 82, 99 * 1024, false, 900}},
    {"RTX 4090", {true, 128, 99 * 1024, false, 1000}},
    {"B200", {true, 148, 227 * 1024, false, 7700}},
};

// In lower case, with a space before and after each.
std::string Words(const std::string& name) {
  std::string words = " ";
  for (unsigned char letter : name) words += std::isalnum(letter) ? std::tolower(letter) : ' ';
  return words + ' ';
}

bool Faster(const Plan& x, const Plan& y) { return x.microseconds < y.microseconds; }

}  // namespace

// The longest known name among the words: "NVIDIA H100 PCIe" is not an "H100", nor "NVIDIA A100-SXM4-80GB" an "A10".
Device DeviceNamed(const std::string& name) {
  const NamedDevice* best = nullptr;
  std::string known;
  for (const NamedDevice& entry : kDevices) {
    const bool longer = !best || std::strlen(entry.name) > std::strlen(best->name);
    if (longer && Words(name).find(Words(entry.name)) != std::string::npos) best = &entry;
    known += (known.empty() ? "" : ", ") + std::string(entry.name);
  }
  if (!best) Reject("unknown device \"", name, "\"; the known names are ", known);
  return best->device;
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

Plan PlanOfStack(const Problem& joined, std::span<const Problem> parts,
                 const std::function<Plan(const Problem&)>& choose) {
  Plan together = choose(joined);
  double in_turn = joined.stack.gated ? kFittedCosts[kLaunch] : 0;
  for (const Problem& part : parts) in_turn += choose(part).microseconds;
  together.apart |= in_turn < together.microseconds;
  return together;
}

}  // namespace splitk
