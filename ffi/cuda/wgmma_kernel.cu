// The Hopper kernel for aligned f16 and bf16. The first four warps feed the ring with TMA, one unit of K per stage, and
// one or two warpgroups after them each multiply 64 rows by all of the tile's columns. TMA fills what lies outside an
// operand with zeros, so nothing here checks a bound.
#include "ffi/cuda/boxes.cuh"
#include "ffi/cuda/inbox.cuh"
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/ptx/wgmma.cuh"

namespace splitk {
namespace {

constexpr int kBoxRows = 64;  // Of an operand with K outermost. With K innermost one box holds the whole tile.
constexpr int kBoxBytes = kBoxRows * kUnit * 2;

SPLITK_DEVICE void LoadBoxes(const BoxLoader& loader, const BoxedOperand& operand, uint32_t to, int row, int k,
                             uint32_t barrier) {
  loader.Load(to, operand.k_outer ? row : k, operand.k_outer ? k : row, barrier);
#pragma unroll 1
  for (int box = 1; box < operand.boxes; ++box) loader.Load(to + box * kBoxBytes, row + box * kBoxRows, k, barrier);
}

// One warp takes longer to start a narrow stage than memory takes to deliver it, so the loading warps take turns. Each
// has its first stage on the way before the block's first barrier.
SPLITK_DEVICE void Produce(const WgmmaParams& p, const Block& block, const Inbox<float>& inbox, int warp) {
  const int turn = min(kLoadWarps, p.schedule.stages);
  Ring ring(p.schedule, warp);
  const BoxLoader a(p.a_map, p.a, p.to.batch, block.entry), b(p.b_map, p.b, p.to.batch, block.entry);
  const int bytes = p.a.bytes + (block.diagonal ? 0 : p.b.bytes);
  const auto load = [&](int unit) {
    ptx::ArriveExpectingBytes(ring.full(), bytes);
    LoadBoxes(a, p.a, ring.address(), block.row, unit * kUnit, ring.full());
    if (!block.diagonal) LoadBoxes(b, p.b, ring.address() + p.a.bytes, block.col, unit * kUnit, ring.full());
  };
  const int first = block.units.begin + warp;
  if (warp < turn && ptx::Elect()) {
    ptx::InitBarrier(ring.full(), 1);
    ptx::FenceBarrierInit();
    if (first < block.units.end) load(first);
  }
  __syncwarp();
  ptx::SyncBlock();
  inbox.Announce();
  if (warp < turn && ptx::Elect()) {
#pragma unroll 1
    for (int unit = first + turn; unit < block.units.end; unit += turn) {
      ring.Advance(turn);
      ring.WaitUntilEmpty();
      load(unit);
    }
  }
  __syncwarp();
}

// The computing warps have nothing else to do yet, and share the barriers that are not needed at once.
SPLITK_DEVICE void InitBarriers(const WgmmaParams& p, const Inbox<float>& inbox, int warp) {
  const Ring ring(p.schedule);
  const int warps = blockDim.x / 32 - kLoadWarps;
  if (ptx::Elect()) {
#pragma unroll 1
    for (int stage = warp; stage < p.schedule.stages; stage += warps) {
      if (stage >= kLoadWarps) ptx::InitBarrier(ring.full(stage), 1);
      ptx::InitBarrier(ring.empty(stage), warps / 4);
    }
    if (warp == warps - 1) inbox.Init();
    ptx::FenceBarrierInit();
  }
  __syncwarp();
}

struct Descriptors {
  uint64_t a, b;
  uint32_t b_step;  // Along 16 of K, in the descriptor's units of 16 bytes.
};

template <bool kBF16, bool kAOuter, bool kBOuter, int kFragments>
SPLITK_DEVICE void MultiplyRun(float (&sums)[kFragments][4], int units, const Descriptors& first, Ring& ring) {
  const bool leader = threadIdx.x % 128 == 0;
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
    if (leader && unit > 0) ptx::Arrive(previous);
    previous = ring.empty();
    ring.Advance();
  } while (++unit < units);
  ptx::WgmmaWait<0>();
  if (leader) ptx::Arrive(previous);
  ptx::Pin(sums);
}

template <bool kBF16, bool kTotalInRegisters, int kFragments>
SPLITK_DEVICE void Consume(float (&sums)[kFragments][4], const WgmmaParams& p, const Block& block, int warp) {
  const uint32_t base = ptx::SharedAddress(shared_memory);
  const int b_line = block.diagonal ? p.a.line_bytes : p.b.line_bytes;
  const Descriptors first = {ptx::MatrixDescriptor(base + warp / 4 * kBoxBytes, 128, kBoxBytes),
                             ptx::MatrixDescriptor(base + (block.diagonal ? 0 : p.a.bytes), b_line, kBoxBytes),
                             static_cast<uint32_t>(b_line)};
  Ring ring(p.schedule);
  Runs runs = p.schedule.partition.RunsOf(block.units);
  RunTotal<float, kFragments, kTotalInRegisters> total;
#pragma unroll 1
  for (int run = 0; run < runs.count(); ++run) {
    const int units = runs.Next();
    if (units == 0) break;  // Only an empty slice has an empty run.
    if (p.a.k_outer) {
      p.b.k_outer ? MultiplyRun<kBF16, true, true>(sums, units, first, ring)
                  : MultiplyRun<kBF16, true, false>(sums, units, first, ring);
    } else {
      p.b.k_outer ? MultiplyRun<kBF16, false, true>(sums, units, first, ring)
                  : MultiplyRun<kBF16, false, false>(sums, units, first, ring);
    }
    total.Close(sums, run, runs.count());
  }
}

template <bool kBF16, int kCols, bool kTotalInRegisters, int kResident>
__global__ __launch_bounds__(kLoadThreads + 2 * 128, kResident) void SplitKWgmma(const __grid_constant__ WgmmaParams p) {
  if constexpr (SPLITK_HOPPER) {
    if (threadIdx.x == 0) {
      ptx::PrefetchTensorMap(&p.a_map);
      ptx::PrefetchTensorMap(&p.b_map);
    }
    const int warp = Warp() - kLoadWarps;
    const Block block(p.schedule);
    const Inbox<float> inbox(p.inbox, p.schedule, p.to, block);
    float sums[kCols / kFragmentCols][4] = {};
    if (warp < 0) {
      Produce(p, block, inbox, warp + kLoadWarps);
    } else {
      InitBarriers(p, inbox, warp);
      ptx::SyncBlock();
      inbox.Announce();
      inbox.Prefetch(threadIdx.x - kLoadThreads);
      Consume<kBF16, kTotalInRegisters>(sums, p, block, warp);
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
          SplitKWgmma<kTile.math == Math::kBF16, kTile.cols, kTile.total_in_registers(), kTile.resident_blocks()>);
    }
    return nullptr;
  });
}

}  // namespace splitk
