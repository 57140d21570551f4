// How a block's sums leave it, whatever main loop made them. This is the cluster reduction too.
//
// A tile's fragments are dealt round-robin to the blocks of the cluster. Every warp pushes its fragments into their
// owner's inbox, which is [fragment][source][lane] of quads, with the sources ordered by rank and then by warp along K.
// The owner waits until its barrier has counted every byte, adds the sources in order, and stores the result. No block
// reads another's memory, so each may leave as soon as it is done.
//
// The cluster barrier is used once, before the first push: it shows that every owner has started and, where the inbox
// lies over the ring, that it has finished reading the ring.
#pragma once

#include <cstdint>

#include "ffi/cuda/store.cuh"

namespace splitk {

template <class Acc>
class Inbox {
 public:
  SPLITK_DEVICE Inbox(const InboxParams& params, const Schedule& schedule, const Destination& to, const Block& block)
      : p_(params), cluster_(schedule.cluster), to_(to), block_(block) {}

  // By one thread, before the block's first barrier.
  SPLITK_DEVICE void Init() const {
    if (!clustered()) return;
    ptx::InitBarrier(barrier(), 1);
    ptx::ArriveExpectingBytes(barrier(), owned() * sources() * 32 * sizeof(Quad<Acc>));
  }

  // By every thread, after the block's first barrier.
  SPLITK_DEVICE void Announce() const {
    if (clustered() && !p_.overlaps) ptx::ClusterArrive();
    ptx::LaunchDependents();
  }

  // By threads that would otherwise wait for the first stage.
  SPLITK_DEVICE void Prefetch(int thread) const {
    if (to_.workspace || to_.epilogue.plain) return;
    PrefetchEpilogue(to_, block_.entry, block_.row + thread, block_.col);
    PrefetchEpilogue(to_, block_.entry, block_.row, block_.col + thread);
  }

  // By every thread, after the main loop.
  SPLITK_DEVICE void Open() const {
    if (p_.overlaps) {
      __syncthreads();
      if (clustered()) ptx::ClusterArrive();
    }
    if (clustered()) ptx::ClusterWait();
  }

  // Hands over a warp's kRows x kCols fragments, the first of which is fragment (row, col) of the tile.
  template <int kRows, int kCols>
  SPLITK_DEVICE void Put(const Acc (&sums)[kRows * kCols][4], int row, int col, int k_warp) const {
    const auto for_each = [&](auto put) {
#pragma unroll
      for (int f = 0; f < kRows * kCols; ++f) put(f / kCols, f % kCols, Quad<Acc>::Of(sums[f]));
    };
    if (!p_.used) {
      const int m = block_.row + row * kFragmentRows, n = block_.col + col * kFragmentCols;
      Quad<Acc>* const first = InWorkspace<Acc>(to_, block_.entry, m, n) + Lane();
      for_each([&](int i, int j, const Quad<Acc>& quad) {
        if (Wanted(to_, m + i * kFragmentRows, n + j * kFragmentCols)) {
          first[(int64_t{i} * to_.fragment_cols.value() + j) * 32] = quad;
        }
      });
    } else if (!clustered()) {
      for_each([&](int i, int j, const Quad<Acc>& quad) { PutLocal(row + i, col + j, Lane(), k_warp, quad); });
    } else {
      const uint32_t mine = ptx::SharedAddress(slot(0, block_.rank * p_.k_warps + k_warp) + Lane());
      const uint32_t step = sources() * 32 * sizeof(Quad<Acc>);
      uint32_t index = 0, owner = 0;
      for_each([&](int i, int j, const Quad<Acc>& quad) {
        if (j == 0) {
          index = (row + i) * p_.fragment_cols.value() + col;
          owner = cluster_.Pop(index);
        } else if (++owner == cluster_.value()) {
          owner = 0, ++index;
        }
        struct Chunks {
          uint4 chunk[sizeof(Quad<Acc>) / 16];
        };
        uint32_t address = mine + index * step;
        for (const uint4& chunk : BitCast<Chunks>(quad).chunk) {
          ptx::StoreRemote(address, barrier(), owner, chunk);
          address += 16;
        }
      });
    }
  }

  // One quad, for a block that is not in a cluster.
  SPLITK_DEVICE void PutLocal(int row, int col, int lane, int k_warp, const Quad<Acc>& quad) const {
    slot(row * p_.fragment_cols.value() + col, k_warp)[lane] = quad;
  }

  // By every thread, last.
  SPLITK_DEVICE void Collect() const {
    if (!p_.used) return;
    const QuadWriter<Acc> writer(to_, block_.entry, blockIdx.y * to_.slice_stride, Lane());
    const int count = owned(), warps = blockDim.x / 32;
    if (clustered()) {
      ptx::Wait(barrier(), 0);
    } else {
      __syncthreads();
    }
    for (int index = threadIdx.x / 32; index < count; index += warps) {
      uint32_t fragment = index * cluster_.value() + block_.rank;
      const int col = block_.col + p_.fragment_cols.Pop(fragment) * kFragmentCols;
      const int row = block_.row + fragment * kFragmentRows;
      if (!Wanted(to_, row, col)) continue;
      Quad<Acc> sum = {};
#pragma unroll 4
      for (int source = 0; source < sources(); ++source) sum += slot(index, source)[Lane()];
      if (to_.workspace) {
        InWorkspace<Acc>(to_, block_.entry, row, col)[Lane()] = sum;
      } else {
        writer(row, col, sum);
      }
    }
  }

 private:
  SPLITK_DEVICE bool clustered() const { return SPLITK_HOPPER && cluster_.value() > 1; }
  SPLITK_DEVICE int sources() const { return cluster_.value() * p_.k_warps; }
  SPLITK_DEVICE int owned() const { return cluster_.Divide(p_.fragments + cluster_.value() - 1 - block_.rank); }
  SPLITK_DEVICE uint32_t barrier() const { return ptx::SharedAddress(shared_memory) + 8 * 2 * kMaxStages; }

  SPLITK_DEVICE Quad<Acc>* slot(int index, int source) const {
    return reinterpret_cast<Quad<Acc>*>(shared_memory + p_.offset) + (index * sources() + source) * 32;
  }

  const InboxParams& p_;
  const Divisor& cluster_;
  const Destination& to_;
  const Block& block_;
};

}  // namespace splitk
