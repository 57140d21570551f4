// How a block's sums leave it, whatever main loop made them. This is the cluster reduction too.
//
// A tile's fragments are dealt round-robin to the blocks of the cluster. Every warp pushes its fragments into their
// owner's reduction buffer, which is [fragment][source][lane] of quads, with the sources ordered by rank and then by
// warp along K. The owner waits for its own warps and until its barrier has counted the others' bytes, adds the sources
// in order, and stores the result. No block reads another's memory, so each may leave as soon as it is done.
//
// In a gated pair the ranks alternate between the two matrices. The first one's sources come first, and each half has
// a sum of its own.
//
// The cluster barrier is used once, before the first push: it shows that every owner has started and, where the
// reduction buffer lies over the ring, that it has finished reading the ring.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ffi/cuda/output/store.cuh"

namespace splitk {

template <class Acc>
class BlockReducer {
 public:
  SPLITK_DEVICE BlockReducer(const ReducerParams& params, const Destination& to, const Block& block)
      : p_(params), to_(to), block_(block), rank_(clustered() ? ptx::ClusterRank() : 0) {}

  // By one thread, before the block's first barrier.
  SPLITK_DEVICE void Init() const {
    if (!clustered()) return;
    ptx::InitBarrier(barrier(), 1);
    ptx::ArriveExpectingBytes(barrier(), owned() * (sources() - p_.k_warps) * kFragmentBytes);
  }

  // By every thread, after the block's first barrier.
  SPLITK_DEVICE void Announce() const {
    if (clustered() && !p_.overlaps) ptx::ClusterArrive();
    // Only our reduce kernel is known to wait for this grid before it reads. Another follower must not start early.
    if (to_.workspace) ptx::LaunchDependents();
  }

  // By each computing warp, while it waits for the first stage. It serves the first fragment of each warp's Collect.
  SPLITK_DEVICE void Prefetch() const {
    if (!p_.prefetches) return;
    const int warps = blockDim.x / 32, count = min(owned(), warps) << block_.gated;
#pragma unroll 1
    for (int turn = warps - 1 - Warp(); turn < count; turn += warps - kLoadWarps) {
      const Corner corner = CornerOf(turn >> block_.gated);
      const Epilogue& e =
          block_.stack ? block_.stack->epilogues[block_.gated ? turn % 2 : block_.matrix] : to_.epilogue;
      PrefetchTerms(to_, e, block_.entry, Place<4>(to_, corner.row, corner.col, Lane()));
    }
  }

  // By every thread, after the main loop.
  SPLITK_DEVICE void Open() const {
    if (p_.overlaps) {
      __syncthreads();
      if (clustered()) {
        ptx::ReleaseToCluster();
        ptx::ClusterArrive();
      }
    }
    if (clustered()) ptx::ClusterWait();
  }

  // Hands over a warp's kRows x kCols fragments, the first of which is fragment (row, col) of the tile. Only the first
  // `cols` of each row lie inside it.
  template <int kRows, int kCols>
  SPLITK_DEVICE void Put(const Acc (&sums)[kRows * kCols][4], int row, int col, int k_warp, int cols = kCols) const {
    const auto for_each = [&](auto put) {
#pragma unroll
      for (int f = 0; f < kRows * kCols; ++f) {
        if (f % kCols < cols) put(f / kCols, f % kCols, Quad<Acc>::Of(sums[f]));
      }
    };
    if (p_.exit == Exit::kToWorkspace && !block_.share.alone) {
      const int m = block_.row + row * kFragmentRows, n = block_.col + col * kFragmentCols;
      Quad<Acc>* const first = InSlot(blockIdx.y, m, n) + Lane();
      for_each([&](int i, int j, const Quad<Acc>& quad) {
        if (Wanted(to_, m + i * kFragmentRows, n + j * kFragmentCols)) {
          first[(int64_t{i} * to_.fragment_cols.value() + j) * 32] = quad;
        }
      });
    } else if (!clustered()) {
      for_each([&](int i, int j, const Quad<Acc>& quad) { PutLocal(row + i, col + j, Lane(), k_warp, quad); });
    } else {
      const uint32_t step = sources() * kFragmentBytes;
      const uint32_t turn = block_.gated ? rank_ % 2 * (p_.cluster.value() / 2) + rank_ / 2 : rank_;
      const uint32_t first = p_.offset + (turn * p_.k_warps + k_warp) * kFragmentBytes + Lane() * sizeof(Quad<Acc>);
      const uint32_t base = Uniform(ptx::SharedAddress(shared_memory));
      uint32_t offset = 0, owner = 0;
      for_each([&](int i, int j, const Quad<Acc>& quad) {
        if (j == 0) {
          uint32_t index = (row + i) * p_.fragment_cols.value() + col;
          owner = p_.cluster.Pop(index);
          offset = first + index * step;
        } else if (++owner == p_.cluster.value()) {
          owner = 0, offset += step;
        }
        struct Chunks {
          uint4 chunk[sizeof(Quad<Acc>) / 16];
        };
        uint32_t address = base + offset;
        for (const uint4& chunk : BitCast<Chunks>(quad).chunk) {
          ptx::StoreInCluster(address, base + kBarrierOffset, owner, rank_, chunk);
          address += 16;
        }
      });
    }
  }

