// How a ragged call is dealt to a GPU's blocks. Only the blocks see the sizes, so the grid is a bound on the number of
// items. A block takes one item and one tile of the axes that are not cut. In these functions the problem is already
// swapped as the plan says, so the groups cut the kernel's columns or K.
//
// Columns. An item is a tile's width of one group's columns, and starts wherever the group does. The columns after the
// last group count as one more. A group that the arrays do not hold has items too, which write zeros. K is cut as in a
// dense product, and each item has a slot in the workspace for each of its sums.
//
// K. An item is a chunk of one group, which is cut evenly into as few as keep them within `length`. The plan's slices
// set that length, and are no axis of the grid. Each multiple of `length` inside K is a mark. A group has at least as
// many marks inside it as it has chunks after its first, so those go to the marks' items, and the first to an item of
// the group's own. Only a group of several chunks goes through the workspace.
#pragma once

#include <cstdint>

#include "ffi/layout/plan.h"

namespace splitk {

// Plans allow for a popular group that has this many even shares of the columns.
constexpr int kPopularShares = 4;

// For each entry of the batch axes beside the groups.
struct Items {
  int length = 0;
  int64_t count = 0, marks = 0, slots = 0;
};

Items ItemsOf(const Problem& problem, const Plan& plan);

// A dense problem whose workspace is laid out as the plan's is, with an entry for each slot.
Problem SlotsOf(const Problem& problem, const Plan& plan);

// Whether a group may start anywhere along the contiguous axis of operand kA or kB.
bool CutsLines(const Problem& problem, Role role);

}  // namespace splitk
