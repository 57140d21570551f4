// A call whose right operand is several matrices, as q, k and v are. Each gives its own columns of `out`.
#pragma once

#include <vector>

#include "ffi/call/call.h"

namespace splitk {

// A problem for each matrix of a stacked call, and otherwise the call's own. Throws as Describe does.
std::vector<Problem> DescribeEach(const Call& call);

// The same problems, writing to a buffer like `out` that is at `to`.
void Redirect(std::vector<Problem>& problems, const Array& out, void* to);

}  // namespace splitk
