// f16 or bf16, both straight from shared memory. A stage is released one step late, when the instructions that read it
// have finished.
#pragma once

#include <cstdint>

#include "ffi/cuda/wgmma/stage.cuh"

namespace splitk {

template <ptx::Input kInput, int kFragments>
class HalfGroup {
 public:
  static constexpr int kDepth = kUnit;
  static constexpr int kArrivals = 1;

  SPLITK_DEVICE HalfGroup(const WgmmaParams& p, const Block& block, int warp)
      : p_(p),
        b_step_(block.diagonal ? 128 : p.sources[kB].line_bytes),
        a_(DescriptorAt(warp / 4 * kHalfBoxBytes, 128)),
        b_(DescriptorAt(block.diagonal ? 0 : p.sources[kA].bytes, b_step_)) {}

  SPLITK_DEVICE void Run(float (&sums)[kFragments][4], int units, Ring& ring) const {
    if (p_.sources[kA].mn_major) {
      p_.sources[kB].mn_major ? Run<true, true>(sums, units, ring) : Run<true, false>(sums, units, ring);
    } else {
      p_.sources[kB].mn_major ? Run<false, true>(sums, units, ring) : Run<false, false>(sums, units, ring);
    }
  }

 private:
  template <bool kAMnMajor, bool kBMnMajor>
  SPLITK_DEVICE void Run(float (&sums)[kFragments][4], int units, Ring& ring) const {
    uint32_t previous = 0;
    int unit = 0;
    ptx::Pin(sums);
#pragma unroll 1
    do {
      ring.WaitUntilFull();
      const uint32_t stage = ring.offset() >> 4;
      ptx::WgmmaFence();
#pragma unroll
      for (int step = 0; step < kUnit / 16; ++step) {
        ptx::Wgmma<kInput, kAMnMajor, kBMnMajor>(sums, a_ + (stage + step * (kAMnMajor ? 128 : 2)),
                                                 b_ + (stage + step * (kBMnMajor ? b_step_ : 2)));
      }
      ptx::WgmmaCommit();
      ptx::WgmmaWait<1>();
      if (unit > 0) Release(previous);
      previous = ring.empty();
      ring.Advance();
    } while (++unit < units);
    ptx::WgmmaWait<0>();
    Release(previous);
    ptx::Pin(sums);
  }

  SPLITK_DEVICE void Release(uint32_t empty) const {
    if (kFragments * kFragmentCols < kLeastMulticastCols || !p_.schedule.multicast) return ReleaseOnce(empty);
    if (threadIdx.x % 64 == 0) ptx::ArriveAtRank(empty, threadIdx.x / 64 % 2);
  }

  const WgmmaParams& p_;
  const uint32_t b_step_;  // Along 16 of K, in the descriptor's units of 16 bytes.
  const uint64_t a_, b_;
};

}  // namespace splitk
