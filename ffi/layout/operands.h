// How an operand lies in a stage of shared memory, how it is copied there, and how it is read back.
#pragma once

#include <cstdint>

#include "ffi/layout/formats.h"
#include "ffi/layout/plan.h"

namespace splitk {

constexpr int kSwizzledLine = 128;
constexpr int kMaxBox = 256;  // Elements along each axis of a TMA box.

enum class Copy : uint8_t {
  kCpAsync,    // 16 bytes per thread, on any GPU.
  kTmaBulk,    // A line per instruction.
  kTmaTensor,  // Many lines per instruction, through a tensor map.
};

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
  Copy copy = Copy::kCpAsync;
  uint8_t log2_packing = 0;  // A box's elements are this much larger than the operand's, so that it can be wider.
  bool swizzled = false;     // Instead of padded.
  bool segmented = false;    // The map cuts the operand's lines into the boxes' own, so that no padding is read.
  bool mn_major = false;     // A line is one k of every row. Otherwise it is one row.
  bool aligned = false;      // Every line starts on a multiple of 16 bytes.
  bool flat = false;         // The lines adjoin, here and in global memory, and move as one.
  bool evict_first = false;  // No block will want the same data later.

  // Where the first line starts in the operand's part. It is the same in every stage.
  SPLITK_INLINE uint32_t Shift(const char* address) const {
    return aligned ? 0 : reinterpret_cast<uintptr_t>(address) & (element_bytes > 1 ? 31 : 15);
  }

  // The bytes of the chunks that hold a line, wherever it starts.
  SPLITK_INLINE int SpanOf(int line) const { return (line + (aligned ? 0 : 16 - element_bytes) + 15) & ~15; }

  // What one box brings, and how far it lies from the next.
  SPLITK_INLINE int box_bytes() const { return box_lines * pitch; }
  SPLITK_INLINE int box_step() const { return ((box_lines + 7) & ~7) * pitch; }
};

// In these functions the problem is already swapped as the plan says, and `tile` counts the operand's rows in one
// block.

bool MnMajor(const Matrix& operand);

// Whether the operand, its lines, its batch entries and its groups all start on multiples of `bytes`.
bool Aligned(const Problem& problem, Role role, int bytes = 16);

// The operand's least batch stride, or 0 if it has one entry. In a dense array it divides the others.
int64_t LeastBatchStride(const Problem& problem, Role role);

// The largest of 16, 32, 64 and 128 modulo which the lines lie as they do in global memory. TMA gets twice
// as much from L2 at 128 as at 16.
int SharedAlignment(const StagedOperand& operand, int pitch);

// Whether the mma kernel reads the operand with ldmatrix.
bool ReadAsMatrices(const StagedOperand& operand);

// Whether a tensor map can describe the operand.
bool Mappable(const Problem& problem, Role role);

// What is known of the operand in global memory alone.
StagedOperand InMemory(const Problem& problem, Role role);

// For the wgmma kernel: TMA writes lines of at most 128 bytes, swizzled.
StagedOperand Boxed(const Problem& problem, const Plan& plan, Role role, int tile);

// For the other kernels. `on_grid` says that every block's first row is a multiple of `tile`.
StagedOperand Staged(const Problem& problem, const Plan& plan, Role role, int tile, bool on_grid = true);

}  // namespace splitk
