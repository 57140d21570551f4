// The mma kernel for rows that are stored as codes with block scales, in any format and alignment and on any GPU.
//
// Layout. A stage holds A's codes as an operand of bytes, B as the mma kernel would, and a piece of each table
// (layout/scaled.h). A warp has 32 rows. Their elements are made in registers (elements.cuh), with the bits and in the
// order that a widened operand has, except in the loops that permute K or scale a group's sum (layout/scaled_loops.h).
//
// Barriers. Those of the mma kernel.
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/mma/code_math.cuh"
#include "ffi/cuda/mma/kernel.cuh"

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
    for (int table = 0; table <= p.has_zeros; ++table)
      LoadTable(p, p.tables[table], block, k, ring.address(), Lane(), 32);
  });
}

template <Math kMath, int kRows, int kCols, int kDepth>
class ScaledMath : public CodeMath<kMath, kCols, kDepth, false> {
  using Loops = CodeMath<kMath, kCols, kDepth, false>;
  using Loops::a_, Loops::kBF16, Loops::p_, Loops::scales_, Loops::zeros_;
  using Sums = typename Loops::Sums;
  static_assert(kRows == Loops::kRows);

 public:
  using Acc = float;

  SPLITK_DEVICE ScaledMath(const ScaledParams& p, const Block& block, int row, int col)
      : Loops(p, p.common_index, block, row, col), block_(block), col_(col) {}

  // In place of B's format, a step takes a function that gives the k at which the stage starts.
  template <class L, class Begin>
  SPLITK_DEVICE void Step(Sums& sums, L, Begin begin, int stage, int k) const {
    Loops::template Step<L>(sums, {stage, begin(), stage, begin()}, k);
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
          const int from = (Loops::Codes::RowOf(p_.sources[kA].layout, lane, s) & 16) + KOf(lane, h);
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
      Loops::template Multiply<1>(sums, a, b);
    }
  }

 private:
  // Of the first element in a strip's register h.
  static SPLITK_DEVICE int KOf(uint32_t lane, int h) { return lane % 4 * 2 + h * 8; }

  // Calls `visit(register, h)`.
  template <class Visit>
  static SPLITK_DEVICE void ForEachPair(uint32_t (&a)[1][kCodeStrips][2], Visit visit) {
#pragma unroll
    for (int n = 0; n < kCodeStrips * 2; ++n) visit(a[0][n / 2][n % 2], n % 2);
  }

  const Block& block_;
  const int col_;
};

const void* ScaledMmaKernel(const Tile& tile) {
  return tile.ragged ? FindMmaKernel<Kernel::kScaledMma, true, Math::kF16, Math::kBF16>(tile)
                     : FindMmaKernel<Kernel::kScaledMma, false, Math::kF16, Math::kBF16>(tile);
}

}  // namespace splitk
