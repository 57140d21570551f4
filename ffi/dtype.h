// Element types, and their conversions on the host and on the device.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define SPLITK_INLINE __host__ __device__ __forceinline__
#else
#define SPLITK_INLINE inline
#endif

namespace splitk {

enum class DType : uint8_t { kF16, kBF16, kF32, kF64, kI8, kI32, kE4M3, kE5M2 };

// One hexadecimal digit per type, the first type last.
SPLITK_INLINE constexpr int SizeOf(DType type) { return 0x11418422 >> 4 * static_cast<int>(type) & 15; }

// NumPy's name for the type.
constexpr const char* NameOf(DType type) {
  constexpr const char* kNames[] = {"float16", "bfloat16", "float32",       "float64",
                                    "int8",    "int32",    "float8_e4m3fn", "float8_e5m2"};
  return kNames[static_cast<int>(type)];
}

template <class To, class From>
SPLITK_INLINE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

SPLITK_INLINE float FromBF16(uint16_t bits) { return BitCast<float>(uint32_t{bits} << 16); }

SPLITK_INLINE float FromF16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  // Subnormals go through an integer, because XLA's threads flush subnormal floats to zero.
  const uint32_t magnitude = bits & 0x7fffu;
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00u ? 0x70000000u : 0x38000000u);
  const uint32_t subnormal = BitCast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24f);
  return BitCast<float>((magnitude < 0x400u ? subnormal : normal) | (bits & 0x8000u) << 16);
#endif
}

SPLITK_INLINE uint16_t ToBF16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  const uint32_t bits = BitCast<uint32_t>(value);
  return value != value ? 0x7fff : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
#endif
}

SPLITK_INLINE uint16_t ToF16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const uint32_t sign = BitCast<uint32_t>(value) >> 16 & 0x8000u;
  const uint32_t magnitude = BitCast<uint32_t>(value) & 0x7fffffffu;
  if (magnitude >= 0x47800000u) return magnitude > 0x7f800000u ? 0x7fff : sign | 0x7c00u;
  // Floats next to 0.5 are spaced like f16's subnormals, so the addition rounds them.
  if (magnitude < 0x38800000u) return sign | (BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) & 0x7ffu);
  return sign | (magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1)) >> 13;
#endif
}

}  // namespace splitk
