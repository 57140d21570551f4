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
  return {block.units.begin * kUnit, min(block.units.end * kUnit, schedule.k)};
}

// The address of element (row, 0).
SPLITK_DEVICE const char* RowAddress(const StagedSource& source, const Batch& batch, Role role, uint32_t entry,
                                     int row) {
  const char* address = source.data + row * source.row_bytes;
  if (entry != 0) address += batch.Offset(role, entry) * source.layout.element_bytes;
  return address;
}

// The lines that one operand puts in one stage. The functions are for a whole warp.
struct Lines {
  uint32_t to;
  const char* from;
  int count, bytes, pitch;
  int64_t stride;

  SPLITK_DEVICE void CopyInBulk(uint32_t barrier, uint64_t policy) const {
    // Each copy is the aligned range around a line.
    const auto size = [&](uint32_t start) { return RoundUp(bytes + start % 16, 16u); };
    int total = 0;
#pragma unroll 1
    for (int line = Lane(); line < count; line += 32) total += size(to + line * pitch);
    total = __reduce_add_sync(~0u, total);
    if (ptx::Elect()) {
      ptx::ExpectBytes(barrier, total);
      uint32_t t = to;
      const char* f = from;
#pragma unroll 2
      for (int line = 0; line < count; ++line, t += pitch, f += stride) {
        ptx::CopyBulk(t & ~15u, AlignDown(f), size(t), barrier, policy);
      }
    }
  }

  // Calls `copy` for this lane's share of the aligned chunks that cover the lines, with each one's line and its offset
  // from the start of that line, which may be negative. One warp needs many independent instructions to run fast, so
  // the loops are the same in every lane, and a turn takes kChunks chunks from each of kTurnLines lines.
  template <int kLanesPerLine, int kTurnLines, int kChunks, class CopyOne>
  SPLITK_DEVICE void ForEachChunk(CopyOne copy) const {
    constexpr int kLinesAtOnce = 32 / kLanesPerLine, kStep = 16 * kLanesPerLine;
    const int first = Lane() / kLanesPerLine;
#pragma unroll 1
    for (int done = 0; done < bytes + 15; done += kChunks * kStep) {
      const int skip = done + Lane() % kLanesPerLine * 16;
      uint32_t t = to + first * pitch + skip;
      const char* f = from + first * stride + skip;
#pragma unroll 1
      for (int turn = 0; turn < count; turn += kTurnLines * kLinesAtOnce) {
#pragma unroll
        for (int j = 0; j < kTurnLines; ++j, t += kLinesAtOnce * pitch, f += kLinesAtOnce * stride) {
          const int line = turn + j * kLinesAtOnce + first, byte = skip - t % 16;
          const int left = line < count ? bytes - byte : 0;
#pragma unroll
          for (int i = 0; i < kChunks * kStep; i += kStep)
            copy(i < left, (t & ~15u) + i, AlignDown(f) + i, line, byte + i);
        }
      }
    }
  }

  static SPLITK_DEVICE const char* AlignDown(const char* address) {
    return reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(address) & ~uintptr_t{15});
  }
};

// For a chunk that is not wholly inside its operand, whose address a copy instruction must never see.
SPLITK_DEVICE void CopyLastChunk(uint32_t to, const char* from, int bytes) {
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 15; ++i) words[i / 4] |= i < bytes ? uint32_t{static_cast<uint8_t>(from[i])} << i % 4 * 8 : 0;
  *static_cast<uint4*>(__cvta_shared_to_generic(to)) = {words[0], words[1], words[2], words[3]};
}

