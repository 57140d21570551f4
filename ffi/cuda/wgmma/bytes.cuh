// 8-bit weights, widened in registers while the stage before is multiplied, by K-major f16 or bf16.
//
// If A is MN-major, a line is the tile's rows, each warp has one swizzled chunk of it, and its rows come interleaved.
// If it is K-major, a line is a row's 64 bytes. A lane then loads its pairs one by one, since ldmatrix would hand it
// four neighbours along K, and B's order is fixed.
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
      : dtype_(p.a_dtype), mn_major_(p.sources[kA].mn_major), b_(DescriptorAt(p.sources[kA].bytes, 128)) {
    const int row = warp * kFragmentRows;
    a_ = Keep(mn_major_ ? Swizzled(Lane(), row, p.sources[kA]) : Swizzled(row + Lane() / 4, Lane() % 4 * 2, kDepth, 0));
    half_stage_ = Keep(p.sources[kA].bytes / 2);
  }

  SPLITK_DEVICE void Run(float (&sums)[kFragments][4], int units, Ring& ring) const {
    if (dtype_ == DType::kI8) return Run<DType::kI8>(sums, units, ring);
    dtype_ == DType::kE4M3 ? Run<DType::kE4M3>(sums, units, ring) : Run<DType::kE5M2>(sums, units, ring);
  }

 private:
  static constexpr int kSteps = kUnit / 16;
  static constexpr bool kBF16 = kInput == ptx::Input::kBF16;

  template <DType kDType>
  SPLITK_DEVICE void Load(uint32_t (&a)[kSteps][4], const Ring& ring) const {
    if (mn_major_) {
      uint32_t m[2 * kSteps];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ptx::LoadMatrices<true>(ring.address() + a_ + i * half_stage_, m[4 * i], m[4 * i + 1], m[4 * i + 2],
                                m[4 * i + 3]);
      }
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i) a[i / 4][i % 4] = Widen<kBF16, true, kDType>(m[i / 2], i % 2);
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i) {
        const int at = ((ring.offset() + a_) ^ i / 4 * 16) + i % 2 * 8 * kDepth + i % 4 / 2 * 8;
        a[i / 4][i % 4] = Widen<kBF16, false, kDType>(Read<uint16_t>(at), 0);
      }
    }
  }

  // ptxas gives each of these loops registers of its own for A, and has none left for a loop for each layout.
  template <DType kDType>
  SPLITK_DEVICE void Run(float (&sums)[kFragments][4], int units, Ring& ring) const {
    uint32_t previous = 0;
    const auto multiply_stage = [&](uint32_t (&a)[kSteps][4]) {
      ring.WaitUntilFull();
      Load<kDType>(a, ring);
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
  const bool mn_major_;
  const uint64_t b_;
  int a_, half_stage_;
};

}  // namespace splitk
