// 8-bit weights with K outermost, widened in registers while the stage before is multiplied, by f16 or bf16 with K
// innermost. A line of A is the tile's rows, and each warp has one swizzled chunk of it. Its rows come interleaved.
#pragma once

#include <cstdint>

#include "ffi/cuda/pipeline/widen.cuh"
#include "ffi/cuda/wgmma/stage.cuh"

namespace splitk {

template <ptx::Input kInput, int kFragments>
class ByteGroup {
 public:
  static constexpr int kDepth = kUnit;
  static constexpr int kArrivals = 128;

  SPLITK_DEVICE ByteGroup(const WgmmaParams& p, const Block&, int warp)
      : dtype_(p.a_dtype), b_(DescriptorAt(p.sources[kA].bytes, 128)) {
    for (int i = 0; i < 2; ++i) a_[i] = Keep(Swizzled(32 * i + Lane(), warp * kFragmentRows, p.sources[kA]));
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
      for (int i = 0; i < 4 * kSteps; ++i)
        a[i / 4][i % 4] = Widen<kInput == ptx::Input::kBF16, true, kDType>(m[i / 2], i % 2);
      ptx::Pin(a);
      const uint64_t b = b_ + (static_cast<uint32_t>(ring.offset()) >> 4);
      ptx::WgmmaFence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        ptx::WgmmaFromRegisters<kInput>(sums, a[step], b + step * 2);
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
