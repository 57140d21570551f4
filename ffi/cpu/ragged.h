// A ragged call on the CPU. Its sizes can be read here, so each group becomes a dense problem with a plan of its own.
#pragma once

#include <functional>
#include <vector>

#include "ffi/cpu/stages.h"

namespace splitk::cpu {

using Planner = std::function<Plan(const Problem& dense, int64_t workspace_bytes)>;

// The groups' stages, side by side. They take what they need of the workspace in turn.
std::vector<Stage> MakeRaggedStages(const Problem& problem, const Planner& planner, Workspace workspace);

}  // namespace splitk::cpu
