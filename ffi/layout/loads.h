// Which work on an operand each back end does as it loads a tile. Lowering asks before it emits a call, and the
// handlers ask again before they run one.
#pragma once

#include <cstdint>

#include "ffi/layout/problem.h"
#include "ffi/layout/reject.h"

namespace splitk {

// kComplex asks nothing of a kernel: a complex array arrives as a real one with twice the rows.
enum class LoadStep : uint8_t { kBlocks, kShift, kWeights, kConvert, kComplex };

constexpr const char* NameOf(LoadStep step) {
  constexpr const char* kNames[] = {"blocks", "shift", "weights", "convert", "complex"};
  return kNames[static_cast<int>(step)];
}

// Whether a back end takes in this step, for an operand that is multiplied as `type`.
constexpr bool TakesIn(bool gpu, [[maybe_unused]] LoadStep step, DType type) {
  if (SizeOf(type) == 1 || type == DType::kI32) return false;
  return !gpu;
}

// Throws std::invalid_argument if the problem has a step that the back end does not take in.
inline void CheckLoads(const Problem& p, bool gpu) {
  for (Role role : {kA, kB}) {
    const OperandLoad& load = p.loads[role];
    const auto check = [&](LoadStep step, bool present) {
      if (!present || TakesIn(gpu, step, load.type)) return;
      Reject("the ", gpu ? "GPU" : "CPU", "'s kernels do not implement the load \"", NameOf(step), "\" for ",
             role == kA ? "a" : "b", " in ", NameOf(load.type));
    };
    check(LoadStep::kBlocks, load.blocks.size() > 1);
    check(LoadStep::kShift, load.shift.matrix.present);
    check(LoadStep::kWeights, load.weights.matrix.present);
    for (const LoadPart& block : load.blocks) check(LoadStep::kConvert, block.matrix.dtype != load.type);
  }
}

}  // namespace splitk
