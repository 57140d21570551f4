// Warp-level tensor-core instructions, each d += a * b on a 16 x 8 fragment, and the conversions that feed them.
#pragma once

#include <cstdint>

#include "ffi/cuda/ptx/sync.cuh"

namespace splitk::ptx {

#define SPLITK_MMA_F32(shape, type)                                          \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

template <bool kBF16>
SPLITK_DEVICE void MmaHalf(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                           uint32_t b1) {
  if constexpr (kBF16) {
    SPLITK_MMA_F32("m16n8k16", "bf16");
  } else {
    SPLITK_MMA_F32("m16n8k16", "f16");
  }
}

SPLITK_DEVICE void MmaTf32(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                           uint32_t b1) {
  SPLITK_MMA_F32("m16n8k8", "tf32");
}

#undef SPLITK_MMA_F32

SPLITK_DEVICE void MmaInt8(int32_t (&d)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a0), "r"(a1), "r"(b));
}

// Four along K.
SPLITK_DEVICE void MmaDouble(double (&d)[4], double a0, double a1, double b) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a0), "d"(a1), "d"(b));
#else
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%4}, {%6}, {%0, %1};"
      "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%2, %3}, {%5}, {%6}, {%2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a0), "d"(a1), "d"(b));
#endif
}

// Left to itself the tensor core truncates, which doubles the error and biases it.
SPLITK_DEVICE float RoundToTf32(float value) {
  uint32_t rounded;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
#endif
  return __uint_as_float(rounded);
}

// In one fast instruction, which the conversion of a single value is not.
SPLITK_DEVICE float RoundToBF16(float value) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(pair) : "f"(value));
  return __uint_as_float(pair);
}

// Towards zero, with `first` in the low half. NaN stays NaN.
SPLITK_DEVICE uint32_t TruncateToBF16Pair(float first, float second) {
  uint32_t pair;
  asm("cvt.rz.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// x * y + z on pairs of 16-bit floats.
template <bool kBF16>
SPLITK_DEVICE uint32_t FmaPairs(uint32_t x, uint32_t y, uint32_t z) {
  uint32_t result;
  if constexpr (kBF16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(z));
  }
  return result;
}

// (x & mask) | bits in one instruction; the compiler spends two when both are constants.
SPLITK_DEVICE uint32_t MaskAndSet(uint32_t x, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(x), "r"(mask), "r"(bits));
  return result;
}

// Two e4m3 values to two f16 values.
SPLITK_DEVICE uint32_t E4M3ToF16(uint16_t pair) {
#if __CUDA_ARCH__ >= 890
  uint32_t result;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(pair));
  return result;
#else
  // Move the bits into place and correct the exponent's bias by 2^8. Only NaN, all ones, carries into bit 14.
  const uint32_t spread = __byte_perm(pair, 0, 0x1404);
  const uint32_t magnitude = (spread & 0x7f007f00u) >> 1;
  const uint32_t nan = (magnitude + 0x00800080u) & 0x40004000u;
  return FmaPairs<false>((spread & 0x80008000u) | magnitude | nan, 0x5c005c00u, 0x80008000u);
#endif
}

}  // namespace splitk::ptx
