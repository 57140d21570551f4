// The mma kernel for rows that are stored as codes: type((codes[row, k] - zeros[i, j]) * scales[i, j]).
//
// Layout. A stage holds A's codes as an operand of bytes, B as the mma kernel would, and a piece of each table
// (layout/scaled.h). A warp has 32 rows, so as a rule each lane reads and converts one row's entries, and the four
// lanes that share those rows exchange them. Elements are made in registers, with the bits and in the order that a
// widened operand has, except in the loops that permute K or scale a group's sum (layout/scaled_loops.h).
//
// Barriers. Those of the mma kernel.
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/mma/kernel.cuh"
#include "ffi/cuda/mma/read_codes.cuh"
#include "ffi/cuda/pipeline/tables.cuh"
#include "ffi/layout/scaled_loops.h"

namespace splitk {

template <class Acc>
SPLITK_DEVICE void LoadSlice(const ScaledParams& p, const Block& block, const BlockReducer<Acc>& reducer, int warp) {
  const StackStarts::Place place = p.stack.Find(block.row);
  LoadStages(p, block, reducer, warp, [&](int k, int depth, const Ring& ring) {
#pragma unroll 1
    for (int role = kA; role <= kB; ++role) {
      const StagedOperand& layout = p.sources[role].layout;
      const bool nibbles = BitsOf(layout.format.dtype) == 4;
      const int along_rows = nibbles && layout.mn_major, along_k = nibbles && !layout.mn_major;
      const CUtensorMap& map = role == kA && place.matrix > 0 ? p.later_maps[place.matrix - 1] : p.maps[role];
      LoadArray(p, p.sources[role], map, p.steps[role], p.to.batch.stride[role], block,
                (role == kA ? place.row : block.col) >> along_rows, k >> along_k, depth >> along_k, ring);
      __syncwarp();
    }
#pragma unroll 1
    for (int table = 0; table <= p.has_zeros; ++table) LoadTable(p, p.tables[table], place.matrix, block, k, ring);
  });
}

// Whether entry `index` of kScaledLoops, which may be -1, has the property. It takes no load.
template <bool (ScaledLoop::*kProperty)() const>
SPLITK_DEVICE bool LoopIs(int index) {
  static_assert(kScaledLoopCount < 64);
  constexpr uint64_t kLoops = LoopsWith(kProperty);
  return kLoops >> (index & 63) & 1;
}

template <Math kMath, int kRows, int kCols, int kDepth>
class ScaledMath {
  static_assert(2 * kRows == kCodeStrips);
  static constexpr bool kBF16 = kMath == Math::kBF16;
  using Sums = float[kRows * kCols][4];

  template <int kIndex>
  struct Loop {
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

 public:
  using Acc = float;

  SPLITK_DEVICE ScaledMath(const ScaledParams& p, const Block& block, int row, int col)
      : p_(p),
        block_(block),
        col_(col),
        a_(p, row, LoopIs<&ScaledLoop::permuted>(p.common_index)),
        b_(p, col, LoopIs<&ScaledLoop::permuted>(p.common_index)),
        scales_(p, p.tables[0], block, row + TableRow(p)),
        zeros_(p, p.tables[1], block, row + TableRow(p)),
        magic_(Keep(MagicOf(p) + Lane() * HiddenZero())) {}

  // Calls `multiply` with entry `index` of kScaledLoops as a type, if there is one.
  template <int kIndex = 0, class Multiply>
  static SPLITK_DEVICE void WithLoop(int index, Multiply multiply) {
    if constexpr (kIndex < kScaledLoopCount) {
      if constexpr (kScaledLoops[kIndex].in(
                        {Kernel::kScaledMma, kMath, kRows * kFragmentRows, kCols * kFragmentCols})) {
        if (index == kIndex) return multiply(Loop<kIndex>{});
      }
      WithLoop<kIndex + 1>(index, multiply);
    }
  }

