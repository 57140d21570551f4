// The loading side of the kernels that take any size and alignment. Four warps copy operands into the ring as they lie
// in memory, with no conversion; ffi/planner/geometry.h has the layout. The end of K is filled with zeros up to a
// multiple of 16, so the computing side checks no bound.
#pragma once

#include <cstdint>

#include "ffi/cuda/boxes.cuh"
#include "ffi/cuda/inbox.cuh"

namespace splitk {

constexpr int kStagedThreads = kLoadThreads + kMathWarps * 32;
constexpr int kStepK = 16;

// The part of K that a block covers, in elements.
SPLITK_DEVICE Range ElementsOf(const Schedule& schedule, const Block& block) {
  return {block.units.begin * kUnit, min(block.units.end * kUnit, schedule.k)};
}

SPLITK_DEVICE int64_t RowBytes(const StagedOperand& layout) {
  return layout.k_outer ? layout.element_bytes : layout.line_stride;
}

SPLITK_DEVICE int64_t KBytes(const StagedOperand& layout) {
  return layout.k_outer ? layout.line_stride : layout.element_bytes;
}

// The address of element (row, 0). A slice starts a multiple of 16 bytes further on.
SPLITK_DEVICE const char* RowAddress(const StagedParams& p, Role role, const Block& block, int row) {
  const StagedSource& source = role == kA ? p.a : p.b;
  const int64_t entry = block.entry == 0 ? 0 : p.to.batch.Offset(role, block.entry);
  return source.data + entry * source.layout.element_bytes + row * RowBytes(source.layout);
}

// Where the computing side finds one operand in a stage.
struct StageView {
  int offset, pitch;

  SPLITK_DEVICE StageView(const StagedParams& p, Role role, const Block& block) {
    if (block.diagonal) role = kA;
    const StagedOperand& layout = role == kA ? p.a.layout : p.b.layout;
    const char* first = RowAddress(p, role, block, role == kA ? block.row : block.col);
    offset = layout.offset + reinterpret_cast<uintptr_t>(first) % 16;
    pitch = layout.pitch;
  }
};

// One operand's share of the loading. Every loading warp takes part in every stage.
class OperandLoader {
 public:
  SPLITK_DEVICE OperandLoader(const StagedParams& p, Role role, const Block& block, int warp)
      : layout_(role == kA ? p.a.layout : p.b.layout),
        boxes_(role == kA ? p.a_boxes : p.b_boxes),
        box_loader_(role == kA ? p.a_map : p.b_map, boxes_, p.to.batch, block.entry),
        policy_(ptx::CachePolicy(layout_.read_once)),
        row_(role == kA ? block.row : block.col),
        rows_(role == kA ? min(p.schedule.tile_rows, p.to.m - row_) : min(p.schedule.tile_cols, p.to.n - row_)),
        first_(RowAddress(p, role, block, row_)),
        warp_((warp + (role == kA ? 0 : kLoadWarps / 2)) % kLoadWarps) {}

  // Copies `depth` of K from `k` on. With `roomy`, the operand goes on for at least 16 bytes after the last line.
  SPLITK_DEVICE void Load(uint32_t stage, int k, int depth, bool roomy, uint32_t barrier) const {
    if (SPLITK_HOPPER && layout_.copy == Copy::kBoxes) return LoadBoxes(stage + layout_.offset, k, depth, barrier);
    const char* const from = first_ + k * KBytes(layout_);
    const uint32_t to = stage + layout_.offset + reinterpret_cast<uintptr_t>(first_) % 16;
    const int lines = Lines(depth), bytes = Bytes(depth);
    if (!roomy && (depth % kStepK != 0 || (to | bytes) % 16 != 0 || !(layout_.flat || layout_.aligned))) {
      const int padded = RoundUp(depth, kStepK);
      const char* const anywhere = first_ - reinterpret_cast<uintptr_t>(first_) % 16;
      LoadChunks(to, from, Lines(padded), Bytes(padded), barrier, [&](uint32_t t, const char* f, int line, int byte) {
        const int valid = line < lines ? min(max(bytes - byte, 0), 16) : 0;
        ptx::CopyPartialChunk(t, valid ? f : anywhere, valid);
      });
    } else if (SPLITK_HOPPER && layout_.copy == Copy::kBulk) {
      // A warp issues its bulk copies one lane at a time, so neighbouring lines go to different warps.
#pragma unroll 1
      for (int line = Lane() * kLoadWarps + warp_; line < lines; line += kLoadThreads) {
        const uint32_t start = to + line * layout_.pitch, shift = start % 16;
        const int size = RoundUp(bytes + shift, 16u);
        ptx::ExpectBytes(barrier, size);
        ptx::CopyBulk(start - shift, from + line * layout_.line_stride - shift, size, barrier, policy_);
      }
      __syncwarp();
    } else {
      LoadChunks(to, from, lines, bytes, barrier,
                 [&](uint32_t t, const char* f, int, int) { ptx::CopyChunk(t, f, policy_); });
    }
  }

