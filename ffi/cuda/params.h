// What kernels are launched with. Fields that a prologue needs come first: each cold line of constants is a stall.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "ffi/layout/geometry.h"
#include "ffi/layout/partition.h"
#include "ffi/layout/problem.h"
#include "ffi/layout/swizzle.h"

namespace splitk {

// Grid x is (batch entry, tile), and grid y is the slice. A cluster is a group of neighbouring slices or, with
// `multicast`, two tiles one above the other, which `order` counts as one. A gated pair's has both tiles' slices.
struct Schedule {
  int tile_rows, tile_cols;
  int k;
  int stages, stage_bytes;
  bool share_diagonal, in_order, multicast, gated;
  Partition partition;
  TileOrder order;
  std::array<int, kMaxStack - 1> starts;  // See StartsOf.
};

// Where finished sums go. The workspace is [group][entry][fragment row][fragment column][lane] of quads: the four
// sums that a lane holds of a 16 x 8 fragment, in register order.
struct Destination {
  int m, n;
  bool interleaved, mirror;
  void* workspace;  // Null when sums go straight to the epilogue.
  Divisor fragment_rows, fragment_cols;
  uint32_t group_fragments;
  int64_t slice_stride;
  Epilogue epilogue;
  Batch batch;
};

struct ReducerParams {
  Divisor cluster;
  Divisor fragment_cols;  // Of one tile.
  int fragments;
  int k_warps;
  int offset;
  Exit exit;
  bool overlaps;
  bool prefetches;  // The writers have operands to load.
};

// Along a tensor map's last axis, whose unit is the least batch stride.
struct BatchSteps {
  int along[kMaxBatchAxes];

  SPLITK_INLINE int CoordinateOf(const Batch& batch, uint32_t entry) const {
    int coordinate = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int axis = 0; entry != 0; ++axis) coordinate += batch.size[axis].Pop(entry) * along[axis];
    return coordinate;
  }
};

// For the tiles that take a stack (layout/stack.h). A product of one matrix is a stack of one.
struct StackParams {
  int rows[kMaxStack];
  Epilogue epilogues[kMaxStack];
  CUtensorMap later_maps[kMaxStack - 1];  // Of A.
};

// An operand's part of a stage is a series of boxes, which follow each other along its lines.
struct WgmmaSource {
  uint16_t bytes, box_bytes;
  uint8_t boxes;  // That one block asks for.
  uint8_t line_bytes, line_elements, element_bytes;
  bool mn_major, evict_first;
};

// The start of A's part of a slice, as pieces that follow each other along its lines.
struct Head {
  static constexpr int kPieceBytes = 128;

  int pieces, log2_pieces_in_line;
  struct {
    const char *data, *end;
    int64_t line_stride;
  } memory[kMaxStack];  // Of each matrix of a stack.
};

struct WgmmaParams {
  CUtensorMap maps[2];
  WgmmaSource sources[2];
  DType a_dtype;
  Schedule schedule;
  ReducerParams reducer;
  Head head;
  Destination to;
  BatchSteps steps[2];
  StackParams stack;
};

struct StagedSource {
  StagedOperand layout;
  const char *data, *end;
  int64_t row_bytes, k_bytes;  // The strides in global memory.
  int rows, tile;
  Divisor segment;  // Elements of a line in each of the map's segments.
};

// What the kernels that stage their operands have in common.
struct TiledParams {
  int stage_k;  // A power of two.
  Schedule schedule;
  int common_index;
  Divisor warps_m, warps_n;  // For fma, the threads that share one k.
  ReducerParams reducer;
  Destination to;
};

struct StagedOperands {
  CUtensorMap maps[2];
  StagedSource sources[2];
};

struct StagedParams : StagedOperands, TiledParams {
  BatchSteps steps[2];
};

// One of layout/parts.h's.
struct FusedPart {
  int first_row;
  StagedSource source;
  int64_t batch_stride[kMaxBatchAxes];

  // The first of its own rows that it has in the stages of a tile that starts at this row of the operand.
  SPLITK_INLINE int WindowOf(int row) const {
    return source.rows <= source.tile || row < first_row ? 0 : row - first_row;
  }
};

