#include "ffi/layout/scaled.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "ffi/layout/partition.h"
#include "ffi/layout/reject.h"
#include "ffi/layout/scaled_loops.h"

namespace splitk {
namespace {

constexpr int kChunkBits = StagedTable::kChunkBits;
constexpr int64_t kTooMany =
    1 << 20;  // Entries or bytes, for any shared memory. Counts stop there, and so never overflow.

// The most entries that `length` neighbouring elements of an axis need, if the first is a multiple of `grid`.
int EntriesOf(int64_t length, int grid, int64_t block, int64_t stride) {
  return stride == 0 ? 1 : static_cast<int>(std::min(CeilDiv(length + block - std::gcd(block, grid), block), kTooMany));
}

bool CutsFragments(int64_t block, int64_t extent) { return block % 16 != 0 && block < extent; }

DType Signed(DType codes) { return codes == DType::kU4 ? DType::kI4 : codes == DType::kU8 ? DType::kI8 : codes; }

bool FitsBlocks(const ScaledLoop& loop, const Problem& p) {
  const int64_t rows = p.scaling[kA].block_rows, k = p.scaling[kA].block_k;
  if (loop.scales == Scales::kNone) return true;
  if (loop.group == 1) return k == 1 && (rows % 32 == 0 || rows >= p.m);
  if (loop.lanes_differ() && rows > 1) return false;
  return k >= p.k || (k >= loop.group && std::has_single_bit<uint64_t>(k));
}

bool FitsTypes(const ScaledLoop& loop, const Problem& p) {
  const Scaling& scaling = p.scaling[kA];
  const Matrix &scales = scaling.scales.matrix, &zeros = scaling.zeros.matrix;
  if (!scales.present || loop.scales == Scales::kNone)
    return !scales.present && loop.scales == Scales::kNone && loop.codes == p.a.dtype;
  return loop.codes == Signed(p.a.dtype) && (!zeros.present || (loop.zeros && zeros.dtype == p.a.dtype)) &&
         (scales.dtype == loop.scales_type(scaling.type) || (loop.scales_sums() && scales.dtype == scaling.type));
}

}  // namespace

bool VariesAlongK(const Problem& p) { return CutsFragments(p.scaling[kA].block_k, p.k); }

void CheckScaled(const Problem& p) {
  const Scaling& scaling = p.scaling[kA];
  if (BitsOf(scaling.type) != 16 || p.b.dtype != scaling.type) {
    Reject("the GPU multiplies scaled operands only as float16 by float16 or bfloat16 by bfloat16, not ",
           NameOf(scaling.type), " by ", NameOf(p.b.dtype));
  }
  // The array is dense, so its strides and its size, and with that its address, are then whole chunks too.
  const int64_t line = MnMajor(p.a) ? p.m : p.k, multiple = kChunkBits / BitsOf(p.a.dtype);
  if (p.k == 0 || line % multiple != 0) {
    Reject("the GPU needs a positive multiple of ", multiple, " ", NameOf(p.a.dtype),
           " codes along their contiguous axis, got ", p.k == 0 ? 0 : line);
  }
  if (VariesAlongK(p) && CutsFragments(scaling.block_rows, p.m)) {
    Reject("the GPU needs blocks with one side that is a multiple of 16 or the whole axis, got ", scaling.block_rows,
           " by ", scaling.block_k);
  }
  for (const Matrix& table : {scaling.scales.matrix, scaling.zeros.matrix}) {
    if (table.row_stride > 1 && table.col_stride > 1)
      Reject("the GPU takes no scales or zeros whose last axis is a batch axis");
  }
}

Problem CodesAsBytes(Problem p) {
  if (BitsOf(p.a.dtype) == 4) {
    const bool mn_major = MnMajor(p.a);
    (mn_major ? p.m : p.k) /= 2;
    (mn_major ? p.a.col_stride : p.a.row_stride) /= 2;
    for (int64_t& stride : p.batch.stride[kA]) stride /= 2;
  }
  p.a.dtype = DType::kI8;
  return p;
}

StagedOperand StagedCodes(const Problem& problem, const Plan& plan) {
  Plan of_bytes = plan;
  (MnMajor(problem.a) ? of_bytes.tile_rows : of_bytes.stage_k) /= 8 / BitsOf(problem.a.dtype);
  StagedOperand codes = Staged(CodesAsBytes(problem), of_bytes, kA, of_bytes.tile_rows);
  // A slice may start at any unit, and a unit of K-major nibbles is shorter than one of bytes.
  const bool on_grid = codes.mn_major || problem.k % (int64_t{plan.stage_k} * plan.slices) == 0;
  if (!on_grid || StreamsCodes(plan.kernel)) codes.segmented = false;
  codes.format.dtype = problem.a.dtype;
  return codes;
}

StagedTable StagedTableOf(const Problem& problem, const Plan& plan, const Matrix& matrix) {
  if (!matrix.present) return {};
  const Scaling& scaling = problem.scaling[kA];
  const int bits = BitsOf(matrix.dtype);
  StagedTable table{.row_stride = matrix.row_stride * bits, .k_stride = matrix.col_stride * bits};
  table.dtype = matrix.dtype;
  const bool mn_major = MnMajor(matrix);
  const int rows = EntriesOf(plan.tile_rows, plan.tile_rows, scaling.block_rows, table.row_stride);
  const int64_t depth =
      StreamsCodes(plan.kernel) ? CeilDiv(CeilDiv(problem.k, kUnit), plan.slices) * kUnit : plan.stage_k;
  const int groups = EntriesOf(depth, kUnit, scaling.block_k, table.k_stride);
  table.lines = mn_major ? groups : rows;
  table.line_bits = (mn_major ? rows : groups) * bits;
  table.stride = mn_major ? table.k_stride : table.row_stride;

  // No two lines share a chunk, and an odd number of chunks spreads them over the banks.
  const int chunks = CeilDiv(table.line_bits + kChunkBits - bits, kChunkBits);
  table.pitch = (chunks | 1) * kChunkBits + table.stride % kChunkBits;
  table.row_pitch = table.row_stride == 0 ? 0 : mn_major ? bits : table.pitch;
  table.k_pitch = table.k_stride == 0 ? 0 : mn_major ? table.pitch : bits;
  table.bytes = static_cast<int>(std::min(CeilDiv(int64_t{table.lines} * table.pitch, kChunkBits) * 16, kTooMany));
  // A lane takes two chunks at a time. With two lines or more at once, it moves on by whole bytes.
  table.log2_lanes = std::min<int>(std::bit_width<uint32_t>((chunks - 1) / 2), 4);
  return table;
}

int ScaledLoopIndex(const Problem& p, const Plan& plan, const StagedOperand& a, const StagedOperand& b) {
  if (b.format.reading != Reading::kKMajorMatrices) return -1;
  const bool boxes = b.swizzled && (a.swizzled || (a.mn_major && a.copy == Copy::kTmaTensor));
  if (StreamsCodes(plan.kernel) && (!boxes || p.k % kUnit != 0)) return -1;
  const auto found = std::ranges::find_if(kScaledLoops, [&](const ScaledLoop& loop) {
    return loop.in(TileOf(p, plan)) && loop.mn_major() == MnMajor(p.a) && FitsTypes(loop, p) && FitsBlocks(loop, p) &&
           (loop.invariant() || !p.options.batch_invariant);
  });
  return found == std::end(kScaledLoops) ? -1 : static_cast<int>(found - kScaledLoops);
}

}  // namespace splitk
