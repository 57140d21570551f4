// The streamed kernel's tiles for many columns, on wgmma, which reads B in place.
//
// A warp makes the elements of 32 rows in registers, so a warpgroup has 128 rows, and issues two instructions for each
// 16 of K. It makes the second half of a step's elements while the first is multiplied. Two warpgroups lie along M or
// N, or take turns along K.
#include "ffi/cuda/mma/streamed.cuh"
#include "ffi/cuda/wgmma/stage.cuh"

namespace splitk {
namespace {

template <Math kMath, int kCols>
class ScaledGroup : public ElementMaker<kMath, true> {
  using Maker = ElementMaker<kMath, true>;
  static constexpr int kHalf = kUnit / 2 / 16;  // Sixteens of K.
  using Half = uint32_t[kHalf][kCodeStrips][2];

 public:
  using Sums = float[Maker::kRows * kCols][4];

  SPLITK_DEVICE ScaledGroup(const ScaledParams& p, int loop, const Block& block, int row, int col)
      : Maker(p, loop, block, row),
        b_(DescriptorAt(p.sources[kB].layout.offset + col * kSwizzledLine, kSwizzledLine)),
        box_step_(p.sources[kB].layout.box_step()) {}

  // `k` counts from the start of the stage.
  template <class L>
  SPLITK_DEVICE void Step(Sums& sums, const Origins& where, uint32_t k) const {
    constexpr int kGroup = L::kGroup < kHalf ? L::kGroup : kHalf;
    const uint64_t b = b_ + ((where.stage + k / kUnit * box_step_) >> 4);
    typename Maker::Entries entries;
    Half halves[2];
    ptx::Pin(sums);
#pragma unroll
    for (int first = 0; first < 2 * kHalf; first += kHalf) {
      Half& a = halves[first / kHalf];
      this->template ReadCodes<L>(a, where.stage, k + 16 * first);
#pragma unroll
      for (int d = 0; d < kHalf; d += kGroup) {
        if ((first + d) % L::kGroup == 0) {
          entries = this->template ReadEntries<L>(where.tables, where.tables_begin, where.begin + k + 16 * (first + d));
        }
        this->template Widen<L, kGroup>(a + d, entries);
      }
      Multiply(sums, a, b + 2 * first);
    }
    // With instructions in flight from one step to the next, ptxas would run each of them alone.
    ptx::WgmmaWait<0>();
    ptx::Pin(sums);
  }

 private:
  static SPLITK_DEVICE void Multiply(Sums& sums, const Half& strips, uint64_t b) {
    uint32_t a[kHalf * Maker::kRows][4];
#pragma unroll
    for (int n = 0; n < kHalf * Maker::kRows * 4; ++n)
      a[n / 4][n % 4] = strips[n / 8][n / 4 % 2 * 2 + n % 2][n / 2 % 2];
    ptx::Pin(a);
    ptx::WgmmaFence();
#pragma unroll
    for (int n = 0; n < kHalf * Maker::kRows; ++n) {
      ptx::WgmmaFromRegisters<Maker::kBF16 ? ptx::Input::kBF16 : ptx::Input::kF16>(
          reinterpret_cast<float (&)[kCols][4]>(sums[n % 2 * kCols]), a[n], b + n / 2 * 2);
    }
    ptx::WgmmaCommit();
  }

  const uint64_t b_;
  const int box_step_;
};

}  // namespace

const void* ScaledWgmmaKernel(const Tile& tile) { return FindStreamedKernel<Kernel::kScaledWgmma, ScaledGroup>(tile); }

}  // namespace splitk
