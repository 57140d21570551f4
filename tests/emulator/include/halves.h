// The 16-bit floats and their pairs, for cuda_fp16.h and cuda_bf16.h.
#pragma once

#include <cstdint>

#include "tests/emulator/machine/machine.h"

namespace emulator {

template <Format kFormat>
struct Half {
  uint16_t bits;

  Half() = default;
  Half(double value) : bits(Encode(kFormat, value)) {}
  operator float() const { return Decode(kFormat, bits); }

  static Half OfBits(uint16_t bits) { return __builtin_bit_cast(Half, bits); }

  friend Half __hneg(Half x) { return OfBits(x.bits ^ 0x8000); }
  friend Half __hfma(Half x, Half y, Half z) { return OfBits(Fma(kFormat, x.bits, y.bits, z.bits)); }
  friend Half __hmul(Half x, Half y) { return __hfma(x, y, -0.0); }
  friend Half __hadd(Half x, Half y) { return __hfma(x, 1, y); }
  friend Half __hsub(Half x, Half y) { return __hfma(y, -1, x); }
  friend Half operator*(Half x, Half y) { return __hmul(x, y); }
  friend Half operator+(Half x, Half y) { return __hadd(x, y); }
  friend Half operator-(Half x, Half y) { return __hsub(x, y); }
};

template <class T>
struct alignas(4) Pair {
  T x, y;

  friend Pair __hneg2(Pair a) { return {__hneg(a.x), __hneg(a.y)}; }
  friend Pair __hfma2(Pair a, Pair b, Pair c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
  friend Pair __hmul2(Pair a, Pair b) { return {a.x * b.x, a.y * b.y}; }
  friend Pair __hadd2(Pair a, Pair b) { return {a.x + b.x, a.y + b.y}; }
  friend Pair __hsub2(Pair a, Pair b) { return {a.x - b.x, a.y - b.y}; }
  friend Pair __hmul2_rn(Pair a, Pair b) { return __hmul2(a, b); }
  friend Pair __hadd2_rn(Pair a, Pair b) { return __hadd2(a, b); }
  friend Pair __hsub2_rn(Pair a, Pair b) { return __hsub2(a, b); }
  friend float __low2float(Pair a) { return a.x; }
  friend float __high2float(Pair a) { return a.y; }
};

}  // namespace emulator
