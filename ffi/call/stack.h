// A call of several products with one left operand, as q, k and v are. Each has an epilogue and a result of its own. In
// a gated pair, the second result is then multiplied by the first.
#pragma once

#include <vector>

#include "ffi/call/call.h"

namespace splitk {

// The call itself, and then its later ones.
std::vector<const Call*> ProductsOf(const Call& call);

// A problem for each of those. Throws as Describe does.
std::vector<Problem> DescribeEach(const Call& call);

// What to run one after another, where no kernel takes them together.
std::vector<Problem> InTurn(std::vector<Problem> problems, bool gated);

}  // namespace splitk
