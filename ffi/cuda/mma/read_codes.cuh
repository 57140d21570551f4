// Reads the codes of a warp's 32 rows of a scaled operand, and makes pairs of 16-bit floats of them. All of it is
// exact.
//
// A register gets the two codes that mma.sync wants there, in the usual order of K, among bits that mean nothing:
//   8-bit             the first in byte 0, and the second in both byte 1 and byte 2;
//   4-bit, K-major    at bits 0 and 20, since they come from one byte, which is copied to both halves. With e2m1
//                     the high half has the byte of the strip's other register instead;
//   4-bit, MN-major   nibble s of each half, in strip s.
// In the permuted order, lane t has k = 16t to 16t + 15 of each 64. Its register r is nibble r % 4 of each half of word
// r / 4, so the two codes are four apart. Of bytes, it is the pair 2r and 2r + 1.
#pragma once

#include <cstdint>

#include "ffi/cuda/pipeline/cursor.cuh"
#include "ffi/cuda/ptx/bits.cuh"

namespace splitk {

constexpr int kCodeStrips = 4;

// With kStreamed, K-major codes and B are known to be swizzled.
template <bool kStreamed>
class CodeReader {
 public:
  SPLITK_DEVICE CodeReader(const ScaledParams& p, int row, bool permuted) : pitch_(p.sources[kA].layout.pitch) {
    // A swizzled operand is a series of boxes with lines of 128 bytes. Chunk c of line l lies at c ^ (l % 8).
    const StagedOperand& layout = p.sources[kA].layout;
    const bool nibbles = BitsOf(layout.format.dtype) == 4, both_bytes = layout.format.dtype == DType::kE2M1;
    const int line = !layout.mn_major ? row + Lane() / 4 : nibbles ? Lane() : Lane() % 16, t = Lane() % 4;
    twist_ = Keep((layout.swizzled ? line % 8 * 16 : 0) ^ (permuted ? (nibbles ? 8 : 16) * t : 0));
    box_step_ = Uniform(layout.swizzled ? layout.box_step() : kSwizzledLine);
    const int along = !layout.mn_major ? 0 : InLine(nibbles ? row / 2 : row + Lane() / 16 * 16);
    offset_ = Keep(layout.offset + line * pitch_ + along);
    selector_ = Keep(nibbles ? t * 0x1111 + both_bytes * 0x400 : t * 0x2222 + 0x0110) & 0x7777;
  }

  // Which of the warp's rows a lane has in a strip. A transposing load gives it neighbours.
  static SPLITK_DEVICE int RowOf(const StagedOperand& layout, uint32_t lane, int strip) {
    const int g = lane / 4;
    if (!layout.mn_major) return 8 * strip + g;
    return BitsOf(layout.format.dtype) == 4 ? 4 * g + strip : strip / 2 * 16 + 2 * g + strip % 2;
  }

