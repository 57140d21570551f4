// Integer helpers for the host and the device.
#pragma once

#include <cstdint>

#include "ffi/dtype.h"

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
    const uint64_t inverse = value > 1 ? ~uint64_t{0} / value + 1 : 0;
    high_ = static_cast<uint32_t>(inverse >> 32);
    low_ = static_cast<uint32_t>(inverse);
  }

  SPLITK_INLINE uint32_t value() const { return value_; }

  SPLITK_INLINE uint32_t Divide(uint32_t n) const {
    return value_ == 1 ? n : static_cast<uint32_t>((uint64_t{n} * high_ + (uint64_t{n} * low_ >> 32)) >> 32);
  }

  // Takes the fastest digit off a mixed-radix index: returns the remainder and leaves the quotient.
  SPLITK_INLINE uint32_t Pop(uint32_t& index) const {
    const uint32_t quotient = Divide(index);
    const uint32_t remainder = index - quotient * value_;
    index = quotient;
    return remainder;
  }

 private:
  uint32_t value_ = 1, high_ = 0, low_ = 0;
};

}  // namespace splitk
