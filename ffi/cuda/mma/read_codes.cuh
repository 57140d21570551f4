// Reads the codes of a warp's 32 rows of a scaled operand, and makes pairs of 16-bit floats of them. All of it is
// exact.
//
// A register gets the two codes that mma.sync wants there, in the usual order of K, among bits that mean nothing:
//   8-bit             the first in byte 0, and the second in both byte 1 and byte 2;
//   4-bit, MN-major   at bits 0 and 16;
//   4-bit, K-major    at bits 0 and 20, since they come from one byte, which is copied to both halves.
#pragma once

#include <cstdint>

#include "ffi/cuda/pipeline/cursor.cuh"

namespace splitk {

constexpr int kCodeStrips = 4;

class CodeReader {
 public:
  SPLITK_DEVICE CodeReader(const ScaledParams& p, int row) {
    // A swizzled operand is a series of boxes with lines of 128 bytes. Chunk c of line l lies at c ^ (l % 8).
    const StagedOperand& layout = p.sources[kA].layout;
    const bool nibbles = BitsOf(layout.format.dtype) == 4;
    const int line = !layout.mn_major ? row + Lane() / 4 : nibbles ? Lane() : Lane() % 16;
    pitch_ = layout.pitch;
    twist_ = Keep(layout.swizzled ? line % 8 * 16 : 0);
    box_step_ = Keep(layout.swizzled ? layout.box_step() : kSwizzledLine);
    const int along = !layout.mn_major ? 0 : InLine(nibbles ? row / 2 : row + Lane() / 16 * 16);
    offset_ = Keep(layout.offset + line * pitch_ + along);
    selector_ = Keep(nibbles ? Lane() % 4 * 0x1111 : Lane() % 4 * 0x2222 + 0x0110);
  }

  // Which of the warp's rows this lane has in a strip. A transposing load gives it neighbours.
  static SPLITK_DEVICE int RowOf(const StagedOperand& layout, int strip) {
    const int g = Lane() / 4;
    if (!layout.mn_major) return 8 * strip + g;
    return BitsOf(layout.format.dtype) == 4 ? 4 * g + strip : strip / 2 * 16 + 2 * g + strip % 2;
  }

  // With kBothBytes, for K-major nibbles, r[d][s][0] has the bytes of both of its registers instead, as bytes 0 and 2.
  template <int kBits, bool kMnMajor, bool kBothBytes = false, int kDepth>
  SPLITK_DEVICE void Load(uint32_t (&r)[kDepth][kCodeStrips][2], int stage, int k) const {
    constexpr int kAtOnce = kBits == 4 && kDepth > 1 ? 2 : 1;  // Sixteens of K in one load.
#pragma unroll
    for (int d = 0; d < kDepth; d += kAtOnce) {
      if constexpr (kMnMajor) {
        const uint32_t from = ptx::SharedAddress(shared_memory) + stage + offset_ + (k + 16 * d) * pitch_;
        uint32_t m[4];
        if constexpr (kBits == 4 && kAtOnce == 1) {
          ptx::LoadMatrices<true>(from, m[0], m[1]);
        } else {
          ptx::LoadMatrices<true>(from, m[0], m[1], m[2], m[3]);
        }
#pragma unroll
        for (int i = 0; i < 2 * kAtOnce * kCodeStrips; ++i) {
          const int s = i % kCodeStrips, eight = i / kCodeStrips;
          r[d + eight / 2][s][eight % 2] =
              kBits == 4 ? m[eight] >> 4 * s : __byte_perm(m[(s & 2) + eight], 0, s % 2 ? 0x3331 : 0x2220);
        }
      } else {
        // The four lanes of a row load the same words, which costs less than loading only their own bytes.
        constexpr int kWords = kAtOnce * kBits / 2;
        struct alignas(4 * kWords) Words {
          uint32_t w[kWords];
        };
        const int at = stage + offset_ + InLine(static_cast<uint32_t>(k) / (8 / kBits), 2 * kBits * d);
#pragma unroll
        for (int s = 0; s < kCodeStrips; ++s) {
          const Words x = Read<Words>(at + 8 * s * pitch_);
#pragma unroll
          for (int i = 0; i < 2 * kAtOnce; ++i) {
            r[d + i / 2][s][i % 2] = kBits == 4
                                         ? __byte_perm(x.w[i], x.w[i ^ 1], selector_ + kBothBytes * 0x400)
                                         : __byte_perm(x.w[2 * i % kWords], x.w[(2 * i + 1) % kWords], selector_);
          }
        }
      }
    }
  }

 private:
  // Where byte `first + more` of a line is. The two have no bit in common.
  SPLITK_DEVICE int InLine(uint32_t first, int more = 0) const {
    return first / kSwizzledLine * box_step_ + (first % kSwizzledLine ^ twist_ ^ more);
  }

