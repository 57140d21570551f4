#include "ffi/planner/geometry.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "ffi/partition.h"
#include "ffi/planner/tiles.h"
#include "ffi/swizzle.h"

namespace splitk {
namespace {

constexpr int kBankBytes = 128;
constexpr int kRegisters = 65536;
constexpr int kLeastBulkLine = 256;  // A bulk copy has a fixed cost, and shorter lines move faster as chunks.
constexpr int kMostFlatLine = 512;   // Up to here, one copy for all lines is worth any bank conflicts.
constexpr int kLargestSeparateInbox = 36 * 1024;

// How a warp reads a fragment: eight groups of four lanes, with the groups on rows and the lanes along K.
struct Access {
  int element_bytes;
  bool k_outer;
  bool pairs;  // A lane takes two neighbours along K.
};

int CountConflicts(Access access, int pitch) {
  const int row_step = access.k_outer ? access.element_bytes : pitch;
  const int k_step = (access.k_outer ? pitch : access.element_bytes) * (access.pairs ? 2 : 1);
  const int word_bytes = std::max(access.element_bytes, 4), lanes = kBankBytes / word_bytes;
  std::array<int, 32> words{}, load{};
  for (int lane = 0; lane < lanes; ++lane) {
    words[lane] = (lane / 4 * row_step + lane % 4 * k_step) / word_bytes;
    if (std::find(words.begin(), words.begin() + lane, words[lane]) == words.begin() + lane) {
      ++load[words[lane] % lanes];
    }
  }
  return *std::max_element(load.begin(), load.end());
}

int Conflicts(Access access, bool matrix_loads, int pitch) {
  if (matrix_loads) return std::min(pitch & -pitch, kBankBytes) / 16;
  // Pitches beyond one row of banks repeat those of the second row.
  using Table = std::array<std::array<uint8_t, 2 * kBankBytes>, 16>;
  static const Table table = [] {
    Table t{};
    for (int kind = 0; kind < 16; ++kind) {
      for (int p = 0; p < 2 * kBankBytes; ++p)
        t[kind][p] = CountConflicts({1 << kind / 4, (kind & 2) != 0, (kind & 1) != 0}, p);
    }
    return t;
  }();
  const int kind = __builtin_ctz(access.element_bytes) * 4 + access.k_outer * 2 + access.pairs;
  return table[kind][pitch < kBankBytes ? pitch : kBankBytes + pitch % kBankBytes];
}

StagedOperand Lines(const Problem& problem, Role role) {
  const Matrix& matrix = role == kA ? problem.a : problem.b;
  StagedOperand operand;
  operand.format.dtype = matrix.dtype;
  operand.element_bytes = SizeOf(matrix.dtype);
  operand.k_outer = KOuter(matrix);
  operand.line_stride = (operand.k_outer ? matrix.col_stride : matrix.row_stride) * operand.element_bytes;
  operand.aligned = Aligned(problem, role);
  return operand;
}

// TMA writes lines of at most 128 bytes, swizzled.
StagedOperand Boxed(const Problem& problem, Role role, int tile) {
  StagedOperand operand = Lines(problem, role);
  const int size = operand.element_bytes;
  operand.pitch = operand.line_bytes = operand.k_outer ? std::min(tile * size, kSwizzledLine) : kUnit * size;
  operand.bytes = tile * kUnit * size;
  operand.copy = Copy::kBoxes;
  operand.swizzled = true;
  operand.box_lines = operand.k_outer ? kUnit : tile;
  return operand;
}

Reading ReadingOf(const Problem& problem, const Plan& plan, Role role, const StagedOperand& operand) {
  const int size = operand.element_bytes;
  const Reading by_element = operand.k_outer ? Reading::kOuterElements : Reading::kInnerElements;
  if (plan.kernel != Kernel::kMma || size == 8) return by_element;
  if (SizeOf(problem.a.dtype) == 1 && !problem.options.batch_invariant && !KOuter(problem.a) && !KOuter(problem.b) &&
      Aligned(problem, kA) && Aligned(problem, kB)) {
    return Reading::kPermuted;
  }
  if (!operand.k_outer)
    return !operand.aligned ? by_element : size == 2 ? Reading::kInnerMatrices : Reading::kDepthPairs;
  if (operand.aligned && (size == 2 || (size == 1 && role == kA))) return Reading::kOuterMatrices;
  const bool two_strips = role == kA || plan.warp_cols > kFragmentCols;
  return size > 1 && two_strips && Aligned(problem, role, 2 * size) ? Reading::kRowPairs : by_element;
}

Access AccessOf(const StagedOperand& operand) {
  const int size = operand.element_bytes;
  const Reading reading = operand.format.reading;
  if (reading == Reading::kRowPairs) return {2 * size, true, true};
  if (reading == Reading::kPermuted || (reading == Reading::kDepthPairs && size == 4)) return {8, false, false};
  return {size, operand.k_outer, size < 8};
}

// TMA writes padded lines more slowly than swizzled ones, which matters at the rate that 8-bit operands need.
bool Swizzle8Bit(const Problem& problem, const Plan& plan, Role role, int tile, StagedOperand& operand) {
  const int64_t rows = role == kA ? problem.m : problem.n;
  const int lines = operand.k_outer ? plan.stage_k : static_cast<int>(std::min<int64_t>(rows, tile));
  const int width = operand.k_outer ? tile : plan.stage_k;
  if (!ReadAsMatrices(operand) || operand.element_bytes != 1 || !plan.copy_engine || plan.mirror ||
      !Mappable(problem, role) || width % kSwizzledLine != 0 || lines > kMaxBox) {
    return false;
  }
  operand.copy = Copy::kBoxes;
  operand.swizzled = true;
  operand.pitch = kSwizzledLine;
  operand.line_bytes = width;
  operand.box_lines = lines;
  operand.bytes = tile * plan.stage_k;
  return true;
}

StagedOperand Staged(const Problem& problem, const Plan& plan, Role role, int tile) {
  StagedOperand operand = Lines(problem, role);
  const int64_t rows = role == kA ? problem.m : problem.n;
  const int size = operand.element_bytes;
  if (operand.k_outer && rows > tile && tile * size % 16) operand.aligned = false;
  operand.line_bytes = size * (operand.k_outer ? static_cast<int>(std::min<int64_t>(rows, tile)) : plan.stage_k);
  operand.format.reading = ReadingOf(problem, plan, role, operand);
  if (Swizzle8Bit(problem, plan, role, tile, operand)) return operand;

  const bool mma = plan.kernel == Kernel::kMma, matrix_loads = ReadAsMatrices(operand);
  const Access access = AccessOf(operand);
  // A narrow load has time for two passes over the banks.
  const int free_conflicts = matrix_loads || access.element_bytes == 8 ? 1 : 2;
  const bool by_engine = plan.copy_engine && (operand.aligned || operand.line_bytes >= kLeastBulkLine);
  const auto drawbacks = [&](int pitch) {
    const int conflicts = Conflicts(access, matrix_loads, pitch);
    return std::tuple(std::max(conflicts, free_conflicts), by_engine ? -Congruence(operand, pitch) : 0, conflicts);
  };
  // Unaligned lines keep 15 bytes apart, so that no two share a chunk.
  const int least = operand.line_bytes + (operand.aligned ? 0 : 15);
  const int first = least + static_cast<int>((operand.line_stride - least) & 15);
  operand.pitch = first;
  for (int pitch = first; pitch < first + kBankBytes; pitch += 16) {
    if (drawbacks(pitch) < drawbacks(operand.pitch)) operand.pitch = pitch;
  }

  const int64_t whole_line = size * (operand.k_outer ? rows : problem.k);
  operand.log2_packing = __builtin_ctzll(whole_line | 8) - __builtin_ctz(size);
  operand.box_lines = static_cast<int>(operand.k_outer ? std::min(plan.stage_k, kUnit) : std::min<int64_t>(rows, tile));
  const bool boxes = plan.copy_engine && operand.aligned && Mappable(problem, role) && operand.box_lines <= kMaxBox &&
                     operand.pitch / size >> operand.log2_packing <= kMaxBox;
  if (operand.k_outer && operand.line_stride == operand.line_bytes) {
    const int tolerated = std::max(free_conflicts, Conflicts(access, matrix_loads, operand.pitch));
    operand.flat = !mma || operand.line_bytes < (plan.copy_engine && !boxes ? kMostFlatLine : 64) ||
                   Conflicts(access, matrix_loads, operand.line_bytes) <= tolerated;
    if (operand.flat) operand.pitch = operand.line_bytes;
  }
  if (boxes && !operand.flat) {
    operand.copy = Copy::kBoxes;
  } else if (plan.copy_engine && (operand.flat || operand.line_bytes >= kLeastBulkLine)) {
    operand.copy = Copy::kBulk;
  }
  const bool stages_on_grid =
      operand.k_outer || plan.stage_k <= kUnit || problem.k % (int64_t{plan.stage_k} * plan.slices) == 0;
  operand.segmented = operand.copy == Copy::kBoxes && stages_on_grid && whole_line > operand.line_bytes &&
                      whole_line % operand.line_bytes == 0;
  operand.conflicts = Conflicts(access, matrix_loads, operand.pitch);
  // Rows past the operand's last are read too, and their sums dropped. They stay inside the operand's own part.
  const int bytes = operand.k_outer ? plan.stage_k * operand.pitch + tile * size : tile * operand.pitch;
  operand.bytes = RoundUp(bytes + 48, 128);
  return operand;
}

bool Triangular(const Plan& plan) { return plan.mirror && plan.tile_rows == plan.tile_cols; }

void PlaceInbox(const Plan& plan, Geometry& g) {
  const int ring_end = kBarrierBytes + plan.stages * g.stage_bytes;
  g.inbox_overlaps = g.inbox_bytes > kLargestSeparateInbox;
  g.inbox_offset = g.inbox_overlaps ? kBarrierBytes : ring_end;
  g.shared_bytes = std::max(ring_end, g.inbox_offset + g.inbox_bytes);
}

}  // namespace

bool KOuter(const Matrix& operand) { return operand.col_stride > 1 || operand.row_stride == 1; }

bool Aligned(const Problem& problem, Role role, int bytes) {
  const Matrix& matrix = role == kA ? problem.a : problem.b;
  int64_t strides = KOuter(matrix) ? matrix.col_stride : matrix.row_stride;
  for (int axis = 0; axis < problem.batch.rank; ++axis) strides |= problem.batch.stride[role][axis];
  return (strides * SizeOf(matrix.dtype) | reinterpret_cast<intptr_t>(matrix.data)) % bytes == 0;
}

int64_t LeastBatchStride(const Problem& problem, Role role) {
  int64_t least = 0;
  for (int64_t stride : problem.batch.stride[role]) {
    if (stride > 0 && (least == 0 || stride < least)) least = stride;
  }
  return least;
}

int Congruence(const StagedOperand& operand, int pitch) {
  const int64_t difference = (operand.line_stride - pitch) | kBankBytes;
  return static_cast<int>(difference & -difference);
}

bool ReadAsMatrices(const StagedOperand& operand) {
  const Reading reading = operand.format.reading;
  return reading == Reading::kOuterMatrices || reading == Reading::kInnerMatrices ||
         (reading == Reading::kPermuted && operand.element_bytes == 1);
}

// TMA takes strides below 2^40 bytes and 32-bit coordinates.
bool Mappable(const Problem& problem, Role role) {
  const Batch& batch = problem.batch;
  int64_t span = 0;
  for (int axis = 0; axis < batch.rank; ++axis) span += batch.stride[role][axis] * (batch.size[axis].value() - 1);
  return Aligned(problem, role) && problem.k > 0 && span < int64_t{1} << 37 &&
         (span == 0 || span / LeastBatchStride(problem, role) < INT32_MAX);
}

int64_t BlocksPerSlice(const Problem& problem, const Plan& plan) {
  const int64_t tiles = problem.entries * TileOrder::Count(RoundUp(CeilDiv(problem.m, plan.tile_rows), 1 + plan.paired),
                                                           CeilDiv(problem.n, plan.tile_cols), Triangular(plan));
  return plan.kernel == Kernel::kGemv ? CeilDiv(tiles, kGemvWarps) : tiles;
}

int ResidentByRegisters(const Problem& problem, const Plan& plan) {
  const Tile tile = TileOf(problem, plan);
  if (plan.kernel == Kernel::kFma) return tile.math == Math::kF64 ? 1 : 2;
  const int warps = plan.kernel == Kernel::kWgmma ? plan.tile_rows / kFragmentRows : kMathWarps;
  return kRegisters / (tile.registers() * (kLoadWarps + warps) * 32);
}

// A cluster of more than two stays inside one group of multiprocessors, and cannot use a few of them at all. The groups
// differ from chip to chip, and asking the driver would make the bits differ too, so this is one H100's spread:
// 18, 18, 16, 16, 16, 16, 16 and 8 of 132.
int64_t ClusterCapacity(const Device& device, int cluster, int resident) {
  if (cluster <= 2) return int64_t{device.multiprocessors} * resident / cluster;
  int64_t clusters = 0;
  for (int group = 0, left = device.multiprocessors - 8; left > 0; ++group) {
    const int size = std::min(left, group < 2 ? 18 : 16);
    clusters += size >= cluster ? size * resident / cluster : 0;
    left -= size;
  }
  return clusters;
}

Geometry GeometryOf(const Problem& problem, const Plan& plan) {
  Geometry g;
  g.tiles_m = CeilDiv(problem.m, plan.tile_rows);
  g.tiles_n = CeilDiv(problem.n, plan.tile_cols);
  g.triangular = Triangular(plan);
  g.blocks = BlocksPerSlice(problem, plan);
  if (plan.kernel == Kernel::kGemv) {
    g.a = Lines(problem, kA);
    g.threads = kGemvWarps * 32;
    return g;
  }

  // With one tile on the diagonal, B is read from A's part of the stage.
  const bool one_part = plan.mirror && g.tiles_m * g.tiles_n == 1;
  const int a_rows = one_part ? std::max(plan.tile_rows, plan.tile_cols) : plan.tile_rows;
  if (plan.kernel == Kernel::kWgmma) {
    g.threads = kLoadThreads + plan.tile_rows / plan.warp_rows * 128;
    g.a = Boxed(problem, kA, plan.tile_rows);
    g.b = Boxed(problem, kB, plan.tile_cols);
    if (plan.paired && !g.b.k_outer) g.b.box_lines /= 2;
    g.interleaved = g.a.element_bytes == 1;
  } else {
    const int parts = plan.tile_rows / plan.warp_rows * (plan.tile_cols / plan.warp_cols);
    g.threads = kLoadThreads + (plan.kernel == Kernel::kFma ? 1 : parts) * plan.k_warps * 32;
    g.a = Staged(problem, plan, kA, a_rows);
    g.b = Staged(problem, plan, kB, plan.tile_cols);
    g.interleaved = plan.kernel == Kernel::kFma || g.a.format.reading == Reading::kRowPairs ||
                    (g.a.format.reading == Reading::kOuterMatrices && g.a.element_bytes == 1);
    if (plan.kernel == Kernel::kMma) g.common_index = CommonIndex(MathOf(problem), g.a.format, g.b.format);
  }
  if (g.a.swizzled || g.b.swizzled) {
    // The pattern repeats every eight lines, and is tied to the address.
    for (StagedOperand* operand : {&g.a, &g.b}) operand->bytes = RoundUp(operand->bytes, 8 * kSwizzledLine);
  }
  g.b.offset = g.a.bytes;
  g.share_diagonal = g.triangular || (one_part && (plan.kernel != Kernel::kWgmma || a_rows == plan.tile_rows));
  if (one_part && g.share_diagonal) g.b.bytes = 0;
  g.stage_bytes = g.a.bytes + g.b.bytes;
  const auto at_once = [](const StagedOperand& o) {
    return o.copy == Copy::kBoxes || (o.copy == Copy::kBulk && o.flat);
  };
  g.in_order = (plan.kernel != Kernel::kWgmma && at_once(g.a) && at_once(g.b));

  const auto unshared = [&](Role role) {
    const int64_t* strides = problem.batch.stride[role];
    return std::count(strides, strides + problem.batch.rank, 0) == 0;
  };
  // The few blocks of a small square of tiles run in step, so their operands need not stay in L2 either.
  const bool in_step = !plan.mirror && std::min(g.tiles_m, g.tiles_n) > 1 && std::max(g.tiles_m, g.tiles_n) <= 3;
  g.a.evict_first = unshared(kA) && (in_step || (g.tiles_n == 1 && (!plan.mirror || one_part)));
  g.b.evict_first = unshared(kB) && (in_step || (g.tiles_m == 1 + plan.paired && !plan.mirror));

  const int sources = plan.cluster * plan.k_warps;
  if (sources == 1 && plan.workspace) {
    g.exit = Exit::kToWorkspace;
  } else if (sources == 1 && plan.kernel == Kernel::kWgmma && !plan.mirror &&
             (problem.epilogue.plain || (TileOf(problem, plan).fuses_epilogue() && !problem.epilogue.c.present))) {
    g.exit = Exit::kToOutput;
  } else {
    const int fragments = CeilDiv(plan.tile_rows, kFragmentRows) * CeilDiv(plan.tile_cols, kFragmentCols);
    const int fragment_bytes = kFragmentRows * kFragmentCols * SizeOf(problem.accumulator());
    g.inbox_bytes = CeilDiv(fragments, plan.cluster) * sources * fragment_bytes;
  }
  PlaceInbox(plan, g);
  return g;
}

void FitStages(const Problem& problem, int shared_bytes, int most_stages, Plan& plan, Geometry& g) {
  const int64_t slice_k = CeilDiv(CeilDiv(problem.k, kUnit), plan.slices) * kUnit;
  const int room = shared_bytes - kBarrierBytes - (g.inbox_overlaps ? 0 : g.inbox_bytes);
  const int64_t most = std::min<int64_t>({room / g.stage_bytes, CeilDiv(slice_k, plan.stage_k), most_stages});
  plan.stages = static_cast<int>(std::max<int64_t>(most, slice_k > plan.stage_k ? 2 : 1));
  PlaceInbox(plan, g);
}

int64_t WorkspaceBytesPerGroup(const Problem& problem) {
  return problem.entries * RoundUp(problem.m, kFragmentRows) * RoundUp(problem.n, kFragmentCols) *
         SizeOf(problem.accumulator());
}

}  // namespace splitk
