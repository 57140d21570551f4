// Makes the elements of a warp's 32 rows of a scaled operand, type((codes[row, k] - zeros[i, j]) * scales[i, j]), in
// the registers of two fragments. As a rule each lane reads and converts one row's entries of the tables, and the four
// lanes that share those rows exchange them.
#pragma once

#include <cstdint>

#include "ffi/cuda/mma/read_codes.cuh"
#include "ffi/cuda/pipeline/tables.cuh"
#include "ffi/cuda/pipeline/widen.cuh"
#include "ffi/layout/scaled_loops.h"

namespace splitk {

// Whether entry `index` of kScaledLoops, which may be -1, has the property. It takes no load.
template <bool (ScaledLoop::*kProperty)() const>
SPLITK_DEVICE bool LoopIs(int index) {
  static_assert(kScaledLoopCount < 64);
  constexpr uint64_t kLoops = LoopsWith(kProperty);
  return kLoops >> (index & 63) & 1;
}

// Where a step's stage and its tables start, in shared memory and along K.
struct Origins {
  int stage, begin;
  int tables, tables_begin;
};

template <Math kMath, bool kStreamed>
class ElementMaker {
 public:
  static constexpr int kRows = kCodeStrips / 2;  // Fragments.
  static constexpr bool kBF16 = kMath == Math::kBF16;
  using Codes = CodeReader<kStreamed>;

  template <int kIndex>
  struct Loop {
    static constexpr int kNumber = kIndex;
    static constexpr ScaledLoop kLoop = kScaledLoops[kIndex];
    static constexpr DType kCodes = kLoop.codes;
    static constexpr Scales kScales = kLoop.scales;
    static constexpr int kBits = BitsOf(kCodes), kUnrolled = kLoop.depth() / 16, kGroup = kLoop.depth_of_entries() / 16;
    static constexpr bool kIntegers = kLoop.integers(), kZeros = kLoop.zeros, kAlongK = kLoop.group == 1;
    static constexpr bool kMnMajor = kLoop.mn_major(), kPermuted = kLoop.permuted(), kDiffer = kLoop.lanes_differ();
    static constexpr bool kByNibble = kBits == 4 && (kMnMajor || kPermuted);
    // Where the elements go through f32, the codes first become f16.
    using Integers = IntegerCodes<kBF16 && !kLoop.through_f32(), kBits>;
  };

  // Of each strip or, where they change with each k, of each 8 of K.
  struct Entries {
    uint32_t scales[4][2];   // Pairs of halves, or in f32 those of a register's first and second element.
    uint32_t negated[4][2];  // Zero points, for even and odd nibbles.
  };

  // `loop` is the call's entry of kScaledLoops.
  SPLITK_DEVICE ElementMaker(const ScaledParams& p, int loop, const Block& block, int row)
      : p_(p),
        a_(p, row, LoopIs<&ScaledLoop::permuted>(loop)),
        scales_(p, p.tables[0], block, row + TableRow(p, loop)),
        zeros_(p, p.tables[1], block, row + TableRow(p, loop)),
        magic_(Keep(MagicOf(p, loop) + Lane() * HiddenZero())) {}

  // Calls `multiply` with entry `index` of kScaledLoops as a type, if there is one.
  template <Kernel kKernel, int kCols, bool kRagged, int kIndex = 0, class Multiply>
  static SPLITK_DEVICE void WithLoop(int index, Multiply multiply) {
    if constexpr (kIndex < kScaledLoopCount) {
      if constexpr (kScaledLoops[kIndex].in({kKernel, kMath, kRows * kFragmentRows, kCols * kFragmentCols, kRagged})) {
        if (index == kIndex) return multiply(Loop<kIndex>{});
      }
      WithLoop<kKernel, kCols, kRagged, kIndex + 1>(index, multiply);
    }
  }

  template <class L, int kDepth>
  SPLITK_DEVICE void ReadCodes(uint32_t (&a)[kDepth][kCodeStrips][2], int stage, int k) const {
    if constexpr (L::kPermuted) {
      a_.template LoadPermuted<L::kBits>(a, stage, k);
    } else {
      a_.template Load<L::kBits, L::kMnMajor>(a, stage, k);
    }
  }