  // One quad, for a block that is not in a cluster.
  SPLITK_DEVICE void PutLocal(int row, int col, int lane, int k_warp, const Quad<Acc>& quad) const {
    reinterpret_cast<Quad<Acc>*>(shared_memory + slot(row * p_.fragment_cols.value() + col))[k_warp * 32 + lane] = quad;
  }

  // By every thread, last. The loading warps get here early, so they take the first fragments, and have their writers
  // ready before the block's barrier. The computing warps are what that barrier waits for, and go there first.
  SPLITK_DEVICE void Collect() const {
    if (p_.exit != Exit::kThroughShared && !block_.share.alone) return;
    const int first = Warp();
    const bool early = first < kLoadWarps;
    if (!early) ptx::SyncBlock();
    const uint32_t group = p_.cluster.Divide(blockIdx.y);
    const int count = owned(), warps = blockDim.x / 32;
    if (early && first >= count) ptx::SyncBlock();
#pragma unroll 1
    for (int index = first; index < count; index += warps) {
      const Corner corner = CornerOf(index);
      // Gives the lane's first source, once they have all arrived.
      const auto await_sources = [&] {
        const int offset = Keep(slot(index) + Lane() * sizeof(Quad<Acc>));
        const uint32_t remote = Keep(clustered() && index == first ? barrier() : 0);
        if (early && index == first) ptx::SyncBlock();
        if (remote) ptx::WaitForCluster(remote, 0);
        return reinterpret_cast<const Quad<Acc>*>(shared_memory + offset);
      };
      const auto add_sources = [&] {
        const int terms = Keep(sources());
        return AddInOrder<4>(await_sources(), 32, terms);
      };
      if constexpr (std::is_same_v<Acc, float>) {
        if (block_.gated) {
          WriteGated(corner, await_sources);
          continue;
        }
      }
      if (to_.workspace && !block_.share.alone) {
        Quad<Acc>* const quad = Keep(InSlot(group, corner.row, corner.col) + Lane());
        const bool wanted = Keep(Wanted(to_, corner.row, corner.col));
        const Quad<Acc> sum = add_sources();
        if (wanted) *quad = sum;
        continue;
      }
      Quad<Acc> sum;
#pragma unroll 1
      for (int mirrored = 0; mirrored <= to_.mirror; ++mirrored) {
        PlaceWriter<Acc, 4> writer(to_, block_.epilogue(to_), block_.entry, group * to_.slice_stride,
                                   Place<4>(to_, corner.row, corner.col, Lane(), 0, mirrored));
        if (block_.ragged) writer.KeepColumns(block_.share.cols.end - corner.col);
        if (!mirrored) sum = add_sources();
        writer(sum.v);
      }
    }
  }

 private:
  static constexpr int kFragmentBytes = 32 * sizeof(Quad<Acc>);
  static constexpr int kBarrierOffset = 8 * 2 * kMaxStages;

  SPLITK_DEVICE bool clustered() const { return SPLITK_HOPPER && p_.cluster.value() > 1; }
  SPLITK_DEVICE int sources() const { return p_.cluster.value() * p_.k_warps; }
  SPLITK_DEVICE int owned() const { return p_.cluster.Divide(p_.fragments + p_.cluster.value() - 1 - rank_); }
  SPLITK_DEVICE uint32_t barrier() const { return ptx::SharedAddress(shared_memory) + kBarrierOffset; }

  struct Corner {
    int row, col;
  };

  SPLITK_DEVICE Corner CornerOf(int index) const {
    uint32_t fragment = index * p_.cluster.value() + rank_;
    const int col = p_.fragment_cols.Pop(fragment);
    return {block_.RowOrEnd(to_, block_.row + static_cast<int>(fragment) * kFragmentRows),
            block_.col + col * kFragmentCols};
  }

  template <class Await>
  SPLITK_DEVICE void WriteGated(Corner corner, Await await_sources) const {
    const Place<4> place(to_, corner.row, corner.col, Lane());
    const Epilogue* const e = block_.stack->epilogues;
    const PlaceWriter<float, 4> of_gate(to_, e[0], 0, 0, place), of_gated(to_, e[1], 0, 0, place);
    const int terms = Keep(sources() / 2);
    const Quad<float>* const first = await_sources();
    Quad<float> gate = AddInOrder<2>(first, 32, terms), gated = AddInOrder<2>(first + 32 * terms, 32, terms);
    of_gate.Finish(gate.v), of_gated.Finish(gated.v);
#pragma unroll
    for (int i = 0; i < 4; ++i) gated.v[i] *= gate.v[i];
    of_gated.Store(gated.v), of_gate.Store(gate.v);
  }

  SPLITK_DEVICE Quad<Acc>* InSlot(uint32_t group, int row, int col) const {
    return InWorkspace<Acc>(to_, group, block_.share.slot, row, col - block_.share.cols.begin);
  }

  // From the start of shared memory.
  SPLITK_DEVICE int slot(int index) const { return p_.offset + index * sources() * kFragmentBytes; }

  const ReducerParams& p_;
  const Destination& to_;
  const Block& block_;
  const uint32_t rank_;
};

}  // namespace splitk
