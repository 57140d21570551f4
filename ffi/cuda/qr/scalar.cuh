// Real and complex arithmetic under the same names.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ffi/cuda/ptx/approximate.cuh"

namespace splitk::qr {

template <class R>
struct alignas(2 * sizeof(R)) Complex {
  R re, im;
};

template <class R>
concept Real = std::is_floating_point_v<R>;

// clang-format off
template <Real R> SPLITK_DEVICE R Re(R x) { return x; }
template <Real R> SPLITK_DEVICE R Im(R) { return 0; }
template <Real R> SPLITK_DEVICE R Conj(R x) { return x; }
template <Real R> SPLITK_DEVICE R Abs2(R x) { return x * x; }
template <Real R> SPLITK_DEVICE R Fma(R x, R y, R z) { return fma(x, y, z); }

template <class R> SPLITK_DEVICE R Re(Complex<R> x) { return x.re; }
template <class R> SPLITK_DEVICE R Im(Complex<R> x) { return x.im; }
template <class R> SPLITK_DEVICE Complex<R> Conj(Complex<R> x) { return {x.re, -x.im}; }
template <class R> SPLITK_DEVICE R Abs2(Complex<R> x) { return fma(x.re, x.re, x.im * x.im); }
template <class R> SPLITK_DEVICE Complex<R> operator-(Complex<R> x) { return {-x.re, -x.im}; }
template <class R> SPLITK_DEVICE Complex<R> operator+(Complex<R> x, Complex<R> y) { return {x.re + y.re, x.im + y.im}; }
template <class R> SPLITK_DEVICE Complex<R> operator*(Complex<R> x, R y) { return {x.re * y, x.im * y}; }
// clang-format on

template <class R>
SPLITK_DEVICE Complex<R> operator*(Complex<R> x, Complex<R> y) {
  return {fma(x.re, y.re, -x.im * y.im), fma(x.re, y.im, x.im * y.re)};
}

template <class R>
SPLITK_DEVICE Complex<R> Fma(Complex<R> x, Complex<R> y, Complex<R> z) {
  return {fma(x.re, y.re, fma(-x.im, y.im, z.re)), fma(x.re, y.im, fma(x.im, y.re, z.im))};
}

template <class T>
using RealOf = decltype(Re(T{}));

template <class To, class From>
SPLITK_DEVICE To Cast(From x) {
  if constexpr (Real<To>) {
    return static_cast<To>(x);
  } else {
    return {static_cast<RealOf<To>>(Re(x)), static_cast<RealOf<To>>(Im(x))};
  }
}

// The value that another lane has, among the `width` lanes that this one belongs to.
template <class T>
SPLITK_DEVICE T Shuffle(T x, int lane, int width) {
  if constexpr (std::is_arithmetic_v<T>) {
    return __shfl_sync(~0u, x, lane, width);
  } else {
    return {Shuffle(x.re, lane, width), Shuffle(x.im, lane, width)};
  }
}

// The value of the lane whose index differs in the bit `distance`.
template <class T>
SPLITK_DEVICE T Swap(T x, int distance) {
  if constexpr (std::is_arithmetic_v<T>) {
    return __shfl_xor_sync(~0u, x, distance);
  } else {
    return {Swap(x.re, distance), Swap(x.im, distance)};
  }
}

// These two are good to one rounding, for numbers well inside the normal range. One step of third order refines the
// hardware's estimate. The library's functions take over twice as long, and every column waits for them.
template <Real R>
SPLITK_DEVICE R Sqrt(R x) {
  const R inverse = ptx::RoughReciprocalSqrt(x), root = x * inverse, error = fma(-root, inverse, R{1});
  return fma(root * error, fma(error, R{0.375}, R{0.5}), root);
}

template <Real R>
SPLITK_DEVICE R Reciprocal(R x) {
  const R inverse = ptx::RoughReciprocal(x), error = fma(-x, inverse, R{1});
  return fma(inverse, fma(error, error, error), inverse);
}

// An integer that grows with the exponent of the larger part, and is largest for infinities and NaNs.
SPLITK_DEVICE int Magnitude(float x) { return __float_as_int(x) & 0x7fffffff; }
SPLITK_DEVICE int Magnitude(double x) { return __double2hiint(x) & 0x7fffffff; }
template <class R>
SPLITK_DEVICE int Magnitude(Complex<R> x) {
  return max(Magnitude(x.re), Magnitude(x.im));
}

template <Real R>
constexpr int kBias = sizeof(R) == 4 ? 127 : 1023;

template <Real R>
SPLITK_DEVICE int ExponentOf(int magnitude) {
  return (magnitude >> (sizeof(R) == 4 ? 23 : 20)) - kBias<R>;
}

// The power of two that takes a number of this magnitude to 2^target, or as near as a normal number can.
template <Real R>
SPLITK_DEVICE int ShiftTo(int target, int magnitude) {
  return min(target - ExponentOf<R>(magnitude), kBias<R> - 1);
}

template <Real R>
SPLITK_DEVICE R PowerOfTwo(int exponent) {
  if constexpr (sizeof(R) == 4) {
    return __int_as_float((exponent + kBias<R>) << 23);
  } else {
    return __hiloint2double((exponent + kBias<R>) << 20, 0);
  }
}

}  // namespace splitk::qr
