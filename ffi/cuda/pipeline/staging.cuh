// The loading side of the kernels that take any size and alignment. Operands go into the ring as they lie in memory;
// ffi/layout/operands.h has the layout. The end of K is filled with zeros up to a whole unit or stage, so the
// computing side checks no bound.
#pragma once

#include <cstdint>

#include "ffi/cuda/pipeline/producer.cuh"

namespace splitk {

constexpr int kStagedThreads = kLoadThreads + kMathWarps * 32;
constexpr int kStagedArrivals = 33;  // Each lane for its chunks, and one for all else that the warp did.

// The part of K that a block covers, in elements.
SPLITK_DEVICE Range ElementsOf(const Schedule& schedule, const Block& block) {
  const int origin = block.share.k.begin;
  return {origin + block.units.begin * kUnit, min(origin + block.units.end * kUnit, block.k_end(schedule))};
}

// The address of element (row, 0).
SPLITK_DEVICE const char* RowAddress(const StagedSource& source, const Batch& batch,
                                     const int64_t (&strides)[kMaxBatchAxes], uint32_t entry, int row) {
  const char* address = source.data + row * source.row_bytes;
  if (entry != 0) address += batch.Offset(strides, entry) * source.layout.element_bytes;
  return address;
}

// For a chunk that is not wholly inside its operand, whose address a copy instruction must never see.
SPLITK_DEVICE void CopyLastChunk(uint32_t to, const char* from, int bytes) {
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 15; ++i) words[i / 4] |= i < bytes ? uint32_t{static_cast<uint8_t>(from[i])} << i % 4 * 8 : 0;
  *static_cast<uint4*>(__cvta_shared_to_generic(to)) = {words[0], words[1], words[2], words[3]};
}

// The lines that one operand puts in one stage. They move as aligned chunks of 16 bytes, and a `span` counts the bytes
// from the start of a line's first chunk. The functions are for a whole warp, which takes about five cycles for each
// instruction, so the loops do little.
struct Lines {
  uint32_t to;
  const char* from;
  int count, bytes, pitch;
  int64_t stride;

  SPLITK_DEVICE void CopyInBulk(int span, uint32_t barrier, uint64_t policy) const {
    if (!ptx::Elect()) return;
    ptx::ExpectBytes(barrier, count * span);
    uint32_t t = to;
    const char* f = from;
    const auto copy = [&] {
      ptx::CopyBulk(t & ~15u, AlignDown(f), span, barrier, policy);
      t += pitch, f += stride;
    };
#pragma unroll 1
    for (int left = count % 4; left > 0; --left) copy();
#pragma unroll 1
    for (int left = count / 4; left > 0; --left) copy(), copy(), copy(), copy();
  }

  // A turn takes kChunks chunks from each of kTurnLines lines.
  template <int kLanesPerLine, int kTurnLines, int kChunks>
  SPLITK_DEVICE void CopyChunks(int span, uint64_t policy) const {
    constexpr int kLinesAtOnce = 32 / kLanesPerLine, kStep = 16 * kLanesPerLine;
    const int first = Lane() / kLanesPerLine;
#pragma unroll 1
    for (int done = 0; done < span; done += kChunks * kStep) {
      const int skip = done + Lane() % kLanesPerLine * 16;
      uint32_t t = to + first * pitch + skip;
      const char* f = from + first * stride + skip;
#pragma unroll 1
      for (int turn = 0; turn < count; turn += kTurnLines * kLinesAtOnce) {
#pragma unroll
        for (int j = 0; j < kTurnLines; ++j, t += kLinesAtOnce * pitch, f += kLinesAtOnce * stride) {
#pragma unroll
          for (int i = 0; i < kChunks * kStep; i += kStep) {
            const bool wanted = (turn + j * kLinesAtOnce + first < count) & (skip + i < span);
            ptx::CopyChunkIf(wanted, (t & ~15u) + i, AlignDown(f) + i, policy);
          }
        }
      }
    }
  }

  // The at most two chunks of each line that follow `span`, with zeros after the line's end.
  SPLITK_DEVICE void CopyEnds(int span, const char* operand_end) const {
#pragma unroll 1
    for (int line = Lane() / 2; line < count; line += 16) {
      const uint32_t start = to + line * pitch;
      const int skip = span + Lane() % 2 * 16, valid = min(bytes + static_cast<int>(start % 16) - skip, 16);
      const char* const chunk = AlignDown(from + line * stride) + skip;
      if (valid <= 0) continue;
      chunk + 16 <= operand_end ? ptx::CopyPartialChunk((start & ~15u) + skip, chunk, valid)
                                : CopyLastChunk((start & ~15u) + skip, chunk, valid);
    }
  }

  // Clears the chunks that start in the `more` bytes after each line.
  SPLITK_DEVICE void ClearAfter(int more) const {
    const int log2_lanes = count == 1 ? 5 : 2, step = 16 << log2_lanes;
#pragma unroll 1
    for (int line = Lane() >> log2_lanes; line < count; line += 32 >> log2_lanes) {
      const uint32_t end = to + line * pitch + bytes;
#pragma unroll 1
      for (uint32_t at = RoundUp(end, 16u) + (Lane() * 16 & (step - 1)); at < end + more; at += 4 * step) {
#pragma unroll
        for (int i = 0; i < 4; ++i) ptx::ClearChunkIf(at + i * step < end + more, at + i * step);
      }
    }
  }

  static SPLITK_DEVICE const char* AlignDown(const char* address) {
    return reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(address) & ~uintptr_t{15});
  }
};

