// Operations on bits that take one instruction or none. The compiler would rearrange the same expressions, and spend
// more.
#pragma once

#include <cstdint>

#include "ffi/cuda/ptx/sync.cuh"

namespace splitk::ptx {

// (x & mask) ^ bits.
SPLITK_DEVICE uint32_t MaskAndFlip(uint32_t x, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, (0xf0 & 0xcc) ^ 0xaa;" : "=r"(result) : "r"(x), "r"(mask), "r"(bits));
  return result;
}

// (x & mask) | (y & ~mask).
SPLITK_DEVICE uint32_t Blend(uint32_t x, uint32_t mask, uint32_t y) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, (0xf0 & 0xcc) | (0xaa & 0x33);" : "=r"(result) : "r"(x), "r"(mask), "r"(y));
  return result;
}

// The low or the high half, in both. An instruction on pairs of 16-bit floats can do that to an operand for nothing.
SPLITK_DEVICE uint32_t RepeatHalf(uint32_t x, bool high) {
  uint32_t result;
  if (high) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(result) : "r"(x));
  } else {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(result) : "r"(x));
  }
  return result;
}

}  // namespace splitk::ptx
