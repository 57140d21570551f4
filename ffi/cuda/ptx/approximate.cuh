// The special function unit's estimates, good to about 20 bits for normal numbers. They flush subnormal ones to zero.
#pragma once

#include "ffi/cuda/ptx/sync.cuh"

namespace splitk::ptx {

SPLITK_DEVICE float RoughReciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

SPLITK_DEVICE double RoughReciprocal(double x) {
  asm("rcp.approx.ftz.f64 %0, %0;" : "+d"(x));
  return x;
}

SPLITK_DEVICE float RoughReciprocalSqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

SPLITK_DEVICE double RoughReciprocalSqrt(double x) {
  asm("rsqrt.approx.ftz.f64 %0, %0;" : "+d"(x));
  return x;
}

}  // namespace splitk::ptx
