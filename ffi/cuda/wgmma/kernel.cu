// The Hopper kernel for aligned operands. The first four warps feed the ring with TMA, and one or two warpgroups after
// them each multiply 64 rows by all of the tile's columns.
//
// Layout. A stage is A's boxes and then B's, with swizzled lines of at most 128 bytes, K-major or MN-major as the
// operand is stored. TMA fills what lies outside an operand with zeros, so nothing here checks a bound. How a stage
// reaches the tensor cores depends on its types, and is one class for each kind: halves.cuh, bytes.cuh, floats.cuh and
// split.cuh. A ragged tile is the same after its block has found its item. It loads other groups' columns too, and
// drops their sums.
//
// Barriers. A stage is `full` after one arrival and its bytes, and `empty` after kArrivals from each warpgroup. Wide
// tiles are limited by L2, so there a cluster of two blocks multicasts: each loads half of B into both, and a stage is
// `empty` only when both have released it.
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/output/row_writer.cuh"
#include "ffi/cuda/pipeline/groups.cuh"
#include "ffi/cuda/pipeline/producer.cuh"
#include "ffi/cuda/wgmma/bytes.cuh"
#include "ffi/cuda/wgmma/floats.cuh"
#include "ffi/cuda/wgmma/halves.cuh"
#include "ffi/cuda/wgmma/split.cuh"

