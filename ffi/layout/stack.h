// The problems of a stacked call as one launch. Their matrices lie on the kernel's rows, each in whole tiles, so a
// block reads only one of them, and differs from a block of any other product only in where its loading warps look.
#pragma once

#include <optional>
#include <span>

#include "ffi/layout/geometry.h"

namespace splitk {

constexpr int kMaxStack = 4;
constexpr int kStackRows = 64;  // The least tile of the wgmma kernel.

// The first problem, with the columns of all. Nothing unless there are several that differ only in those.
std::optional<Problem> Joined(std::span<const Problem> parts);

// Whether a plan of the joined problem, which is swapped as the plan says, can read the matrices where they are.
bool ReadsStack(const Problem& joined, const Plan& plan, const Geometry& geometry);

}  // namespace splitk
