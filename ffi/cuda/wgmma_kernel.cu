// The Hopper kernel for aligned f16 and bf16, and for 8-bit weights beside them. The first four warps feed the ring
// with TMA, one unit of K per stage, and one or two warpgroups after them each multiply 64 rows by all of the tile's
// columns. TMA fills what lies outside an operand with zeros, so nothing here checks a bound.
//
// Wide tiles are limited by L2. There two blocks pair up: each loads half of B into both, and releases stages in both.
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/producer.cuh"
#include "ffi/cuda/row_writer.cuh"
#include "ffi/cuda/warpgroup_math.cuh"

namespace splitk {
namespace {

template <bool kMayPair>
SPLITK_DEVICE void LoadSlice(const WgmmaParams& p, const Block& block, const Inbox<float>& inbox, int warp) {
  Ring ring(p.schedule, warp);
  int z[2] = {};
  if (block.entry != 0) {
    for (Role role : {kA, kB}) z[role] = p.steps[role].CoordinateOf(p.to.batch, block.entry);
  }
  Produce<1>(p.schedule, inbox, ring, warp, block.units.size(), [&](int index) {
    if (!ptx::Elect()) return;
    const int k = (block.units.begin + index) * kUnit;
    const auto load = [&](Role role, uint32_t to, int row, bool to_pair) {
      const WgmmaSource& source = p.sources[role];
      const uint64_t policy = ptx::CachePolicy(source.evict_first);
      int x = source.k_outer ? row : k, left = source.boxes;
      const int y = source.k_outer ? k : row;
#pragma unroll 1
      do {
        to_pair ? ptx::CopyBoxToPair(to, &p.maps[role], x, y, z[role], ring.full(), policy)
                : ptx::CopyBox(to, &p.maps[role], x, y, z[role], ring.full(), policy);
        to += kBoxBytes, x += kBoxRows;
      } while (--left > 0);
    };
    const int a_bytes = p.sources[kA].bytes, b_bytes = block.diagonal ? 0 : p.sources[kB].bytes;
    load(kA, ring.address(), block.row, false);
    if (kMayPair && p.schedule.paired) {
      const int half = blockIdx.x % 2;
      load(kB, ring.address() + a_bytes + half * b_bytes / 2, block.col + half * p.schedule.tile_cols / 2, true);
    } else if (!block.diagonal) {
      load(kB, ring.address() + a_bytes, block.col, false);
    }
    ptx::ArriveExpectingBytes(ring.full(), a_bytes + b_bytes);
  });
}

template <bool kTotalInRegisters, class Group, int kFragments>
SPLITK_DEVICE void Consume(float (&sums)[kFragments][4], const WgmmaParams& p, const Block& block, const Group& group,
                           Ring& ring) {
  Runs runs = p.schedule.partition.RunsOf(block.units);
  RunTotal<float, kFragments, kTotalInRegisters> total;
#pragma unroll 1
  for (int run = 0; run < runs.count(); ++run) {
    const int units = runs.Next();
    if (units == 0) break;  // Only an empty slice has an empty run.
    group.Run(sums, units, ring);
    total.Close(sums, run, runs.count());
  }
}

template <class Group, int kCols, bool kTotalInRegisters, bool kFused, int kRegisters>
__global__ __maxnreg__(kRegisters) void SplitKWgmma(const __grid_constant__ WgmmaParams p) {
  if constexpr (SPLITK_HOPPER) {
    const int warp = Warp() - kLoadWarps;
    if (warp == 0 && ptx::Elect()) {
      ptx::PrefetchTensorMap(&p.maps[kA]);
      ptx::PrefetchTensorMap(&p.maps[kB]);
    }
    const Block block(p.schedule);
    const Inbox<float> inbox(p.inbox, p.to, block);
    float sums[kCols / kFragmentCols][4] = {};
    if (warp < 0) {
      LoadSlice<kCols >= kLeastPairedCols>(p, block, inbox, warp + kLoadWarps);
    } else {
      Ring ring(p.schedule);
      const Group group(p, block, warp);
      StartConsuming<1>(p.schedule, inbox, ring, warp, (blockDim.x / 128 - 1) * Group::kArrivals << p.schedule.paired);
      using Writer = RowWriter<kCols / kFragmentCols, kFused>;
      const auto make_writer = [&] {
        return Writer(p.to, block.entry, blockIdx.y * p.to.slice_stride, block.row + warp * kFragmentRows, block.col);
      };
      Writer writer;
      if (kFused && p.inbox.exit == Exit::kToOutput) writer = make_writer();
      Consume<kTotalInRegisters>(sums, p, block, group, ring);
      if (p.inbox.exit == Exit::kToOutput) {
        if (!kFused) writer = make_writer();
        return writer(sums);
      }
    }
    inbox.Open();
    if (warp >= 0) inbox.Put<1, kCols / kFragmentCols>(sums, warp, 0, 0);
    inbox.Collect();
  }
}

}  // namespace

const void* WgmmaKernel(const Tile& tile) {
  return FindTile(tile, [](auto index) -> const void* {
    constexpr Tile kTile = kTiles[index];
    if constexpr (kTile.kernel == Kernel::kWgmma) {
      constexpr bool kBF16 = kTile.math == Math::kBF16 || kTile.math == Math::kByteBF16;
      constexpr int kFragments = kTile.cols / kFragmentCols;
      using Group = std::conditional_t<kTile.widens(), ByteGroup<kBF16, kFragments>, HalfGroup<kBF16, kFragments>>;
      return reinterpret_cast<const void*>(
          SplitKWgmma<Group, kTile.cols, kTile.total_in_registers(), kTile.fuses_epilogue(), kTile.registers()>);
    }
    return nullptr;
  });
}

}  // namespace splitk
