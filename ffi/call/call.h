// A custom call as it arrives, from XLA or from a direct launch, before anything is checked.
// docs/custom-calls.md is the format's reference.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "ffi/layout/problem.h"

namespace splitk {

// What an array's axis means. Labels from kFirstBatchLabel up to kLabelGroup name batch axes.
enum Label : int64_t { kLabelM = 0, kLabelN = 1, kLabelK = 2, kLabelSlice = 3, kFirstBatchLabel = 4, kLabelGroup = 10 };

// A dense row-major array with one label per axis.
struct Array {
  void* data = nullptr;  // Null when the call is only planned.
  DType dtype = DType::kF32;
  std::vector<int64_t> shape, axes;
};

// What version 2 can add to `a` or `b`. OperandLoad and Scaling, in problem.h, have the meaning.
struct LoadArrays {
  std::optional<DType> type;  // By default, that of the first block.
  std::vector<Array> blocks;  // After the first, which is the operand's own array.
  std::optional<Array> shift, weights, scales, zeros;
  std::optional<std::vector<int64_t>> block;  // Along the rows, and along K.
};

// Ragged, in problem.h, has the meaning.
struct GroupArrays {
  std::optional<int64_t> label;  // Of the axis that is cut.
  std::optional<Array> sizes, offset;
};

struct Call {
  Kind kind = Kind::kGemm;
  std::optional<Array> arrays[kRoles];
  double alpha = 1, beta = 1;
  int64_t activation = 0, slices = 0, reduction = 0, swizzle = 0;
  bool highest = false, symmetric = false, batch_invariant = false;
  LoadArrays loads[2] = {};  // Of kA and kB.
  GroupArrays groups = {};
  std::vector<Call> later = {};  // The other products of a stack (stack.h).
  bool gated = false;

  // Whether `test(array)` holds for any operand or for `out`, of this product or a later one.
  template <class Test>
  bool AnyArray(Test test) const {
    const auto holds = [&](const std::optional<Array>& array) { return array && test(*array); };
    const auto in_load = [&](const LoadArrays& load) {
      return holds(load.shift) || holds(load.weights) || holds(load.scales) || holds(load.zeros) ||
             std::ranges::any_of(load.blocks, test);
    };
    return std::ranges::any_of(arrays, holds) || std::ranges::any_of(loads, in_load) || holds(groups.sizes) ||
           holds(groups.offset) || std::ranges::any_of(later, [&](const Call& call) { return call.AnyArray(test); });
  }
};

// Checks the call's own product, and derives the strides from the shapes, so that a problem never reaches outside its
// arrays. Throws std::invalid_argument, naming the array or attribute and its value.
Problem Describe(const Call& call);

}  // namespace splitk