  int offset_, pitch_, twist_, box_step_;
  uint32_t selector_;
};

SPLITK_DEVICE constexpr uint32_t Both(uint32_t half) { return half * 0x10001u; }

template <bool kBF16>
SPLITK_DEVICE constexpr uint32_t PowerOfTwo(int exponent) {
  return kBF16 ? (127 + exponent) << 7 : (15 + exponent) << 10;
}

template <bool kBF16>
SPLITK_DEVICE uint32_t MultiplyPairs(uint32_t x, uint32_t y) {
  return ptx::FmaPairs<kBF16>(x, y, Both(0x8000));
}

template <bool kBF16>
SPLITK_DEVICE uint32_t RoundToPair(float first, float second) {
  return kBF16 ? BitCast<uint32_t>(__floats2bfloat162_rn(first, second))
               : BitCast<uint32_t>(__floats2half2_rn(first, second));
}

// Integer codes less their zero point. Bits that are put in the mantissa of a power of two add to it, and flipping the
// sign bit makes a signed code an unsigned one. A zero point goes the same way, so the subtraction undoes both.
//
// With kApart the second code is at bit 20. f16 has room for that. bf16 has not, but its subnormal numbers and its
// least normal ones are evenly spaced, so eight bits alone in a half count in units of 2^-133. No bf16 is large enough
// to undo that wholly, and the results are kShrink times too small.
template <bool kBF16, int kBits, bool kApart>
class IntegerCodes {
 public:
  static constexpr int kLog2Shrink = kBF16 && kApart ? 2 : 0;

  SPLITK_DEVICE explicit IntegerCodes(bool is_signed)
      : magic_(kPower | (is_signed != kTopBitApart ? kMask & ~(kMask >> 1) : 0)) {}

  // What `Less` takes, of a zero point that is alone in its word.
  SPLITK_DEVICE uint32_t Negated(uint32_t zero) const {
    return MultiplyPairs<kBF16>(Biased(zero * (kApart ? 0x100001u : 0x10001u)), kFactors ^ Both(0x8000));
  }

  SPLITK_DEVICE uint32_t Less(uint32_t codes, uint32_t negated) const {
    return ptx::FmaPairs<kBF16>(Biased(codes), kFactors, negated);
  }

 private:
  static constexpr bool kTopBitApart = kBF16 && kBits == 8;
  static constexpr uint32_t kMask = kBits == 8 ? Both(0xff) : kApart ? 0x00f0000f : Both(0xf);
  static constexpr uint32_t kPower = kBF16 && kApart ? PowerOfTwo<true>(7) : Both(PowerOfTwo<kBF16>(kBF16 ? 7 : 10));
  static constexpr uint32_t kFactors = PowerOfTwo<kBF16>(-kLog2Shrink) | PowerOfTwo<kBF16>(!kApart ? 0
                                                                                           : kBF16 ? 129 - kLog2Shrink
                                                                                                   : -4)
                                                                             << 16;

  SPLITK_DEVICE uint32_t Biased(uint32_t x) const {
    if constexpr (!kTopBitApart) return (x & kMask) ^ magic_;
    // bf16 has room for seven bits, so this is (128 + low bits) - (128 or 256).
    return ptx::FmaPairs<true>((x & Both(0x80)) ^ magic_, Both(0xbf80), ptx::MaskAndSet(x, Both(0x7f), kPower));
  }

  uint32_t magic_;
};

// The e2m1 codes at bits kAt and 16 + kAt. Their magnitudes go to the bottom of the exponent and the top of the
// mantissa, and the addition carries their signs up.
template <bool kBF16, int kAt = 0>
SPLITK_DEVICE uint32_t FromE2M1(uint32_t x) {
  constexpr int kTo = kBF16 ? 6 : 9;
  const uint32_t moved = ((x & Both(0xf << kAt)) << (kTo - kAt)) + Both(0x8000 - (8 << kTo));
  return MultiplyPairs<kBF16>(moved & Both(0x8000 | 7 << kTo), Both(PowerOfTwo<kBF16>(kBF16 ? 126 : 14)));
}

SPLITK_DEVICE float FromE8M0(uint32_t byte) {
  // The least is subnormal, and the greatest is NaN and not Inf.
  const float x = __uint_as_float(max(byte << 23, 0x400000u));
  return fmaf(x, 0, x);
}

SPLITK_DEVICE float2 FromF16Pair(uint32_t pair) { return __half22float2(BitCast<__half2>(pair)); }

SPLITK_DEVICE bool IsSigned(DType integers) { return integers == DType::kI4 || integers == DType::kI8; }

// Calls `visit` with a function from a register of codes of this type to f16, which holds all of them. Nibbles are at
// bits 0 and 16.
template <class Visit>
SPLITK_DEVICE void WithDecoder(DType type, Visit visit) {
  if (type == DType::kE4M3) return visit([](uint32_t x) { return ptx::E4M3ToF16(x); });
  if (type == DType::kE5M2) return visit([](uint32_t x) { return __byte_perm(x, 0, 0x1404); });
  if (type == DType::kE2M1) return visit([](uint32_t x) { return FromE2M1<false>(x); });
  const uint32_t mask = BitsOf(type) == 4 ? Both(0xf) : Both(0xff);
  const uint32_t magic = Both(PowerOfTwo<false>(10)) | (IsSigned(type) ? mask & ~(mask >> 1) : 0);
  visit([=](uint32_t x) { return ptx::FmaPairs<false>(magic, Both(0xbc00), (x & mask) ^ magic); });
}

// A table's entry of any type, which is so many bits into a stage.
SPLITK_DEVICE float ReadEntry(DType type, int stage, uint32_t bit) {
  uint32_t x = Read<uint32_t>(stage + bit / 32 * 4) >> bit % 32;
  if (type == DType::kF32) return __uint_as_float(x);
  if (type == DType::kBF16) return FromBF16(x);
  if (type == DType::kI32) return static_cast<int32_t>(x);
  if (type == DType::kE8M0) return FromE8M0(x & 0xff);
  if (type != DType::kF16) WithDecoder(type, [&](auto decode) { x = decode(x); });
  return FromF16(x);
}

}  // namespace splitk