  // Those from `k` on, of tables that start at `begin` along K and whose offsets count from `stage`.
  template <class L>
  SPLITK_DEVICE Entries ReadEntries(int stage, uint32_t begin, uint32_t k) const {
    const int log2_block = L::kAlongK ? 0 : p_.log2_block_k;
    const uint32_t group = (k + (L::kAlongK ? Lane() : L::kDiffer ? Lane() % 4 * 16 : 0)) >> log2_block;
    const uint32_t scale_bit = scales_.BitOf(group, begin >> log2_block),
                   zero_bit = zeros_.BitOf(group, begin >> log2_block);
    const typename L::Integers integers(magic_);
    constexpr int kRead = L::kDiffer ? kCodeStrips : 1, kExponent = L::kIntegers ? L::Integers::kLog2Factor : 0;
    uint32_t scales[kRead], negated[kRead];
#pragma unroll
    for (int s = 0; s < kRead; ++s) {
      // The next strip is 8 rows on, and so as many bytes as a row is bits.
      scales[s] = ReadScale<L::kScales, kExponent>(stage + s * scales_.layout().row_pitch, scale_bit);
      uint32_t zero = 0;
      if constexpr (L::kZeros) {
        const uint32_t byte = Read<uint8_t>(stage + s * zeros_.layout().row_pitch + zero_bit / 8);
        zero = byte >> (L::kBits == 4 ? zero_bit % 8 : 0) & (p_.has_zeros ? (1 << L::kBits) - 1 : 0);
      }
      negated[s] = integers.Negated(zero);
    }

    Entries entries;
    if constexpr (L::kAlongK) {
      // An even lane makes the pairs for its own k and the next.
      const uint32_t next_scale = __shfl_xor_sync(~0u, scales[0], 1),
                     next_negated = __shfl_xor_sync(~0u, negated[0], 1);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto of_pair = [from = 8 * i + Lane() % 4 * 2](uint32_t x) { return __shfl_sync(~0u, x, from); };
        entries.negated[i][0] = of_pair(__byte_perm(negated[0], next_negated, 0x5410));
        entries.negated[i][1] = of_pair(__byte_perm(negated[0], next_negated, 0x7632));
        if constexpr (L::kScales == Scales::kF32) {
          entries.scales[i][0] = of_pair(scales[0]), entries.scales[i][1] = of_pair(next_scale);
        } else {
          entries.scales[i][0] = of_pair(__byte_perm(scales[0], next_scale, 0x5410));
        }
      }
    } else {
#pragma unroll
      for (int s = 0; s < kCodeStrips; ++s) {
        entries.scales[s][0] = entries.scales[s][1] =
            L::kDiffer || L::kScales == Scales::kNone ? scales[s % kRead] : OfStrip(scales[0], s);
        const uint32_t own = L::kDiffer || !L::kZeros ? negated[s % kRead] : OfStrip(negated[0], s);
        entries.negated[s][0] = L::kByNibble ? ptx::RepeatHalf(own, false) : own;
        entries.negated[s][1] = L::kByNibble ? ptx::RepeatHalf(own, true) : own;
      }
    }
    return entries;
  }

  // Turns `kCount` sixteens of codes into elements or, where their sum is scaled, into codes less their zero point.
  template <class L, int kCount = L::kGroup>
  SPLITK_DEVICE void Widen(uint32_t (*a)[kCodeStrips][2], const Entries& entries) const {
    const typename L::Integers integers(magic_);
#pragma unroll
    for (int n = 0; n < kCount * kCodeStrips * 2; ++n) {
      const int d = n / 2 / kCodeStrips, s = n / 2 % kCodeStrips, h = n % 2;
      const int nibble = !L::kByNibble ? kAsRead : L::kPermuted ? d % 2 * 2 + h : s, entry = L::kAlongK ? 2 * d + h : s;
      uint32_t& pair = a[d][s][h];
      if constexpr (L::kIntegers) {
        pair = integers.Less(pair, nibble, entries.negated[entry][nibble & 1]);
      } else if constexpr (L::kCodes == DType::kE4M3) {
        pair = splitk::Widen < kBF16 && L::kScales != Scales::kF32, false, DType::kE4M3 > (pair, 0);
      } else if constexpr (L::kByNibble) {
        pair = FromE2M1<kBF16>(pair, nibble);
      } else if (h == 0) {
        const uint32_t even = FromE2M1<kBF16>(pair, 0), odd = FromE2M1<kBF16>(pair, 1);
        pair = __byte_perm(even, odd, 0x5410), a[d][s][1] = __byte_perm(even, odd, 0x7632);
      }
      const uint32_t (&scales)[2] = entries.scales[entry];
      if constexpr (L::kScales == Scales::kF32) {
        const float2 x = FromF16Pair(pair);
        pair = RoundToPair<kBF16>(x.x * __uint_as_float(scales[0]), x.y * __uint_as_float(scales[1]));
      } else if constexpr (L::kScales != Scales::kOfSums && L::kScales != Scales::kNone) {
        pair = MultiplyPairs<kBF16>(pair, scales[0]);
      }
    }
  }

