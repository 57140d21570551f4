// Both sides of a table of scales or zeros in shared memory. ffi/layout/scaled.h has the layout. A stage or a block
// holds the entries that its own codes need, and the first of them starts where it does in global memory, modulo a
// chunk.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ffi/cuda/pipeline/staging.cuh"

namespace splitk {

constexpr int kChunkBits = StagedTable::kChunkBits;

// Of the entry for the block's first row and k = 0, in bits from the table's `data`.
SPLITK_DEVICE int64_t FirstBitOf(const ScaledParams& p, const TableSource& table, const Block& block) {
  int64_t bit = table.first_bit + p.block_rows.Divide(block.row) * table.layout.row_stride;
  if (block.entry != 0) bit += p.to.batch.Offset(table.batch_stride, block.entry);
  return bit;
}

// Starts the copies for the stage or slice that starts at `k`, whose offsets count from the address `to_origin`. By
// whole warps, of which this is one `thread` of `threads`. A stage may be waiting for it, so the usual loop has no
// branch.
SPLITK_DEVICE void LoadTable(const ScaledParams& p, const TableSource& table, const Block& block, int k,
                             uint32_t to_origin, uint32_t thread, uint32_t threads) {
  const StagedTable& layout = table.layout;
  const auto& memory = table.memory[block.matrix];
  const uint32_t first_line = thread >> layout.log2_lanes, at_once = threads >> layout.log2_lanes;
  const uint64_t first = FirstBitOf(p, table, block) + p.block_k.Divide(k) * layout.k_stride;
  const uint32_t own = first % kChunkBits + first_line * layout.pitch;
  const int bytes = (own % 8 + layout.line_bits + 7) / 8, step = 16 << layout.log2_lanes;
  const char* const source = memory.data + (first + first_line * layout.stride) / 8;
  const uint32_t target = to_origin + layout.offset + own / 8;

  // Calls `copy(wanted, to, from)` for so many chunks of a line at a time.
  const auto for_each = [&](auto chunks, auto copy) {
#pragma unroll 1
    for (int skip = Lane() * 16 & (step - 1); skip < bytes + 15; skip += chunks * step) {
      uint32_t to = target + skip;
      const char* from = source + skip;
#pragma unroll 1
      for (int line = first_line; line < layout.lines; line += at_once) {
#pragma unroll
        for (int i = 0; i < chunks; ++i) {
          copy(skip + i * step < bytes + static_cast<int>(to % 16), (to & ~15u) + i * step,
               Lines::AlignDown(from) + i * step);
        }
        to += at_once * layout.pitch / 8, from += at_once * static_cast<uint64_t>(layout.stride) / 8;
      }
    }
  };
  const uint64_t end = first + (layout.lines - 1) * layout.stride + layout.line_bits;
  if (memory.data + CeilDiv(end, kChunkBits) * 16 <= memory.end) {
    for_each(std::integral_constant<int, 2>{},
             [&](bool wanted, uint32_t to, const char* from) { ptx::CopyChunkIf(wanted, to, from); });
  } else {
    for_each(std::integral_constant<int, 1>{}, [&](bool wanted, uint32_t to, const char* from) {
      ptx::CopyChunkIf(wanted && from + 16 <= memory.end, to, from);
      if (wanted && from < memory.end && memory.end < from + 16) CopyLastChunk(to, from, memory.end - from);
    });
  }
}

// A lane's place in one table. The arithmetic is modulo 2^32.
class TableCursor {
 public:
  // `row` is one of the tile's. Those past the operand's last have room in the stage, and their sums are dropped.
  SPLITK_DEVICE TableCursor(const ScaledParams& p, const TableSource& table, const Block& block, int row)
      : layout_(table.layout), head_(Uniform(static_cast<int>(FirstBitOf(p, table, block)))) {
    const int blocks = p.block_rows.Divide(block.row + row) - p.block_rows.Divide(block.row);
    origin_ = Keep(layout_.offset * 8 + blocks * layout_.row_pitch);
  }

  SPLITK_DEVICE const StagedTable& layout() const { return layout_; }

  // Where the row's entry for a block along K is, in bits from the start of a stage that starts in block `first`.
  SPLITK_DEVICE uint32_t BitOf(uint32_t group, uint32_t first) const {
    const uint32_t head = (head_ + first * static_cast<uint32_t>(layout_.k_stride)) % kChunkBits;
    return origin_ + head + (group - first) * layout_.k_pitch;
  }

 private:
  const StagedTable& layout_;
  uint32_t head_, origin_;
};

}  // namespace splitk
