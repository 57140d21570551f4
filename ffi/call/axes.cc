#include "ffi/call/axes.h"

#include <algorithm>

#include "ffi/layout/reject.h"

namespace splitk {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 56;  // Keeps every offset in bits within an int64_t.

}  // namespace

const char* NameOf(Role role) {
  constexpr const char* kNames[kRoles] = {"a", "b", "out", "alpha", "beta", "c", "bias"};
  return kNames[role];
}

std::string LabelName(int64_t label) {
  constexpr const char* kNames[] = {"M", "N", "K", "the slice axis"};
  if (label == kLabelGroup) return "the axis of groups";
  return label < kFirstBatchLabel ? kNames[label] : "batch axis " + std::to_string(label);
}

std::string ListOf(const std::vector<int64_t>& values) {
  std::string text;
  for (int64_t value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

int64_t SizeAlong(const Array& array, int64_t label) {
  const auto found = std::ranges::find(array.axes, label);
  return found == array.axes.end() ? 1 : array.shape[found - array.axes.begin()];
}

void Axes::Add(Role role, Labels required, Labels optional, Labels partial) {
  if (!call_.arrays[role]) Reject(NameOf(role), " is missing");
  const Array& array = *call_.arrays[role];
  strides_[role] = StridesOf(NameOf(role), array, required, optional, partial);
  for (int64_t label : array.axes) {
    if (known_ >> label & 1) continue;
    known_ |= Labels{1} << label;
    sizes_[label] = SizeAlong(array, label);
    owners_[label] = NameOf(role);
  }
}

LoadPart Axes::PartOf(const std::string& name, const Array& array, Label rows, Label cols, Labels required,
                      Labels optional, Labels partial) const {
  const Strides strides = StridesOf(name, array, required, optional, partial);
  LoadPart part{{array.data, strides[rows], strides[cols], array.dtype, true}, SizeAlong(array, rows)};
  ForEachBatchAxis([&](int axis, int64_t label) {
    // An empty batch has no axes, however many labels it has.
    if (axis < kMaxBatchAxes && !(partial >> label & 1)) part.batch_stride[axis] = strides[label];
  });
  return part;
}

Matrix Axes::MatrixOf(Role role, Label rows, Label cols) const {
  const std::optional<Array>& array = call_.arrays[role];
  return array ? Matrix{array->data, stride(role, rows), stride(role, cols), array->dtype, true} : Matrix{};
}

Axes::Strides Axes::StridesOf(const std::string& name, const Array& array, Labels required, Labels optional,
                              Labels partial) const {
  Strides strides = {};
  if (array.shape.size() != array.axes.size()) {
    Reject(name, " has shape ", ListOf(array.shape), " but axes ", ListOf(array.axes));
  }
  const bool empty = std::count(array.shape.begin(), array.shape.end(), 0) > 0;
  Labels present = 0;
  int64_t elements = 1;
  for (size_t axis = array.axes.size(); axis-- > 0;) {
    const int64_t label = array.axes[axis], size = array.shape[axis];
    if (label < 0 || label >= kLabels) Reject(name, " has the label ", label, "; labels are 0 to ", kLabels - 1);
    const Labels bit = Labels{1} << label;
    if (present & bit) Reject(name, " has ", LabelName(label), " twice: its axes are ", ListOf(array.axes));
    if (!((required | optional) & bit)) {
      Reject(name, " cannot have ", LabelName(label), bit & kBatch ? ", which out lacks" : "", ": its axes are ",
             ListOf(array.axes));
    }
    if (size < 0 || size > kMaxExtent) {
      Reject(LabelName(label), " has size ", size, " in ", name, "; sizes are 0 to ", kMaxExtent);
    }
    if ((known_ & bit & ~partial) && size != sizes_[label]) {
      Reject(LabelName(label), " has size ", size, " in ", name, " but ", sizes_[label], " in ", owners_[label]);
    }
    present |= bit;
    if (empty || size == 1) continue;
    if (elements > kMaxElements / size) Reject(name, " is too large to address: ", ListOf(array.shape));
    strides[label] = elements;
    elements *= size;
  }
  for (int label = 0; label < kLabels; ++label) {
    if ((required & ~present) >> label & 1) {
      Reject(name, " lacks ", LabelName(label), ": its axes are ", ListOf(array.axes));
    }
  }
  return strides;
}

}  // namespace splitk
