// Reads f32, bf16 widened to it, and f64.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ffi/cuda/mma/read_halves.cuh"
#include "ffi/cuda/pipeline/widen.cuh"

namespace splitk {

template <Role kRole>
class FloatReader : HalfReader<kRole> {
  using Cursor::At, Cursor::pitch_;

 public:
  using HalfReader<kRole>::HalfReader;

  // With kRound, to tf32. That happens inside each branch, where it also moves a value to the register that needs it.
  template <bool kRound, class F, int kDepth, int kStrips>
  SPLITK_DEVICE void Load(F format, float (&r)[kDepth][kStrips][4], int stage, int k) const {
    // Visits each pair of neighbours along K, with the first one's k.
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kDepth * kStrips * 2; ++i)
        visit(i / 2 / kStrips, i / 2 % kStrips, i % 2, i / 2 / kStrips * 16 + i % 2 * 8);
    };
    const auto set = [&](int d, int s, int pair, float x, float y) {
      r[d][s][2 * pair] = kRound ? ptx::RoundToTf32(x) : x;
      r[d][s][2 * pair + 1] = kRound ? ptx::RoundToTf32(y) : y;
    };
    const int at = At(stage, k);
    if (format.dtype == DType::kBF16) {
      uint32_t bits[kDepth][kStrips][2];
      HalfReader<kRole>::Load(format, bits, stage, k);
      for_each([&](int d, int s, int pair, int) {
        for (int i = 0; i < 2; ++i) r[d][s][2 * pair + i] = FromBF16Pair(bits[d][s][pair], i);
      });
    } else if (kStrips > 1 && format.reading == Reading::kRowPairs) {
      for_each([&](int d, int s, int pair, int dk) {
        if (s % 2 != 0) return;
        const float2 x = this->template ReadRowPair<float, float2, kStrips>(at, s, dk);
        const float2 y = this->template ReadRowPair<float, float2, kStrips>(at, s, dk + 1);
        set(d, s, pair, x.x, y.x);
        if (s + 1 < kStrips) set(d, s + 1, pair, x.y, y.y);
      });
    } else if (format.reading == Reading::kDepthPairs) {
      for_each([&](int d, int s, int pair, int dk) {
        const float2 x = Read<float2>(at + s * 8 * pitch_ + dk * 4);
        set(d, s, pair, x.x, x.y);
      });
    } else {
      this->template WithElements<float>(format.reading, at, [&](auto element) {
        for_each([&](int d, int s, int pair, int dk) { set(d, s, pair, element(s, dk), element(s, dk + 1)); });
      });
    }
  }
};

// The f64 instruction is 4 deep: a lane holds k = t, t + 4, and so on.
template <Role kRole>
class DoubleReader : Cursor {
 public:
  SPLITK_DEVICE DoubleReader(const StagedParams& p, const Block& block, int row) : Cursor(p, kRole, block) {
    Place(row + Lane() / 4, Lane() % 4);
  }

  template <class F, int kStrips, int kValues>
  SPLITK_DEVICE void Load(F format, double (&r)[kStrips][kValues], int stage, int k) const {
    WithElements<double>(format.reading, At(stage, k), [&](auto element) {
#pragma unroll
      for (int i = 0; i < kStrips * kValues; ++i) r[i % kStrips][i / kStrips] = element(i % kStrips, i / kStrips * 4);
    });
  }
};

// The reader of kStrips strips as Real, for a kernel with these parameters.
template <class Params, class Real, Role kRole, int kStrips>
struct ReaderOf {
  using Type = std::conditional_t<std::is_same_v<Real, double>, DoubleReader<kRole>, FloatReader<kRole>>;
};

}  // namespace splitk
