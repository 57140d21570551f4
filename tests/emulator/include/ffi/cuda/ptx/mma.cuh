// Stands in for ffi/cuda/ptx/mma.cuh. sync.cuh says how to add to it.
#pragma once

#include <cstdint>

#include "ffi/cuda/ptx/sync.cuh"

namespace splitk::ptx {

template <bool kBF16>
void MmaHalf(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
  constexpr emulator::Input kType = kBF16 ? emulator::Input::kBF16 : emulator::Input::kF16;
  const uint32_t a[] = {a0, a1, a2, a3}, b[] = {b0, b1};
  emulator::Mma(kType, kType, 16, d, a, b);
}

inline void MmaTf32(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
  const uint32_t a[] = {a0, a1, a2, a3}, b[] = {b0, b1};
  emulator::Mma(emulator::Input::kTf32, emulator::Input::kTf32, 8, d, a, b);
}

inline void MmaInt8(int32_t (&d)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  const uint32_t a[] = {a0, a1};
  emulator::Mma(emulator::Input::kI8, emulator::Input::kI8, 16, d, a, &b);
}

inline void MmaDouble(double (&d)[4], double a0, double a1, double b) {
  const double a[] = {a0, a1};
  emulator::Mma(emulator::Input::kF64, emulator::Input::kF64, 4, d, a, &b);
}

inline float RoundToTf32(float value) {
  constexpr auto kRounding = SPLITK_HOPPER ? emulator::Rounding::kNearestEven : emulator::Rounding::kNearestAway;
  return __uint_as_float(emulator::Encode(emulator::kTf32, value, kRounding) << 13);
}

inline float RoundToBF16(float value) { return __uint_as_float(emulator::Encode(emulator::kBF16, value) << 16); }

inline uint32_t TruncateToBF16Pair(float first, float second) {
  const auto truncate = [](float x) { return emulator::Encode(emulator::kBF16, x, emulator::Rounding::kTowardZero); };
  return truncate(first) | truncate(second) << 16;
}

template <bool kBF16>
uint32_t FmaPairs(uint32_t x, uint32_t y, uint32_t z) {
  constexpr emulator::Format kFormat = kBF16 ? emulator::kBF16 : emulator::kF16;
  return emulator::Fma(kFormat, x, y, z) | emulator::Fma(kFormat, x >> 16, y >> 16, z >> 16) << 16;
}

inline uint32_t MaskAndSet(uint32_t x, uint32_t mask, uint32_t bits) { return (x & mask) | bits; }

inline uint32_t E4M3ToF16(uint16_t pair) {
  const auto widen = [](uint8_t x) { return emulator::Encode(emulator::kF16, emulator::DecodeE4M3(x)); };
  return widen(pair) | widen(pair >> 8) << 16;
}

}  // namespace splitk::ptx
