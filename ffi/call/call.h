// A custom call as it arrives, from XLA or from a direct launch, before anything is checked.
// docs/custom-calls.md is the format's reference.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ffi/layout/problem.h"

namespace splitk {

// What an array's axis means. Labels from kFirstBatchLabel up name batch axes.
enum Label : int64_t { kLabelM = 0, kLabelN = 1, kLabelK = 2, kLabelSlice = 3, kFirstBatchLabel = 4 };

// A dense row-major array with one label per axis.
struct Array {
  void* data = nullptr;  // Null when the call is only planned.
  DType dtype = DType::kF32;
  std::vector<int64_t> shape, axes;
};

struct Call {
  Kind kind = Kind::kGemm;
  std::optional<Array> arrays[kRoles];
  double alpha = 1, beta = 1;
  int64_t activation = 0, slices = 0, reduction = 0, swizzle = 0;
  bool highest = false, symmetric = false, batch_invariant = false;
};

// Checks everything, and derives the strides from the shapes, so that a problem never reaches outside its arrays.
// Throws std::invalid_argument, naming the array or attribute and its value.
Problem Describe(const Call& call);

}  // namespace splitk
