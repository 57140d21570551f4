// tf32, from an f32 A and an f32 or bf16 B, in any layout.
//
// wgmma takes tf32 only K-major, and would truncate f32. So A goes through registers, and B is first rewritten
// into one of two buffers behind the ring: rounded, and transposed if need be. That happens while the stage before is
// multiplied from the other buffer. Of each 8 along K, both operands have the even ones first, as in the mma kernel.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ffi/cuda/pipeline/scalars.cuh"
#include "ffi/cuda/pipeline/widen.cuh"
#include "ffi/cuda/wgmma/stage.cuh"

namespace splitk {

constexpr int kNextLine = kSwizzledLine + 16;  // What the lowest bit of a full line's index changes in an address.

// A thread moves 16 elements: 4 columns by 4 of K if B is MN-major, and otherwise 1 by 16. No access to f32 that is at
// least 32 columns wide has a bank conflict.
template <int kCols, int kDepth>
class Rewriter {
 public:
  static constexpr int kBoxBytes = kCols * kSwizzledLine;
  static constexpr int kBufferBytes = kCols * kDepth * sizeof(float);

  SPLITK_DEVICE Rewriter(const WgmmaSource& source, int origin, int thread) {
    const int size = source.element_bytes;
    if (source.mn_major) {
      const int col = thread % (kCols / 4) * 4, chunk = thread / (kCols / 4) ^ (col / 8 % 4);
      from_ = Swizzled(chunk / 2 * 8 + chunk % 2, col * size, source);
      to_ = Swizzled(col, chunk * 16, kSwizzledLine, kBoxBytes);
    } else {
      const int col = thread % kCols, k = thread / kCols * 16;
      from_ = Swizzled(col, k * size, source);
      to_ = Swizzled(col, k * sizeof(float), kSwizzledLine, kBoxBytes);
    }
    from_ = Keep(origin + from_);
    to_ = Keep(to_);
    two_lines_ = Keep(Swizzled(2, 0, source));
    four_lines_ = Keep(Swizzled(4, 0, source));
    kind_ = Uniform(thread >= kCols * kDepth / 16 ? 0 : source.mn_major ? size : -size);
  }

  SPLITK_DEVICE void operator()(int stage, int buffer) const {
    if (kind_ == 0) return;
    const int from = stage + from_, to = buffer + to_;
    if (kind_ > 0) {
      kind_ == 4 ? Move<4, true>(from, to) : Move<2, true>(from, to);
    } else {
      kind_ == -4 ? Move<4, false>(from, to) : Move<2, false>(from, to);
    }
    ptx::FenceForWgmma();
  }

 private:
  template <int kSize, bool kMnMajor>
  SPLITK_DEVICE void Move(int from, int to) const {
    constexpr int kPerLoad = kMnMajor ? 4 : 16 / kSize;
    Pack<uint32_t, kPerLoad * kSize / 4> loads[16 / kPerLoad];
#pragma unroll
    for (int i = 0; i < 16 / kPerLoad; ++i) {
      const int step = kMnMajor ? (i % 2 * two_lines_) ^ (i / 2 * four_lines_) : i * 16;
      loads[i] = Read<std::decay_t<decltype(loads[0])>>(from ^ step);
    }
#pragma unroll
    for (int store = 0; store < 4; ++store) {
      Pack<float, 4> chunk;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int element = kMnMajor ? 4 * i + store : store / 2 * 8 + 2 * i + store % 2;
        const uint32_t word = loads[element / kPerLoad].v[element % kPerLoad * kSize / 4];
        chunk.v[i] = kSize == 4 ? ptx::RoundToTf32(__uint_as_float(word)) : FromBF16Pair(word, element % 2);
      }
      Write(to ^ (store * (kMnMajor ? kNextLine : 16)), chunk);
    }
  }

  int from_, to_, two_lines_, four_lines_;
  int kind_;  // The size of an element, negated if B is K-major. 0 in a thread that has nothing to move.
};

// A's rows come interleaved.
template <int kFragments, int kStageDepth>
class FloatGroup {
 public:
  static constexpr int kDepth = kStageDepth;
  static constexpr int kArrivals = 1;

  SPLITK_DEVICE FloatGroup(const WgmmaParams& p, const Block& block, int warp)
      : a_(p.sources[kA]),
        rewrite_(p.sources[block.diagonal ? kA : kB], block.diagonal ? 0 : a_.bytes, warp * 32 + Lane()),
        buffers_(p.schedule, RewriteB::kBufferBytes) {
    const int row = warp * kFragmentRows + Lane() / 4 * 2, k = Lane() % 4 * 2;
    first_ = Keep(a_.mn_major ? Swizzled(k, row * 4, a_) : Swizzled(row, k * 4, a_));
  }

  SPLITK_DEVICE void Run(float (&sums)[kFragments][4], int stages, Ring& ring) {
    a_.mn_major ? Run<true>(sums, stages, ring) : Run<false>(sums, stages, ring);
  }

 private:
  using RewriteB = Rewriter<kFragments * kFragmentCols, kDepth>;
  static constexpr int kSteps = kDepth / 8;

  // Of each step a lane has a square of two rows by two of K, which is a pair from each of two lines.
  template <bool kMnMajor>
  SPLITK_DEVICE void Fetch(float2 (&pairs)[kSteps][2], const Ring& ring) {
    buffers_.Turn();
    ring.WaitUntilFull();
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int s = i / 2, at = (ring.offset() + first_) ^ (i % 2 * kNextLine);
      pairs[s][i % 2] =
          Read<float2>(kMnMajor ? at + s * 8 * kSwizzledLine : (at ^ (s % 4 * 32)) + s / 4 * a_.box_bytes);
    }
    rewrite_(ring.offset(), buffers_.offset());
  }

  // A turn starts one stage's instructions and reads the next stage. If any were still running between turns, ptxas
  // would give each layout's loop registers of its own for A.
  template <bool kMnMajor>
  SPLITK_DEVICE void Run(float (&sums)[kFragments][4], int stages, Ring& ring) {
    float2 pairs[kSteps][2];
    Fetch<kMnMajor>(pairs, ring);
#pragma unroll 1
    do {
      uint32_t a[kSteps][4];
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i) {
        const int row = i % 2, k = i / 2 % 2;
        const float2 pair = pairs[i / 4][kMnMajor ? k : row];
        a[i / 4][i % 4] = __float_as_uint(ptx::RoundToTf32((kMnMajor ? row : k) ? pair.y : pair.x));
      }
      const uint64_t b = buffers_.descriptor();
      ptx::Pin(a);
      ptx::Pin(sums);
      buffers_.Meet();
      ptx::WgmmaFence();
#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
        ptx::WgmmaFromRegisters<ptx::Input::kTf32>(sums, a[s], b + (s / 4 * RewriteB::kBoxBytes + s % 4 * 32) / 16);
      }
      ptx::WgmmaCommit();
      ReleaseOnce(ring.empty());
      ring.Advance();
      if (--stages > 0) Fetch<kMnMajor>(pairs, ring);
      ptx::WgmmaWait<0>();
      ptx::Pin(sums);
    } while (stages > 0);
  }

  const WgmmaSource& a_;
  const RewriteB rewrite_;
  Buffers buffers_;
  int first_;
};

}  // namespace splitk
