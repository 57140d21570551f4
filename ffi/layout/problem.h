// A checked description of one call: sizes, strides and options. It says nothing of how the work is done.
#pragma once

#include <cstdint>

#include "ffi/layout/arithmetic.h"
#include "ffi/layout/types.h"

namespace splitk {

constexpr int kMaxBatchAxes = 6;
constexpr int64_t kMaxExtent = 2'000'000'000;  // Of M, N, K and the whole batch, each.

// The values of these three are stored in exported programs.
enum class Activation : uint8_t { kNone = 0, kRelu = 1, kGelu = 2, kSilu = 3 };
enum class Reduction : uint8_t { kAuto = 0, kCluster = 1, kWorkspace = 2 };
enum class Swizzle : uint8_t { kAuto = 0, kIdentity = 1, kHorizontal = 2 };

enum class Kind : uint8_t { kGemm, kPartials, kReduce };

// A strided matrix. Strides count elements, and are 0 along an axis that is broadcast or has size 1.
struct Matrix {
  void* data = nullptr;
  int64_t row_stride = 0, col_stride = 0;
  DType dtype = DType::kF32;
  bool present = false;

  bool operator==(const Matrix&) const = default;
};

enum Role { kA, kB, kOut, kAlpha, kBeta, kC, kBias, kRoles };

// The batch axes, fastest first. An array that is shared along an axis has stride 0 there.
struct Batch {
  int rank = 0;
  Divisor size[kMaxBatchAxes];
  int64_t stride[kRoles][kMaxBatchAxes] = {};

  SPLITK_INLINE int64_t Offset(Role role, uint32_t entry) const {
    int64_t offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int axis = 0; axis < rank; ++axis) offset += size[axis].Pop(entry) * stride[role][axis];
    return offset;
  }

  bool operator==(const Batch&) const = default;
};

// out = activation(alpha * sum + beta * c + bias). Every matrix here is [m, n]; alpha and beta are the matrix where
// it is present, and the value otherwise.
struct Epilogue {
  Matrix out;
  bool plain = true;  // Nothing but the conversion to out's type.
  Activation activation = Activation::kNone;
  double alpha_value = 1, beta_value = 1;
  Matrix alpha, beta, c, bias;

  bool operator==(const Epilogue&) const = default;
};

struct Options {
  int slices = 0;  // 0 leaves it to the planner. For kPartials, the size of the result's slice axis.
  Reduction reduction = Reduction::kAuto;
  Swizzle swizzle = Swizzle::kAuto;
  bool batch_invariant = false;

  bool operator==(const Options&) const = default;
};

// For kGemm and kPartials, `a` is [m, k] and `b` is [n, k], and each has a stride of at most 1 along one of its two
// axes. For kReduce, `a` is one [m, n] slice of the partials, `k` counts them, and there is no `b`.
struct Problem {
  Kind kind = Kind::kGemm;
  int64_t m = 0, n = 0, k = 0;
  int64_t entries = 1;  // The product of the batch sizes.
  Matrix a, b;
  int64_t slice_stride = 0;  // In `out` for kPartials, in `a` for kReduce.
  bool highest = false;      // f32 operands keep their accuracy instead of being rounded to tf32.
  bool symmetric = false;    // `b` is `a`, with the same strides.
  Batch batch;
  Epilogue epilogue;
  Options options;

  bool empty() const { return m == 0 || n == 0 || entries == 0; }
  bool needs_plan() const { return kind != Kind::kReduce && !empty(); }

  // Of operand kA or kB, over all of its batch entries.
  int64_t elements(Role role) const {
    int64_t count = (role == kA ? m : n) * k;
    for (int axis = 0; axis < batch.rank; ++axis) count *= batch.stride[role][axis] != 0 ? batch.size[axis].value() : 1;
    return count;
  }

  DType accumulator() const {
    if (kind != Kind::kReduce) return FindTypePair(a.dtype, b.dtype)->accumulator;
    return SizeOf(a.dtype) == 2 ? DType::kF32 : a.dtype;
  }

  // One dense copy of the result, in the accumulator's type.
  int64_t sum_bytes() const { return entries * m * n * SizeOf(accumulator()); }

  bool operator==(const Problem&) const = default;
};

// The same call as out^T = b * a^T. No data moves.
inline Problem Swapped(Problem p) {
  const auto swap = [](auto& x, auto& y) {
    const auto first = x;
    x = y;
    y = first;
  };
  swap(p.m, p.n);
  swap(p.a, p.b);
  for (int axis = 0; axis < p.batch.rank; ++axis) swap(p.batch.stride[kA][axis], p.batch.stride[kB][axis]);
  Epilogue& e = p.epilogue;
  Matrix* const matrices[] = {&e.out, &e.alpha, &e.beta, &e.c, &e.bias};
  for (Matrix* matrix : matrices) swap(matrix->row_stride, matrix->col_stride);
  return p;
}

}  // namespace splitk
