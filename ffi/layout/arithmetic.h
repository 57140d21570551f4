// Integer helpers for the host and the device.
#pragma once

#include <cstdint>

#include "ffi/layout/types.h"

namespace splitk {

template <class T, class U>
SPLITK_INLINE constexpr T CeilDiv(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
SPLITK_INLINE constexpr T RoundUp(T value, U multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// Divides any 32-bit number by a fixed one with a multiplication. A division instruction would add about 100 cycles
// to a kernel's prologue each time.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(uint32_t value) : value_(value) {
    while (uint64_t{1} << shift_ < value) ++shift_;
    // The multiplier has 33 bits, and its top one is left implicit.
    if (value > 0) multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value + 1);
  }

  SPLITK_INLINE uint32_t value() const { return value_; }

  SPLITK_INLINE uint32_t Divide(uint32_t n) const {
    return static_cast<uint32_t>(((uint64_t{n} * multiplier_ >> 32) + n) >> shift_);
  }

  // Takes the fastest digit off a mixed-radix index: returns the remainder and leaves the quotient.
  SPLITK_INLINE uint32_t Pop(uint32_t& index) const {
    const uint32_t quotient = Divide(index);
    const uint32_t remainder = index - quotient * value_;
    index = quotient;
    return remainder;
  }

  bool operator==(const Divisor&) const = default;

 private:
  uint32_t value_ = 1, multiplier_ = 1, shift_ = 0;
};

}  // namespace splitk
