// Element types, the pairs of them that have kernels, and conversions. The handlers, the planner, Python and the tests
// all read these tables.
#pragma once

#include <bit>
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

// Our name, its width in bits, NumPy's name, and XLA's. Types of the second list only hold a scaled operand's codes,
// scales and zeros.
// clang-format off
#define SPLITK_PLAIN_TYPES(X)                \
  X(kF16,  16, "float16",        F16)        \
  X(kBF16, 16, "bfloat16",       BF16)       \
  X(kF32,  32, "float32",        F32)        \
  X(kF64,  64, "float64",        F64)        \
  X(kI8,    8, "int8",           S8)         \
  X(kI32,  32, "int32",          S32)        \
  X(kE4M3,  8, "float8_e4m3fn",  F8E4M3FN)   \
  X(kE5M2,  8, "float8_e5m2",    F8E5M2)
#define SPLITK_CODE_TYPES(X)                 \
  X(kU8,    8, "uint8",          U8)         \
  X(kI4,    4, "int4",           S4)         \
  X(kU4,    4, "uint4",          U4)         \
  X(kE2M1,  4, "float4_e2m1fn",  F4E2M1FN)   \
  X(kE8M0,  8, "float8_e8m0fnu", F8E8M0FNU)
// clang-format on
#define SPLITK_TYPES(X) SPLITK_PLAIN_TYPES(X) SPLITK_CODE_TYPES(X)

#define SPLITK_ENUMERATOR(type, bits, numpy, xla) type,
#define SPLITK_NAME(type, bits, numpy, xla) numpy,
#define SPLITK_SIZE_DIGIT(type, bits, numpy, xla) | uint32_t{bits / 8} << 4 * static_cast<int>(DType::type)
#define SPLITK_WIDTH_DIGIT(type, bits, numpy, xla) \
  | uint64_t{std::countr_zero(bits##u)} << 4 * static_cast<int>(DType::type)

enum class DType : uint8_t { SPLITK_TYPES(SPLITK_ENUMERATOR) };

constexpr const char* kTypeNames[] = {SPLITK_TYPES(SPLITK_NAME)};
constexpr int kTypeCount = sizeof(kTypeNames) / sizeof(kTypeNames[0]);

constexpr const char* NameOf(DType type) { return kTypeNames[static_cast<int>(type)]; }

SPLITK_INLINE constexpr bool IsPlain(DType type) { return type < DType::kU8; }

// The widths, like the sizes, are the hexadecimal digits of one constant, which costs a kernel no load.
SPLITK_INLINE constexpr int BitsOf(DType type) {
  constexpr uint64_t kDigits = 0 SPLITK_TYPES(SPLITK_WIDTH_DIGIT);
  return 1 << (kDigits >> 4 * static_cast<int>(type) & 15);
}

// In bytes, of a plain type only.
SPLITK_INLINE constexpr int SizeOf(DType type) {
  return (0 SPLITK_PLAIN_TYPES(SPLITK_SIZE_DIGIT)) >> 4 * static_cast<int>(type) & 15;
}

#undef SPLITK_ENUMERATOR
#undef SPLITK_NAME
#undef SPLITK_SIZE_DIGIT
#undef SPLITK_WIDTH_DIGIT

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
