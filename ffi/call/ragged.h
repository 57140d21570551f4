// The part of Describe that checks a ragged call's groups.
#pragma once

#include "ffi/call/axes.h"

namespace splitk {

// Of `a`, `b` and `out`, the one that lacks the cut axis has the axis of groups. kRoles if the call is not ragged.
Role HolderOf(const Call& call);

Ragged RaggedOf(const Call& call, const Axes& axes);

}  // namespace splitk
