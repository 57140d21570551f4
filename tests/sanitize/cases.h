// Seeded random calls, the heap buffers behind them, and their results worked out from the labels alone.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <random>
#include <vector>

#include "ffi/call/call.h"
#include "ffi/layout/epilogue.h"

namespace splitk::test {

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}
  int64_t Between(int64_t least, int64_t most) { return least + engine_() % (most - least + 1); }
  bool OneIn(int n) { return Between(1, n) == 1; }

  template <class T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Between(0, choices.size() - 1)];
  }

  template <class T>
  void Shuffle(std::vector<T>& values) {
    std::shuffle(values.begin(), values.end(), engine_);
  }

 private:
  std::mt19937_64 engine_;
};

// A size or an index for each label.
using PerLabel = std::array<int64_t, kFirstBatchLabel + kMaxBatchAxes>;

inline int64_t ElementsOf(const Array& array) {
  int64_t elements = 1;
  for (int64_t size : array.shape) elements *= size;
  return elements;
}

inline double Read(const Array& array, int64_t i) {
  if (array.dtype == DType::kF64) return static_cast<const double*>(array.data)[i];
  if (array.dtype == DType::kI32) return static_cast<const int32_t*>(array.data)[i];
  if (SizeOf(array.dtype) > 1) return LoadAs<float>(array.data, array.dtype, i);
  const int8_t bits = static_cast<const int8_t*>(array.data)[i];
  if (array.dtype == DType::kI8) return bits;
  const int width = array.dtype == DType::kE4M3 ? 3 : 2, bias = array.dtype == DType::kE4M3 ? 7 : 15;
  const int exponent = (bits & 0x7f) >> width, fraction = bits & ((1 << width) - 1);
  const double magnitude = std::ldexp(fraction + (exponent ? 1 << width : 0), std::max(exponent, 1) - bias - width);
  return bits < 0 ? -magnitude : magnitude;
}

inline void Fill(const Array& array, Random& random) {
  for (int64_t i = 0, elements = ElementsOf(array); i < elements; ++i) {
    const int64_t integer = random.Between(-1'000'000, 1'000'000);
    if (array.dtype == DType::kF64) {
      StoreAs(array.data, array.dtype, i, integer * 1e-6);
    } else if (array.dtype == DType::kI32) {
      StoreAs(array.data, array.dtype, i, static_cast<int32_t>(integer));
    } else if (SizeOf(array.dtype) > 1) {
      StoreAs(array.data, array.dtype, i, integer * 1e-6f);
    } else {
      // Without its top exponent bit, an fp8 is under 2.
      static_cast<uint8_t*>(array.data)[i] = integer & (array.dtype == DType::kI8 ? 0xff : 0xbf);
    }
  }
}

// Gives each array of a call random values, in an allocation of exactly its size.
class Buffers {
 public:
  Buffers(Call& call, Random& random) {
    for (std::optional<Array>& array : call.arrays) {
      if (!array) continue;
      array->data = owned_.emplace_back(new char[ElementsOf(*array) * SizeOf(array->dtype)]).get();
      Fill(*array, random);
    }
  }

 private:
  std::vector<std::unique_ptr<char[]>> owned_;
};

inline std::pair<DType, DType> DrawOperandTypes(Random& random) {
  const DType half = random.Pick({DType::kF16, DType::kBF16});
  const auto fp8 = [&] { return random.Pick({DType::kE4M3, DType::kE5M2}); };
  const auto [x, y] = random.Pick<std::pair<DType, DType>>({{half, half},
                                                            {DType::kF32, DType::kF32},
                                                            {DType::kF32, DType::kF32},
                                                            {DType::kF64, DType::kF64},
                                                            {DType::kBF16, DType::kF32},
                                                            {half, DType::kI8},
                                                            {half, fp8()},
                                                            {fp8(), fp8()},
                                                            {DType::kI8, DType::kI8}});
  return random.OneIn(2) ? std::pair(x, y) : std::pair(y, x);
}

