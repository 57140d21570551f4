// What the scaled kernel takes, and what it puts in a stage: A's codes, B, and the pieces of A's scales and zeros that
// those codes need. In these functions the scaled operand is kA.
#pragma once

#include <cstdint>

#include "ffi/layout/operands.h"

namespace splitk {

// A line of four-bit codes then fills the unit of bytes that the loader clears at the end of K.
constexpr int kLeastScaledStage = 128;

// A table's part of a stage. Like an unaligned operand it is copied in whole chunks, to lines whose pitch equals their
// stride modulo a chunk. An entry may be half a byte, so strides and pitches count bits.
struct StagedTable {
  static constexpr int kChunkBits = 128;

  int64_t row_stride = 0, k_stride = 0;  // Between blocks, in global memory.
  int row_pitch = 0, k_pitch = 0;        // The same in shared memory.
  int offset = 0, bytes = 0;             // An absent table has no bytes.
  // Every stage copies as much as any needs, unless the array ends first.
  int lines = 0, line_bits = 0, pitch = 0;
  int64_t stride = 0;
  DType dtype = DType::kF32;
  uint8_t log2_lanes = 0;  // That copy one line.
};

// Whether the tables' entries change within a fragment's 16 of K. Its 16 rows must then share them.
bool VariesAlongK(const Problem& problem);

// Rejects what the kernel does not take. That depends on shapes, strides and types alone.
void CheckScaled(const Problem& problem);

// The problem with A's codes as a plain operand of bytes. For four-bit codes, their contiguous axis is half as long.
Problem CodesAsBytes(Problem problem);

StagedOperand StagedCodes(const Problem& problem, const Plan& plan);

// For one stage or, in a kernel that streams its codes, for a whole slice. The offset is left at 0.
StagedTable StagedTableOf(const Problem& problem, const Plan& plan, const Matrix& table);

// In kScaledLoops, or -1. That stands for the general loop, which only scaled_mma has.
int ScaledLoopIndex(const Problem& problem, const Plan& plan, const StagedOperand& a, const StagedOperand& b);

}  // namespace splitk
