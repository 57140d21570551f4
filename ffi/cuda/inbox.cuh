// How a block's sums leave it, whatever main loop made them. This is the cluster reduction too.
//
// A tile's fragments are dealt round-robin to the blocks of the cluster. Every warp pushes its fragments into their
// owner's inbox, which is [fragment][source][lane] of quads, with the sources ordered by rank and then by warp along K.
// The owner waits for its own warps and until its barrier has counted the others' bytes, adds the sources in order, and
// stores the result. No block reads another's memory, so each may leave as soon as it is done.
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
  SPLITK_DEVICE Inbox(const InboxParams& params, const Destination& to, const Block& block)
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
    ptx::LaunchDependents();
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
    if (p_.exit == Exit::kToWorkspace) {
      const int m = block_.row + row * kFragmentRows, n = block_.col + col * kFragmentCols;
      Quad<Acc>* const first = InWorkspace<Acc>(to_, blockIdx.y, block_.entry, m, n) + Lane();
      for_each([&](int i, int j, const Quad<Acc>& quad) {
        if (Wanted(to_, m + i * kFragmentRows, n + j * kFragmentCols)) {
          first[(int64_t{i} * to_.fragment_cols.value() + j) * 32] = quad;
        }
      });
    } else if (!clustered()) {
      for_each([&](int i, int j, const Quad<Acc>& quad) { PutLocal(row + i, col + j, Lane(), k_warp, quad); });
    } else {
      const uint32_t step = sources() * kFragmentBytes;
      const uint32_t first = p_.offset + (rank_ * p_.k_warps + k_warp) * kFragmentBytes + Lane() * sizeof(Quad<Acc>);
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
    slot(row * p_.fragment_cols.value() + col)[k_warp * 32 + lane] = quad;
  }

  // By every thread, last. The loading warps get here early. They start the epilogue's operands on their way, rehearse
  // the stores, and have the first fragments' addresses ready in time.
  SPLITK_DEVICE void Collect() const {
    if (p_.exit != Exit::kThroughInbox) return;
    const uint32_t group = p_.cluster.Divide(blockIdx.y);
    const int count = owned(), warps = blockDim.x / 32;
    int index = threadIdx.x / 32;
    if (index >= count) return ptx::SyncBlock();
    bool rehearsal = index < kLoadWarps && !p_.overlaps && !to_.workspace && !to_.epilogue.plain, waited = false;
    if (rehearsal) {
#pragma unroll 1
      for (int other = index; other < min(count, warps); other += kLoadWarps) {
        const Corner corner = CornerOf(other);
        QuadWriter<Acc>(to_, block_.entry, 0, corner.row, corner.col, Lane()).Prefetch();
      }
    }
#pragma unroll 1
    while (index < count) {
      const Corner corner = CornerOf(index);
      const auto add_sources = [&] {
        if (rehearsal) return Quad<Acc>{};
        if (!waited) ptx::SyncBlock();
        if (!waited && clustered()) ptx::Wait(barrier(), 0);
        waited = true;
        return Sum(slot(index) + Lane());
      };
      if (to_.workspace) {
        Quad<Acc>* const quad = InWorkspace<Acc>(to_, group, block_.entry, corner.row, corner.col) + Lane();
        const Quad<Acc> sum = add_sources();
        if (Wanted(to_, corner.row, corner.col)) *quad = sum;
      } else {
        const QuadWriter<Acc> writer(to_, block_.entry, group * to_.slice_stride, rehearsal ? to_.m : corner.row,
                                     corner.col, Lane());
        writer(add_sources());
      }
      index += rehearsal ? 0 : warps;
      rehearsal = false;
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
    return {block_.row + static_cast<int>(fragment) * kFragmentRows, block_.col + col * kFragmentCols};
  }

  SPLITK_DEVICE Quad<Acc>* slot(int index) const {
    return reinterpret_cast<Quad<Acc>*>(shared_memory + p_.offset + index * sources() * kFragmentBytes);
  }

  SPLITK_DEVICE Quad<Acc> Sum(const Quad<Acc>* source) const {
    constexpr int kAtOnce = 4;
    Quad<Acc> sum = {};
#pragma unroll 1
    for (int left = sources(); left > 0; left -= kAtOnce, source += kAtOnce * 32) {
      Quad<Acc> terms[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) terms[i] = i < left ? source[i * 32] : Quad<Acc>{};
#pragma unroll
      for (const Quad<Acc>& term : terms) sum += term;
    }
    return sum;
  }

  const InboxParams& p_;
  const Destination& to_;
  const Block& block_;
  const uint32_t rank_;
};

}  // namespace splitk
