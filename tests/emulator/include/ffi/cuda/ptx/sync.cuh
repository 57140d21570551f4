// Stands in for ffi/cuda/ptx/sync.cuh, as each file here does for its namesake.
//
// To add a stand-in for a new function, give it the same signature in the file of the same name, and write what the PTX
// manual says that the instruction does, not what the kernel hopes that it does:
//  - Arithmetic in one thread is plain C++. emulator::Encode, Decode and Fma round to the narrow formats.
//  - A load or a store is a plain access, which is checked. emulator::SharedPointer takes a shared address.
//  - Lanes exchange registers through emulator::Gather. emulator::Mma has every m16n8 shape.
//  - Barriers and asynchronous copies are in tests/emulator/machine/machine.h. emulator::Fail reports a broken rule.
// CUDA's own intrinsics are in device.h, cuda_fp16.h and cuda_bf16.h.
#pragma once

#include <cstdint>

#include "tests/emulator/machine/machine.h"

#define SPLITK_HOPPER (EMULATED_ARCH >= 90)
#define SPLITK_DEVICE inline

namespace splitk::ptx {

inline uint32_t SharedAddress(const void* pointer) { return emulator::SharedAddress(pointer); }

inline bool Elect() {
  if (SPLITK_HOPPER) emulator::Ballot("elect.sync", ~0u, true);
  return emulator::LaneIndex() == 0;
}

// Every thread sees a store at once, so fences do nothing.
inline void FenceBarrierInit() {}
inline void ReleaseToCluster() {}

inline void InitBarrier(uint32_t barrier, int arrivals) { emulator::InitBarrier(barrier, arrivals); }
inline void Arrive(uint32_t barrier) { emulator::Arrive(barrier, emulator::ClusterRank()); }
inline void ArriveAfterCopies(uint32_t barrier) { emulator::ArriveAfterCopies(barrier); }
inline void Wait(uint32_t barrier, int parity) { emulator::Wait(barrier, parity); }

inline void SyncBlock() { emulator::NamedBarrier(1, 0, true); }
inline void SyncTeam(int team, int threads) { emulator::NamedBarrier(5 + team, threads, true); }
inline void PassBaton(int id) { emulator::NamedBarrier(id, 64, false); }
inline void WaitForBaton(int id) { emulator::NamedBarrier(id, 64, true); }

inline uint32_t ClusterRank() { return emulator::ClusterRank(); }
inline void LaunchDependents() {}
inline void WaitForPrimaryGrid() { emulator::WaitForPrimaryGrid(); }

// The real ones compile to nothing before Hopper, where reaching one is a fault.
inline void NeedHopper() {
  if (!SPLITK_HOPPER) emulator::Fail("this instruction needs Hopper");
}

inline void ArriveAtRank(uint32_t barrier, uint32_t rank) { NeedHopper(), emulator::Arrive(barrier, rank); }
inline void ExpectBytes(uint32_t barrier, int bytes) { NeedHopper(), emulator::ExpectBytes(barrier, bytes); }
inline void ArriveExpectingBytes(uint32_t barrier, int bytes) { ExpectBytes(barrier, bytes), Arrive(barrier); }
inline void WaitForCluster(uint32_t barrier, int parity) { NeedHopper(), Wait(barrier, parity); }
inline void ClusterArrive() { NeedHopper(), emulator::ClusterArrive(); }
inline void ClusterWait() { NeedHopper(), emulator::ClusterWait(); }

}  // namespace splitk::ptx
