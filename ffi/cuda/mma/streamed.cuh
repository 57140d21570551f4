// The kernel that streams codes, for Hopper and aligned operands. Its instructions are mma.sync (tma.cu) or wgmma
// (wgmma/scaled.cu). A product with four-bit weights takes so little time that the start of a block is a large part of
// it, so the loading warps do nothing but ask TMA for boxes.
//
// Layout. A stage holds the codes, as an operand of bytes, and then B, in swizzled boxes of 64 along K. The tables of
// the block's whole slice lie behind the ring. The first computing warps copy them there while the first stage is on
// its way. A warp has 32 rows, and the warps along K take steps of 64 in turn. K is a whole number of steps.
//
// Barriers. A stage is `full` after one arrival and its bytes, and `empty` when every computing thread has finished its
// last step there. One more barrier completes when the tables have landed.
#pragma once

#include <type_traits>

#include "ffi/cuda/kernels.h"
#include "ffi/cuda/mma/elements.cuh"
#include "ffi/cuda/pipeline/groups.cuh"
#include "ffi/cuda/pipeline/turns.cuh"

namespace splitk {

constexpr int kTableThreads = 128;  // A warp on each scheduler.

SPLITK_DEVICE void StreamSlice(const ScaledParams& p, const Block& block, const BlockReducer<float>& reducer,
                               int warp) {
  Ring ring(p.schedule, warp);
  int z[2] = {};
  if (block.entry != 0) {
    for (Role role : {kA, kB}) z[role] = p.steps[role].CoordinateOf(p.to.batch, block.entry);
  }
  const CUtensorMap* const maps[] = {block.map_of_a(p.maps[kA]), &p.maps[kB]};
  const int begin = block.units.begin * kUnit, end = block.units.end * kUnit;
  const int stages = (end - begin + p.stage_k - 1) >> (__ffs(p.stage_k) - 1);
  Produce<1>(p.schedule, reducer, ring, warp, stages, [&](int index) {
    if (!ptx::Elect()) return;
    const int k = begin + index * p.stage_k;
    // Returns the bytes that will land.
    const auto load = [&](Role role, int row) {
      const Boxes& boxes = p.boxes[role];
      const uint64_t policy = ptx::CachePolicy(boxes.evict_first);
      const int count = min(((end - k - 1) >> boxes.log2_depth) + 1, int{boxes.most});
      int x = (boxes.mn_major ? row : k) >> boxes.log2_unit, y = boxes.mn_major ? k : row, left = count;
      uint32_t to = ring.address() + boxes.offset;
#pragma unroll 1
      do {
        ptx::CopyBox(to, maps[role], x, y, z[role], ring.full(), policy);
        to += boxes.step, x += boxes.next_x, y += boxes.next_y;
      } while (--left > 0);
      return count * boxes.bytes;
    };
    const int bytes = load(kA, block.row);
    ptx::ArriveExpectingBytes(ring.full(), bytes + load(kB, block.col));
  });
}

// `WarpMath` is an ElementMaker with a `Step`.
template <class WarpMath, Kernel kKernel, int kCols, bool kRagged, int kRegisters>
__global__ __maxnreg__(kRegisters) void SplitKStreamed(
    const __grid_constant__ std::conditional_t<kRagged, RaggedParams<ScaledParams>, ScaledParams> p) {
  constexpr int kRows = WarpMath::kRows;
  if constexpr (SPLITK_HOPPER) {
    const int warp = Warp() - kLoadWarps;
    if (warp == 0 && ptx::Elect()) {
      ptx::PrefetchTensorMap(&p.maps[kA]);
      ptx::PrefetchTensorMap(&p.maps[kB]);
    }
    Block block(p.schedule);
    if constexpr (!kRagged) block.FindMatrix(p.schedule, p.stack);
    if constexpr (kRagged) {
      if (!TakeItem(p.groups, p, block)) return;
    }
    const BlockReducer<float> reducer(p.reducer, p.to, block);
    if (warp < 0) StreamSlice(p, block, reducer, warp + kLoadWarps);

    uint32_t k_warp = warp;
    const int fragment_row = p.warps_m.Pop(k_warp) * kRows, fragment_col = p.warps_n.Pop(k_warp) * kCols;
    float sums[kRows * kCols][4] = {};
    if (warp >= 0) {
      const int threads = blockDim.x - kLoadThreads, row = fragment_row * kFragmentRows;
      const Range slice{block.units.begin * kUnit, block.units.end * kUnit};
      Ring ring(p.schedule);
      const int copiers = min(threads, kTableThreads);
      if (warp == 0 && ptx::Elect()) ptx::InitBarrier(ring.spare(), copiers);
      // The later stages wait for StartConsuming, so the tables do not queue behind them.
      if (warp < kTableThreads / 32) {
#pragma unroll 1
        for (int table = 0; table <= p.has_zeros && p.tables[0].layout.lines > 0; ++table) {
          LoadTable(p, p.tables[table], block, slice.begin, ptx::SharedAddress(shared_memory),
                    threadIdx.x - kLoadThreads, copiers);
        }
      }
      StartConsuming<1>(p.schedule, reducer, ring, warp, threads);
      if (warp < kTableThreads / 32) ptx::ArriveAfterCopies(ring.spare());

      const bool wanted = kKernel == Kernel::kScaledWgmma || block.row + row < block.rows(p.to);
      Runs runs = p.schedule.partition.RunsOf(block.units);
      RunTotal<float, kRows * kCols, false> total;
      Turns turns(p, slice, k_warp, kUnit);
#pragma unroll 1
      for (int run = 0, run_end = slice.begin; run < runs.count(); ++run) {
        run_end += runs.Next() * kUnit;
        WarpMath::template WithLoop<kKernel, kCols, kRagged>(p.common_index, [&](auto loop) {
          // Made any earlier, what every loop needs would wait in registers at once.
          const WarpMath math(p, loop.kNumber, block, Uniform(row), fragment_col * kFragmentCols);
          ptx::Wait(ring.spare(), 0);
          turns.Take(ring, run_end, wanted, [&](int stage, int k) {
            math.template Step<decltype(loop)>(sums, {stage, turns.stage_begin(), 0, slice.begin}, k);
          });
        });
        total.Close(sums, run, runs.count());
      }
      WarpMath::OrderRows(p, sums);
    }
    reducer.Open();
    if (warp >= 0) reducer.template Put<kRows, kCols>(sums, fragment_row, fragment_col, k_warp);
    reducer.Collect();
  }
}

// `WarpMath<math, fragments along N>` is that of the kernel's tiles.
template <Kernel kKernel, template <Math, int> class WarpMath>
const void* FindStreamedKernel(const Tile& tile) {
  return FindTile(tile, [](auto index) -> const void* {
    constexpr Tile kTile = kTiles[index];
    constexpr int kCols = kTile.cols / kFragmentCols;
    if constexpr (kTile.kernel == kKernel) {
      return reinterpret_cast<const void*>(
          SplitKStreamed<WarpMath<kTile.math, kCols>, kKernel, kCols, kTile.ragged, kTile.registers()>);
    }
    return nullptr;
  });
}

}  // namespace splitk
