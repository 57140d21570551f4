// Plans for the CPU back end. They do not depend on the machine or its thread count, so the order of a sum does not.
#pragma once

#include <cstdint>
#include <vector>

#include "ffi/plan.h"

namespace splitk {

// The largest tile, which sizes each thread's scratch memory.
constexpr int kMaxCpuTile = 144;

// The kernels: what the lanes of a vector hold.
enum CpuVariant : int {
  kAcrossColumns = 0,  // Neighbouring outputs, each summed in K's order. Batch invariance needs this one.
  kAlongK = 1,         // Neighbouring terms of one output, for outputs too narrow to fill a vector.
};

// Every plan that honours the options and fits the workspace, best first. Throws std::invalid_argument if none does.
std::vector<Plan> CpuCandidates(const Problem& problem, int64_t workspace_bytes);

// Throws std::invalid_argument unless the back end can run this plan, which may come from anywhere.
void CheckCpuPlan(const Problem& problem, const Plan& plan, int64_t workspace_bytes);

}  // namespace splitk
