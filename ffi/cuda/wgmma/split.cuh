// bf16 weights, straight from shared memory, by a narrow f32 operand, in any layout.
//
// B is rewritten into one of two buffers behind the ring as twice as many columns of bf16: its leading 8 bits, and the
// next 8. That is more accurate than tf32, and spares A the way through registers.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "ffi/cuda/pipeline/widen.cuh"
#include "ffi/cuda/wgmma/stage.cuh"

namespace splitk {

template <int kFragments>
class SplitGroup {
 public:
  static constexpr int kDepth = kUnit;
  static constexpr int kArrivals = 1;

  // A thread of the first warpgroup moves 4 of K in one column of each fragment.
  SPLITK_DEVICE SplitGroup(const WgmmaParams& p, const Block&, int warp)
      : p_(p), a_(DescriptorAt(warp / 4 * kHalfBoxBytes, kSwizzledLine)), buffers_(p.schedule, 2 * kPartBytes) {
    const WgmmaSource& b = p.sources[kB];
    const int col = Lane() % 8, k = warp % 4 * 16 + Lane() / 8 * 4;
    from_ = Keep(b.mn_major ? Swizzled(k, col * 4, b) : Swizzled(col, k * 4, b));
    to_ = Keep(Swizzled(col, k * 2, kSwizzledLine, 0));
    moves_ = Uniform(warp >= 4 ? kNothing : b.mn_major ? kMnMajor : kKMajor);
  }

  SPLITK_DEVICE void Run(float (&sums)[kFragments][4], int stages, Ring& ring) {
    float parts[2 * kFragments][4] = {};
    p_.sources[kA].mn_major ? Run<true>(parts, stages, ring) : Run<false>(parts, stages, ring);
    // Inf in either operand makes NaN of the low part's sum. The high part's is what f32 would give.
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) {
      const float high = parts[i / 4][i % 4];
      sums[i / 4][i % 4] = isfinite(high) ? high + parts[kFragments + i / 4][i % 4] : high;
    }
  }

 private:
  enum { kNothing, kMnMajor, kKMajor };
  static constexpr int kFragmentBytes = kFragmentCols * kSwizzledLine;
  static constexpr int kPartBytes = kFragments * kFragmentBytes;

  template <bool kAMnMajor>
  SPLITK_DEVICE void Run(float (&parts)[2 * kFragments][4], int stages, Ring& ring) {
    const int b_offset = p_.sources[kA].bytes;
    uint32_t previous = 0;
    ptx::Pin(parts);
#pragma unroll 1
    do {
      buffers_.Turn();
      const uint64_t a = a_ + (static_cast<uint32_t>(ring.offset()) >> 4), b = buffers_.descriptor();
      ring.WaitUntilFull();
      if (moves_ == kKMajor) Rewrite<false>(ring.offset() + b_offset);
      if (moves_ == kMnMajor) Rewrite<true>(ring.offset() + b_offset);
      ptx::WgmmaWait<0>();
      buffers_.Meet();
      ptx::WgmmaFence();
#pragma unroll
      for (int step = 0; step < kUnit / 16; ++step) {
        ptx::Wgmma<ptx::Input::kBF16, kAMnMajor, false>(parts, a + step * (kAMnMajor ? 128 : 2), b + step * 2);
      }
      ptx::WgmmaCommit();
      if (previous) ReleaseOnce(previous);
      previous = ring.empty();
      ring.Advance();
    } while (--stages > 0);
    ptx::WgmmaWait<0>();
    ReleaseOnce(previous);
    ptx::Pin(parts);
  }

  template <bool kBMnMajor>
  SPLITK_DEVICE void Rewrite(int origin) const {
    constexpr int kLineBytes = kFragments < 4 ? kFragments * kFragmentCols * 4 : kSwizzledLine;
    Quad<float> x[kFragments];
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      if constexpr (kBMnMajor) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          x[f].v[i] =
              Read<float>(origin + (from_ ^ Swizzled(i, f * kFragmentCols * 4, kLineBytes, kUnit * kLineBytes)));
        }
      } else {
        x[f] = Read<Quad<float>>(origin + from_ + f * kFragmentBytes);
      }
    }
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      uint2 high, low;
      Split(x[f].v[0], x[f].v[1], high.x, low.x);
      Split(x[f].v[2], x[f].v[3], high.y, low.y);
      Write(buffers_.offset() + to_ + f * kFragmentBytes, high);
      Write(buffers_.offset() + to_ + f * kFragmentBytes + kPartBytes, low);
    }
    ptx::FenceForWgmma();
  }

  // The high part is cut, not rounded, so that no finite number becomes Inf.
  static SPLITK_DEVICE void Split(float x, float y, uint32_t& high, uint32_t& low) {
    high = ptx::TruncateToBF16Pair(x, y);
    low = BitCast<uint32_t>(__floats2bfloat162_rn(x - FromBF16Pair(high, 0), y - FromBF16Pair(high, 1)));
  }

  const WgmmaParams& p_;
  const uint64_t a_;
  Buffers buffers_;
  int from_, to_, moves_;
};

}  // namespace splitk
