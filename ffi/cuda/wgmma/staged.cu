// wgmma for operands that it cannot read as they are stored: unaligned ones, fp8, and f32 at highest precision.
//
// Layout. The loading warps fill the ring as they do for the mma kernel, and that kernel's readers take it into
// registers: A stays there, and B goes on, converted, into one of two buffers behind the ring. A buffer is K-major,
// with a swizzled line of 128 bytes for each column, and that much of K is a step. At highest precision it has two
// planes. A team is the warps that share a pair of buffers: two warpgroups on 128 rows, or one on 64 rows, in which
// case a block may have two teams that take steps in turn. Warp w of a team reads rows 16w to 16w + 15 of both
// operands, so on the diagonal of a Gram matrix one read serves both. The block's tile may be smaller than the compiled
// one.
//
// Barriers. A stage is `full` when it has landed, and `empty` when every computing thread has read its last step there.
// A team meets at its named barrier once a step: each warp has then filled its share of one buffer, and its wgmma has
// finished with the other.
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/mma/non_finite.cuh"
#include "ffi/cuda/mma/warp_math.cuh"
#include "ffi/cuda/wgmma/stage.cuh"

namespace splitk {
namespace {

// 16 rows by one step, as wgmma takes A: for each instruction, two strips' first 16 bytes of K and then their second.
constexpr int kInstructions = kSwizzledLine / 32;
using Words = uint32_t[kInstructions][4];

template <Math kMath, Role kRole>
class StepReader {
 public:
  SPLITK_DEVICE StepReader(const StagedParams& p, const Block& block, int row)
      : reader_(p, block, row), format_(p.sources[kRole].layout.format) {}

  SPLITK_DEVICE void operator()(Words& words, int stage, int k) const {
    if constexpr (kFloats) {
      float r[kInstructions / 2][2][4];
      reader_.template Load<kMath == Math::kTf32>(format_, r, stage, k);
#pragma unroll
      for (int i = 0; i < 4 * kInstructions; ++i) words[i / 4][i % 4] = __float_as_uint(r[i / 8][i % 2][i % 8 / 2]);
    } else {
      uint32_t r[kInstructions][2][2];
      if constexpr (kMath == Math::kFp8) {
        reader_.template LoadWidened<false>(format_, r, stage, k);
      } else {
        reader_.Load(format_, r, stage, k);
      }
#pragma unroll
      for (int i = 0; i < 4 * kInstructions; ++i) words[i / 4][i % 4] = r[i / 4][i % 2][i % 4 / 2];
    }
  }

 private:
  static constexpr bool kFloats = kMath == Math::kTf32 || kMath == Math::kTf32x3;

  std::conditional_t<kFloats, FloatReader<kRole>,
                     std::conditional_t<kMath == Math::kFp8, ByteReader<kRole>, HalfReader<kRole>>>
      reader_;
  const Format& format_;
};

// One warp's part in its team.
template <Math kMath, int kRows, int kCols, int kStepK>
class TeamWarp {
 public:
  static constexpr int kFragments = kCols / kFragmentCols;

  // `row` is the warp's first in the tile.
  SPLITK_DEVICE TeamWarp(const StagedParams& p, const Block& block, int team, int row, int first_k)
      : p_(p),
        read_a_(p, block, row),
        read_b_(p, block, row),
        ring_(p.schedule),
        buffers_(p.schedule, kPlanes * kPlaneBytes, team, 2 * kRows),
        has_a_(row < p.schedule.tile_rows && block.row + row < p.to.m),
        has_b_(!block.diagonal && row < p.schedule.tile_cols && block.col + row < p.to.n),
        stores_b_(row < kCols),
        diagonal_(block.diagonal),
        skips_left_(block.diagonal && row >= 64),
        stage_begin_(first_k),
        k_(first_k + team * kStepK) {
    // Interleaved strips are put back in order here, at the price of a two-way bank conflict.
    const bool interleaved = diagonal_ ? p.to.interleaved : p.sources[kB].layout.format.reading == Reading::kRowPairs;
    const int line = row + (interleaved ? Lane() % 8 * 2 + Lane() / 8 % 2 : Lane() % 16);
    to_ = Keep(Swizzled(line, Lane() / 16 * 16, kSwizzledLine, 0));
  }

