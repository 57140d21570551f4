// From narrow types to the wider ones that tensor cores multiply. All of it is exact.
#pragma once

#include <cstdint>

#include "ffi/cuda/ptx/mma.cuh"
#include "ffi/layout/types.h"

namespace splitk {

SPLITK_DEVICE float FromBF16Pair(uint32_t pair, int half) {
  return __uint_as_float(half ? pair & 0xffff0000u : pair << 16);
}

// Two of a word's bytes as 16-bit floats, which hold every one of them exactly. They are bytes 2 * pair and the next
// or, with kApart, `pair` and the second after it.
template <bool kBF16, bool kApart, DType kDType>
SPLITK_DEVICE uint32_t Widen(uint32_t x, int pair) {
  // The two bytes, each under byte 4 of the permutation.
  const uint32_t spread = kApart ? 0x4240 + pair * 0x101 : 0x4140 + pair * 0x202;
  if constexpr (kDType == DType::kI8 && kBF16) {
    // Bits ORed into the mantissa of a power of two add to it. bf16 has room for seven, so this is
    // (128 + low bits) - (128 or, for a negative number, 256).
    const uint32_t bytes = kApart && pair == 0 ? x : __byte_perm(x, 0, spread);
    return ptx::FmaPairs<true>(ptx::MaskAndSet(bytes, 0x00800080u, 0x43004300u), 0xbf80bf80u,
                               ptx::MaskAndSet(bytes, 0x007f007fu, 0x43004300u));
  } else if constexpr (kDType == DType::kI8) {
    // (1024 + x + 128) - 1152.
    return ptx::FmaPairs<false>(__byte_perm(x ^ 0x80808080u, 0x64, spread), 0x3c003c00u, 0xe480e480u);
  } else {
    const uint32_t halves = kDType == DType::kE4M3
                                ? ptx::E4M3ToF16((kApart ? __byte_perm(x, 0, 0x3120) : x) >> 16 * pair)
                                : __byte_perm(x, 0, (spread << 4 | 4) & 0xffff);
    if constexpr (!kBF16) return halves;
    const float2 wide = __half22float2(BitCast<__half2>(halves));
    return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
  }
}

}  // namespace splitk
