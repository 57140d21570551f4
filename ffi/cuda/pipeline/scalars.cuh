// Element types for the kernels that use ordinary multiply-adds.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "ffi/layout/types.h"

namespace splitk {

template <class T>
using AccumulatorOf = std::conditional_t<sizeof(T) == 2, float, T>;

// Elements that move in as few instructions as possible.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T v[kCount];
};

// Calls `instantiate` with a value of the floating-point type.
template <class Instantiate>
const void* ForFloatType(DType type, Instantiate instantiate) {
  switch (type) {
    case DType::kF16:
      return reinterpret_cast<const void*>(instantiate(__half{}));
    case DType::kBF16:
      return reinterpret_cast<const void*>(instantiate(__nv_bfloat16{}));
    case DType::kF32:
      return reinterpret_cast<const void*>(instantiate(float{}));
    case DType::kF64:
      return reinterpret_cast<const void*>(instantiate(double{}));
    default:
      return nullptr;
  }
}

}  // namespace splitk