  SPLITK_DEVICE const Ring& ring() const { return ring_; }
  SPLITK_DEVICE int k() const { return k_; }
  SPLITK_DEVICE int stride() const { return kRows == 64 ? p_.reducer.k_warps * kStepK : kStepK; }

  // Adds the team's steps that start before `end`.
  SPLITK_DEVICE void Run(float (&sums)[kFragments][4], int end) {
    if (k_ >= end) return;
    kPlanes == 1 ? RunOnePlane(sums, end) : RunTwoPlanes(sums, end);
  }

 private:
  static constexpr int kPlanes = kMath == Math::kTf32x3 ? 2 : 1;
  static constexpr int kPlaneBytes = kCols * kSwizzledLine;
  static constexpr ptx::Input kInput = kStepK == 32           ? ptx::Input::kTf32
                                       : kMath == Math::kBF16 ? ptx::Input::kBF16
                                                              : ptx::Input::kF16;

  template <int kCount>
  static SPLITK_DEVICE void Multiply(float (&d)[kCount][4], const Words& a, uint64_t b) {
#pragma unroll
    for (int i = 0; i < kInstructions; ++i) ptx::WgmmaFromRegisters<kInput>(d, a[i], b + 2 * i);
  }

  // A turn starts one step's instructions, and reads the next step while they run.
  SPLITK_DEVICE void RunOnePlane(float (&sums)[kFragments][4], int end) {
    Words next[kPlanes];
    Fetch(next);
    bool more;
#pragma unroll 1
    do {
      // ptxas would drop a plain copy, and the next step would be read into registers that wgmma is still using.
      Words a;
#pragma unroll
      for (int i = 0; i < 4 * kInstructions; ++i) a[i / 4][i % 4] = next[0][i / 4][i % 4] ^ HiddenZero();
      const uint64_t b = buffers_.descriptor();
      ptx::Pin(a);
      ptx::Pin(sums);
      buffers_.Meet();
      ptx::WgmmaFence();
      Multiply(sums, a, b);
      ptx::WgmmaCommit();
      if ((more = k_ < end)) Fetch(next);
      ptx::WgmmaWait<0>();
      ptx::Pin(a);
      ptx::Pin(sums);
    } while (more);
  }

  // The products of Tf32x3Math. The tensor core truncates, so each step's are added to the sums outside it. While one
  // warpgroup does that, the other multiplies.
  SPLITK_DEVICE void RunTwoPlanes(float (&sums)[kFragments][4], int end) {
    constexpr int kAtOnce = kFragments > 8 ? kFragments / 2 : kFragments;
#pragma unroll 1
    do {
      Words a[kPlanes];
      Fetch(a);
      for (Words& plane : a) ptx::Pin(plane);
      buffers_.Meet();
#pragma unroll
      for (int phase = 0; phase < 2 * kFragments / kAtOnce; ++phase) {
        const int first = phase / 2 * kAtOnce;
        if (kAtOnce < kFragments && first == 0 && skips_left_) continue;
        const bool cross = phase % 2 == 0;
        const uint64_t b = buffers_.descriptor() + first * kFragmentCols * kSwizzledLine / 16;
        float d[kAtOnce][4] = {};
        ptx::Pin(d);
        ptx::WgmmaFence();
        Multiply(d, a[0], b + cross * kPlaneBytes / 16);
        if (cross) Multiply(d, a[kPlanes - 1], b);
        ptx::WgmmaCommit();
        ptx::WgmmaWait<0>();
        ptx::Pin(d);
#pragma unroll
        for (int i = 0; i < 4 * kAtOnce; ++i) {
          float& sum = sums[first + i / 4][i % 4];
          sum = fmaf(d[i / 4][i % 4], cross ? 1 / kLowScale : 1.f, sum);
        }
      }
      for (Words& plane : a) ptx::Pin(plane);
    } while (k_ < end);
  }

  // Reads the next step: A into `a`, and B into the buffer that is free.
  SPLITK_DEVICE void Fetch(Words (&a)[kPlanes]) {
    buffers_.Turn();
    Words b[kPlanes];
    ring_.WaitUntilFull();
    has_b_ ? read_b_(b[0], ring_.offset(), k_ - stage_begin_) : Clear(b[0]);
    has_a_ ? read_a_(a[0], ring_.offset(), k_ - stage_begin_) : Clear(a[0]);
    Split(a);
    if (stores_b_ && diagonal_) {
      Store(a);
    } else if (stores_b_) {
      Split(b);
      Store(b);
    }
    if ((k_ += stride()) >= stage_begin_ + p_.stage_k) {
      ring_.Release();
      ring_.Advance();
      stage_begin_ += p_.stage_k;
    }
  }

