// The grid and the shared memory of a GPU plan. The planner checks and costs this, and the launch passes it on.
//
// A block's shared memory is
//   barriers | stage 0 | stage 1 | ... | inbox
// Each stage holds `stage_k` of K for A's rows and then B's. The inbox collects the block's sums, from its own warps
// and from the rest of its cluster. A large inbox lies over the stages instead, at the price of one more barrier.
#pragma once

#include <cstdint>

#include "ffi/plan.h"
#include "ffi/planner/formats.h"

namespace splitk {

constexpr int kBarrierBytes = 1024;
constexpr int kReservedBytes = 1024;  // What the driver takes for each block.
constexpr int kMaxStages = 12;
constexpr int kSwizzledLine = 128;
constexpr int kMaxBox = 256;  // Elements along each axis of a TMA box.

enum class Copy : uint8_t {
  kChunks,  // 16 bytes per thread, on any GPU.
  kBulk,    // A line per instruction.
  kBoxes,   // Many lines per instruction, through a tensor map.
};

// How sums leave a block's registers. They need the inbox unless the block has just one of each.
enum class Exit : uint8_t { kThroughInbox, kToWorkspace, kToOutput };

// One operand's part of a stage: a set of lines, each contiguous in global memory too.
//
// For the staged kernels `pitch` equals `line_stride` modulo 16, and the first line starts at its global address
// modulo 16 or 32. So whole aligned 16-byte chunks can be copied, whatever the operand's alignment.
struct StagedOperand {
  int64_t line_stride = 0;  // Bytes between lines in global memory.
  int pitch = 0;            // Bytes between lines in shared memory.
  int offset = 0, bytes = 0;
  int line_bytes = 0;
  int box_lines = 0;
  Format format;
  uint8_t element_bytes = 0;
  uint8_t conflicts = 1;  // Shared-memory cycles that one fragment load takes, over the least possible.
  Copy copy = Copy::kChunks;
  uint8_t log2_packing = 0;  // A box's elements are this much larger than the operand's, so that it can be wider.
  bool swizzled = false;     // Instead of padded.
  bool segmented = false;    // The map cuts the operand's lines into the boxes' own, so that no padding is read.
  bool k_outer = false;      // A line is one k of every row. Otherwise it is one row.
  bool aligned = false;      // Every line starts on a multiple of 16 bytes.
  bool flat = false;         // The lines adjoin, here and in global memory, and move as one.
  bool evict_first = false;  // No block will want the same data later.

  // Where the first line starts in the operand's part. It is the same in every stage.
  SPLITK_INLINE uint32_t Shift(const char* address) const {
    return aligned ? 0 : reinterpret_cast<uintptr_t>(address) & (element_bytes > 1 ? 31 : 15);
  }

  // What one box brings, and how far it lies from the next.
  SPLITK_INLINE int box_bytes() const { return box_lines * pitch; }
  SPLITK_INLINE int box_step() const { return ((box_lines + 7) & ~7) * pitch; }
};

struct Geometry {
  int64_t tiles_m = 0, tiles_n = 0;
  bool triangular = false;      // Tiles below the diagonal do not exist.
  bool share_diagonal = false;  // A tile on the diagonal reads B from A's part of the stage.
  int64_t blocks = 0;           // Per slice.
  int threads = 0;
  StagedOperand a, b;
  int stage_bytes = 0;
  bool in_order = false;     // The first stages start one after another.
  bool interleaved = false;  // A lane's two rows of a fragment are 2g and 2g + 1, not g and g + 8.
  int common_index = -1;     // Of the operands' formats.
  Exit exit = Exit::kThroughInbox;
  int inbox_offset = 0, inbox_bytes = 0;
  bool inbox_overlaps = false;
  int shared_bytes = 0;
};

// In these functions the problem is already swapped as the plan says.

bool KOuter(const Matrix& operand);

// Whether the operand, its lines and its batch entries all start on multiples of `bytes`.
bool Aligned(const Problem& problem, Role role, int bytes = 16);

// The operand's least batch stride, or 0 if it has one entry. In a dense array it divides the others.
int64_t LeastBatchStride(const Problem& problem, Role role);

// The largest of 16, 32, 64 and 128 modulo which the lines lie as they do in global memory. The copy engine gets twice
// as much from L2 at 128 as at 16.
int Congruence(const StagedOperand& operand, int pitch);

// Whether the mma kernel reads the operand with ldmatrix.
bool ReadAsMatrices(const StagedOperand& operand);

// Whether a tensor map can describe the operand.
bool Mappable(const Problem& problem, Role role);

int64_t BlocksPerSlice(const Problem& problem, const Plan& plan);

// How many of the plan's blocks a multiprocessor has registers for.
int ResidentByRegisters(const Problem& problem, const Plan& plan);

// How many clusters run at once with `resident` blocks on each multiprocessor.
int64_t ClusterCapacity(const Device& device, int cluster, int resident);

Geometry GeometryOf(const Problem& problem, const Plan& plan);

// Sets the number of stages to the most that fit in `shared_bytes` and that a slice can use, up to `most_stages`.
void FitStages(const Problem& problem, int shared_bytes, int most_stages, Plan& plan, Geometry& geometry);

// Bytes of workspace for one set of sums.
int64_t WorkspaceBytesPerGroup(const Problem& problem);

}  // namespace splitk