// Sizes around the edges of vectors, tiles, chains and runs, with few enough products to check one by one.
inline PerLabel DrawSizes(Random& random) {
  for (;;) {
    PerLabel sizes;
    for (int64_t& size : sizes) size = random.OneIn(200) ? 0 : random.Between(1, 3);
    for (Label label : {kLabelM, kLabelN}) sizes[label] *= random.Between(1, random.Pick({1, 4, 12, 110}));
    sizes[kLabelK] *= random.Between(1, random.Pick({1, 30, 300, 4000}));
    sizes[kLabelSlice] = random.Between(1, 9);
    const int64_t side = std::max(sizes[kLabelM], sizes[kLabelN]);
    if (side * side * (sizes[kLabelK] + 16) < 600'000) return sizes;
  }
}

// A call that breaks no rule, with no data yet.
inline Call DrawCall(Random& random) {
  Call call;
  call.kind = random.Pick({Kind::kGemm, Kind::kGemm, Kind::kGemm, Kind::kPartials, Kind::kReduce});
  call.symmetric = call.kind != Kind::kReduce && random.OneIn(4);
  call.batch_invariant = random.OneIn(3);
  call.swizzle = random.Between(0, 2);
  if (call.kind == Kind::kGemm) {
    call.slices = random.OneIn(3) ? random.Between(1, 9) : 0;
    call.reduction = random.OneIn(4) ? static_cast<int>(Reduction::kWorkspace) : 0;
  }
  PerLabel sizes = DrawSizes(random);
  if (call.symmetric) sizes[kLabelN] = sizes[kLabelM];

  using Axes = std::vector<int64_t>;
  const auto shuffled = [&](Axes axes, const Axes& more) {
    axes.insert(axes.end(), more.begin(), more.end());
    random.Shuffle(axes);
    return axes;
  };
  const auto some = [&](const Axes& axes) {
    Axes kept;
    std::copy_if(axes.begin(), axes.end(), std::back_inserter(kept), [&](int64_t) { return !random.OneIn(3); });
    return kept;
  };
  const auto add = [&](Role role, DType dtype, const Axes& axes) {
    Array& array = call.arrays[role].emplace(Array{nullptr, dtype, {}, axes});
    for (int64_t label : axes) array.shape.push_back(sizes[label]);
  };
  Axes batch = shuffled({4, 5, 6, 7, 8, 9}, {});
  batch.resize(random.Pick({0, 0, 0, 1, 1, 2, 3}));
  const auto operand_axes = [&](Label rows) {
    for (;;) {
      const Axes axes = shuffled({rows, kLabelK}, some(batch));
      if (axes.back() < kFirstBatchLabel || sizes[rows] == 1 || sizes[kLabelK] == 1) return axes;
    }
  };

  auto [a, b] = DrawOperandTypes(random);
  if (call.kind == Kind::kReduce) {
    if (SizeOf(a) == 1) a = DType::kI32;
    add(kA, a, shuffled({kLabelSlice, kLabelM, kLabelN}, some(batch)));
  } else {
    Axes axes = operand_axes(kLabelM);
    add(kA, a, axes);
    std::replace(axes.begin(), axes.end(), kLabelM, kLabelN);
    if (call.symmetric) b = a;
    add(kB, b, call.symmetric ? axes : operand_axes(kLabelN));
  }

  const bool integer = a == DType::kI32 || (a == DType::kI8 && b == a);
  const DType accumulator = integer ? DType::kI32 : a == DType::kF64 ? a : DType::kF32;
  const auto real = [&, wide = a == DType::kF64] {
    return wide ? DType::kF64 : random.Pick({DType::kF16, DType::kBF16, DType::kF32, DType::kF32});
  };
  const Axes out = shuffled({kLabelM, kLabelN}, batch);
  if (call.kind == Kind::kPartials) {
    add(kOut, accumulator, shuffled(out, {kLabelSlice}));
  } else if (random.OneIn(2)) {
    add(kOut, random.OneIn(2) ? accumulator : real(), out);
  } else {
    add(kOut, real(), out);
    call.alpha = random.Pick({1.0, -0.5});
    call.beta = random.Pick({0.0, 1.0, 0.25});
    call.activation = random.Between(0, 3);
    for (Role role : {kAlpha, kBeta, kC, kBias}) {
      if (random.OneIn(2)) add(role, real(), shuffled(some(out), {}));
    }
  }
  return call;
}

// An exact value, and the sum of the magnitudes that went into it.
struct Expected {
  double value = 0, scale = 0;
};

class Reference {
 public:
  explicit Reference(const Call& call) : call_(call) {
    for (int role = 0; role < kRoles; ++role) {
      const std::optional<Array>& array = call.arrays[call.symmetric && role == kB ? kA : role];
      if (!array) continue;
      int64_t stride = 1;
      for (size_t axis = array->axes.size(); axis-- > 0; stride *= array->shape[axis]) {
        strides_[role][call.arrays[role]->axes[axis]] = stride;
        sizes_[array->axes[axis]] = array->shape[axis];
      }
      for (int64_t i = 0; i < stride; ++i) values_[role].push_back(Read(*array, i));
    }
  }

  // Of the element at this offset in `out`.
  Expected operator()(int64_t offset) const {
    const Array& out = *call_.arrays[kOut];
    PerLabel index = {};
    for (size_t axis = out.axes.size(); axis-- > 0; offset /= out.shape[axis]) {
      index[out.axes[axis]] = offset % out.shape[axis];
    }
    const auto value = [&](Role role, double absent) { return call_.arrays[role] ? *At(role, index) : absent; };
    const Expected sum = Sum(index);
    const double alpha = value(kAlpha, call_.alpha), c = value(kBeta, call_.beta) * value(kC, 0),
                 bias = value(kBias, 0);
    const double x = alpha * sum.value + c + bias;
    const double gelu = x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    const double activated[] = {x, std::max(x, 0.0), gelu, x / (1 + std::exp(-x))};
    return {activated[call_.activation], std::abs(alpha) * sum.scale + std::abs(c) + std::abs(bias)};
  }

 private:
  const double* At(Role role, const PerLabel& index) const {
    int64_t offset = 0;
    for (int64_t label : call_.arrays[role]->axes) offset += index[label] * strides_[role][label];
    return values_[role].data() + offset;
  }

  Expected Sum(const PerLabel& index) const {
    const bool reduce = call_.kind == Kind::kReduce;
    const Label along = reduce ? kLabelSlice : kLabelK;
    int64_t begin = 0, end = sizes_[along];
    if (call_.kind == Kind::kPartials) {
      const int64_t units = (end + 63) / 64, slice = index[kLabelSlice], slices = sizes_[kLabelSlice];
      begin = slice * units / slices * 64;
      end = std::min(end, (slice + 1) * units / slices * 64);
    }
    Expected sum;
    if (begin >= end) return sum;
    const double *a = At(kA, index), *b = reduce ? nullptr : At(kB, index);
    for (int64_t k = begin; k < end; ++k) {
      const double term = a[k * strides_[kA][along]] * (reduce ? 1 : b[k * strides_[kB][along]]);
      sum.value += term;
      sum.scale += std::abs(term);
    }
    return sum;
  }

  const Call& call_;
  PerLabel sizes_ = {}, strides_[kRoles] = {};
  std::vector<double> values_[kRoles];
};

}  // namespace splitk::test
