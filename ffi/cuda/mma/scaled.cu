// The mma kernel for rows that are stored as codes: type((codes[row, k] - zeros[i, j]) * scales[i, j]).
//
// Layout. A stage holds A's codes as an operand of bytes, B as the mma kernel would, and a piece of each table
// (layout/scaled.h). A warp has 32 rows, so each lane reads and converts one row's entries, and the four lanes that
// share those rows exchange them. Elements are made in registers, with the bits and in the order that a widened operand
// has. Only the loops that scale a group's sum (layout/scaled_loops.h) round differently.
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
  LoadStages(p, block, reducer, warp, [&](int k, int depth, const Ring& ring) {
#pragma unroll 1
    for (int role = kA; role <= kB; ++role) {
      const StagedOperand& layout = p.sources[role].layout;
      const bool nibbles = BitsOf(layout.format.dtype) == 4;
      const int along_rows = nibbles && layout.mn_major, along_k = nibbles && !layout.mn_major;
      LoadArray(p, p.sources[role], p.maps[role], p.steps[role], p.to.batch.stride[role], block,
                (role == kA ? block.row : block.col) >> along_rows, k >> along_k, depth >> along_k, ring);
      __syncwarp();
    }
#pragma unroll 1
    for (int table = 0; table <= p.has_zeros; ++table) LoadTable(p, p.tables[table], block, k, depth, ring);
  });
}

template <Math kMath, int kRows, int kCols, int kDepth>
class ScaledMath {
  static_assert(2 * kRows == kCodeStrips);
  static constexpr bool kBF16 = kMath == Math::kBF16;
  using Sums = float[kRows * kCols][4];

  template <int kIndex>
  struct Loop {};

 public:
  using Acc = float;

