// Stands in for ffi/cuda/ptx/copy.cuh. sync.cuh says how to add to it.
#pragma once

#include <cstdint>

#include "ffi/cuda/ptx/sync.cuh"

namespace splitk::ptx {

inline uint64_t CachePolicy(bool evict_first) { return evict_first; }
inline void Prefetch(const void*) {}
inline void PrefetchTensorMap(const void*) {}

inline void Discard(const void* line) {
  emulator::CheckGlobal("discard", line, 128, 128, true);
  memset(const_cast<void*>(line), 0xff, 128);
}

inline void CopyChunkIf(bool wanted, uint32_t to, const void* from, uint64_t = 0) {
  if (wanted) emulator::CopyAsync(to, from, 16, 16);
}

inline void ClearChunkIf(bool wanted, uint32_t to) {
  if (wanted) *reinterpret_cast<uint4*>(emulator::SharedPointer(to)) = {};
}

inline void CopyPartialChunk(uint32_t to, const void* from, int bytes) { emulator::CopyAsync(to, from, 16, bytes); }

inline void CopyBulk(uint32_t to, const void* from, int bytes, uint32_t barrier, uint64_t) {
  emulator::CopyBulk(to, from, bytes, barrier);
}

inline void CopyBox(uint32_t to, const void* map, int x, int y, int z, uint32_t barrier, uint64_t) {
  const int corner[] = {x, y, z};
  emulator::CopyBox(to, map, 3, corner, barrier, 1u << ClusterRank());
}

inline void MulticastBox(uint32_t to, const void* map, int x, int y, int z, uint32_t barrier, uint64_t) {
  const int corner[] = {x, y, z};
  emulator::CopyBox(to, map, 3, corner, barrier, 3);
}

inline void CopyBox(uint32_t to, const void* map, int x, int y, int z, int w, uint32_t barrier, uint64_t) {
  const int corner[] = {x, y, z, w};
  emulator::CopyBox(to, map, 4, corner, barrier, 1u << ClusterRank());
}

inline void StoreInCluster(uint32_t to, uint32_t barrier, uint32_t rank, uint32_t own_rank, uint4 value) {
  if (rank != own_rank) return emulator::StoreAsync(to, &value, 16, barrier, rank);
  *reinterpret_cast<uint4*>(emulator::SharedPointer(to)) = value;
}

template <bool kTranspose>
void LoadMatrices(uint32_t from, uint32_t& r0, uint32_t& r1, uint32_t& r2, uint32_t& r3) {
  uint32_t r[4];
  emulator::LoadMatrices(from, 4, kTranspose, r);
  r0 = r[0], r1 = r[1], r2 = r[2], r3 = r[3];
}

template <bool kTranspose>
void LoadMatrices(uint32_t from, uint32_t& r0, uint32_t& r1) {
  uint32_t r[2];
  emulator::LoadMatrices(from, 2, kTranspose, r);
  r0 = r[0], r1 = r[1];
}

inline void StoreMatrices(uint32_t to, const uint32_t (&r)[4]) { NeedHopper(), emulator::StoreMatrices(to, 4, r); }

}  // namespace splitk::ptx
