// The Hopper kernel for aligned f16 and bf16. One or two warpgroups each multiply 64 rows by all of the tile's columns,
// and the warp after them feeds the ring with TMA, one unit of K per stage. TMA fills what lies outside an operand
// with zeros, so nothing here checks a bound.
#include "ffi/cuda/inbox.cuh"
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/ptx/wgmma.cuh"

namespace splitk {
namespace {

constexpr int kBoxRows = 64;  // Of an operand with K outermost. With K innermost one box holds the whole tile.
constexpr int kBoxBytes = kBoxRows * kUnit * 2;

class BoxLoader {
 public:
  SPLITK_DEVICE BoxLoader(const CUtensorMap& map, const BoxedOperand& operand, const Batch& batch, uint32_t entry,
                          int row)
      : map_(map), operand_(operand), policy_(ptx::CachePolicy(operand.read_once)), row_(row) {
#pragma unroll 1
    for (int axis = 0; entry != 0; ++axis) z_ += batch.size[axis].Pop(entry) * operand.batch_steps[axis];
  }

  SPLITK_DEVICE void Load(uint32_t to, int k, uint32_t barrier) const {
    if (!operand_.k_outer) return ptx::CopyBox(to, &map_, k, row_, z_, barrier, policy_);
#pragma unroll 1
    for (int box = 0; box * kBoxBytes < operand_.bytes; ++box) {
      ptx::CopyBox(to + box * kBoxBytes, &map_, row_ + box * kBoxRows, k, z_, barrier, policy_);
    }
  }

 private:
  const CUtensorMap& map_;
  const BoxedOperand& operand_;
  uint64_t policy_;
  int row_, z_ = 0;
};

// The loading warp. Its first stages are on their way before the block's first barrier.
SPLITK_DEVICE void Produce(const WgmmaParams& p, const Block& block, const Inbox<float>& inbox) {
  Ring ring(p.schedule);
  ring.Init(1, blockDim.x / 128);
  inbox.Init();
  __syncwarp();
  const BoxLoader a(p.a_map, p.a, p.to.batch, block.entry, block.row);
  const BoxLoader b(p.b_map, p.b, p.to.batch, block.entry, block.col);
  const int bytes = p.a.bytes + (block.diagonal ? 0 : p.b.bytes);
  const auto load = [&](int begin, int end) {
    if (Lane() == 0) {
#pragma unroll 1
      for (int unit = begin; unit < end; ++unit) {
        ring.WaitUntilEmpty();
        const uint32_t stage = ptx::SharedAddress(shared_memory) + ring.offset();
        ptx::ArriveExpectingBytes(ring.full(), bytes);
        a.Load(stage, unit * kUnit, ring.full());
        if (!block.diagonal) b.Load(stage + p.a.bytes, unit * kUnit, ring.full());
        ring.Advance();
      }
    }
    __syncwarp();
  };
  const int early = min(block.units.end, block.units.begin + min(p.schedule.stages, 2));
  load(block.units.begin, early);
  ptx::ArriveAtBlockBarrier();
  inbox.Announce();
  load(early, block.units.end);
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
    const uint32_t stage = ring.offset() / 16;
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
__global__ __launch_bounds__(2 * 128 + 32, kResident) void SplitKWgmma(const __grid_constant__ WgmmaParams p) {
  if constexpr (SPLITK_HOPPER) {
    if (threadIdx.x == 0) {
      ptx::PrefetchTensorMap(&p.a_map);
      ptx::PrefetchTensorMap(&p.b_map);
    }
    const int warp = Warp();
    const bool loads = warp == blockDim.x / 32 - 1;
    const Block block(p.schedule);
    const Inbox<float> inbox(p.inbox, p.schedule, p.to, block);
    float sums[kCols / kFragmentCols][4] = {};
    if (loads) {
      Produce(p, block, inbox);
    } else {
      inbox.Prefetch(threadIdx.x);
      ptx::WaitAtBlockBarrier();
      inbox.Announce();
      Consume<kBF16, kTotalInRegisters>(sums, p, block, warp);
    }
    inbox.Open();
    if (!loads) inbox.Put<1, kCols / kFragmentCols>(sums, warp, 0, 0);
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
