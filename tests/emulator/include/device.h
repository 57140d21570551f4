// What nvcc gives every .cu file unasked: keywords, vector types and intrinsics. The build includes it first.
#pragma once

#include <math.h>
#include <string.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <sstream>
#include <tuple>
#include <type_traits>
#include <typeinfo>

#include "tests/emulator/machine/machine.h"

#define __CUDACC__
#define __CUDA_ARCH__ (EMULATED_ARCH * 10)
#define __host__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __global__ __attribute__((ms_abi))

// This is valid both after `extern` and in a function. An array that has a size is not poisoned, and all blocks share
// it. The declaration of the dynamic one becomes that of a pointer, which the scheduler moves from block to block.
#define __shared__ thread_local
#define shared_memory (*emulated_shared_memory)

#define EMULATOR_VECTORS(name, T)                                               \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 8 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTORS(uchar, uint8_t)
EMULATOR_VECTORS(ushort, uint16_t)
EMULATOR_VECTORS(int, int32_t)
EMULATOR_VECTORS(uint, uint32_t)
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(double, double)
#undef EMULATOR_VECTORS

template <class T, class U>
constexpr auto min(T x, U y) {
  using Common = decltype(x + y);
  return Common(y) < Common(x) || x != x ? Common(y) : Common(x);
}

template <class T, class U>
constexpr auto max(T x, U y) {
  using Common = decltype(x + y);
  return Common(y) > Common(x) || x != x ? Common(y) : Common(x);
}

inline float __uint_as_float(uint32_t x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int32_t x) { return __builtin_bit_cast(float, x); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline int32_t __float_as_int(float x) { return __builtin_bit_cast(int32_t, x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fadd_rn(float x, float y) { return x + y; }
#define __expf expf  // glibc declares this name, and does not export it.

inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __popc(uint32_t x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x == 0 ? 32 : __builtin_clz(x); }
inline uint32_t __umulhi(uint32_t x, uint32_t y) { return uint64_t{x} * y >> 32; }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t n) {
  return (uint64_t{high} << 32 | low) >> n % 32;
}
inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, uint32_t n) {
  return (uint64_t{high} << 32 | low) << n % 32 >> 32;
}

// Unlike prmt, it ignores the top bit of each selector.
inline uint32_t __byte_perm(uint32_t x, uint32_t y, uint32_t selectors) {
  const uint64_t bytes = uint64_t{y} << 32 | x;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selectors >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

template <class T>
T __ldg(const T* from) {
  return *from;
}
template <class T>
T __ldcs(const T* from) {
  return *from;
}

inline size_t __cvta_generic_to_shared(const void* pointer) { return emulator::SharedAddress(pointer); }
inline void* __cvta_shared_to_generic(size_t address) { return emulator::SharedPointer(address); }
inline size_t __cvta_generic_to_global(const void* pointer) { return reinterpret_cast<size_t>(pointer); }
inline void* __cvta_global_to_generic(size_t address) { return reinterpret_cast<void*>(address); }

inline void __trap() { emulator::Fail("the kernel traps"); }
inline void __syncthreads() { emulator::NamedBarrier(0, 0, true); }
inline void __syncwarp(uint32_t mask = ~0u) { emulator::Ballot("__syncwarp", mask, true); }
inline uint32_t __ballot_sync(uint32_t mask, bool vote) { return emulator::Ballot("vote.sync", mask, vote); }
inline bool __any_sync(uint32_t mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline bool __all_sync(uint32_t mask, bool vote) { return __ballot_sync(mask, !vote) == 0; }

namespace emulator {
inline int LaneIndex() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32; }
}  // namespace emulator

template <class T>
T __shfl_sync(uint32_t mask, T value, int lane, int width = 32) {
  static_assert(sizeof(T) <= 8);
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = emulator::Shuffle(mask, bits, (emulator::LaneIndex() & -width) | (lane & (width - 1)));
  memcpy(static_cast<void*>(&value), &bits, sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(uint32_t mask, T value, int bits) {
  return __shfl_sync(mask, value, emulator::LaneIndex() ^ bits);
}

template <class T>
T __shfl_up_sync(uint32_t mask, T value, int distance, int width = 32) {
  const int lane = emulator::LaneIndex();
  return __shfl_sync(mask, value, lane % width >= distance ? lane - distance : lane);
}

template <class T>
T __shfl_down_sync(uint32_t mask, T value, int distance, int width = 32) {
  const int lane = emulator::LaneIndex();
  return __shfl_sync(mask, value, lane % width + distance < width ? lane + distance : lane);
}

#define EMULATOR_REDUCTION(name, combined)                                                         \
  template <class T>                                                                               \
  T __reduce_##name##_sync(uint32_t mask, T x) {                                                   \
    T all[32];                                                                                     \
    const uint32_t lanes = emulator::Gather("redux." #name, mask, &x, sizeof(T), all);             \
    for (int lane = 0; lane < 32; ++lane) {                                                        \
      if (const T y = all[lane]; lanes >> lane & 1 && lane != emulator::LaneIndex()) x = combined; \
    }                                                                                              \
    return x;                                                                                      \
  }
EMULATOR_REDUCTION(add, x + y)
EMULATOR_REDUCTION(min, min(x, y))
EMULATOR_REDUCTION(max, max(x, y))
EMULATOR_REDUCTION(or, x | y)
#undef EMULATOR_REDUCTION
