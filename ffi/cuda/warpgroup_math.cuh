// One warpgroup's run of stages, on 64 rows by 8 * kFragments columns, for each kind of operand that wgmma takes.
// A stage is released one step late, when the instructions that read it have finished.
#pragma once

#include <cstdint>

#include "ffi/cuda/block.cuh"
#include "ffi/cuda/ptx/copy.cuh"
#include "ffi/cuda/ptx/wgmma.cuh"
#include "ffi/cuda/widen.cuh"

namespace splitk {

// With K outermost a box has 64 rows. With K innermost one box holds the whole tile, which comes to the same stride.
constexpr int kBoxRows = 64;
constexpr int kBoxBytes = kBoxRows * kUnit * 2;

SPLITK_DEVICE uint64_t DescriptorAt(int offset, int line_bytes) {
  return ptx::MatrixDescriptor(ptx::SharedAddress(shared_memory) + offset, line_bytes, kBoxBytes);
}

// f16 or bf16, both straight from shared memory.
template <bool kBF16, int kFragments>
class HalfGroup {
 public:
  static constexpr int kArrivals = 1;  // That release a stage.

  SPLITK_DEVICE HalfGroup(const WgmmaParams& p, const Block& block, int warp)
      : p_(p),
        b_step_(block.diagonal ? 128 : p.b_line_bytes),
        a_(DescriptorAt(warp / 4 * kBoxBytes, 128)),
        b_(DescriptorAt(block.diagonal ? 0 : p.sources[kA].bytes, b_step_)) {}

  SPLITK_DEVICE void Run(float (&sums)[kFragments][4], int units, Ring& ring) const {
    if (p_.sources[kA].k_outer) {
      p_.sources[kB].k_outer ? Run<true, true>(sums, units, ring) : Run<true, false>(sums, units, ring);
    } else {
      p_.sources[kB].k_outer ? Run<false, true>(sums, units, ring) : Run<false, false>(sums, units, ring);
    }
  }

 private:
  template <bool kAOuter, bool kBOuter>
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
        ptx::Wgmma<kBF16, kAOuter, kBOuter>(sums, a_ + (stage + step * (kAOuter ? 128 : 2)),
                                            b_ + (stage + step * (kBOuter ? b_step_ : 2)));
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
    if (kFragments * kFragmentCols >= kLeastPairedCols && p_.schedule.paired) {
      if (threadIdx.x % 64 == 0) ptx::ArriveAtRank(empty, threadIdx.x / 64 % 2);
    } else if (threadIdx.x % 128 == 0) {
      ptx::Arrive(empty);
    }
  }

  const WgmmaParams& p_;
  const uint32_t b_step_;  // Along 16 of K, in the descriptor's units of 16 bytes.
  const uint64_t a_, b_;
};

// 8-bit weights with K outermost, widened in registers while the stage before is multiplied, by f16 or bf16 with K
// innermost. A line of A is the tile's rows, and each warp has one swizzled chunk of it. Its rows come interleaved.
template <bool kBF16, int kFragments>
class ByteGroup {
 public:
  static constexpr int kArrivals = 128;

  SPLITK_DEVICE ByteGroup(const WgmmaParams& p, const Block&, int warp)
      : dtype_(p.a_dtype), b_(DescriptorAt(p.sources[kA].bytes, 128)) {
    const int line_bytes = p.schedule.tile_rows, line = Lane() * line_bytes;
    a_[0] = Keep(line + ((warp * 16) ^ (line / 128 * 16 & (line_bytes - 1))));
    a_[1] = Keep(a_[0] + 32 * line_bytes);
  }

  SPLITK_DEVICE void Run(float (&sums)[kFragments][4], int units, Ring& ring) const {
    if (dtype_ == DType::kI8) return Run<DType::kI8>(sums, units, ring);
    dtype_ == DType::kE4M3 ? Run<DType::kE4M3>(sums, units, ring) : Run<DType::kE5M2>(sums, units, ring);
  }

 private:
  static constexpr int kSteps = kUnit / 16;

  template <DType kDType>
  SPLITK_DEVICE void Run(float (&sums)[kFragments][4], int units, Ring& ring) const {
    uint32_t previous = 0;
    const auto multiply_stage = [&](uint32_t (&a)[kSteps][4]) {
      ring.WaitUntilFull();
      uint32_t m[2 * kSteps];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ptx::LoadMatrices<true>(ring.address() + a_[i], m[4 * i], m[4 * i + 1], m[4 * i + 2], m[4 * i + 3]);
      }
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i) a[i / 4][i % 4] = Widen<kBF16, true, kDType>(m[i / 2], i % 2);
      ptx::Pin(a);
      const uint64_t b = b_ + (static_cast<uint32_t>(ring.offset()) >> 4);
      ptx::WgmmaFence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        ptx::WgmmaFromRegisters<kBF16>(sums, a[step], b + step * 2);
      }
      ptx::WgmmaCommit();
      ptx::WgmmaWait<1>();
      if (previous) ptx::Arrive(previous);
      previous = ring.empty();
      ring.Advance();
    };
    uint32_t even[kSteps][4], odd[kSteps][4];
    ptx::Pin(sums);
#pragma unroll 1
    while (true) {
      multiply_stage(even);
      if (--units == 0) break;
      multiply_stage(odd);
      if (--units == 0) break;
    }
    ptx::WgmmaWait<0>();
    ptx::Arrive(previous);
    ptx::Pin(sums);
  }

  const DType dtype_;
  const uint64_t b_;
  int a_[2];  // The lane's line in each half of a stage.
};

}  // namespace splitk