  static SPLITK_DEVICE void Clear(Words& words) {
#pragma unroll
    for (int i = 0; i < 4 * kInstructions; ++i) words[i / 4][i % 4] = 0;
  }

  static SPLITK_DEVICE void Split(Words (&planes)[kPlanes]) {
    if constexpr (kPlanes == 2) {
#pragma unroll
      for (int i = 0; i < 4 * kInstructions; ++i) {
        float high, low;
        SplitTf32(__uint_as_float(planes[0][i / 4][i % 4]), high, low);
        planes[0][i / 4][i % 4] = __float_as_uint(high), planes[1][i / 4][i % 4] = __float_as_uint(low);
      }
    }
  }

  SPLITK_DEVICE void Store(const Words (&planes)[kPlanes]) const {
    const uint32_t buffer = ptx::SharedAddress(shared_memory) + buffers_.offset();
#pragma unroll
    for (int i = 0; i < kPlanes * kInstructions; ++i) {
      const int plane = i / kInstructions, instruction = i % kInstructions;
      ptx::StoreMatrices(buffer + plane * kPlaneBytes + (to_ ^ instruction * 32), planes[plane][instruction]);
    }
    ptx::FenceForWgmma();
  }

  const StagedParams& p_;
  const StepReader<kMath, kA> read_a_;
  const StepReader<kMath, kB> read_b_;
  Ring ring_;
  Buffers buffers_;
  const bool has_a_, has_b_, stores_b_, diagonal_;
  const bool skips_left_;  // The left half of the warpgroup's columns is under the diagonal.
  int stage_begin_, k_, to_;
};

template <int kIndex>
__global__ __maxnreg__(kTiles[kIndex].registers()) void SplitKStagedWgmma(const __grid_constant__ StagedParams p) {
  constexpr Tile kTile = kTiles[kIndex];
  constexpr int kFragments = kTile.cols / kFragmentCols, kTeamWarps = kTile.rows / kFragmentRows;
  if constexpr (SPLITK_HOPPER) {
    PrefetchMaps(p);
    const int warp = Warp() - kLoadWarps;
    const Block block(p.schedule);
    const BlockReducer<float> reducer(p.reducer, p.to, block);
    if (warp < 0) LoadSlice(p, block, reducer, warp + kLoadWarps);

    const int team = kTeamWarps == kMathWarps ? 0 : warp / kTeamWarps, row = warp % kTeamWarps * kFragmentRows;
    float sums[kFragments][4] = {};
    if (warp >= 0) {
      const Range slice = ElementsOf(p.schedule, block);
      TeamWarp<kTile.math, kTile.rows, kTile.cols, kTile.step_k()> member(p, block, team, row, slice.begin);
      Runs runs = p.schedule.partition.RunsOf(block.units);
      RunTotal<float, kFragments, kTile.total_in_registers()> total;
      StartConsuming<kStagedArrivals>(p.schedule, reducer, member.ring(), warp, blockDim.x - kLoadThreads);
#pragma unroll 1
      for (int run = 0, end = slice.begin; run < runs.count(); ++run) {
        const Range steps = {member.k(), end = min(end + runs.Next() * kUnit, slice.end)};
        member.Run(sums, end);
        if constexpr (kTile.math == Math::kTf32x3) {
          RedoNonFinite<1, kFragments, kTile.step_k()>(sums, p, block, row, 0, steps, member.stride());
          __syncwarp();
        }
        total.Close(sums, run, runs.count());
      }
    }
    reducer.Open();
    if (warp >= 0 && row < p.schedule.tile_rows) {
      reducer.Put<1, kFragments>(sums, row / kFragmentRows, 0, team, p.reducer.fragment_cols.value());
    }
    reducer.Collect();
  }
}

}  // namespace

const void* StagedWgmmaKernel(const Tile& tile) {
  return FindTile(tile, [](auto index) -> const void* {
    if constexpr (kTiles[index].kernel == Kernel::kStagedWgmma) {
      return reinterpret_cast<const void*>(SplitKStagedWgmma<index>);
    }
    return nullptr;
  });
}

}  // namespace splitk
