// Fills in what each kernel is launched with, all but the schedule. Problems are already swapped as the plan says.
#pragma once

#include <span>

#include "ffi/cuda/params.h"

namespace splitk {

Destination DestinationOf(const Problem& p);
GroupParams GroupParamsOf(const Problem& p, const Plan& plan, int threads);
StagedParams StagedParamsOf(const Problem& p, const Plan& plan, const Geometry& g);
FusedParams FusedParamsOf(const Problem& p, const Plan& plan, const Geometry& g);

// `parts` are the problems of a joined stack, as they were given, and otherwise empty. `bytes` is CodesAsBytes(p).
WgmmaParams WgmmaParamsOf(const Problem& p, std::span<const Problem> parts, const Plan& plan, const Geometry& g);
ScaledParams ScaledParamsOf(const Problem& p, const Problem& bytes, std::span<const Problem> parts, const Plan& plan,
                            const Geometry& g);

}  // namespace splitk