  template <int kBits, bool kMnMajor, int kDepth>
  SPLITK_DEVICE void Load(uint32_t (&r)[kDepth][kCodeStrips][2], int stage, uint32_t k) const {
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
              kBits == 4 ? m[eight] : __byte_perm(m[(s & 2) + eight], 0, s % 2 ? 0x3331 : 0x2220);
        }
      } else {
        // The four lanes of a row load the same words, which costs less than loading only their own bytes.
        constexpr int kWords = kAtOnce * kBits / 2, kEach = kBits / 4;
        struct alignas(4 * kWords) Words {
          uint32_t w[kWords];
        };
        const int at = stage + offset_ + InLine(k / (8 / kBits), 2 * kBits * d);
#pragma unroll
        for (int s = 0; s < kCodeStrips; ++s) {
          const Words x = Read<Words>(at + s * strip_bytes());
#pragma unroll
          for (int i = 0; i < 2 * kAtOnce; ++i)
            r[d + i / 2][s][i % 2] = __byte_perm(x.w[kEach * i], x.w[kEach * i ^ 1], selector_);
        }
      }
    }
  }

  template <int kBits>
  SPLITK_DEVICE void LoadPermuted(uint32_t (&r)[4][kCodeStrips][2], int stage, uint32_t k) const {
    struct alignas(2 * kBits) Words {
      uint32_t w[kBits / 2];
    };
    const int at = stage + offset_ + InLine(k / (8 / kBits));
#pragma unroll
    for (int s = 0; s < kCodeStrips; ++s) {
      const Words x = Read<Words>(at + s * strip_bytes());
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        r[i / 2][s][i % 2] = kBits == 4 ? x.w[i / 4] : __byte_perm(x.w[i * kBits / 16], 0, i % 2 ? 0x3332 : 0x1110);
      }
    }
  }

  // The same reader, for the usual order.
  SPLITK_DEVICE CodeReader InOrder(bool permuted, uint32_t lane) const {
    CodeReader reader = *this;
    reader.twist_ ^= permuted ? lane % 4 * 8 : 0;
    return reader;
  }

  // Of any type. Nibbles end up at bits 0 and 16.
  SPLITK_DEVICE void Load(Format format, uint32_t (&r)[1][kCodeStrips][2], int stage, int k) const {
    const bool mn_major = format.reading == Reading::kMnMajorMatrices;
    if (BitsOf(format.dtype) == 8) return mn_major ? Load<8, true>(r, stage, k) : Load<8, false>(r, stage, k);
    mn_major ? Load<4, true>(r, stage, k) : Load<4, false>(r, stage, k);
#pragma unroll
    for (int i = 0; i < 2 * kCodeStrips; ++i) {
      uint32_t& x = r[0][i / 2][i % 2];
      x = mn_major ? x >> i / 2 * 4 : __byte_perm(x, x >> 4, 0x0400);
    }
  }

 private:
  SPLITK_DEVICE int strip_bytes() const { return 8 * (kStreamed ? kSwizzledLine : pitch_); }

  // Where byte `first + more` of a line is. The two have no bit in common.
  SPLITK_DEVICE int InLine(uint32_t first, int more = 0) const {
    return first / kSwizzledLine * box_step_ + (first % kSwizzledLine ^ twist_ ^ more);
  }

  const int& pitch_;
  int offset_, twist_, box_step_;
  uint32_t selector_;
};

// B beside codes, where it is K-major and aligned. If it is swizzled, a box holds a unit of K.
template <bool kSwizzled>
class ActivationReader {
 public:
  SPLITK_DEVICE ActivationReader(const ScaledParams& p, int col, bool permuted) : layout_(p.sources[kB].layout) {
    const int line = col + (permuted ? Lane() / 4 : Lane() % 8), byte = permuted ? Lane() % 4 * 32 : Lane() / 8 * 16;
    offset_ = Keep(layout_.offset + line * pitch() + (kSwizzled ? byte ^ line % 8 * 16 : byte));
    box_step_ = kSwizzled ? Uniform(layout_.box_step()) : 0;
  }

  // `kBits` are those of the codes, whose order of K it follows.
  template <bool kPermuted, int kBits, int kDepth, int kStrips>
  SPLITK_DEVICE void Load(uint32_t (&r)[kDepth][kStrips][2], int stage, uint32_t k) const {
#pragma unroll
    for (int i = 0; i < kDepth / 2 * kStrips; ++i) {
      const int d = i / kStrips * 2, s = i % kStrips, more = (kPermuted ? 8 : 32) * d;
      const uint32_t in_unit = kDepth * 16 == kUnit ? 0 : k % kUnit;
      const int at = stage + 8 * s * pitch() +
                     (kSwizzled ? k / kUnit * box_step_ + (offset_ ^ (2 * in_unit + more)) : offset_ + 2 * k + more);
      uint32_t (&first)[2] = r[d][s], (&second)[2] = r[d + 1][s];
      if constexpr (!kPermuted) {
        ptx::LoadMatrices<false>(ptx::SharedAddress(shared_memory) + at, first[0], first[1], second[0], second[1]);
      } else if (const uint4 x = Read<uint4>(at); kBits == 8) {
        first[0] = x.x, first[1] = x.y, second[0] = x.z, second[1] = x.w;
      } else {
        first[0] = __byte_perm(x.x, x.z, 0x5410), first[1] = __byte_perm(x.x, x.z, 0x7632);
        second[0] = __byte_perm(x.y, x.w, 0x5410), second[1] = __byte_perm(x.y, x.w, 0x7632);
      }
    }
  }

 private:
  SPLITK_DEVICE int pitch() const { return kSwizzled ? kSwizzledLine : layout_.pitch; }