  SPLITK_DEVICE ScaledMath(const ScaledParams& p, const Block& block, int row, int col)
      : p_(p),
        a_(p, row),
        b_(p, block, col),
        scales_(p, p.tables[0], block, row + TableRow(p)),
        zeros_(p, p.tables[1], block, row + TableRow(p)) {}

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
    constexpr ScaledLoop kLoop = kScaledLoops[kIndex];
    constexpr int kGroupDepth = kLoop.group / 16;
    uint32_t a[kDepth][kCodeStrips][2], b[kDepth][kCols][2];
    a_.Load<BitsOf(kLoop.codes), kLoop.mn_major, kLoop.codes == DType::kE2M1>(a, stage, k);
    b_.Load(Fixed<kBF16 ? DType::kBF16 : DType::kF16, Reading::kKMajorMatrices>{}, b, stage, k);
#pragma unroll
    for (int d = 0; d < kDepth; d += kGroupDepth) {
      uint32_t scales[kCodeStrips];
      Widen<kIndex>(a + d, scales, stage, begin(), static_cast<uint32_t>(begin() + k + 16 * d) >> p_.log2_block_k);
      if constexpr (kLoop.scales_sums()) {
        Sums group = {};
        Multiply<kGroupDepth>(group, a + d, b + d);
#pragma unroll
        for (int i = 0; i < kRows * kCols * 4; ++i) {
          const int f = i / 4, e = i % 4;
          sums[f][e] = fmaf(group[f][e], __uint_as_float(scales[f / kCols * 2 + e / 2]), sums[f][e]);
        }
      } else {
        Multiply<kGroupDepth>(sums, a + d, b + d);
      }
    }
  }

  // The general loop's, in f32. It alone may run past the end of K.
  template <class Begin>
  SPLITK_DEVICE void Step(Sums& sums, Format codes, Begin begin, int stage, int k) const {
#pragma unroll 1
    for (const int end = min(k + 16 * kDepth, p_.schedule.k - begin()); k < end; k += 16) {
      uint32_t a[1][kCodeStrips][2], b[1][kCols][2];
      LoadAny(codes, a, stage, k);
      b_.Load(p_.sources[kB].layout.format, b, stage, k);
      float x[kCodeStrips][4];
      WithDecoder(codes.dtype,
                  [&](auto decode) { ForEachPair([&](int s, int i) { a[0][s][i] = decode(a[0][s][i]); }); });
      ForEachPair([&](int s, int i) {
        const float2 pair = FromF16Pair(a[0][s][i]);
        x[s][2 * i] = pair.x, x[s][2 * i + 1] = pair.y;
      });
      const int last = end - 1 - k, own = begin() + k + min(Lane() % 16, last);
      const uint32_t group = p_.block_k.Divide(own);
      const auto entry = [&](const TableCursor& table) {
        return ReadEntry(table.dtype(), stage, table.BitOf(group, begin()));
      };
      if (p_.has_zeros) Spread(entry(zeros_), x, [](float code, float zero) { return code - zero; });
      Spread(entry(scales_), x, [](float code, float scale) { return code * scale; });
      // The zeros after the end of K must stay zeros.
      if (last < 15) ForEachValue([&](int s, int v) { x[s][v] = KOf(v) <= last ? x[s][v] : 0; });
      ForEachPair([&](int s, int i) { a[0][s][i] = RoundToPair<kBF16>(x[s][2 * i], x[s][2 * i + 1]); });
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
  // 16h + i reads those of k = i for half h of the rows.
  static SPLITK_DEVICE int TableRow(const ScaledParams& p) {
    return p.varies_along_k ? Lane() & 16 : CodeReader::RowOf(p.sources[kA].layout, Lane() % 4);
  }

  template <class T>
  static SPLITK_DEVICE T OfStrip(T entry, int strip) {
    return __shfl_sync(~0u, entry, strip, kCodeStrips);
  }

  // Of a lane's value v in a strip.
  static SPLITK_DEVICE int KOf(int v) { return Lane() % 4 * 2 + v / 2 * 8 + v % 2; }

  template <class Visit>
  static SPLITK_DEVICE void ForEachPair(Visit visit) {
#pragma unroll
    for (int n = 0; n < kCodeStrips * 2; ++n) visit(n / 2, n % 2);
  }

  template <class Visit>
  static SPLITK_DEVICE void ForEachValue(Visit visit) {
#pragma unroll
    for (int n = 0; n < kCodeStrips * 4; ++n) visit(n / 4, n % 4);
  }

  template <int kCount>
  static SPLITK_DEVICE void Multiply(Sums& sums, const uint32_t (*a)[kCodeStrips][2], const uint32_t (*b)[kCols][2]) {
#pragma unroll
    for (int n = 0; n < kCount * kRows * kCols; ++n) {
      const int d = n / (kRows * kCols), f = n % (kRows * kCols), i = f / kCols * 2, j = f % kCols;
      ptx::MmaHalf<kBF16>(sums[f], a[d][i][0], a[d][i + 1][0], a[d][i][1], a[d][i + 1][1], b[d][j][0], b[d][j][1]);
    }
  }

  // Turns one group's codes into elements or, where its sum is scaled, into codes less their zero point. Gives each
  // strip's scale too, as an f32 or else as a pair of halves.
  template <int kIndex>
  SPLITK_DEVICE void Widen(uint32_t (*a)[kCodeStrips][2], uint32_t (&scales)[kCodeStrips], int stage, int begin,
                           uint32_t group) const {
    constexpr ScaledLoop kLoop = kScaledLoops[kIndex];
    constexpr int kBits = BitsOf(kLoop.codes);
    constexpr bool kThroughF32 = kLoop.scales == Scales::kF32 && !kLoop.scales_sums();
    using Integers = IntegerCodes<kBF16 && !kThroughF32, kBits, kBits == 4 && !kLoop.mn_major>;
    const Integers integers(IsSigned(p_.sources[kA].layout.format.dtype));
    const uint32_t scale =
        ReadScale<kLoop.scales, kLoop.integers() ? Integers::kLog2Shrink : 0>(stage + scales_.BitOf(group, begin) / 8);
    uint32_t zero = 0;
    if constexpr (kLoop.integers()) {
      const uint32_t bit = zeros_.BitOf(group, begin), mask = p_.has_zeros ? (1 << kBits) - 1 : 0;
      zero = integers.Negated(Read<uint8_t>(stage + bit / 8) >> (kBits == 4 ? bit % 8 : 0) & mask);
    }
#pragma unroll
    for (int s = 0; s < kCodeStrips; ++s) {
      scales[s] = OfStrip(scale, s);
      const uint32_t negated = kLoop.integers() ? OfStrip(zero, s) : 0;
#pragma unroll
      for (int d = 0; d < kLoop.group / 16; ++d) {
        uint32_t (&pairs)[2] = a[d][s];
        if constexpr (kLoop.codes == DType::kE2M1 && !kLoop.mn_major) {
          const uint32_t even = FromE2M1<kBF16>(pairs[0]), odd = FromE2M1<kBF16, 4>(pairs[0]);
          pairs[0] = __byte_perm(even, odd, 0x5410), pairs[1] = __byte_perm(even, odd, 0x7632);
        }
#pragma unroll
        for (uint32_t& pair : pairs) {
          if constexpr (kLoop.integers()) pair = integers.Less(pair, negated);
          if constexpr (kLoop.codes == DType::kE2M1 && kLoop.mn_major) pair = FromE2M1<kBF16>(pair);
          if constexpr (kLoop.codes == DType::kE4M3) pair = ptx::E4M3ToF16(pair);
          if constexpr (kThroughF32) {
            const float2 x = FromF16Pair(pair);
            pair = RoundToPair<kBF16>(x.x * __uint_as_float(scales[s]), x.y * __uint_as_float(scales[s]));
          } else if constexpr (!kLoop.scales_sums()) {
            pair = MultiplyPairs<kBF16>(pair, scales[s]);
          }
        }
      }
    }
  }

  // Times 2^kExponent.
  template <Scales kScales, int kExponent>
  static SPLITK_DEVICE uint32_t ReadScale(int at) {
    if constexpr (kScales == Scales::kF32) {
      return __float_as_uint(Read<float>(at) * (1 << kExponent));
    } else if constexpr (kScales == Scales::kOwn) {
      const uint32_t pair = Both(Read<uint16_t>(at));
      return kExponent == 0 ? pair : MultiplyPairs<kBF16>(pair, Both(PowerOfTwo<kBF16>(kExponent)));
    } else {
      const uint32_t byte = Read<uint8_t>(at);
      const float x = kScales == Scales::kE8M0 ? FromE8M0(byte) : FromF16(ptx::E4M3ToF16(byte));
      return RoundToPair<kBF16>(x, x);
    }
  }

  // Nibbles end up at bits 0 and 16.
  SPLITK_DEVICE void LoadAny(Format codes, uint32_t (&a)[1][kCodeStrips][2], int stage, int k) const {
    const bool mn_major = codes.reading == Reading::kMnMajorMatrices;
    if (BitsOf(codes.dtype) == 8) return mn_major ? a_.Load<8, true>(a, stage, k) : a_.Load<8, false>(a, stage, k);
    if (mn_major) return a_.Load<4, true>(a, stage, k);
    a_.Load<4, false>(a, stage, k);
    ForEachPair([&](int s, int i) { a[0][s][i] = __byte_perm(a[0][s][i], a[0][s][i] >> 4, 0x0400); });
  }

  // x = apply(x, its entry), given the entries that the lanes have read.
  template <class Apply>
  SPLITK_DEVICE void Spread(float entry, float (&x)[kCodeStrips][4], Apply apply) const {
    float entries[kCodeStrips][4] = {};
    if (p_.varies_along_k) {
      ForEachValue([&](int s, int v) {
        const int half = CodeReader::RowOf(p_.sources[kA].layout, s) & 16;
        entries[s][v] = s % 2 ? entries[s & 2][v] : __shfl_sync(~0u, entry, half + KOf(v));
      });
      ForEachValue([&](int s, int v) { x[s][v] = apply(x[s][v], entries[s][v]); });
    } else {
      ForEachValue([&](int s, int v) { entries[s][v] = v > 0 ? entries[s][0] : OfStrip(entry, s); });
      ForEachValue([&](int s, int v) { x[s][v] = apply(x[s][v], entries[s][v]); });
    }
  }

  const ScaledParams& p_;
  const CodeReader a_;
  const HalfReader<kB> b_;
  const TableCursor scales_, zeros_;
};

const void* ScaledMmaKernel(const Tile& tile) {
  return tile.ragged ? FindMmaKernel<Kernel::kScaledMma, true, Math::kF16, Math::kBF16>(tile)
                     : FindMmaKernel<Kernel::kScaledMma, false, Math::kF16, Math::kBF16>(tile);
}

}  // namespace splitk
