// Reads int8 or fp8, four to a register, and widens them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ffi/cuda/pipeline/cursor.cuh"
#include "ffi/cuda/pipeline/widen.cuh"

namespace splitk {

template <Role kRole>
class ByteReader : Cursor {
 public:
  SPLITK_DEVICE ByteReader(const StagedParams& p, const Block& block, int row) : Cursor(p, kRole, block) {
    // A swizzled operand is a series of boxes with lines of 128 bytes. Chunk c of line l lies at c ^ (l % 8).
    const int twist = layout_.swizzled ? Lane() % 8 * 16 : 0;
    if (reading() == Reading::kPermuted) {
      Place(row + Lane() % 16, 0);
      twist_ = Keep(twist);
      step_ = Keep(layout_.swizzled ? layout_.box_step() : kSwizzledLine);
    } else if (kRole == kA && reading() == Reading::kMnMajorMatrices) {
      const int first = row + Lane() / 16 * 16;
      const auto place = [&](int r) {
        return layout_.swizzled ? r / kSwizzledLine * layout_.box_step() + (r % kSwizzledLine ^ twist) : r;
      };
      Place(place(first), Lane() % 16);
      step_ = Keep(place(first + 32) - place(first));
    } else {
      PlaceAtElement(row);
    }
  }

  template <class F, int kDepth, int kStrips>
  SPLITK_DEVICE void Load(F format, uint32_t (&r)[kDepth][kStrips], int stage, int k) const {
    if (format.reading == Reading::kPermuted) return LoadPermuted(r, At(stage, 0), k);
    const int at = At(stage, k);
    const auto for_each = [&](auto word) {
#pragma unroll
      for (int i = 0; i < kDepth * kStrips; ++i) r[i / kStrips][i % kStrips] = word(i % kStrips, i / kStrips * 16);
    };
    if constexpr (kRole == kA) {
      if (format.reading == Reading::kMnMajorMatrices) {
        uint32_t m[kDepth][kStrips];
        LoadTransposed(m, at);
        return for_each(
            [&](int s, int dk) { return __byte_perm(m[dk / 16][s & ~1], m[dk / 16][s | 1], s % 2 ? 0x7531 : 0x6420); });
      }
    }
    if (format.reading == Reading::kDepthPairs) {
      return for_each([&](int s, int dk) {
        const int first = at + s * 8 * pitch_ + dk;
        return __byte_perm(Read<uint16_t>(first), Read<uint16_t>(first + 8), 0x5410);
      });
    }
    WithElements<uint8_t>(format.reading, at, [&](auto byte) {
      for_each([&](int s, int dk) {
        return byte(s, dk) | byte(s, dk + 1) << 8 | byte(s, dk + 8) << 16 | uint32_t{byte(s, dk + 9)} << 24;
      });
    });
  }

  template <bool kBF16, class F, int kDepth, int kStrips>
  SPLITK_DEVICE void LoadWidened(F format, uint32_t (&r)[kDepth][kStrips][2], int stage, int k) const {
    // Widening picks its bytes for free, so where the format is fixed they are not put in order first.
    constexpr bool kApart = std::is_same_v<F, Fixed<DType::kI8, Reading::kMnMajorMatrices>> ||
                            std::is_same_v<F, Fixed<DType::kE4M3, Reading::kMnMajorMatrices>>;
    uint32_t bytes[kDepth][kStrips];
    if constexpr (kApart) {
      LoadTransposed(bytes, At(stage, k));
    } else {
      Load(format, bytes, stage, k);
    }
    const auto for_each = [&](auto widen) {
#pragma unroll
      for (int i = 0; i < kDepth * kStrips * 2; ++i) {
        const int d = i / 2 / kStrips, s = i / 2 % kStrips, half = i % 2;
        r[d][s][half] = kApart ? widen(bytes[d][(s & ~1) + half], s % 2) : widen(bytes[d][s], half);
      }
    };
    if (format.dtype == DType::kI8) {
      for_each([](uint32_t x, int pair) { return Widen<kBF16, kApart, DType::kI8>(x, pair); });
    } else if (format.dtype == DType::kE4M3) {
      for_each([](uint32_t x, int pair) { return Widen<kBF16, kApart, DType::kE4M3>(x, pair); });
    } else {
      for_each([](uint32_t x, int pair) { return Widen<kBF16, kApart, DType::kE5M2>(x, pair); });
    }
  }

 private:
  template <int kDepth, int kStrips>
  SPLITK_DEVICE void LoadPermuted(uint32_t (&r)[kDepth][kStrips], int at, int k) const {
#pragma unroll
    for (int i = 0; i < CeilDiv(kDepth, 2) * CeilDiv(kStrips, 2); ++i) {
      const int d = i / CeilDiv(kStrips, 2) * 2, s = i % CeilDiv(kStrips, 2) * 2;
      // Where there is no second strip or step, its lanes point at the first one's lines.
      const uint32_t first = k + d * 16 + (kDepth == 1 ? 0 : Lane() & 16);
      const int line = at + (s * 8 - (kStrips == 1 ? Lane() & 8 : 0)) * pitch_;
      const int chunk = first / kSwizzledLine * step_ + (first % kSwizzledLine ^ twist_);
      uint32_t m[4];
      ptx::LoadMatrices<false>(ptx::SharedAddress(shared_memory) + line + chunk, m[0], m[1], m[2], m[3]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (d + j / 2 < kDepth && s + j % 2 < kStrips) r[d + j / 2][s + j % 2] = m[j];
      }
    }
  }

  // A transposing load of 16-bit elements gives a lane two neighbouring rows, which become its two strips. Of each
  // two words, the first has k = 2t of both rows and then 2t + 1, and the second the same for 2t + 8.
  template <int kDepth, int kStrips>
  SPLITK_DEVICE void LoadTransposed(uint32_t (&m)[kDepth][kStrips], int at) const {
    static_assert(kStrips == 2 || kStrips == 4 || kStrips == 8);
#pragma unroll
    for (int i = 0; i < kDepth * kStrips; i += kStrips == 2 ? 2 : 4) {
      const int d = i / kStrips, s = i % kStrips;
      const uint32_t from = ptx::SharedAddress(shared_memory) + at + 16 * d * pitch_ + s / 4 * step_;
      if constexpr (kStrips == 2) {
        ptx::LoadMatrices<true>(from, m[d][0], m[d][1]);
      } else {
        ptx::LoadMatrices<true>(from, m[d][s], m[d][s + 1], m[d][s + 2], m[d][s + 3]);
      }
    }
  }

  int twist_ = 0;
  int step_ = 0;  // Bytes to the next 128 of K when permuted, and to the next 32 rows when transposed.
};

}  // namespace splitk
