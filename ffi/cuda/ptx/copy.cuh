// Moving data: global to shared, shared to registers, and registers to another block's shared memory.
#pragma once

#include <cstdint>

#include "ffi/cuda/ptx/sync.cuh"

namespace splitk::ptx {

// Data that is read once should leave L2 before what is read again. For that, the policy is not evict_normal: it
// changes a line's priority on every hit, which on an H100 makes products that read an operand again up to 30% slower.
SPLITK_DEVICE uint64_t CachePolicy(bool evict_first) {
  uint64_t first, unchanged;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0, 1.0;" : "=l"(unchanged));
  return evict_first ? first : unchanged;
}

SPLITK_DEVICE void Prefetch(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }

SPLITK_DEVICE void PrefetchToL2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Leaves a line of 128 bytes undefined.
SPLITK_DEVICE void Discard(const void* line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }

// Both addresses are multiples of 16. These are predicated, where the compiler would branch.
SPLITK_DEVICE void CopyChunkIf(bool wanted, uint32_t to, const void* from) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0;"
      "  @wanted cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
      :
      : "r"(to), "l"(from), "r"(uint32_t{wanted})
      : "memory");
}

// `to` must not end in the addition of a value that the warp shares, unless that is a constant. For Hopper, ptxas would
// fold it into an instruction that has no room for both it and the policy, and which is then illegal.
// tests/kernels/test_assembly.py looks for such instructions.
SPLITK_DEVICE void CopyChunkIf(bool wanted, uint32_t to, const void* from, uint64_t policy) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %3, 0;"
      "  @wanted cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2; }"
      :
      : "r"(to), "l"(from), "l"(policy), "r"(uint32_t{wanted})
      : "memory");
}

SPLITK_DEVICE void ClearChunkIf(bool wanted, uint32_t to) {
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %1, 0; @wanted st.shared.v4.b32 [%0], {0, 0, 0, 0}; }"
               :
               : "r"(to), "r"(uint32_t{wanted})
               : "memory");
}

// Reads the first `bytes` bytes alone, and fills the rest of the 16 with zeros.
SPLITK_DEVICE void CopyPartialChunk(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

SPLITK_DEVICE void CopyBulk(uint32_t to, const void* from, int bytes, uint32_t barrier, uint64_t policy) {
  SPLITK_HOPPER_ASM(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

SPLITK_DEVICE void PrefetchTensorMap(const void* map) { SPLITK_HOPPER_ASM("prefetch.tensormap [%0];" ::"l"(map)); }

SPLITK_DEVICE void CopyBox(uint32_t to, const void* map, int x, int y, int z, uint32_t barrier, uint64_t policy) {
  SPLITK_HOPPER_ASM(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" : : "r"(to),
      "l"(map), "r"(x), "r"(y), "r"(z), "r"(barrier), "l"(policy) : "memory");
}

// The same, to the same place in both blocks of a cluster of two.
SPLITK_DEVICE void MulticastBox(uint32_t to, const void* map, int x, int y, int z, uint32_t barrier, uint64_t policy) {
  SPLITK_HOPPER_ASM(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" : : "r"(to),
      "l"(map), "r"(x), "r"(y), "r"(z), "r"(barrier), "h"(uint16_t{3}), "l"(policy) : "memory");
}

SPLITK_DEVICE void CopyBox(uint32_t to, const void* map, int x, int y, int z, int w, uint32_t barrier,
                           uint64_t policy) {
  SPLITK_HOPPER_ASM(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" : : "r"(to),
      "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier), "l"(policy) : "memory");
}

// Stores 16 bytes in block `rank` of the cluster and, unless that is this block, counts them on its barrier. Both
// addresses are given as this block's own. The count is a release at cluster scope.
SPLITK_DEVICE void StoreInCluster(uint32_t to, uint32_t barrier, uint32_t rank, uint32_t own_rank, uint4 value) {
  SPLITK_HOPPER_ASM(
      "{ .reg .pred here; .reg .b32 to, barrier; setp.eq.u32 here, %2, %3;"
      "  mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
      "  @here st.shared.v4.b32 [%0], {%4, %5, %6, %7};"
      "  @!here st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%4, %5, %6, %7}, [barrier]; "
      "}" : : "r"(to),
      "r"(barrier), "r"(rank), "r"(own_rank), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w) : "memory");
}

// Loads 8 x 8 matrices of 16-bit elements. Lane l gives the address of line l % 8 of matrix l / 8.
template <bool kTranspose>
SPLITK_DEVICE void LoadMatrices(uint32_t from, uint32_t& r0, uint32_t& r1, uint32_t& r2, uint32_t& r3) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r0), "=r"(r1), "=r"(r2), "=r"(r3)
                 : "r"(from));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r0), "=r"(r1), "=r"(r2), "=r"(r3)
                 : "r"(from));
  }
}

template <bool kTranspose>
SPLITK_DEVICE void LoadMatrices(uint32_t from, uint32_t& r0, uint32_t& r1) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];" : "=r"(r0), "=r"(r1) : "r"(from));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(r0), "=r"(r1) : "r"(from));
  }
}

// The reverse of the load of four.
SPLITK_DEVICE void StoreMatrices(uint32_t to, const uint32_t (&r)[4]) {
  SPLITK_HOPPER_ASM("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" : : "r"(to), "r"(r[0]),
                    "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

}  // namespace splitk::ptx
