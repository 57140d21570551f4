// Element types, the pairs of them that have kernels, and conversions. The handlers, the planner, Python and the tests
// all read these tables.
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

// Our name, its size in bytes, NumPy's name, and XLA's.
// clang-format off
#define SPLITK_TYPES(X)                     \
  X(kF16,  2, "float16",       F16)         \
  X(kBF16, 2, "bfloat16",      BF16)        \
  X(kF32,  4, "float32",       F32)         \
  X(kF64,  8, "float64",       F64)         \
  X(kI8,   1, "int8",          S8)          \
  X(kI32,  4, "int32",         S32)         \
  X(kE4M3, 1, "float8_e4m3fn", F8E4M3FN)    \
  X(kE5M2, 1, "float8_e5m2",   F8E5M2)
// clang-format on

#define SPLITK_ENUMERATOR(type, bytes, numpy, xla) type,
#define SPLITK_NAME(type, bytes, numpy, xla) numpy,
#define SPLITK_SIZE_DIGIT(type, bytes, numpy, xla) | uint32_t{bytes} << 4 * static_cast<int>(DType::type)

enum class DType : uint8_t { SPLITK_TYPES(SPLITK_ENUMERATOR) };

constexpr const char* kTypeNames[] = {SPLITK_TYPES(SPLITK_NAME)};
constexpr int kTypeCount = sizeof(kTypeNames) / sizeof(kTypeNames[0]);

constexpr const char* NameOf(DType type) { return kTypeNames[static_cast<int>(type)]; }

// The sizes are the hexadecimal digits of one constant, which costs a kernel no load.
SPLITK_INLINE constexpr int SizeOf(DType type) {
  return (0 SPLITK_TYPES(SPLITK_SIZE_DIGIT)) >> 4 * static_cast<int>(type) & 15;
}

#undef SPLITK_ENUMERATOR
#undef SPLITK_NAME
#undef SPLITK_SIZE_DIGIT

// What a GPU's tensor cores compute in. kByte* widen an 8-bit operand to the other's type, and kFp8 widens both to f16.
// kTf32x3 stands in for kTf32 at highest precision. kSplitBF16 is wgmma's way to multiply bf16 rows by f32 columns.
enum class Math : uint8_t { kF16, kBF16, kTf32, kTf32x3, kF64, kByteF16, kByteBF16, kFp8, kInt8, kSplitBF16 };

constexpr const char* NameOf(Math math) {
  constexpr const char* kNames[] = {"f16",      "bf16",      "tf32", "tf32x3", "f64",
                                    "byte_f16", "byte_bf16", "fp8",  "int8",   "split_bf16"};
  return kNames[static_cast<int>(math)];
}

struct TypePair {
  DType a, b, accumulator;
  Math math;
};

// Each pair may come in either order.
// clang-format off
constexpr TypePair kTypePairs[] = {
    {DType::kF16,  DType::kF16,  DType::kF32, Math::kF16},
    {DType::kBF16, DType::kBF16, DType::kF32, Math::kBF16},
    {DType::kF32,  DType::kF32,  DType::kF32, Math::kTf32},
    {DType::kF64,  DType::kF64,  DType::kF64, Math::kF64},
    {DType::kI8,   DType::kI8,   DType::kI32, Math::kInt8},
    {DType::kBF16, DType::kF32,  DType::kF32, Math::kTf32},
    {DType::kI8,   DType::kF16,  DType::kF32, Math::kByteF16},
    {DType::kE4M3, DType::kF16,  DType::kF32, Math::kByteF16},
    {DType::kE5M2, DType::kF16,  DType::kF32, Math::kByteF16},
    {DType::kI8,   DType::kBF16, DType::kF32, Math::kByteBF16},
    {DType::kE4M3, DType::kBF16, DType::kF32, Math::kByteBF16},
    {DType::kE5M2, DType::kBF16, DType::kF32, Math::kByteBF16},
    {DType::kE4M3, DType::kE4M3, DType::kF32, Math::kFp8},
    {DType::kE4M3, DType::kE5M2, DType::kF32, Math::kFp8},
    {DType::kE5M2, DType::kE5M2, DType::kF32, Math::kFp8},
};
// clang-format on

// Null if no kernel multiplies the two.
constexpr const TypePair* FindTypePair(DType a, DType b) {
  for (const TypePair& pair : kTypePairs) {
    if ((pair.a == a && pair.b == b) || (pair.a == b && pair.b == a)) return &pair;
  }
  return nullptr;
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