// Starts the copies of `depth` of K from `k` on, for the rows from `row` on. By one whole warp.
SPLITK_DEVICE void LoadArray(const TiledParams& p, const StagedSource& source, const CUtensorMap& map,
                             const BatchSteps& steps, const int64_t (&strides)[kMaxBatchAxes], const Block& block,
                             int row, int k, int depth, const Ring& ring) {
  const StagedOperand& layout = source.layout;
  uint32_t part = ring.address() + layout.offset;
  if (SPLITK_HOPPER && layout.copy == Copy::kTmaTensor) {
    const int entry = steps.CoordinateOf(p.to.batch, block.entry);
    // TMA fills with zeros only past the operand's end. Before a group's, boxes stop early and leave the last lines.
    const int left = block.k_end(p.schedule) < p.schedule.k ? depth & (layout.box_lines - 1) : 0;
    if (block.ragged) depth -= left;
    // Swizzled boxes follow each other along the lines. Padded ones hold a unit of K each, or all of K's lines.
    const int count = layout.swizzled   ? CeilDiv(layout.mn_major ? source.tile : depth, kSwizzledLine)
                      : layout.mn_major ? CeilDiv(depth, kUnit)
                                        : 1;
    uint32_t segment = layout.mn_major ? row : k;
    int along = source.segment.Pop(segment) >> layout.log2_packing, line = layout.mn_major ? k : row;
    if (ptx::Elect()) {
      ptx::ExpectBytes(ring.full(), count * layout.box_bytes());
#pragma unroll 1
      for (int box = 0; box < count; ++box) {
        ptx::CopyBox(part + box * layout.box_step(), &map, along, segment, line, entry, ring.full(),
                     ptx::CachePolicy(layout.evict_first));
        layout.swizzled ? along += kSwizzledLine : line += kUnit;
      }
    }
    if (!block.ragged || left == 0) return;
    __syncwarp();
    part += depth * layout.pitch, k += depth, depth = left;
  }

  const char* const from = RowAddress(source, p.to.batch, strides, block.entry, row) + k * source.k_bytes;
  const uint32_t shift = layout.Shift(from), head = shift % 16;
  const uint64_t policy = ptx::CachePolicy(layout.evict_first);
  const int padded = min(RoundUp(depth, kUnit), p.stage_k), size = layout.element_bytes;
  // Whole chunks reach past the end of a line. That is harmless unless the operand ends there, or zeros belong there.
  const bool whole = k + padded + (layout.aligned || (layout.flat && head == 0) ? 0 : 16) <= block.k_end(p.schedule);
  const int rows = min(source.tile, source.rows - row);
  Lines lines{part + shift, from, 1, depth * layout.pitch, layout.pitch, 0};
  int span;
  if (layout.flat) {
    span = (lines.bytes + head + (whole ? 15 : 0)) & ~15;
    if (!SPLITK_HOPPER) lines.CopyChunks<32, 1, 4>(span, policy);
    if (SPLITK_HOPPER && span > 0) lines.CopyInBulk(span, ring.full(), policy);
  } else {
    lines.count = layout.mn_major ? depth : rows;
    lines.bytes = (layout.mn_major ? rows : depth) * size;
    lines.stride = layout.line_stride;
    span = whole ? layout.SpanOf(lines.bytes) : lines.bytes & ~15;
    if (SPLITK_HOPPER && span > 0 && layout.copy == Copy::kTmaBulk) {
      lines.CopyInBulk(span, ring.full(), policy);
    } else {
      lines.CopyChunks<8, 4, 2>(span, policy);
    }
  }
  if (whole) return;

  // The whole grid may be waiting for this stage, so this comes after the bulk of it is on its way.
  lines.CopyEnds(span, source.end);
  if (layout.mn_major) lines.to += (lines.count - 1) * lines.pitch, lines.count = 1;
  lines.ClearAfter((padded - depth) * (layout.mn_major ? layout.pitch : size));
}

// `load(k, depth, ring)` starts one stage's copies.
template <class Acc, class Load>
SPLITK_DEVICE void LoadStages(const TiledParams& p, const Block& block, const BlockReducer<Acc>& reducer, int warp,
                              Load load) {
  const Range slice = ElementsOf(p.schedule, block);
  Ring ring(p.schedule, warp);
  const int stages = (slice.size() + p.stage_k - 1) >> (__ffs(p.stage_k) - 1);
  Produce<kStagedArrivals>(p.schedule, reducer, ring, warp, stages, [&](int index) {
    const int k = slice.begin + index * p.stage_k;
    load(k, min(p.stage_k, slice.end - k), ring);
    __syncwarp();
    ptx::ArriveAfterCopies(ring.full());
    if (ptx::Elect()) ptx::Arrive(ring.full());
  });
}

template <class Acc>
SPLITK_DEVICE void LoadSlice(const StagedParams& p, const Block& block, const BlockReducer<Acc>& reducer, int warp) {
  LoadStages(p, block, reducer, warp, [&](int k, int depth, const Ring& ring) {
    const auto load = [&](Role role, int row) {
      LoadArray(p, p.sources[role], p.maps[role], p.steps[role], p.to.batch.stride[role], block, row, k, depth, ring);
    };
    load(kA, block.row);
    if (!block.diagonal) load(kB, block.col);
  });
}

SPLITK_DEVICE void PrefetchMaps(const StagedParams& p) {
  if (threadIdx.x == kLoadThreads) {
    if (p.sources[kA].layout.copy == Copy::kTmaTensor) ptx::PrefetchTensorMap(&p.maps[kA]);
    if (p.sources[kB].layout.copy == Copy::kTmaTensor) ptx::PrefetchTensorMap(&p.maps[kB]);
  }
}

}  // namespace splitk