// Starts the copies of `depth` of K from `k` on. By one whole warp.
SPLITK_DEVICE void LoadOperand(const StagedParams& p, Role role, const Block& block, int k, int depth,
                               const Ring& ring) {
  const StagedSource& source = p.sources[role];
  const StagedOperand& layout = source.layout;
  const int row = role == kA ? block.row : block.col;
  const uint32_t part = ring.address() + layout.offset;
  if (SPLITK_HOPPER && layout.copy == Copy::kTmaTensor) {
    const int entry = p.steps[role].CoordinateOf(p.to.batch, block.entry);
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
        ptx::CopyBox(part + box * layout.box_step(), &p.maps[role], along, segment, line, entry, ring.full(),
                     ptx::CachePolicy(layout.evict_first));
        layout.swizzled ? along += kSwizzledLine : line += kUnit;
      }
    }
    return;
  }

  const char* const from = RowAddress(source, p.to.batch, role, block.entry, row) + k * source.k_bytes;
  const uint32_t shift = layout.Shift(from), head = shift % 16;
  const uint64_t policy = ptx::CachePolicy(layout.evict_first);
  const int padded = min(RoundUp(depth, kUnit), p.stage_k);
  // Whole chunks reach past the end of a line. That is harmless unless the operand ends there, or zeros belong there.
  const bool whole = k + padded + (layout.aligned || (layout.flat && head == 0) ? 0 : 16) <= p.schedule.k;
  if (SPLITK_HOPPER && whole && layout.flat) {
    const int size = RoundUp(depth * layout.pitch + head, 16u);
    if (ptx::Elect()) {
      ptx::ExpectBytes(ring.full(), size);
      ptx::CopyBulk(part + shift - head, from - head, size, ring.full(), policy);
    }
    return;
  }

  const int rows = min(source.tile, source.rows - row), size = layout.element_bytes;
  const auto lines_of = [&](int d) {
    return Lines{part + shift,
                 from,
                 layout.flat       ? 1
                 : layout.mn_major ? d
                                   : rows,
                 layout.flat ? d * layout.pitch : (layout.mn_major ? rows : d) * size,
                 layout.pitch,
                 layout.mn_major ? source.k_bytes : source.row_bytes};
  };
  const Lines lines = lines_of(depth);
  if (SPLITK_HOPPER && whole && layout.copy == Copy::kTmaBulk) return lines.CopyInBulk(ring.full(), policy);
  if (whole) {
    const auto copy = [&](bool wanted, uint32_t to, const char* chunk, int, int) {
      if (wanted) ptx::CopyChunk(to, chunk, policy);
    };
    return layout.flat ? lines.ForEachChunk<32, 1, 4>(copy) : lines.ForEachChunk<8, 4, 2>(copy);
  }
  // The whole grid may be waiting for this stage, so its loop has no branch: a chunk is all data or all zeros, and
  // those in which a line ends follow, a lane for each line.
  const auto copy = [&](bool wanted, uint32_t to, const char* chunk, int line, int byte) {
    const int left = line < lines.count ? lines.bytes - byte : 0;
    const bool data = left >= 16;
    ptx::CopyChunkOrZerosIf(wanted & (data | (left <= 0)), to, chunk, data);
  };
  layout.flat ? lines_of(padded).ForEachChunk<32, 1, 4>(copy) : lines_of(padded).ForEachChunk<8, 1, 4>(copy);
#pragma unroll 1
  for (int line = Lane(); line < lines.count; line += 32) {
    const uint32_t end = lines.to + line * lines.pitch + lines.bytes, valid = end % 16;
    const char* const chunk = lines.from + line * lines.stride + lines.bytes - valid;
    if (valid == 0) continue;
    chunk + 16 <= source.end ? ptx::CopyPartialChunk(end - valid, chunk, valid)
                             : CopyLastChunk(end - valid, chunk, valid);
  }
}

template <class Acc>
SPLITK_DEVICE void LoadSlice(const StagedParams& p, const Block& block, const BlockReducer<Acc>& reducer, int warp) {
  const Range slice = ElementsOf(p.schedule, block);
  Ring ring(p.schedule, warp);
  Produce<kStagedArrivals>(p.schedule, reducer, ring, warp, (slice.size() + p.stage_k - 1) >> (__ffs(p.stage_k) - 1),
                           [&](int index) {
                             const int k = slice.begin + index * p.stage_k, depth = min(p.stage_k, slice.end - k);
                             LoadOperand(p, kA, block, k, depth, ring);
                             if (!block.diagonal) LoadOperand(p, kB, block, k, depth, ring);
                             __syncwarp();
                             ptx::ArriveAfterCopies(ring.full());
                             if (ptx::Elect()) ptx::Arrive(ring.full());
                           });
}

SPLITK_DEVICE void PrefetchMaps(const StagedParams& p) {
  if (threadIdx.x == kLoadThreads) {
    if (p.sources[kA].layout.copy == Copy::kTmaTensor) ptx::PrefetchTensorMap(&p.maps[kA]);
    if (p.sources[kB].layout.copy == Copy::kTmaTensor) ptx::PrefetchTensorMap(&p.maps[kB]);
  }
}

}  // namespace splitk
