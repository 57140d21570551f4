// The problems of a stacked call as one launch. Their matrices lie on the kernel's rows, each in tiles of its own, so a
// block reads only one of them. It differs from a block of any other product in where it loads and where it stores.
//
// The tiles of a gated pair alternate, and each two are in one cluster, where both sums meet.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "ffi/layout/geometry.h"

namespace splitk {

constexpr int kStackRows = 64;  // Each matrix has a multiple of this, so no fragment lies across the end of one.

// The first problem, with the columns of all. Nothing unless there are several that differ only in those and in their
// epilogues.
std::optional<Problem> Joined(std::span<const Problem> parts, bool gated);

// Whether a plan of the joined problem, which is swapped as the plan says, can read the matrices where they are.
bool ReadsStack(const Problem& joined, const Plan& plan, const Geometry& geometry);

// The rows at which the later matrices start, once each is padded to whole tiles. INT32_MAX stands for none.
std::array<int, kMaxStack - 1> StartsOf(const Stack& stack, const Plan& plan);

}  // namespace splitk