  // After products with MN-major nibbles, a lane has rows 4g to 4g + 3. This deals them out as interleaved ones.
  template <int kFragments>
  static SPLITK_DEVICE void OrderRows(const ScaledParams& p, float (&sums)[kFragments][4]) {
    constexpr int kCols = kFragments / kRows;
    const StagedOperand& layout = p.sources[kA].layout;
    if (!layout.mn_major || BitsOf(layout.format.dtype) != 4) return;
    const int from = Lane() / 8 * 4 + Lane() % 4;
#pragma unroll
    for (int n = 0; n < kCols * 4; ++n) {
      const int j = n / 4, e = n % 4;
      const float mine[] = {sums[j][e], sums[kCols + j][e]};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float low = __shfl_sync(~0u, mine[0], from + 16 * i), high = __shfl_sync(~0u, mine[1], from + 16 * i);
        sums[i * kCols + j][e] = Lane() & 4 ? high : low;
      }
    }
  }

 protected:
  const ScaledParams& p_;
  const Codes a_;
  const TableCursor scales_, zeros_;

 private:
  // Lane 4g + s reads the entries of strip s. Where they change within 16 of K, 16 rows share them instead, and lane
  // 16h + i reads those of k = i for half h of the rows. Where a row's lanes have different groups, each reads every
  // strip's, and this is the first.
  static SPLITK_DEVICE int TableRow(const ScaledParams& p, int loop) {
    if (LoopIs<&ScaledLoop::lanes_differ>(loop)) return Lane() / 4;
    return p.varies_along_k ? Lane() & 16 : Codes::RowOf(p.sources[kA].layout, Lane(), Lane() % 4);
  }

  // For the IntegerCodes of the call's loop.
  static SPLITK_DEVICE int MagicOf(const ScaledParams& p, int loop) {
    const DType codes = p.sources[kA].layout.format.dtype;
    const bool bf16 = kBF16 && !LoopIs<&ScaledLoop::through_f32>(loop), is_signed = IsSigned(codes);
    if (BitsOf(codes) == 4)
      return bf16 ? IntegerCodes<true, 4>::MagicOf(is_signed) : IntegerCodes<false, 4>::MagicOf(is_signed);
    return bf16 ? IntegerCodes<true, 8>::MagicOf(is_signed) : IntegerCodes<false, 8>::MagicOf(is_signed);
  }

  template <class T>
  static SPLITK_DEVICE T OfStrip(T entry, int strip) {
    return __shfl_sync(~0u, entry, strip, kCodeStrips);
  }

  // Times 2^kExponent: an f32 if that is what it multiplies, and otherwise a pair of halves.
  template <Scales kScales, int kExponent>
  SPLITK_DEVICE uint32_t ReadScale(int origin, uint32_t bit) const {
    const int at = origin + bit / 8;
    if constexpr (kScales == Scales::kNone) {
      return 0;
    } else if constexpr (kScales == Scales::kF32) {
      return Read<uint32_t>(at);
    } else if constexpr (kScales == Scales::kOfSums) {
      const uint32_t word = Read<uint32_t>(origin + bit / 32 * 4), half = word >> bit % 32;
      const float own = kBF16 ? FromBF16(half) : FromF16(half);
      return __float_as_uint((scales_.layout().dtype == DType::kF32 ? __uint_as_float(word) : own) * (1 << kExponent));
    } else if constexpr (kScales == Scales::kOwn) {
      const uint32_t pair = ptx::RepeatHalf(Read<uint16_t>(at), false);
      return kExponent == 0 ? pair : MultiplyPairs<kBF16>(pair, Both(PowerOfTwo<kBF16>(kExponent)));
    } else if constexpr (kScales == Scales::kE8M0) {
      // As FromE8M0.
      const uint32_t pair = max(Both(Read<uint8_t>(at) << 7), Both(0x40));
      return ptx::FmaPairs<true>(pair, 0, pair);
    } else {
      const float x = FromF16(ptx::E4M3ToF16(Read<uint8_t>(at)));
      return RoundToPair<kBF16>(x, x);
    }
  }

  // ptxas must not see that the lanes share it, or it copies it from a uniform register for every use.
  const uint32_t magic_;
};

}  // namespace splitk
