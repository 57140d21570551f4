// The Hopper kernel for aligned f16 and bf16. The first four warps feed the ring with TMA, one unit of K per stage, and
// one or two warpgroups after them each multiply 64 rows by all of the tile's columns. TMA fills what lies outside an
// operand with zeros, so nothing here checks a bound.
//
// Wide tiles are limited by L2. There two blocks pair up: each loads half of B into both, and releases stages in both.
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/producer.cuh"
#include "ffi/cuda/ptx/wgmma.cuh"

namespace splitk {
namespace {

// With K outermost a box has 64 rows. With K innermost one box holds the whole tile, which comes to the same stride.
constexpr int kBoxRows = 64;
[[maybe_unused]] constexpr int kBoxBytes = kBoxRows * kUnit * 2;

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

struct Descriptors {
  uint64_t a, b;
  uint32_t b_step;  // Along 16 of K, in the descriptor's units of 16 bytes.
};

template <bool kBF16, bool kAOuter, bool kBOuter, int kFragments>
SPLITK_DEVICE void MultiplyRun(float (&sums)[kFragments][4], int units, const Descriptors& first, bool paired,
                               Ring& ring) {
  const auto release = [&](uint32_t empty) {
    if (kFragments * kFragmentCols >= kLeastPairedCols && paired) {
      if (threadIdx.x % 64 == 0) ptx::ArriveAtRank(empty, threadIdx.x / 64 % 2);
    } else if (threadIdx.x % 128 == 0) {
      ptx::Arrive(empty);
    }
  };
  uint32_t previous = 0;
  int unit = 0;
  ptx::Pin(sums);
#pragma unroll 1
  do {
    ring.WaitUntilFull();
    const uint32_t stage = ring.offset() >> 4;
    ptx::WgmmaFence();
#pragma unroll
    for (int step = 0; step < kUnit / 16; ++step) {
      ptx::Wgmma<kBF16, kAOuter, kBOuter>(sums, first.a + (stage + step * (kAOuter ? 128 : 2)),
                                          first.b + (stage + step * (kBOuter ? first.b_step : 2)));
    }
    ptx::WgmmaCommit();
    ptx::WgmmaWait<1>();
    if (unit > 0) release(previous);
    previous = ring.empty();
    ring.Advance();
  } while (++unit < units);
  ptx::WgmmaWait<0>();
  release(previous);
  ptx::Pin(sums);
}

template <bool kBF16, bool kTotalInRegisters, int kFragments>
SPLITK_DEVICE void Consume(float (&sums)[kFragments][4], const WgmmaParams& p, const Block& block, Ring& ring,
                           int warp) {
  const uint32_t base = ptx::SharedAddress(shared_memory);
  const int b_line = block.diagonal ? 128 : p.b_line_bytes;
  const Descriptors first = {
      ptx::MatrixDescriptor(base + warp / 4 * kBoxBytes, 128, kBoxBytes),
      ptx::MatrixDescriptor(base + (block.diagonal ? 0 : p.sources[kA].bytes), b_line, kBoxBytes),
      static_cast<uint32_t>(b_line)};
  Runs runs = p.schedule.partition.RunsOf(block.units);
  RunTotal<float, kFragments, kTotalInRegisters> total;
#pragma unroll 1
  for (int run = 0; run < runs.count(); ++run) {
    const int units = runs.Next();
    if (units == 0) break;  // Only an empty slice has an empty run.
    if (p.sources[kA].k_outer) {
      p.sources[kB].k_outer ? MultiplyRun<kBF16, true, true>(sums, units, first, p.schedule.paired, ring)
                            : MultiplyRun<kBF16, true, false>(sums, units, first, p.schedule.paired, ring);
    } else {
      p.sources[kB].k_outer ? MultiplyRun<kBF16, false, true>(sums, units, first, p.schedule.paired, ring)
                            : MultiplyRun<kBF16, false, false>(sums, units, first, p.schedule.paired, ring);
    }
    total.Close(sums, run, runs.count());
  }
}

template <bool kBF16, int kCols, bool kTotalInRegisters, int kRegisters>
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
      StartConsuming<1>(p.schedule, inbox, ring, warp, (blockDim.x / 128 - 1) << p.schedule.paired);
      using Writer = RowWriter<kCols / kFragmentCols>;
      const auto make_writer = [&] {
        return Writer(p.to, block.entry, blockIdx.y * p.to.slice_stride, block.row + warp * kFragmentRows, block.col);
      };
      Writer writer;
      if (Writer::kShort && p.inbox.exit == Exit::kToOutput) writer = make_writer();
      Consume<kBF16, kTotalInRegisters>(sums, p, block, ring, warp);
      if (p.inbox.exit == Exit::kToOutput) {
        if (!Writer::kShort) writer = make_writer();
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
      return reinterpret_cast<const void*>(
          SplitKWgmma<kTile.math == Math::kBF16, kTile.cols, kTile.total_in_registers(), kTile.registers()>);
    }
    return nullptr;
  });
}

}  // namespace splitk
