// The size of each label of a call, and each array's stride along it.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "ffi/call/call.h"

namespace splitk {

constexpr int kLabels = kLabelGroup + 1;
static_assert(kLabelGroup == kFirstBatchLabel + kMaxBatchAxes);

// A set of labels, one bit each.
using Labels = uint32_t;
constexpr Labels kM = 1 << kLabelM, kN = 1 << kLabelN, kK = 1 << kLabelK, kSlice = 1 << kLabelSlice;
constexpr Labels kBatch = ((1 << kMaxBatchAxes) - 1) << kFirstBatchLabel, kGroup = 1 << kLabelGroup;

constexpr Label RowsOf(Role role) { return role == kA ? kLabelM : kLabelN; }

const char* NameOf(Role role);
std::string LabelName(int64_t label);
std::string ListOf(const std::vector<int64_t>& values);

// 1 if the array lacks the label.
int64_t SizeAlong(const Array& array, int64_t label);

// In each function, the array must have every label in `required` and none outside `required` and `optional`. Along
// those in `partial` it has a size of its own.
class Axes {
 public:
  explicit Axes(const Call& call) : call_(call) { sizes_.fill(1); }

  // The first array with a label gives it its size.
  void Add(Role role, Labels required, Labels optional, Labels partial = 0);

  // Any further array, once every role is added.
  LoadPart PartOf(const std::string& name, const Array& array, Label rows, Label cols, Labels required, Labels optional,
                  Labels partial) const;

  Labels known() const { return known_; }
  int64_t size(int64_t label) const { return sizes_[label]; }
  int64_t stride(Role role, int64_t label) const { return strides_[role][label]; }

  // Calls `visit(axis, label)` for each axis of the problem's Batch.
  template <class Visit>
  void ForEachBatchAxis(Visit visit) const {
    int axis = 0;
    const std::vector<int64_t>& labels = call_.arrays[kOut]->axes;
    for (auto label = labels.rbegin(); label != labels.rend(); ++label) {
      if ((kBatch >> *label & 1) && size(*label) != 1) visit(axis++, *label);
    }
    if (size(kLabelGroup) != 1) visit(axis, kLabelGroup);
  }

  Matrix MatrixOf(Role role, Label rows, Label cols) const;

 private:
  using Strides = std::array<int64_t, kLabels>;

  Strides StridesOf(const std::string& name, const Array& array, Labels required, Labels optional,
                    Labels partial) const;

  const Call& call_;
  Labels known_ = 0;
  std::array<int64_t, kLabels> sizes_;
  std::array<const char*, kLabels> owners_ = {};
  Strides strides_[kRoles] = {};
};

}  // namespace splitk
