// Both sides of a table of scales or zeros in the ring. ffi/layout/scaled.h has the layout. A stage holds the entries
// that its own codes need, and the first of them starts where it does in global memory, modulo a chunk.
#pragma once

#include <cstdint>

#include "ffi/cuda/pipeline/staging.cuh"

namespace splitk {

constexpr int kChunkBits = StagedTable::kChunkBits;

// Of the entry for the block's first row and k = 0, in bits from `table.data`.
SPLITK_DEVICE int64_t FirstBitOf(const ScaledParams& p, const TableSource& table, const Block& block) {
  int64_t bit = table.first_bit + p.block_rows.Divide(block.row) * table.layout.row_stride;
  if (block.entry != 0) bit += p.to.batch.Offset(table.batch_stride, block.entry);
  return bit;
}

// Starts the copies for `depth` of K from `k` on. By one whole warp.
SPLITK_DEVICE void LoadTable(const ScaledParams& p, const TableSource& table, const Block& block, int k, int depth,
                             const Ring& ring) {
  const StagedTable& layout = table.layout;
  const auto entries = [](const Divisor& size, int first, int length, int pitch) -> int {
    return pitch == 0 ? 1 : size.Divide(first + length - 1) - size.Divide(first) + 1;
  };
  const int rows = entries(p.block_rows, block.row, min(p.schedule.tile_rows, p.to.m - block.row), layout.row_pitch);
  const int groups = entries(p.block_k, k, depth, layout.k_pitch);
  const int lines = layout.mn_major ? groups : rows, bits = (layout.mn_major ? rows : groups) * BitsOf(layout.dtype);
  const int64_t stride = layout.mn_major ? layout.k_stride : layout.row_stride;
  const int pitch = layout.mn_major ? layout.k_pitch : layout.row_pitch;

  const int first_line = Lane() >> layout.log2_lanes, at_once = 32 >> layout.log2_lanes;
  const uint32_t lanes = 1 << layout.log2_lanes, part = ring.address() + layout.offset;
  const uint64_t first = FirstBitOf(p, table, block) + p.block_k.Divide(k) * layout.k_stride;
  const uint64_t policy = ptx::CachePolicy(false);
  uint64_t from = first + first_line * stride;
  uint32_t to = first % kChunkBits + first_line * pitch;
#pragma unroll 1
  for (int line = first_line; line < lines; line += at_once, from += at_once * stride, to += at_once * pitch) {
#pragma unroll 1
    for (uint32_t chunk = Lane() & (lanes - 1); chunk * kChunkBits < to % kChunkBits + bits; chunk += lanes) {
      const char* const source = table.data + (from / kChunkBits + chunk) * 16;
      const uint32_t target = part + (to / kChunkBits + chunk) * 16;
      source + 16 <= table.end ? ptx::CopyChunkIf(true, target, source, policy)
                               : CopyLastChunk(target, source, table.end - source);
    }
  }
}

// A lane's place in one table. The arithmetic is modulo 2^32.
class TableCursor {
 public:
  // `row` is one of the tile's. Those past the operand's last repeat it.
  SPLITK_DEVICE TableCursor(const ScaledParams& p, const TableSource& table, const Block& block, int row)
      : p_(p), layout_(table.layout), head_(Keep(static_cast<int>(FirstBitOf(p, table, block)))) {
    const int blocks = p.block_rows.Divide(min(block.row + row, p.to.m - 1)) - p.block_rows.Divide(block.row);
    origin_ = Keep(layout_.offset * 8 + blocks * layout_.row_pitch);
  }

  SPLITK_DEVICE DType dtype() const { return layout_.dtype; }

  // Where the row's entry for a block along K is, in bits from the start of the stage that starts at `stage_begin`.
  SPLITK_DEVICE uint32_t BitOf(uint32_t group, int stage_begin) const {
    const uint32_t first = p_.block_k.Divide(stage_begin);
    const uint32_t head = (head_ + first * static_cast<uint32_t>(layout_.k_stride)) % kChunkBits;
    return (origin_ + head - first * layout_.k_pitch) + group * layout_.k_pitch;
  }

 private:
  const ScaledParams& p_;
  const StagedTable& layout_;
  uint32_t head_, origin_;
};

}  // namespace splitk
