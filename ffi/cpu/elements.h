// Reads one element of any type.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ffi/layout/epilogue.h"

namespace splitk::cpu {

inline float FromE4M3(uint8_t bits) {
  // Moved into an f16, whose exponent's bias is larger by 8, every value but NaN is 256 times too small.
  const uint16_t magnitude = bits & 0x7f;
  return 256 * FromF16((bits & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7));
}

inline float FromE8M0(uint8_t bits) {
  return BitCast<float>(uint32_t{bits} << 23 | (bits == 0 || bits == 255 ? 0x400000u : 0));
}

template <DType kType>
inline float FromNibble(int bits) {
  if constexpr (kType == DType::kU4) return bits;
  if constexpr (kType == DType::kI4) return (bits ^ 8) - 8;
  const uint32_t magnitude = bits & 7, sign = static_cast<uint32_t>(bits & 8) << 28;
  return BitCast<float>(sign | (magnitude < 2 ? magnitude * 0x3f000000u : (magnitude + 252) << 22));
}

template <DType kType, class Real>
inline Real Element(const void* data, int64_t index) {
  const uint8_t* const bytes = static_cast<const uint8_t*>(data);
  if constexpr (kType != DType::kF64 && kType != DType::kI32 && std::is_same_v<Real, double>) {
    return Element<kType, float>(data, index);
  }
  if constexpr (BitsOf(kType) == 4) return FromNibble<kType>(bytes[index / 2] >> index % 2 * 4 & 15);
  if constexpr (kType == DType::kI8) return static_cast<const int8_t*>(data)[index];
  if constexpr (kType == DType::kU8) return bytes[index];
  if constexpr (kType == DType::kI32) return static_cast<const int32_t*>(data)[index];
  if constexpr (kType == DType::kE4M3) return FromE4M3(bytes[index]);
  if constexpr (kType == DType::kE5M2) return FromF16(bytes[index] << 8);
  if constexpr (kType == DType::kE8M0) return FromE8M0(bytes[index]);
  if constexpr (kType == DType::kF64) return static_cast<const double*>(data)[index];
  return LoadAs<Real>(data, kType, index);
}

}  // namespace splitk::cpu
