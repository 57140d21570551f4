// A call on the CPU, as stages of independent tasks. Who runs which task, and when, never changes a bit.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "ffi/layout/plan.h"

namespace splitk::cpu {

struct Stage {
  int64_t tasks;
  std::function<void(int64_t task)> run;
};

// Each stage must finish before the next starts. There are none for an empty result, and two with a workspace.
// An empty result and a kReduce ignore the plan. Throws std::invalid_argument if the plan cannot run.
std::vector<Stage> MakeStages(const Problem& problem, const Plan& plan, void* workspace, int64_t workspace_bytes);

}  // namespace splitk::cpu