  const StagedOperand& layout_;
  int offset_, box_step_;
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

// In place of a nibble's number: the codes are where K-major nibbles or bytes have them.
constexpr int kAsRead = -1;

// Integer codes less their zero point. Bits that are put in the mantissa of a power of two add to it, and flipping the
// sign bit makes a signed code an unsigned one. A zero point goes the same way, so the subtraction undoes both.
//
// An odd nibble is taken where it is, at bit 4. f16's mantissa has room for that. bf16's has not, but its subnormal
// numbers and its least normal ones are evenly spaced, so eight bits alone in a half count in units of 2^-133. No bf16
// is large enough to undo that wholly, so all of its results are too small by a factor, which the scale makes up for.
//
// The constants have an even nibble's value in their low half, and an odd one's in their high half.
template <bool kBF16, int kBits>
class IntegerCodes {
 public:
  static constexpr int kLog2Factor = kBF16 && kBits == 4 ? 2 : 0;

  static SPLITK_DEVICE constexpr uint32_t MagicOf(bool is_signed) {
    return kPowers | (is_signed != kTopBitApart ? kMasks & ~(kMasks >> 1) : 0);
  }

  SPLITK_DEVICE explicit IntegerCodes(uint32_t magic) : magic_(magic) {}

  // Such a constant for `Less` to add, of a zero point.
  SPLITK_DEVICE uint32_t Negated(uint32_t zero) const {
    return MultiplyPairs<kBF16>(Biased(zero * (kBits == 4 ? 0x100001u : 0x10001u), kAsRead), kUnits ^ Both(0x8000));
  }

  SPLITK_DEVICE uint32_t Less(uint32_t codes, int nibble, uint32_t negated) const {
    return ptx::FmaPairs<kBF16>(Biased(nibble < 2 ? codes : codes >> 8, nibble), For(nibble, kUnits), negated);
  }

 private:
  static constexpr bool kTopBitApart = kBF16 && kBits == 8;
  static constexpr uint32_t kMasks = kBits == 8 ? Both(0xff) : 0x00f0000f;
  static constexpr uint32_t kPowers = kLog2Factor ? PowerOfTwo<true>(7) : Both(PowerOfTwo<kBF16>(kBF16 ? 7 : 10));
  static constexpr uint32_t kUnits = PowerOfTwo<kBF16>(-kLog2Factor) | PowerOfTwo<kBF16>(kBits == 8 ? 0
                                                                                         : kBF16    ? 129 - kLog2Factor
                                                                                                    : -4)
                                                                           << 16;

  // The half of a constant for this nibble, in both halves.
  static SPLITK_DEVICE uint32_t For(int nibble, uint32_t x) {
    return nibble == kAsRead ? x : Both(nibble % 2 ? x >> 16 : x & 0xffff);
  }

  SPLITK_DEVICE uint32_t Biased(uint32_t x, int nibble) const {
    if constexpr (!kTopBitApart) return ptx::MaskAndFlip(x, For(nibble, kMasks), For(nibble, magic_));
    // bf16 has room for seven bits, so this is (128 + low bits) - (128 or 256).
    return ptx::FmaPairs<true>(ptx::MaskAndFlip(x, Both(0x80), magic_), Both(0xbf80),
                               ptx::MaskAndSet(x, Both(0x7f), kPowers));
  }

  uint32_t magic_;
};

// The e2m1 codes in this nibble of each half. Their magnitudes go to the bottom of the exponent and the top of the
// mantissa, and a multiplication corrects the exponent's bias.
template <bool kBF16>
SPLITK_DEVICE uint32_t FromE2M1(uint32_t x, int nibble) {
  if constexpr (kBF16) {
    // A byte's two nibbles share this: their magnitudes at bits 2 and 6, and their signs at 11 and 15.
    const uint32_t spread = ptx::Blend(nibble < 2 ? x << 2 : x >> 6, Both(0x1ff), nibble < 2 ? x << 8 : x);
    return MultiplyPairs<true>((nibble % 2 ? spread : spread << 4) & Both(0x81c0), Both(PowerOfTwo<true>(126)));
  } else {
    // The addition carries the signs up.
    const int at = nibble % 2 * 4;
    const uint32_t moved = (((nibble < 2 ? x : x >> 8) & Both(0xf << at)) << (9 - at)) + Both(0x7000);
    return MultiplyPairs<false>(moved & Both(0x8e00), Both(PowerOfTwo<false>(14)));
  }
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
  if (type == DType::kE2M1) return visit([](uint32_t x) { return FromE2M1<false>(x, 0); });
  const uint32_t mask = BitsOf(type) == 4 ? Both(0xf) : Both(0xff);
  const uint32_t magic = Both(PowerOfTwo<false>(10)) | (IsSigned(type) ? mask & ~(mask >> 1) : 0);
  visit([=](uint32_t x) { return ptx::FmaPairs<false>(magic, Both(0xbc00), ptx::MaskAndFlip(x, mask, magic)); });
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
