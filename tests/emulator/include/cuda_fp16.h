// Stands in for CUDA's header of this name.
#pragma once

#include "halves.h"

using __half = emulator::Half<emulator::kF16>;
using __half2 = emulator::Pair<__half>;

inline __half __ushort_as_half(uint16_t bits) { return __half::OfBits(bits); }
inline uint16_t __half_as_ushort(__half x) { return x.bits; }
inline float __half2float(__half x) { return x; }
inline float2 __half22float2(__half2 pair) { return {pair.x, pair.y}; }
inline __half __float2half(float x) { return x; }
inline __half __float2half_rn(float x) { return x; }
inline __half2 __float2half2_rn(float x) { return {x, x}; }
inline __half2 __floats2half2_rn(float x, float y) { return {x, y}; }
inline __half2 __float22half2_rn(float2 pair) { return {pair.x, pair.y}; }
inline __half2 __half2half2(__half x) { return {x, x}; }
inline __half2 __halves2half2(__half x, __half y) { return {x, y}; }
