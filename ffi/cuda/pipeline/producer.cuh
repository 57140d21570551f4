// The start of a block, and the loop of its loading warps.
//
// The first four warps take turns at whole stages: one warp takes longer to start a small stage than memory takes to
// deliver it. Each makes its first stage's barrier itself and has that stage on the way before the block's first
// barrier. The computing warps, which have nothing else to do yet, make all the other barriers.
//
// Stages that start together also land together, which would keep the computing warps idle for the whole first lap. So
// large stages start in order: on that lap, each warp hands a baton to the next.
#pragma once

#include "ffi/cuda/output/reducer.cuh"

namespace splitk {

// The block's first barrier. Blocks that multicast use each other's barriers, so they meet too.
template <class Acc>
SPLITK_DEVICE void Join(const Schedule& schedule, const BlockReducer<Acc>& reducer) {
  ptx::SyncBlock();
  reducer.Announce();
  if (schedule.multicast) {
    ptx::ClusterArrive();
    ptx::ClusterWait();
  }
}

// `load(index)` starts the copies of the slice's stage of that index, with the whole warp, and arrives at
// `ring.full()` kArrivals times in all.
template <int kArrivals, class Acc, class Load>
SPLITK_DEVICE void Produce(const Schedule& schedule, const BlockReducer<Acc>& reducer, Ring& ring, int warp, int count,
                           Load load) {
  const int turn = min(kLoadWarps, schedule.stages);
  if (ptx::Elect()) {
    ptx::InitBarrier(ring.full(), kArrivals);
    ptx::FenceBarrierInit();
  }
  __syncwarp();
  const bool early = !schedule.multicast && (!schedule.in_order || warp == 0);
  if (!early) Join(schedule, reducer);
  if (schedule.in_order && warp > 1) ptx::WaitForBaton(warp);
  // A block that multicasts stays for another lap, until the other has released every stage here.
  const int end = count + (schedule.multicast ? schedule.stages : 0);
  int index = warp < turn ? warp : end;
#pragma unroll 1
  for (bool first = true;; first = false) {
    if (index < count) load(index);
    if (first && early) Join(schedule, reducer);
    if (first && schedule.in_order) warp > 0 ? ptx::PassBaton(warp + 1) : ptx::WaitForBaton(kLoadWarps);
    if ((index += turn) >= end) break;
    ring.Advance(turn);
    ring.WaitUntilEmpty();
  }
}

// `readers` arrivals release a stage. `warp` counts computing warps.
template <int kArrivals, class Acc>
SPLITK_DEVICE void StartConsuming(const Schedule& schedule, const BlockReducer<Acc>& reducer, const Ring& ring,
                                  int warp, int readers) {
  const int warps = blockDim.x / 32 - kLoadWarps;
  if (ptx::Elect()) {
#pragma unroll 1
    for (int stage = warp; stage < schedule.stages; stage += warps) {
      if (stage >= kLoadWarps) ptx::InitBarrier(ring.full(stage), kArrivals);
      ptx::InitBarrier(ring.empty(stage), readers);
    }
    if (warp == warps - 1) reducer.Init();
    ptx::FenceBarrierInit();
  }
  __syncwarp();
  Join(schedule, reducer);
  reducer.Prefetch();
}

}  // namespace splitk
