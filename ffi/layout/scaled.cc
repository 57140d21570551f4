#include "ffi/layout/scaled.h"

#include <algorithm>
#include <bit>

#include "ffi/layout/reject.h"
#include "ffi/layout/scaled_loops.h"

namespace splitk {
namespace {

constexpr int kChunkBits = StagedTable::kChunkBits;

// The most entries that `length` neighbouring elements of an axis need.
int EntriesOf(int length, int64_t block, int64_t extent, int64_t stride) {
  return stride == 0 ? 1 : static_cast<int>(std::min(CeilDiv(length - 1 + block, block), CeilDiv(extent, block)));
}

bool CutsFragments(int64_t block, int64_t extent) { return block % 16 != 0 && block < extent; }

DType Signed(DType codes) { return codes == DType::kU4 ? DType::kI4 : codes == DType::kU8 ? DType::kI8 : codes; }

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
  codes.format.dtype = problem.a.dtype;
  return codes;
}

StagedTable StagedTableOf(const Problem& problem, const Plan& plan, const Matrix& matrix) {
  if (!matrix.present) return {};
  const Scaling& scaling = problem.scaling[kA];
  const int bits = BitsOf(matrix.dtype);
  StagedTable table{.row_stride = matrix.row_stride * bits, .k_stride = matrix.col_stride * bits};
  table.dtype = matrix.dtype;
  table.mn_major = MnMajor(matrix);
  const int rows = EntriesOf(plan.tile_rows, scaling.block_rows, problem.m, table.row_stride);
  const int groups = EntriesOf(plan.stage_k, scaling.block_k, problem.k, table.k_stride);
  const int line_bits = (table.mn_major ? rows : groups) * bits;
  table.lines = table.mn_major ? groups : rows;
  table.log2_lanes = std::min<int>(std::bit_width(static_cast<uint32_t>(line_bits / kChunkBits) | 1) - 1, 5);

  // No two lines share a chunk, and an odd number of chunks spreads them over the banks.
  const int chunks = CeilDiv(line_bits + kChunkBits - bits, kChunkBits) | 1;
  const int pitch = chunks * kChunkBits + (table.mn_major ? table.k_stride : table.row_stride) % kChunkBits;
  table.row_pitch = table.row_stride == 0 ? 0 : table.mn_major ? bits : pitch;
  table.k_pitch = table.k_stride == 0 ? 0 : table.mn_major ? pitch : bits;
  table.bytes = CeilDiv(table.lines * pitch, kChunkBits) * 16;
  return table;
}

int ScaledLoopIndex(const Problem& p, const Plan& plan, const StagedOperand& b) {
  const Scaling& scaling = p.scaling[kA];
  const Matrix& zeros = scaling.zeros.matrix;
  const bool whole_rows = scaling.block_k >= p.k;
  if (b.format.reading != Reading::kKMajorMatrices || !(whole_rows || std::has_single_bit<uint64_t>(scaling.block_k)))
    return -1;
  const auto found = std::ranges::find_if(kScaledLoops, [&](const ScaledLoop& loop) {
    return loop.in(TileOf(p, plan)) && loop.codes == Signed(p.a.dtype) && loop.mn_major == MnMajor(p.a) &&
           loop.scales_type(scaling.type) == scaling.scales.matrix.dtype &&
           (whole_rows || loop.group <= scaling.block_k) &&
           (!zeros.present || (loop.integers() && zeros.dtype == p.a.dtype)) &&
           !(loop.scales_sums() && p.options.batch_invariant);
  });
  return found == std::end(kScaledLoops) ? -1 : static_cast<int>(found - kScaledLoops);
}

}  // namespace splitk
