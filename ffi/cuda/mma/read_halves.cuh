// Reads f16 or bf16, two to a register.
#pragma once

#include <cstdint>

#include "ffi/cuda/pipeline/cursor.cuh"

namespace splitk {

// Only an operand beside an 8-bit one is ever permuted.
template <Role kRole, bool kMayPermute = false>
class HalfReader : protected Cursor {
 public:
  SPLITK_DEVICE HalfReader(const StagedParams& p, const Block& block, int row) : Cursor(p, kRole, block) {
    // The four matrices come in the order in which the instruction wants its registers.
    const int line = Lane() % 8, fast = Lane() & 8, slow = Lane() / 16 * 8;
    const int strip = kRole == kA ? fast : slow, k = kRole == kA ? slow : fast;
    if (reading() == Reading::kMnMajorMatrices) {
      Place(row + strip, k + line);
    } else if (reading() == Reading::kKMajorMatrices) {
      Place(row + strip + line, k);
    } else if (kMayPermute && reading() == Reading::kPermuted) {
      Place(row + Lane() / 4, Lane() % 4 * 4);
    } else {
      PlaceAtElement(row);
    }
  }

  template <class F, int kDepth, int kStrips>
  SPLITK_DEVICE void Load(F format, uint32_t (&r)[kDepth][kStrips][2], int stage, int k) const {
    const int at = At(stage, k);
    if (format.reading == Reading::kMnMajorMatrices) {
#pragma unroll
      for (int d = 0; d < kDepth; ++d) LoadMatrices<true>(r[d], at + 16 * d * pitch_);
    } else if (format.reading == Reading::kKMajorMatrices) {
#pragma unroll
      for (int d = 0; d < kDepth; ++d) LoadMatrices<false>(r[d], at + 32 * d);
    } else if (kMayPermute && format.reading == Reading::kPermuted) {
#pragma unroll
      for (int i = 0; i < kDepth * kStrips; ++i) {
        const int d = i / kStrips, s = i % kStrips;
        const uint2 four = Read<uint2>(at + s * 8 * pitch_ + 32 * d);
        r[d][s][0] = four.x, r[d][s][1] = four.y;
      }
    } else if (kStrips > 1 && format.reading == Reading::kRowPairs) {
#pragma unroll
      for (int i = 0; i < kDepth * CeilDiv(kStrips, 2) * 2; ++i) {
        const int d = i / 2 / CeilDiv(kStrips, 2), s = i / 2 % CeilDiv(kStrips, 2) * 2, first = 16 * d + i % 2 * 8;
        const uint32_t x = ReadRowPair<uint16_t, uint32_t, kStrips>(at, s, first);
        const uint32_t y = ReadRowPair<uint16_t, uint32_t, kStrips>(at, s, first + 1);
        r[d][s][i % 2] = __byte_perm(x, y, 0x5410);
        if (s + 1 < kStrips) r[d][s + 1][i % 2] = __byte_perm(x, y, 0x7632);
      }
    } else {
      WithElements<uint16_t>(format.reading, at, [&](auto element) {
#pragma unroll
        for (int i = 0; i < kDepth * kStrips * 2; ++i) {
          const int d = i / 2 / kStrips, s = i / 2 % kStrips, first = 16 * d + i % 2 * 8;
          r[d][s][i % 2] = __byte_perm(element(s, first), element(s, first + 1), 0x5410);
        }
      });
    }
  }

 private:
  template <bool kMnMajor, int kStrips>
  SPLITK_DEVICE void LoadMatrices(uint32_t (&r)[kStrips][2], int at) const {
#pragma unroll
    for (int s = 0; s < kStrips; s += 2) {
      const uint32_t from = ptx::SharedAddress(shared_memory) + at + s * 8 * (kMnMajor ? 2 : pitch_);
      if (s + 1 == kStrips) {
        ptx::LoadMatrices<kMnMajor>(from, r[s][0], r[s][1]);
      } else if (kRole == kA) {
        ptx::LoadMatrices<kMnMajor>(from, r[s][0], r[s + 1][0], r[s][1], r[s + 1][1]);
      } else {
        ptx::LoadMatrices<kMnMajor>(from, r[s][0], r[s][1], r[s + 1][0], r[s + 1][1]);
      }
    }
  }
};

}  // namespace splitk
