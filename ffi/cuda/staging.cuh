// The loading side of the kernels that take any size and alignment. Four warps copy operands into the ring as they lie
// in memory, with no conversion; ffi/planner/geometry.h has the layout. The end of K is filled with zeros up to a
// multiple of 16, so the computing side checks no bound.
#pragma once

#include <cstdint>

#include "ffi/cuda/inbox.cuh"

namespace splitk {

constexpr int kLoadThreads = kLoadWarps * 32;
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

class LineLoader {
 public:
  SPLITK_DEVICE LineLoader(const StagedSource& source, const char* first, int rows)
      : source_(source), first_(first), policy_(ptx::CachePolicy(source.layout.read_once)), rows_(rows) {
    uint32_t thread = threadIdx.x;
    byte_ = source.chunks.Pop(thread) * 16;
    line_step_ = source.chunks.Divide(kLoadThreads);
    line_ = thread < line_step_ ? thread : INT32_MAX;
  }

  // Copies `depth` of K from `k` on. With `roomy`, the operand goes on for at least 16 bytes after the last line.
  SPLITK_DEVICE void Load(uint32_t stage, int k, int depth, bool roomy, uint32_t barrier) const {
    const StagedOperand& layout = source_.layout;
    const char* const from = first_ + k * KBytes(layout);
    const uint32_t to = stage + layout.offset + reinterpret_cast<uintptr_t>(from) % 16;
    const auto lines_of = [&](int d) { return layout.flat ? 1 : layout.k_outer ? d : rows_; };
    const auto bytes_of = [&](int d) {
      return layout.flat ? d * layout.pitch : (layout.k_outer ? rows_ : d) * layout.element_bytes;
    };
    const int lines = lines_of(depth), bytes = bytes_of(depth);
    const bool exact = depth % kStepK == 0 && (to | bytes) % 16 == 0 && (layout.flat || layout.aligned);

    if (!roomy && !exact) {
      const int padded = RoundUp(depth, kStepK);
      ForEachChunk(to, from, lines_of(padded), bytes_of(padded), [&](uint32_t t, const char* f, int line, int byte) {
        const int valid = line < lines ? min(max(bytes - byte, 0), 16) : 0;
        ptx::CopyPartialChunk(t, valid ? f : first_ - reinterpret_cast<uintptr_t>(first_) % 16, valid);
      });
    } else if (SPLITK_HOPPER && source_.bulk) {
      // A warp issues its bulk copies one lane at a time, so neighbouring lines go to different warps.
#pragma unroll 1
      for (int line = Lane() * kLoadWarps + threadIdx.x / 32; line < lines; line += kLoadThreads) {
        const uint32_t start = to + line * layout.pitch, shift = start % 16;
        const int size = RoundUp(bytes + shift, 16u);
        ptx::ExpectBytes(barrier, size);
        ptx::CopyBulk(start - shift, from + line * layout.line_stride - shift, size, barrier, policy_);
      }
    } else {
      ForEachChunk(to, from, lines, bytes, [&](uint32_t t, const char* f, int, int) { ptx::CopyChunk(t, f, policy_); });
    }
  }

 private:
  // Visits this thread's share of the aligned chunks that cover the lines, with each one's line and its offset from the
  // start of that line, which may be negative.
  template <class Copy>
  SPLITK_DEVICE void ForEachChunk(uint32_t to, const char* from, int lines, int bytes, Copy copy) const {
    const StagedOperand& layout = source_.layout;
    if (line_ >= lines) return;
#pragma unroll 1
    for (int byte = byte_; byte < bytes + 15; byte += source_.chunks.value() * 16) {
      uint32_t t = to + line_ * layout.pitch + byte;
      uintptr_t f = reinterpret_cast<uintptr_t>(from) + line_ * layout.line_stride + byte;
#pragma unroll 2
      for (int line = line_; line < lines; line += line_step_) {
        const int start = byte - static_cast<int>(t % 16);
        if (start < bytes) copy(t & ~15u, reinterpret_cast<const char*>(f & ~uintptr_t{15}), line, start);
        t += line_step_ * layout.pitch;
        f += line_step_ * layout.line_stride;
      }
    }
  }

  const StagedSource& source_;
  const char* first_;
  uint64_t policy_;
  int rows_, byte_, line_, line_step_;
};

SPLITK_DEVICE void LoadSlice(const StagedParams& p, const Block& block) {
  const Schedule& s = p.schedule;
  const LineLoader a(p.a, RowAddress(p, kA, block, block.row), min(s.tile_rows, p.to.m - block.row));
  const LineLoader b(p.b, RowAddress(p, kB, block, block.col), min(s.tile_cols, p.to.n - block.col));
  const Range slice = ElementsOf(s, block);
  Ring ring(s);
#pragma unroll 1
  for (int k = slice.begin; k < slice.end; k += p.stage_k) {
    const int depth = min(p.stage_k, slice.end - k);
    const bool roomy = k + depth + 16 <= s.k;
    const uint32_t stage = ptx::SharedAddress(shared_memory) + ring.offset();
    ring.WaitUntilEmpty();
    a.Load(stage, k, depth, roomy, ring.full());
    if (!block.diagonal) b.Load(stage, k, depth, roomy, ring.full());
    ptx::ArriveAfterCopies(ring.full());
    ring.Advance();
  }
}

// Sets the block up, and has the loading warps do all their work. Returns the index of a computing warp, or a negative
// number for a loading one.
template <class Acc>
SPLITK_DEVICE int StartStaging(const StagedParams& p, const Block& block, const Inbox<Acc>& inbox) {
  const int warp = Warp() - kLoadWarps;
  if (warp == 0) {
    Ring(p.schedule).Init(kLoadThreads, blockDim.x / 32 - kLoadWarps);
    inbox.Init();
  }
  __syncthreads();
  inbox.Announce();
  if (warp < 0) {
    LoadSlice(p, block);
    __syncwarp();
  } else {
    inbox.Prefetch(threadIdx.x - kLoadThreads);
  }
  return warp;
}

}  // namespace splitk
