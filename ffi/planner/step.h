// Counts the work of one turn of each kernel's main loop. Nothing here is fitted: a new kernel adds its own count.
#pragma once

#include "ffi/layout/geometry.h"

namespace splitk {

// Of all of a block's computing warps, for `depth` of K.
struct Step {
  double depth = 0;
  double wavefronts = 0;     // Passes over the banks of shared memory.
  double instructions = 0;   // Of the busiest of the four schedulers.
  double mma_syncs = 0;      // Of the busiest tensor core, in units of 16 x 8 x 32 bytes.
  double tensor_cycles = 0;  // Of wgmma and of f64, which run at the datasheet's rates.
  double turns = 1;          // Latencies that nothing in this block hides.
  double barriers = 0;
};

// The problem is already swapped as the plan says.
Step StepOf(const Problem& problem, const Plan& plan, const Geometry& geometry);

}  // namespace splitk
