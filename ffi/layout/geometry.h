// The grid and the shared memory of a GPU plan. The planner checks and costs this, and the launch passes it on.
//
// A block's shared memory is
//   barriers | stage 0 | stage 1 | ... | buffers | reduction buffer
// Each stage holds `stage_k` of K for A's rows and then B's. The reduction buffer collects the block's sums, from its
// own warps and from the rest of its cluster. A large reduction buffer lies over the stages instead, at the price of
// one more barrier.
#pragma once

#include <cstdint>
#include <vector>

#include "ffi/layout/operands.h"
#include "ffi/layout/parts.h"
#include "ffi/layout/plan.h"
#include "ffi/layout/scaled.h"

namespace splitk {

constexpr int kBarrierBytes = 1024;
constexpr int kReservedBytes = 1024;  // What the driver takes for each block.
constexpr int kMaxStages = 12;

// How sums leave a block's registers. They need the reduction buffer unless the block has just one of each.
enum class Exit : uint8_t { kThroughShared, kToWorkspace, kToOutput };

struct Geometry {
  int64_t tiles_m = 0, tiles_n = 0;  // Of a batch entry, or of a ragged call's item.
  bool triangular = false;           // Tiles below the diagonal do not exist.
  bool share_diagonal = false;       // A tile on the diagonal reads B from A's part of the stage.
  int64_t blocks = 0;                // Per slice.
  int threads = 0;
  StagedOperand a, b;       // For the fused kernel, the widest of each operand's parts.
  std::vector<Part> parts;  // For the fused kernel.
  StagedTable tables[2];    // A's scales and zeros, with offsets in a stage or in the buffers.
  int stage_bytes = 0;
  int buffer_bytes = 0;      // For B, where the tile rewrites it, or for the tables of a whole slice.
  bool in_order = false;     // The first stages start one after another.
  bool interleaved = false;  // A lane's two rows of a fragment are 2g and 2g + 1, not g and g + 8.
  int common_index = -1;     // Of the operands' formats.
  Exit exit = Exit::kThroughShared;
  int sums_offset = 0, sums_bytes = 0;
  bool sums_overlaps = false;
  int shared_bytes = 0;
};

// In these functions the problem is already swapped as the plan says.

int64_t BlocksPerSlice(const Problem& problem, const Plan& plan);

// The blocks of a cluster whose sums meet in shared memory.
int ReducingBlocks(const Problem& problem, const Plan& plan);

// How many of the plan's blocks a multiprocessor has registers for.
int ResidentByRegisters(const Problem& problem, const Plan& plan);

// Whether a multiprocessor has room for a block of the reduce kernel while the plan's own blocks run.
bool ReduceKernelFitsBeside(const Problem& problem, const Plan& plan, const Geometry& geometry, const Device& device);

// How many clusters run at once with `resident` blocks on each multiprocessor.
int64_t ClusterCapacity(const Device& device, int cluster, int resident);

Geometry GeometryOf(const Problem& problem, const Plan& plan);

// Sets the number of stages to the most that fit in `shared_bytes` and that a slice can use, up to `most_stages`.
void FitStages(const Problem& problem, int shared_bytes, int most_stages, Plan& plan, Geometry& geometry);

int64_t WorkspaceBytes(const Problem& problem, const Plan& plan);

// Bytes of workspace for one set of sums of a dense problem.
int64_t WorkspaceBytesPerGroup(const Problem& problem);

}  // namespace splitk
