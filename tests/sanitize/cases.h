// Seeded random calls, and the heap buffers behind them.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <random>
#include <vector>

#include "ffi/call/axes.h"
#include "ffi/call/overlap.h"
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

  // About two in three, in their order.
  template <class T>
  std::vector<T> Some(std::vector<T> values) {
    std::erase_if(values, [&](const T&) { return OneIn(3); });
    return values;
  }

 private:
  std::mt19937_64 engine_;
};

// A size or an index for each label.
using PerLabel = std::array<int64_t, kLabels>;
using LabelList = std::vector<int64_t>;

inline int64_t ElementsOf(const Array& array) {
  int64_t elements = 1;
  for (int64_t size : array.shape) elements *= size;
  return elements;
}

inline void InsertAxis(Array& array, int64_t position, int64_t label, int64_t size) {
  array.axes.insert(array.axes.begin() + position, label);
  array.shape.insert(array.shape.begin() + position, size);
}

inline double Read(const Array& array, int64_t i) {
  if (array.dtype == DType::kF64) return static_cast<const double*>(array.data)[i];
  if (array.dtype == DType::kI32) return static_cast<const int32_t*>(array.data)[i];
  if (BitsOf(array.dtype) > 8) return LoadAs<float>(array.data, array.dtype, i);
  if (BitsOf(array.dtype) == 4) {
    const int code = static_cast<const uint8_t*>(array.data)[i / 2] >> (i % 2 ? 4 : 0) & 15;
    constexpr double kE2M1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    if (array.dtype == DType::kE2M1) return code < 8 ? kE2M1[code] : -kE2M1[code - 8];
    return array.dtype == DType::kI4 && code >= 8 ? code - 16 : code;
  }
  const int8_t bits = static_cast<const int8_t*>(array.data)[i];
  if (array.dtype == DType::kI8) return bits;
  if (array.dtype == DType::kU8) return static_cast<uint8_t>(bits);
  if (array.dtype == DType::kE8M0) return std::ldexp(1, static_cast<uint8_t>(bits) - 127);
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
    } else if (BitsOf(array.dtype) > 8) {
      StoreAs(array.data, array.dtype, i, integer * 1e-6f);
    } else {
      // Without its top exponent bit, an fp8 is under 2.
      const bool fp8 = array.dtype == DType::kE4M3 || array.dtype == DType::kE5M2;
      static_cast<uint8_t*>(array.data)[i * BitsOf(array.dtype) / 8] =
          array.dtype == DType::kE8M0 ? 124 + integer % 4 : integer & (fp8 ? 0xbf : 0xff);
    }
  }
}

// Sizes that about fill the cut axis, and an offset among the groups, with hostile values between them.
inline void FillGroups(const Call& call, Random& random) {
  const GroupArrays& groups = call.groups;
  const int64_t extent = SizeAlong(*call.arrays[*groups.label == kLabelN ? kB : kA], *groups.label);
  const int64_t count = SizeAlong(*groups.sizes, kLabelGroup);
  const auto fill = [&](const Array& array, int64_t most) {
    for (int64_t i = 0; i < ElementsOf(array); ++i) {
      static_cast<int32_t*>(array.data)[i] =
          random.OneIn(10) ? random.Pick({INT32_MIN, -1, 0, INT32_MAX}) : random.Between(0, most);
    }
  };
  fill(*groups.sizes, 2 * extent / (count + 1) + 1);
  if (groups.offset) fill(*groups.offset, count);
}

// The arrays of every kind of call but one with blocks, a shift or weights.
inline std::vector<Array*> ArraysOf(Call& call) {
  std::vector<Array*> arrays;
  const auto add = [&](std::optional<Array>& array) {
    if (array) arrays.push_back(&*array);
  };
  std::ranges::for_each(call.arrays, add);
  for (LoadArrays& load : call.loads) add(load.scales), add(load.zeros);
  add(call.groups.sizes), add(call.groups.offset);
  return arrays;
}

// A table follows its operand, in blocks.
inline void Resize(Call& call, int64_t label, int64_t size) {
  const auto resize = [&](Array& array, int64_t to) {
    for (size_t axis = 0; axis < array.axes.size(); ++axis) {
      if (array.axes[axis] == label) array.shape[axis] = to;
    }
  };
  for (Array* array : ArraysOf(call)) resize(*array, size);
  for (LoadArrays& load : call.loads) {
    if (!load.block || label > kLabelK || size < 0 || size > kMaxExtent) continue;
    for (std::optional<Array>* table : {&load.scales, &load.zeros}) {
      if (*table) resize(**table, CeilDiv(size, (*load.block)[label == kLabelK]));
    }
  }
}

// Gives each array of a call random values, in an allocation of exactly its size.
class Buffers {
 public:
  Buffers(Call& call, Random& random) {
    for (Array* array : ArraysOf(call)) {
      array->data = owned_.emplace_back(new char[BytesOf(*array)]).get();
      Fill(*array, random);
    }
    if (call.groups.label) FillGroups(call, random);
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

  const auto shuffled = [&](LabelList axes, const LabelList& more) {
    axes.insert(axes.end(), more.begin(), more.end());
    random.Shuffle(axes);
    return axes;
  };
  const auto add = [&](Role role, DType dtype, const LabelList& axes) {
    Array& array = call.arrays[role].emplace(Array{nullptr, dtype, {}, axes});
    for (int64_t label : axes) array.shape.push_back(sizes[label]);
  };
  LabelList batch = shuffled({4, 5, 6, 7, 8, 9}, {});
  batch.resize(random.Pick({0, 0, 0, 1, 1, 2, 3}));
  const auto operand_axes = [&](Label rows) {
    for (;;) {
      const LabelList axes = shuffled({rows, kLabelK}, random.Some(batch));
      if (axes.back() < kFirstBatchLabel || sizes[rows] == 1 || sizes[kLabelK] == 1) return axes;
    }
  };

  auto [a, b] = DrawOperandTypes(random);
  if (call.kind == Kind::kReduce) {
    if (SizeOf(a) == 1) a = DType::kI32;
    add(kA, a, shuffled({kLabelSlice, kLabelM, kLabelN}, random.Some(batch)));
  } else {
    LabelList axes = operand_axes(kLabelM);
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
  const LabelList out = shuffled({kLabelM, kLabelN}, batch);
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
      if (random.OneIn(2)) add(role, real(), shuffled(random.Some(out), {}));
    }
  }
  return call;
}

}  // namespace splitk::test