namespace splitk {
namespace {

template <int kDepth, bool kMayMulticast>
SPLITK_DEVICE void LoadSlice(const WgmmaParams& p, const Block& block, const BlockReducer<float>& reducer, int warp) {
  Ring ring(p.schedule, warp);
  int z[2] = {};
  if (block.entry != 0) {
    for (Role role : {kA, kB}) z[role] = p.steps[role].CoordinateOf(p.to.batch, block.entry);
  }
  const CUtensorMap* const maps[] = {block.map_of_a(p.maps[kA]), &p.maps[kB]};
  Produce<1>(p.schedule, reducer, ring, warp, block.units.size() * (kUnit / kDepth), [&](int index) {
    if (!ptx::Elect()) return;
    const int k = block.units.begin * kUnit + index * kDepth;
    const auto load = [&](Role role, uint32_t to, int row, bool multicast) {
      const WgmmaSource& source = p.sources[role];
      const uint64_t policy = ptx::CachePolicy(source.evict_first);
      int x = source.mn_major ? row : k, left = source.boxes;
      const int y = source.mn_major ? k : row;
#pragma unroll 1
      do {
        multicast ? ptx::MulticastBox(to, maps[role], x, y, z[role], ring.full(), policy)
                  : ptx::CopyBox(to, maps[role], x, y, z[role], ring.full(), policy);
        to += source.box_bytes, x += source.line_elements;
      } while (--left > 0);
    };
    const int a_bytes = p.sources[kA].bytes, b_bytes = block.diagonal ? 0 : p.sources[kB].bytes;
    load(kA, ring.address(), block.row, false);
    if (kMayMulticast && p.schedule.multicast) {
      const int half = blockIdx.x % 2;
      load(kB, ring.address() + a_bytes + half * b_bytes / 2, block.col + half * p.schedule.tile_cols / 2, true);
    } else if (!block.diagonal) {
      load(kB, ring.address() + a_bytes, block.col, false);
    }
    ptx::ArriveExpectingBytes(ring.full(), a_bytes + b_bytes);
  });
}

// By every computing warp. The first box waits for its barrier and its tensor map, and memory can start before that.
SPLITK_DEVICE void PrefetchHead(const WgmmaParams& p, const Block& block) {
  const WgmmaSource& source = p.sources[kA];
  const auto& memory = p.head.memory[block.matrix];
  const int64_t row = block.row, k = block.units.begin * kUnit;
  const char* const first = memory.data + (source.mn_major ? k : row) * memory.line_stride +
                            (source.mn_major ? row : k) * source.element_bytes;
#pragma unroll 1
  for (int piece = threadIdx.x - kLoadThreads; piece < p.head.pieces; piece += blockDim.x - kLoadThreads) {
    const int line = piece >> p.head.log2_pieces_in_line, along = piece - (line << p.head.log2_pieces_in_line);
    const char* const at = first + line * memory.line_stride + along * Head::kPieceBytes;
    if (at < memory.end) ptx::PrefetchToL2(at);
  }
}

template <bool kTotalInRegisters, class Group, int kFragments>
SPLITK_DEVICE void Consume(float (&sums)[kFragments][4], const WgmmaParams& p, const Block& block, Group& group,
                           Ring& ring) {
  Runs runs = p.schedule.partition.RunsOf(block.units);
  RunTotal<float, kFragments, kTotalInRegisters> total;
#pragma unroll 1
  for (int run = 0; run < runs.count(); ++run) {
    const int units = runs.Next();
    if (units == 0) break;  // Only an empty slice has an empty run.
    group.Run(sums, units * (kUnit / Group::kDepth), ring);
    total.Close(sums, run, runs.count());
  }
}

template <int kIndex>
SPLITK_DEVICE auto MakeGroup(const WgmmaParams& p, const Block& block, int warp) {
  constexpr Tile kTile = kTiles[kIndex];
  constexpr int kFragments = kTile.cols / kFragmentCols;
  constexpr bool kF16 = kTile.math == Math::kF16 || kTile.math == Math::kByteF16;
  constexpr ptx::Input kHalf = kF16 ? ptx::Input::kF16 : ptx::Input::kBF16;
  if constexpr (kTile.math == Math::kTf32) {
    return FloatGroup<kFragments, kTile.step_k()>(p, block, warp);
  } else if constexpr (kTile.math == Math::kSplitBF16) {
    return SplitGroup<kFragments>(p, block, warp);
  } else if constexpr (kTile.widens()) {
    return ByteGroup<kHalf, kFragments>(p, block, warp);
  } else {
    return HalfGroup<kHalf, kFragments>(p, block, warp);
  }
}

template <int kIndex>
__global__ __maxnreg__(kTiles[kIndex].registers()) void SplitKWgmma(
    const __grid_constant__ std::conditional_t<kTiles[kIndex].ragged, RaggedParams<WgmmaParams>, WgmmaParams> p) {
  constexpr Tile kTile = kTiles[kIndex];
  constexpr int kFragments = kTile.cols / kFragmentCols;
  constexpr bool kFused = kTile.fuses_epilogue();
  if constexpr (SPLITK_HOPPER) {
    const int warp = Warp() - kLoadWarps;
    if (warp == 0 && ptx::Elect()) {
      ptx::PrefetchTensorMap(&p.maps[kA]);
      ptx::PrefetchTensorMap(&p.maps[kB]);
    }
    Block block(p.schedule);
    if constexpr (kTile.stacks()) block.FindMatrix(p.schedule, p.stack);
    if constexpr (kTile.ragged) {
      if (!TakeItem(p.groups, p, block)) return;
    }
    const BlockReducer<float> reducer(p.reducer, p.to, block);
    float sums[kFragments][4] = {};
    if (warp < 0) {
      LoadSlice<kTile.step_k(), kTile.multicasts()>(p, block, reducer, warp + kLoadWarps);
    } else {
      if constexpr (!kTile.ragged) PrefetchHead(p, block);
      Ring ring(p.schedule);
      auto group = MakeGroup<kIndex>(p, block, warp);
      StartConsuming<1>(p.schedule, reducer, ring, warp,
                        (blockDim.x / 128 - 1) * group.kArrivals << p.schedule.multicast);
      using Writer = RowWriter<kFragments, kFused>;
      const auto make_writer = [&] {
        return Writer(p.to, block.epilogue(p.to), block.entry, blockIdx.y * p.to.slice_stride,
                      block.RowOrEnd(p.to, block.row + warp * kFragmentRows),
                      {block.col, kTile.ragged ? block.share.cols.end : p.to.n});
      };
      Writer writer;
      if (kFused && p.reducer.exit == Exit::kToOutput) writer = make_writer();
      Consume<kTile.total_in_registers()>(sums, p, block, group, ring);
      if (p.reducer.exit == Exit::kToOutput) {
        if (!kFused) writer = make_writer();
        return writer(sums);
      }
    }
    reducer.Open();
    if (warp >= 0) reducer.template Put<1, kFragments>(sums, warp, 0, 0);
    reducer.Collect();
  }
}

}  // namespace

const void* WgmmaKernel(const Tile& tile) {
  return FindTile(tile, [](auto index) -> const void* {
    constexpr Tile kTile = kTiles[index];
    if constexpr (kTile.kernel == Kernel::kWgmma) {
      return reinterpret_cast<const void*>(SplitKWgmma<index>);
    }
    return nullptr;
  });
}

}  // namespace splitk