 private:
  SPLITK_DEVICE int Lines(int depth) const { return layout_.flat ? 1 : layout_.k_outer ? depth : rows_; }

  SPLITK_DEVICE int Bytes(int depth) const {
    return layout_.flat ? depth * layout_.pitch : (layout_.k_outer ? rows_ : depth) * layout_.element_bytes;
  }

  // A box is as wide as the pitch, so the padding is read too, or filled with zeros.
  SPLITK_DEVICE void LoadBoxes(uint32_t to, int k, int depth, uint32_t barrier) const {
    const int lines = layout_.k_outer ? depth : 1;
    const int x = (layout_.k_outer ? row_ : k) >> boxes_.log2_packing, y = layout_.k_outer ? k : row_;
#pragma unroll 1
    for (int line = warp_ * boxes_.box_lines; line < lines; line += kLoadWarps * boxes_.box_lines) {
      if (ptx::Elect()) {
        ptx::ExpectBytes(barrier, boxes_.box_lines * layout_.pitch);
        box_loader_.Load(to + line * layout_.pitch, x, y + line, barrier);
      }
    }
  }

  // Calls `copy` for this thread's share of the aligned chunks that cover the lines, with each one's line and its offset
  // from the start of that line, which may be negative. A thread's lines are 16 apart, and so equally misaligned.
  template <class CopyOne>
  SPLITK_DEVICE void LoadChunks(uint32_t to, const char* from, int lines, int bytes, uint32_t barrier,
                                CopyOne copy) const {
    constexpr int kLinesAtOnce = 16, kThreadsPerLine = kLoadThreads / kLinesAtOnce;
    const int first_line = layout_.flat ? 0 : threadIdx.x / kThreadsPerLine;
    const int step = 16 * (layout_.flat ? kLoadThreads : kThreadsPerLine);
    to += first_line * layout_.pitch;
    from += first_line * layout_.line_stride;
#pragma unroll 1
    for (int byte = (threadIdx.x * 16 & (step - 1)) - to % 16; byte < bytes; byte += step) {
      uint32_t t = to + byte;
      const char* f = from + byte;
#pragma unroll 4
      for (int line = first_line; line < lines; line += kLinesAtOnce) {
        copy(t, f, line, byte);
        t += kLinesAtOnce * layout_.pitch;
        f += kLinesAtOnce * layout_.line_stride;
      }
    }
    ptx::HoldUntilCopied(barrier);
    __syncwarp();
  }

  const StagedOperand& layout_;
  const BoxedOperand& boxes_;
  const BoxLoader box_loader_;
  const uint64_t policy_;
  const int row_, rows_;
  const char* const first_;
  const int warp_;
};

// Sets the block up, and has the loading warps do all their work. Returns the index of a computing warp, or a negative
// number for a loading one.
template <class Acc>
SPLITK_DEVICE int StartStaging(const StagedParams& p, const Block& block, const Inbox<Acc>& inbox) {
  const int warp = Warp() - kLoadWarps, math_warps = blockDim.x / 32 - kLoadWarps;
  Ring ring(p.schedule);
  if (warp >= 0) {
    if (ptx::Elect()) {
      if (warp == 0 && p.a.layout.copy == Copy::kBoxes) ptx::PrefetchTensorMap(&p.a_map);
      if (warp == 0 && p.b.layout.copy == Copy::kBoxes) ptx::PrefetchTensorMap(&p.b_map);
#pragma unroll 1
      for (int stage = warp; stage < p.schedule.stages; stage += math_warps) {
        ptx::InitBarrier(ring.full(stage), kLoadWarps);
        ptx::InitBarrier(ring.empty(stage), math_warps);
      }
      if (warp == math_warps - 1) inbox.Init();
      ptx::FenceBarrierInit();
    }
    __syncwarp();
    ptx::SyncBlock();
    inbox.Announce();
    inbox.Prefetch(threadIdx.x - kLoadThreads);
    return warp;
  }

  const OperandLoader a(p, kA, block, warp + kLoadWarps), b(p, kB, block, warp + kLoadWarps);
  const Range slice = ElementsOf(p.schedule, block);
  ptx::SyncBlock();
  inbox.Announce();
#pragma unroll 1
  for (int k = slice.begin; k < slice.end; k += p.stage_k) {
    const int depth = min(p.stage_k, slice.end - k);
    const bool roomy = k + depth + 16 <= p.schedule.k;
    ring.WaitUntilEmpty();
    a.Load(ring.address(), k, depth, roomy, ring.full());
    if (!block.diagonal) b.Load(ring.address(), k, depth, roomy, ring.full());
    if (ptx::Elect()) ptx::Arrive(ring.full());
    ring.Advance();
  }
  return warp;
}

}  // namespace splitk
