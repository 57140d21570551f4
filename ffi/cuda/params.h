// What kernels are launched with. Fields that a prologue needs come first: each cold line of constants is a stall.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "ffi/partition.h"
#include "ffi/planner/geometry.h"
#include "ffi/problem.h"
#include "ffi/swizzle.h"

namespace splitk {

// Grid x is (batch entry, tile, rank in the cluster), the last fastest. Grid y is the group: one cluster's slices.
struct Schedule {
  Divisor cluster;
  Partition partition;
  TileOrder order;
  int tile_rows, tile_cols;
  int k;
  int stages, stage_bytes;
  bool share_diagonal;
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

struct InboxParams {
  Divisor fragment_cols;  // Of one tile.
  int fragments;
  int k_warps;
  int offset;
  bool used, overlaps;
};

struct BoxedOperand {
  int line_bytes;
  int boxes, bytes;  // Per stage.
  int box_lines;
  uint8_t log2_packing;  // The map's elements are this much larger than the operand's.
  bool k_outer, read_once;
  int batch_steps[kMaxBatchAxes];  // Along the map's third axis, whose step is the least batch stride.
};

struct WgmmaParams {
  CUtensorMap a_map, b_map;
  Schedule schedule;
  BoxedOperand a, b;
  InboxParams inbox;
  Destination to;
};

struct StagedSource {
  const char* data;
  StagedOperand layout;
  DType dtype;
};

struct StagedParams {
  CUtensorMap a_map, b_map;
  Schedule schedule;
  int stage_k;
  StagedSource a, b;
  BoxedOperand a_boxes, b_boxes;
  Divisor warps_m, warps_n;  // For fma, the threads that share one k.
  InboxParams inbox;
  Destination to;
};

struct GemvParams {
  TileOrder order;
  uint32_t tiles;
  int k, tile_rows;
  int row_lanes;
  bool k_outer;
  Matrix a, b;
  Destination to;
};

// A reduce block is `lanes` sets of threads. Each set adds one stretch of the terms, and the stretches are then added
// in order.
constexpr int kReduceThreads = 256;

struct ReduceParams {
  int terms, terms_per_lane;
  int log2_width;  // Of kReduceThreads / lanes.
  Matrix partials;
  int64_t partial_stride;
  uint32_t entries;
  bool vectorised;
  Destination to;
};

}  // namespace splitk
