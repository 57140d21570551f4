// Chooses how a problem runs, for both back ends.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ffi/layout/plan.h"

namespace splitk {

// A described device such as "H100" or "cpu", or JAX's device_kind for one. Throws std::invalid_argument, listing the
// known names, for any other.
Device DeviceNamed(const std::string& name);

// Every plan that honours the problem's options and needs at most `workspace_bytes`. The problem is a kGemm or a
// kPartials and is not empty. Throws std::invalid_argument with the reason if there is none.
std::vector<Plan> Candidates(const Problem& problem, const Device& device, int64_t workspace_bytes);

// The candidate with the least estimated time. A pure function of its arguments.
Plan MakePlan(const Problem& problem, const Device& device, int64_t workspace_bytes);

// The plan of a joined stack, which says `apart` if its parts are faster in turn. `choose` stands for MakePlan.
Plan PlanOfStack(const Problem& joined, std::span<const Problem> parts,
                 const std::function<Plan(const Problem&)>& choose);

}  // namespace splitk
