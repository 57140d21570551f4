// Which loads each back end does as it reads a tile. Lowering asks before it emits a call, and the GPU's planner asks
// again.
#pragma once

#include <algorithm>
#include <vector>

#include "ffi/layout/problem.h"

namespace splitk {

// Whether the GPU's fused kernel reads an operand from blocks of these types, for sums of type `accumulator`. If either
// operand has a load, it reads both. The CPU reads whatever Describe accepts.
inline bool GpuReads(const std::vector<DType>& blocks, DType accumulator) {
  const DType type = blocks.front();
  const bool widens = accumulator == DType::kF64 ? type == DType::kF32 : BitsOf(type) == 16;
  return accumulator != DType::kI32 && (type == accumulator || widens) && blocks.size() <= kMaxGpuBlocks &&
         std::ranges::count(blocks, type) == std::ssize(blocks);
}

}  // namespace splitk
