// The mma.sync kernel, for sm_80 and later and for any size, alignment and type.
//
// Layout. A stage holds both operands as they lie in memory, with padded lines (layout/operands.h), and the readers
// convert them on the way to registers. Only the warp's tile is compiled in: the planner arranges up to eight such
// warps along M, N and K, which is how a block fits a width like 37 or 100. The warps along K take steps in turn.
//
// Barriers. A stage is `full` when its loading warp has arrived and its bytes have landed, and `empty` when every
// computing thread has read its last step there. The computing warps never wait for each other before the reduction.
#pragma once

#include "ffi/cuda/kernels.h"
#include "ffi/cuda/mma/non_finite.cuh"
#include "ffi/cuda/mma/warp_math.cuh"
#include "ffi/cuda/pipeline/groups.cuh"
#include "ffi/cuda/pipeline/turns.cuh"

namespace splitk {

// Calls `loop` with entry `index` of CommonFormats, as types. Returns false if there is no such entry.
template <Math kMath, int kCols, bool kRagged, int kIndex = 0, class Loop>
SPLITK_DEVICE bool WithCommonFormats(int index, Loop loop) {
  if constexpr (kIndex == CommonFormats(kRagged).size()) {
    return false;
  } else {
    constexpr Formats kPair = CommonFormats(kRagged)[kIndex];
    if constexpr (kPair.math == kMath && (kCols > 1 || kPair.b.reading != Reading::kRowPairs)) {
      if (index == kIndex) {
        loop(Fixed<kPair.a.dtype, kPair.a.reading>{}, Fixed<kPair.b.dtype, kPair.b.reading>{}, true);
        return true;
      }
    }
    return WithCommonFormats<kMath, kCols, kRagged, kIndex + 1>(index, loop);
  }
}

// In place of a format, for the fused kernel's loops that have no branch: see kUsualLoads.
template <class T>
struct Usual {};

template <Math kMath, int kRows, int kCols, int kDepth>
class ScaledMath;

// The fused and the scaled kernel are this one with parameters, a loader and readers of their own. A ragged
// tile is any of them after its block has found its item.
template <class Params, bool kRagged, Math kMath, int kRows, int kCols, int kStepK, bool kTotalInRegisters,
          int kRegisters>
__global__ __maxnreg__(kRegisters) void SplitKMma(
    const __grid_constant__ std::conditional_t<kRagged, RaggedParams<Params>, Params> p) {
  constexpr bool kFused = std::is_same_v<Params, FusedParams>, kScaled = std::is_same_v<Params, ScaledParams>;
  using WarpMath = std::conditional_t<kScaled, ScaledMath<kMath, kRows, kCols, kStepK / 16>,
                                      WarpMathOf<Params, kMath, kRows, kCols, kStepK / 16>>;
  using Acc = typename WarpMath::Acc;
  constexpr bool kReadsOnce = Tile{Kernel::kMma, kMath, kRows * kFragmentRows, kCols * kFragmentCols}.reads_once();
  PrefetchMaps(p);
  const int warp = Warp() - kLoadWarps;
  Block block(p.schedule);
  if constexpr (kRagged) {
    if (!TakeItem(p.groups, p, block)) return;
  }
  const BlockReducer<Acc> reducer(p.reducer, p.to, block);
  if (warp < 0) LoadSlice(p, block, reducer, warp + kLoadWarps);

  // Warps w and w + 4 share a scheduler. Opposite corners of the tile even out the work that a triangle leaves them.
  uint32_t k_warp = warp >= 4 && blockDim.x == kStagedThreads ? warp ^ 3 : warp;
  const int fragment_row = p.warps_m.Pop(k_warp) * kRows, fragment_col = p.warps_n.Pop(k_warp) * kCols;
  Acc sums[kRows * kCols][4] = {};
  if (warp >= 0) {
    const int row = fragment_row * kFragmentRows, col = fragment_col * kFragmentCols;
    Ring ring(p.schedule);
    const WarpMath math(p, block, row, col);
    const bool wanted = block.row + row < p.to.m && block.col + col < (kRagged ? block.share.cols.end : p.to.n) &&
                        (!p.to.mirror || block.row + row < block.col + col + kCols * kFragmentCols);
    const Range slice = ElementsOf(p.schedule, block);
    Runs runs = kRagged ? Runs(block.units.size(), block.share.runs) : p.schedule.partition.RunsOf(block.units);
    RunTotal<Acc, kRows * kCols, kTotalInRegisters> total;
    const auto order_columns = [&] {
      if constexpr (!kFused && std::is_same_v<Acc, float> && kCols > 1) {
        if (p.sources[kB].layout.format.reading == Reading::kRowPairs) OrderColumns<kRows, kCols>(sums);
      }
    };

    Turns turns(p, slice, k_warp, kStepK);
    const int common_index = wanted ? p.common_index : -1;
    int run_end = slice.begin;
    const auto multiply_run = [&](auto a_format, auto b_format, bool multiply) {
      turns.Take(ring, run_end, multiply, [&](int stage, int k) { math.Step(sums, a_format, b_format, stage, k); });
    };
    StartConsuming<kStagedArrivals>(p.schedule, reducer, ring, warp, blockDim.x - kLoadThreads);
#pragma unroll 1
    for (int run = 0; run < runs.count(); ++run) {
      run_end = min(run_end + runs.Next() * kUnit, slice.end);
      const int run_begin = turns.k();
      if constexpr (kFused) {
        // Each loop goes on from where the one before it stopped. Only the last takes an end of K that is not whole.
        const int end = run_end;
        run_end = min(end, slice.end / kUnit * kUnit);
        if constexpr (kReadsOnce) {
          const bool on_diagonal = p.to.mirror && block.row + row == block.col + col;
          if (common_index == kUsualLoads && on_diagonal) multiply_run(Usual<Acc>{}, UnweightedA{}, true);
        }
        if (common_index == kUsualLoads) multiply_run(Usual<Acc>{}, Usual<Acc>{}, true);
        if constexpr (kMath == Math::kTf32) {
          if (common_index == kUsualBF16Loads) multiply_run(Usual<__nv_bfloat16>{}, Usual<__nv_bfloat16>{}, true);
        }
        run_end = end;
        const auto left = [&] { return slice.end - turns.stage_begin(); };
        multiply_run(left, left, wanted);
      } else if constexpr (kScaled) {
        // Likewise.
        const int end = run_end;
        const auto begin = [&] { return turns.stage_begin(); };
        run_end = min(end, slice.end / kUnit * kUnit);
        WarpMath::template WithLoop<Kernel::kScaledMma, kCols, kRagged>(
            common_index, [&](auto loop) { multiply_run(loop, begin, true); });
        run_end = end;
        multiply_run(p.sources[kA].layout.format, begin, wanted);
      } else if (kReadsOnce && common_index == kReadOnce) {
        if constexpr (kReadsOnce) multiply_run(p.sources[kA].layout.format, SameAsA{}, true);
      } else if (!WithCommonFormats<kMath, kCols, kRagged>(common_index, multiply_run)) {
        multiply_run(p.sources[kA].layout.format, p.sources[kB].layout.format, wanted);
      }
      if constexpr (kMath == Math::kTf32x3) {
        order_columns();
        RedoNonFinite<kRows, kCols, kStepK, kRagged>(sums, p, block, row, col, {run_begin, run_end}, turns.stride());
        __syncwarp();
      }
      total.Close(sums, run, runs.count());
    }
    if constexpr (kMath != Math::kTf32x3) order_columns();
    if constexpr (kScaled) WarpMath::OrderRows(p, sums);
  }
  reducer.Open();
  if (warp >= 0) reducer.template Put<kRows, kCols>(sums, fragment_row, fragment_col, k_warp);
  reducer.Collect();
}

// Compiles the tiles of the given kinds of arithmetic. They are spread over several files, which build in parallel.
template <Kernel kKernel, bool kRagged, Math... kMaths>
const void* FindMmaKernel(const Tile& tile) {
  return FindTile(tile, [](auto index) -> const void* {
    constexpr Tile kTile = kTiles[index];
    if constexpr (kTile.kernel == kKernel && kTile.ragged == kRagged && ((kTile.math == kMaths) || ...)) {
      using Params = std::conditional_t<kKernel == Kernel::kFusedMma, FusedParams,
                                        std::conditional_t<kKernel == Kernel::kScaledMma, ScaledParams, StagedParams>>;
      return reinterpret_cast<const void*>(
          SplitKMma<Params, kRagged, kTile.math, kTile.rows / kFragmentRows, kTile.cols / kFragmentCols, kTile.step_k(),
                    kTile.total_in_registers(), kTile.registers()>);
    }
    return nullptr;
  });
}

}  // namespace splitk
