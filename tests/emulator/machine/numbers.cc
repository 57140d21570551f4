// Narrow floating-point formats, each result rounded once.
#include <algorithm>
#include <bit>
#include <cmath>

#include "tests/emulator/machine/machine.h"

namespace emulator {
namespace {

int BiasOf(Format format) { return (1 << (format.exponent_bits - 1)) - 1; }
double PowerOfTwo(int exponent) { return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52); }

float DecodeFinite(Format format, uint32_t bits) {
  const int m = format.mantissa_bits, exponent = bits >> m & ((1 << format.exponent_bits) - 1);
  const uint32_t significand = (bits & ((1u << m) - 1)) | uint32_t{exponent > 0} << m;
  const double magnitude = significand * PowerOfTwo(std::max(exponent, 1) - BiasOf(format) - m);
  return bits >> (m + format.exponent_bits) & 1 ? -magnitude : magnitude;
}

}  // namespace

float Decode(Format format, uint32_t bits) {
  const uint32_t sign = 1u << (format.exponent_bits + format.mantissa_bits);
  const uint32_t magnitude = bits & (sign - 1), infinity = sign - (1u << format.mantissa_bits);
  if (magnitude < infinity) return DecodeFinite(format, bits);
  return magnitude > infinity ? NAN : bits & sign ? -INFINITY : INFINITY;
}

float DecodeE4M3(uint8_t bits) { return (bits & 0x7f) == 0x7f ? NAN : DecodeFinite({4, 3}, bits); }

uint32_t Encode(Format format, double value, Rounding rounding) {
  const int m = format.mantissa_bits, bias = BiasOf(format);
  const uint32_t sign_bit = 1u << (format.exponent_bits + m), infinity = sign_bit - (1u << m);
  if (std::isnan(value)) return sign_bit - 1;
  const uint32_t sign = std::signbit(value) ? sign_bit : 0;
  if (std::isinf(value)) return sign | infinity;
  const int exponent = std::max(static_cast<int>(std::bit_cast<uint64_t>(value) >> 52 & 0x7ff) - 1023, 1 - bias);
  if (exponent > bias) return sign | (infinity - (rounding == Rounding::kTowardZero));
  const double scaled = std::abs(value) * PowerOfTwo(m - exponent);
  const uint32_t whole = scaled;
  const double rest = scaled - whole;
  const bool up = rounding != Rounding::kTowardZero &&
                  (rest > 0.5 || (rest == 0.5 && (rounding == Rounding::kNearestAway || whole % 2 == 1)));
  // The leading one, and a carry out of the mantissa, add to the exponent.
  return sign | (((exponent + bias - 1) << m) + whole + up);
}

uint32_t Fma(Format format, uint32_t x, uint32_t y, uint32_t z) {
  // The product is exact. An inexact sum is rounded to odd, so that the second rounding sees on which side it lay.
  const double product = double{Decode(format, x)} * Decode(format, y), addend = Decode(format, z);
  double sum = product + addend;
  const double part = sum - product, error = (product - (sum - part)) + (addend - part);
  if (std::isfinite(sum) && error != 0 && std::bit_cast<uint64_t>(sum) % 2 == 0) {
    sum = std::nextafter(sum, error * INFINITY);
  }
  return Encode(format, sum);
}

}  // namespace emulator
