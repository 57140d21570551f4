// The arrays that the fused kernel puts in a stage: each operand's blocks, and its weights. Every one lies there as a
// whole operand of the mma kernel would.
#pragma once

#include <vector>

#include "ffi/layout/operands.h"

namespace splitk {

constexpr int kWeightsSlot = kMaxGpuBlocks;

struct Part {
  Role role;
  int slot;       // The block's index, or kWeightsSlot.
  int first_row;  // Of the operand.
  int tile;       // How many of the array's rows a stage holds.
  StagedOperand layout;
};

// `tiles` counts each operand's rows in one block. The offsets are left at 0.
std::vector<Part> PartsOf(const Problem& problem, const Plan& plan, const int (&tiles)[2]);

// The problem with this array as the whole of its operand kA.
Problem AsOperand(const Problem& problem, Role role, int slot);

}  // namespace splitk
