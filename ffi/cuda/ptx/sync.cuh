// Barriers and launch ordering. What only Hopper has compiles to nothing elsewhere; the planner never asks for it
// there.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define SPLITK_HOPPER 1
#define SPLITK_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define SPLITK_HOPPER 0
#define SPLITK_HOPPER_ASM(...)
#endif

#define SPLITK_DEVICE __device__ __forceinline__

namespace splitk::ptx {

SPLITK_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// True in one lane of a whole warp. Unlike a test of the lane's index, it tells the compiler that just one lane goes
// on, which spares a loop over the lanes around each barrier and copy instruction.
SPLITK_DEVICE bool Elect() {
#if SPLITK_HOPPER
  uint32_t elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
#else
  return threadIdx.x % 32 == 0;
#endif
}

SPLITK_DEVICE void InitBarrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Shows initialised barriers to TMA and to the rest of the cluster.
SPLITK_DEVICE void FenceBarrierInit() { SPLITK_HOPPER_ASM("fence.mbarrier_init.release.cluster;" :: : "memory"); }

SPLITK_DEVICE void Arrive(uint32_t barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
}

// Orders this thread's accesses to its block's shared memory before a later relaxed arrival that the cluster sees. A
// full release would wait for global memory too.
SPLITK_DEVICE void ReleaseToCluster() {
#if CUDART_VERSION >= 12080
  SPLITK_HOPPER_ASM("fence.release.sync_restrict::shared::cta.cluster;" :: : "memory");
#else
  SPLITK_HOPPER_ASM("fence.acq_rel.cluster;" :: : "memory");
#endif
}

// At the barrier in the same place in block `rank` of the cluster.
SPLITK_DEVICE void ArriveAtRank(uint32_t barrier, uint32_t rank) {
  SPLITK_HOPPER_ASM("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there]; }"
                    :
                    : "r"(barrier), "r"(rank)
                    : "memory");
}

SPLITK_DEVICE void ExpectBytes(uint32_t barrier, int bytes) {
  SPLITK_HOPPER_ASM("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

SPLITK_DEVICE void ArriveExpectingBytes(uint32_t barrier, int bytes) {
  SPLITK_HOPPER_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives once this thread's earlier copies of chunks, if any, have landed.
SPLITK_DEVICE void ArriveAfterCopies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

SPLITK_DEVICE void Wait(uint32_t barrier, int parity) {
#if SPLITK_HOPPER
  asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
               :
               : "r"(barrier), "r"(parity)
               : "memory");
#else
  asm volatile(
      "{ .reg .pred done; AGAIN: mbarrier.test_wait.parity.shared.b64 done, [%0], %1;"
      "  @!done nanosleep.u32 20; @!done bra AGAIN; }"
      :
      : "r"(barrier), "r"(parity)
      : "memory");
#endif
}

// The same for a barrier that other blocks complete, whose stores this thread then reads.
SPLITK_DEVICE void WaitForCluster(uint32_t barrier, int parity) {
  SPLITK_HOPPER_ASM(
      "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;"
      "  @!done bra AGAIN; }" : : "r"(barrier),
      "r"(parity) : "memory");
}

// __syncthreads for warps that reach it at different places in the code.
SPLITK_DEVICE void SyncBlock() { asm volatile("barrier.sync 1;" ::: "memory"); }

// The same for one team of computing warps.
SPLITK_DEVICE void SyncTeam(int team, int threads) {
  asm volatile("barrier.sync.aligned %0, %1;" ::"r"(5 + team), "r"(threads) : "memory");
}

// A handover from one warp to another, on a named barrier from 2 to 4.
SPLITK_DEVICE void PassBaton(int id) { asm volatile("barrier.arrive %0, 64;" ::"r"(id) : "memory"); }
SPLITK_DEVICE void WaitForBaton(int id) { asm volatile("barrier.sync %0, 64;" ::"r"(id) : "memory"); }

SPLITK_DEVICE uint32_t ClusterRank() {
  uint32_t rank = 0;
  SPLITK_HOPPER_ASM("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The arrival is relaxed, so a fence says what it publishes. The wait acquires.
SPLITK_DEVICE void ClusterArrive() { SPLITK_HOPPER_ASM("barrier.cluster.arrive.relaxed;" :: : "memory"); }
SPLITK_DEVICE void ClusterWait() { SPLITK_HOPPER_ASM("barrier.cluster.wait;" :: : "memory"); }

SPLITK_DEVICE void LaunchDependents() { SPLITK_HOPPER_ASM("griddepcontrol.launch_dependents;"); }
SPLITK_DEVICE void WaitForPrimaryGrid() { SPLITK_HOPPER_ASM("griddepcontrol.wait;" :: : "memory"); }

}  // namespace splitk::ptx