  // In place of B's format, a step takes a function that gives the k at which the stage starts.
  template <int kIndex, class Begin>
  SPLITK_DEVICE void Step(Sums& sums, Loop<kIndex>, Begin begin, int stage, int k) const {
    using L = Loop<kIndex>;
    static_assert(L::kUnrolled <= kDepth);
#pragma unroll 1
    for (int turn = 0; turn < kDepth / L::kUnrolled; ++turn, k += 16 * L::kUnrolled) {
      uint32_t a[L::kUnrolled][kCodeStrips][2], b[L::kUnrolled][kCols][2];
      if constexpr (L::kPermuted) {
        a_.LoadPermuted(a, stage, k);
      } else {
        a_.Load<L::kBits, L::kMnMajor>(a, stage, k);
      }
      b_.Load<L::kPermuted>(b, stage, k);
#pragma unroll
      for (int d = 0; d < L::kUnrolled; d += L::kGroup) {
        const Entries entries = ReadEntries<L>(stage, begin(), begin() + k + 16 * d);
        Widen<L>(a + d, entries);
        if constexpr (L::kScales == Scales::kOfSums) {
          Sums group = {};
          Multiply<L::kGroup>(group, a + d, b + d);
#pragma unroll
          for (int i = 0; i < kRows * kCols * 4; ++i) {
            const int f = i / 4, e = i % 4;
            sums[f][e] = fmaf(group[f][e], __uint_as_float(entries.scales[f / kCols * 2 + e / 2][0]), sums[f][e]);
          }
        } else {
          Multiply<L::kGroup>(sums, a + d, b + d);
        }
      }
    }
  }

  // The general loop's, in f32. It alone may run past the end of K. Whatever it keeps in registers, the other loops
  // cannot, so each step makes its own reader of B and its own copy of the lane's index.
  template <class Begin>
  SPLITK_DEVICE void Step(Sums& sums, Format codes, Begin begin, int stage, int k) const {
    const HalfReader<kB> b_reader(p_, block_, col_);
#pragma unroll 1
    for (const int end = min(k + 16 * kDepth, p_.schedule.k - begin()); k < end; k += 16) {
      const uint32_t lane = Keep(Lane());
      const int last = end - 1 - k, more_rows = LoopIs<&ScaledLoop::lanes_differ>(p_.common_index) ? lane % 4 * 8 : 0;
      const uint32_t group = p_.block_k.Divide(begin() + k + min(static_cast<int>(lane % 16), last));
      const auto entry_of = [&](const TableCursor& table) {
        const uint32_t bit = table.BitOf(group, p_.block_k.Divide(begin())) + more_rows * table.layout().row_pitch;
        return ReadEntry(table.layout().dtype, stage, bit);
      };
      const float scale = entry_of(scales_), zero = p_.has_zeros ? entry_of(zeros_) : 0;

      uint32_t a[1][kCodeStrips][2], b[1][kCols][2];
      a_.InOrder(LoopIs<&ScaledLoop::permuted>(p_.common_index), lane).Load(codes, a, stage, k);
      WithDecoder(codes.dtype, [&](auto decode) { ForEachPair(a, [&](uint32_t& pair, int) { pair = decode(pair); }); });
      const auto scale_pair = [](uint32_t& pair, float2 first, float2 second) {
        const float2 x = FromF16Pair(pair);
        pair = RoundToPair<kBF16>((x.x - first.x) * first.y, (x.y - second.x) * second.y);
      };
      const auto of_lane = [&](int from, int width) {
        return make_float2(__shfl_sync(~0u, zero, from, width), __shfl_sync(~0u, scale, from, width));
      };
      if (p_.varies_along_k) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int s = i & 2, h = i % 2;
          const int from = (CodeReader::RowOf(p_.sources[kA].layout, lane, s) & 16) + KOf(lane, h);
          const float2 first = of_lane(from, 32), second = of_lane(from + 1, 32);
          scale_pair(a[0][s][h], first, second), scale_pair(a[0][s + 1][h], first, second);
        }
      } else {
#pragma unroll
        for (int s = 0; s < kCodeStrips; ++s) {
          const float2 both = of_lane(s, kCodeStrips);
          scale_pair(a[0][s][0], both, both), scale_pair(a[0][s][1], both, both);
        }
      }
      // The zeros after the end of K must stay zeros.
      if (last < 15) {
        ForEachPair(a, [&](uint32_t& pair, int h) {
          pair &= KOf(lane, h) < last ? ~0u : KOf(lane, h) == last ? 0xffff : 0;
        });
      }
      b_reader.Load(p_.sources[kB].layout.format, b, stage, k);
      Multiply<1>(sums, a, b);
    }
  }

