// A call's result, worked out element by element from the labels alone.
#pragma once

#include "tests/sanitize/cases.h"

namespace splitk::test {

// An exact value, and the sum of the magnitudes that went into it.
struct Expected {
  double value = 0, scale = 0;
};

inline PerLabel IndexOf(const Array& array, int64_t offset) {
  PerLabel index = {};
  for (size_t axis = array.axes.size(); axis-- > 0; offset /= array.shape[axis]) {
    index[array.axes[axis]] = offset % array.shape[axis];
  }
  return index;
}

inline int64_t OffsetOf(const Array& array, const PerLabel& index) {
  int64_t offset = 0;
  for (size_t axis = 0; axis < array.axes.size(); ++axis) offset = offset * array.shape[axis] + index[array.axes[axis]];
  return offset;
}

inline double ValueAt(const std::optional<Array>& array, const PerLabel& index, double absent) {
  return array ? Read(*array, OffsetOf(*array, index)) : absent;
}

class Reference {
 public:
  explicit Reference(const Call& call) : call_(call) {
    for (Role role : {kA, kB}) {
      if (!call.arrays[role]) continue;
      const LoadArrays& load = call.loads[role];
      Array& factor = factors_[role] = *call.arrays[role];
      // A table may have batch axes that the codes lack.
      for (const std::optional<Array>& table : {load.scales, load.zeros}) {
        for (int64_t label : table ? table->axes : LabelList{}) {
          if (std::ranges::count(factor.axes, label) == 0) InsertAxis(factor, 0, label, SizeAlong(*table, label));
        }
      }
      for (int64_t i = 0, elements = ElementsOf(factor); i < elements; ++i) {
        values_[role].push_back(load.scales ? Dequantized(role, IndexOf(factor, i))
                                            : Read(*call.arrays[call.symmetric ? kA : role], i));
      }
    }
  }

  // Of the element of `out` at this index.
  Expected operator()(PerLabel index) const {
    if (!FindGroup(index)) return {};
    const auto value = [&](Role role, double absent) { return ValueAt(call_.arrays[role], index, absent); };
    const Expected sum = Sum(index);
    const double alpha = value(kAlpha, call_.alpha), c = value(kBeta, call_.beta) * value(kC, 0),
                 bias = value(kBias, 0);
    const double x = alpha * sum.value + c + bias;
    const double gelu = x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    const double activated[] = {x, std::max(x, 0.0), gelu, x / (1 + std::exp(-x))};
    return {activated[call_.activation], std::abs(alpha) * sum.scale + std::abs(c) + std::abs(bias)};
  }

 private:
  using Range = std::pair<int64_t, int64_t>;

  double Dequantized(Role role, PerLabel index) const {
    const LoadArrays& load = call_.loads[role];
    const double code = ValueAt(call_.arrays[role], index, 0);
    index[RowsOf(role)] /= (*load.block)[0];
    index[kLabelK] /= (*load.block)[1];
    const double difference = code - ValueAt(load.zeros, index, 0);
    const double scale = ValueAt(load.scales, index, 1);
    if (load.type == DType::kF64) return difference * scale;
    float rounded;
    StoreAs(&rounded, *load.type, 0, static_cast<float>(difference) * static_cast<float>(scale));
    return LoadAs<float>(&rounded, *load.type, 0);
  }

  int64_t Size(int64_t label) const { return SizeAlong(*call_.arrays[label == kLabelN ? kB : kA], label); }

  // What the group that the arrays hold at index[kLabelGroup] has of the cut axis.
  Range GroupRange(PerLabel index) const {
    const GroupArrays& groups = call_.groups;
    const int64_t group = index[kLabelGroup] + static_cast<int64_t>(ValueAt(groups.offset, index, 0));
    Range range;
    if (group >= SizeAlong(*groups.sizes, kLabelGroup)) return range;
    for (index[kLabelGroup] = 0; index[kLabelGroup] <= group; ++index[kLabelGroup]) {
      const int64_t size = std::max<int64_t>(ValueAt(groups.sizes, index, 0), 0);
      range = {range.second, std::min(range.second + size, Size(*groups.label))};
    }
    return range;
  }

  // If rows or columns are cut, adds the element's group to its index. False if it has none.
  bool FindGroup(PerLabel& index) const {
    const int64_t cut = call_.groups.label.value_or(kLabelK);
    if (cut == kLabelK) return true;
    for (; index[kLabelGroup] < SizeAlong(*call_.arrays[cut == kLabelM ? kB : kA], kLabelGroup); ++index[kLabelGroup]) {
      const auto [begin, end] = GroupRange(index);
      if (begin <= index[cut] && index[cut] < end) return true;
    }
    return false;
  }

  Range Terms(const PerLabel& index) const {
    if (call_.kind == Kind::kReduce) return {0, Size(kLabelSlice)};
    if (call_.groups.label == kLabelK) return GroupRange(index);
    const int64_t k = Size(kLabelK), units = (k + 63) / 64;
    const int64_t slice = index[kLabelSlice], slices = SizeAlong(*call_.arrays[kOut], kLabelSlice);
    return {slice * units / slices * 64, std::min(k, (slice + 1) * units / slices * 64)};
  }

  Expected Sum(const PerLabel& index) const {
    const bool reduce = call_.kind == Kind::kReduce;
    PerLabel first = index, step = {};
    const auto [begin, end] = Terms(index);
    first[reduce ? kLabelSlice : kLabelK] = begin;
    step[reduce ? kLabelSlice : kLabelK] = 1;
    Expected sum;
    if (begin >= end) return sum;
    const Array &a = factors_[kA], &b = factors_[kB];
    const int64_t a_step = OffsetOf(a, step), b_step = OffsetOf(b, step);
    for (int64_t k = begin, i = OffsetOf(a, first), j = OffsetOf(b, first); k < end; ++k, i += a_step, j += b_step) {
      const double term = values_[kA][i] * (reduce ? 1 : values_[kB][j]);
      sum.value += term;
      sum.scale += std::abs(term);
    }
    return sum;
  }

  const Call& call_;
  Array factors_[2];  // The axes of kA and kB as they are multiplied, and their values.
  std::vector<double> values_[2];
};

// In the order of `out`.
inline std::vector<Expected> ResultOf(const Call& call) {
  const Reference reference(call);
  const Array& out = *call.arrays[kOut];
  std::vector<Expected> expected;
  for (int64_t i = 0, elements = ElementsOf(out); i < elements; ++i) expected.push_back(reference(IndexOf(out, i)));
  return expected;
}

}  // namespace splitk::test