struct FusedOperand {
  int blocks;  // None for a B whose one tile is on the diagonal.
  bool weighted;
  DType stored, type;
  LoadPart shift;
  FusedPart weights;  // They never need a tensor map.
  FusedPart parts[kMaxGpuBlocks];
  BatchSteps steps[kMaxGpuBlocks];
  CUtensorMap maps[kMaxGpuBlocks];
};

struct FusedParams : TiledParams {
  FusedOperand operands[2];
};
static_assert(sizeof(FusedParams) <= 4096, "Drivers before CUDA 12.1 take no more");

struct TableSource {
  StagedTable layout;
  int first_bit;  // The table starts so far into the chunk at `data`.
  struct {
    const char *data, *end;
  } memory[kMaxStack];                  // Of each matrix of a stack.
  int64_t batch_stride[kMaxBatchAxes];  // In bits.
};

// The boxes that bring an operand's part of a stage, where the map has no segments.
struct Boxes {
  int offset, step, bytes;  // In the stage: where the first lies, how far the next, and what each brings.
  uint16_t most;
  uint8_t log2_unit;  // The map counts a line in units of several elements.
  uint8_t next_x, next_y;
  uint8_t log2_depth;  // That one box covers, or 0 if they lie side by side.
  bool mn_major, evict_first;
};

struct StreamedOperands {
  Boxes boxes[2];  // For the kernels that stream codes.
};

// A is the operand of codes. Its source, its map and its batch strides are those of CodesAsBytes.
struct ScaledParams : StreamedOperands, StagedParams {
  Divisor block_rows, block_k;
  int log2_block_k;     // Rounded up.
  bool varies_along_k;  // Within a fragment.
  bool has_zeros;
  TableSource tables[2];  // Scales and zeros. Without zeros, both are the scales, which may have no lines.
  StackParams stack;
};

// How blocks find their items (layout/items.h).
struct GroupParams {
  const int32_t *sizes, *offset;  // Without an offset, null.
  int64_t size_stride;
  int count, extent;
  int per_thread;  // Of the groups, with the rest of the axis as one more.
  bool along_k, invariant;
  uint32_t held, entries;  // `entries` leaves out the groups' axis.
  uint32_t marks, slots;
  Divisor items, length;
  Divisor run_units;  // The most in a run of a chunk.
  int64_t sizes_stride[kMaxBatchAxes], offset_stride[kMaxBatchAxes];
};

template <class Dense>
struct RaggedParams : Dense {
  GroupParams groups;
};
static_assert(sizeof(RaggedParams<ScaledParams>) <= 4096);

struct GemvParams {
  TileOrder order;
  uint32_t tiles;
  int k, tile_rows;
  int row_lanes;
  bool mn_major;
  Matrix a, b;
  Destination to;
};

constexpr int kReduceThreads = 256;

// Four or more lanes share a quad. In a tree they take turns at its terms, and otherwise each adds one
// element's from left to right.
struct WorkspaceParams {
  int terms;
  int log2_lanes;
  bool discard;  // The sums are dropped from L2 once read, so that they are never written to memory.
  Destination to;
};

constexpr int kTreeTermsPerLane = 9;  // What a lane loads at once.

// Grid x is (batch entry, owner, block). An owner is an item of columns or a mark of K.
struct GroupReduceParams {
  Divisor blocks, owners;
  int log2_ways;  // Warps that share a fragment.
  int terms;      // Of an item of columns.
  GroupParams groups;
  Destination to;
};

constexpr int kGroupTermsAtOnce = 8;  // What a lane loads at once, of f32.

// A block is several sets of threads, which take turns at the terms.
struct RowsParams {
  int terms, log2_sets;
  uint64_t rows;
  const void* partials;
  void* out;
};

struct PartialsParams {
  int terms, log2_sets;
  Matrix partials;
  int64_t partial_stride;
  uint32_t entries;
  bool vectorised;
  Destination to;
};

}  // namespace splitk