  // After products with MN-major nibbles, a lane has rows 4g to 4g + 3. This deals them out as interleaved ones.
  SPLITK_DEVICE void OrderRows(Sums& sums) const {
    const StagedOperand& layout = p_.sources[kA].layout;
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

 private:
  // Lane 4g + s reads the entries of strip s. Where they change within 16 of K, 16 rows share them instead, and lane
  // 16h + i reads those of k = i for half h of the rows. Where a row's lanes have different groups, each reads every
  // strip's, and this is the first.
  static SPLITK_DEVICE int TableRow(const ScaledParams& p) {
    if (LoopIs<&ScaledLoop::lanes_differ>(p.common_index)) return Lane() / 4;
    return p.varies_along_k ? Lane() & 16 : CodeReader::RowOf(p.sources[kA].layout, Lane(), Lane() % 4);
  }

  // For the IntegerCodes of the call's loop.
  static SPLITK_DEVICE int MagicOf(const ScaledParams& p) {
    const DType codes = p.sources[kA].layout.format.dtype;
    const bool bf16 = kBF16 && !LoopIs<&ScaledLoop::through_f32>(p.common_index), is_signed = IsSigned(codes);
    if (BitsOf(codes) == 4)
      return bf16 ? IntegerCodes<true, 4>::MagicOf(is_signed) : IntegerCodes<false, 4>::MagicOf(is_signed);
    return bf16 ? IntegerCodes<true, 8>::MagicOf(is_signed) : IntegerCodes<false, 8>::MagicOf(is_signed);
  }

  template <class T>
  static SPLITK_DEVICE T OfStrip(T entry, int strip) {
    return __shfl_sync(~0u, entry, strip, kCodeStrips);
  }

  // Of the first element in a strip's register h.
  static SPLITK_DEVICE int KOf(uint32_t lane, int h) { return lane % 4 * 2 + h * 8; }

  // Calls `visit(register, h)`.
  template <class Visit>
  static SPLITK_DEVICE void ForEachPair(uint32_t (&a)[1][kCodeStrips][2], Visit visit) {
#pragma unroll
    for (int n = 0; n < kCodeStrips * 2; ++n) visit(a[0][n / 2][n % 2], n % 2);
  }

  template <int kCount>
  static SPLITK_DEVICE void Multiply(Sums& sums, const uint32_t (*a)[kCodeStrips][2], const uint32_t (*b)[kCols][2]) {
#pragma unroll
    for (int n = 0; n < kCount * kRows * kCols; ++n) {
      const int d = n / (kRows * kCols), f = n % (kRows * kCols), i = f / kCols * 2, j = f % kCols;
      ptx::MmaHalf<kBF16>(sums[f], a[d][i][0], a[d][i + 1][0], a[d][i][1], a[d][i + 1][1], b[d][j][0], b[d][j][1]);
    }
  }

  // Those from `k` on, in the stage that starts at `begin`.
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
        entries.scales[s][0] = entries.scales[s][1] = L::kDiffer ? scales[s % kRead] : OfStrip(scales[0], s);
        const uint32_t own = L::kDiffer || !L::kZeros ? negated[s % kRead] : OfStrip(negated[0], s);
        entries.negated[s][0] = L::kByNibble ? ptx::RepeatHalf(own, false) : own;
        entries.negated[s][1] = L::kByNibble ? ptx::RepeatHalf(own, true) : own;
      }
    }
    return entries;
  }

  // Times 2^kExponent: an f32 if that is what it multiplies, and otherwise a pair of halves.
  template <Scales kScales, int kExponent>
  SPLITK_DEVICE uint32_t ReadScale(int origin, uint32_t bit) const {
    const int at = origin + bit / 8;
    if constexpr (kScales == Scales::kF32) {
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

  // Turns codes into elements or, where their sum is scaled, into codes less their zero point.
  template <class L>
  SPLITK_DEVICE void Widen(uint32_t (*a)[kCodeStrips][2], const Entries& entries) const {
    const typename L::Integers integers(magic_);
#pragma unroll
    for (int n = 0; n < L::kGroup * kCodeStrips * 2; ++n) {
      const int d = n / 2 / kCodeStrips, s = n / 2 % kCodeStrips, h = n % 2;
      const int nibble = !L::kByNibble ? kAsRead : L::kPermuted ? d % 2 * 2 + h : s, entry = L::kAlongK ? 2 * d + h : s;
      uint32_t& pair = a[d][s][h];
      if constexpr (L::kIntegers) {
        pair = integers.Less(pair, nibble, entries.negated[entry][nibble & 1]);
      } else if constexpr (L::kCodes == DType::kE4M3) {
        pair = ptx::E4M3ToF16(pair);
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
      } else if constexpr (L::kScales != Scales::kOfSums) {
        pair = MultiplyPairs<kBF16>(pair, scales[0]);
      }
    }
  }

  const ScaledParams& p_;
  const Block& block_;
  const int col_;
  const CodeReader a_;
  const ActivationReader b_;
  const TableCursor scales_, zeros_;
  // ptxas must not see that the lanes share it, or it copies it from a uniform register for every use.
  const uint32_t magic_;
};

const void* ScaledMmaKernel(const Tile& tile) {
  return tile.ragged ? FindMmaKernel<Kernel::kScaledMma, true, Math::kF16, Math::kBF16>(tile)
                     : FindMmaKernel<Kernel::kScaledMma, false, Math::kF16, Math::kBF16>(tile);
}

}  // namespace splitk
