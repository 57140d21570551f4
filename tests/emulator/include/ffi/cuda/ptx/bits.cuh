// Stands in for ffi/cuda/ptx/bits.cuh. sync.cuh says how to add to it.
#pragma once

#include <cstdint>

#include "ffi/cuda/ptx/sync.cuh"

namespace splitk::ptx {

// lop3's table is its expression, evaluated on 0xf0, 0xcc and 0xaa.
inline uint32_t MaskAndFlip(uint32_t x, uint32_t mask, uint32_t bits) { return (x & mask) ^ bits; }
inline uint32_t Blend(uint32_t x, uint32_t mask, uint32_t y) { return (x & mask) | (y & ~mask); }

// mov puts the first element of a vector in the lowest bits.
inline uint32_t RepeatHalf(uint32_t x, bool high) { return (high ? x >> 16 : x & 0xffff) * 0x10001u; }

}  // namespace splitk::ptx
