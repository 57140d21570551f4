#include "ffi/call/scaling.h"

#include <algorithm>

#include "ffi/layout/reject.h"

namespace splitk {

Scaling ScalingOf(const Call& call, const Axes& axes, Role role) {
  const LoadArrays& given = call.loads[role];
  const std::string name = NameOf(role);
  if (!given.scales) {
    if (given.zeros || given.block) Reject(name, given.zeros ? "_zeros" : "_block", " needs ", name, "_scales");
    return {};
  }
  if (!given.type) Reject(name, "_scales needs ", name, "_type");
  const std::vector<int64_t> block = given.block.value_or(std::vector<int64_t>{1, 1});
  if (block.size() != 2 || std::ranges::min(block) < 1 || std::ranges::max(block) > kMaxExtent) {
    Reject(name, "_block is ", ListOf(block), "; it must be two sizes from 1 to ", kMaxExtent);
  }

  const Label labels[] = {RowsOf(role), kLabelK};
  int64_t extents[2];  // The whole axis, unless a table says otherwise.
  for (int i : {0, 1}) extents[i] = std::max<int64_t>(axes.size(labels[i]), 1);
  const auto table_of = [&](const std::string& table, const Array& array) {
    const Labels own = Labels{1} << labels[0] | kK;
    const LoadPart part =
        axes.PartOf(table, array, labels[0], kLabelK, 0, own | (axes.known() & (kBatch | kGroup)), own);
    for (int i : {0, 1}) {
      if (std::ranges::count(array.axes, labels[i]) == 0) continue;
      const int64_t size = axes.size(labels[i]), count = SizeAlong(array, labels[i]);
      if (count != CeilDiv(size, block[i])) {
        Reject(LabelName(labels[i]), " has size ", count, " in ", table, ", but ", size, " in blocks of ", block[i],
               " needs ", CeilDiv(size, block[i]));
      }
      extents[i] = std::min(extents[i], block[i]);
    }
    return part;
  };
  Scaling scaling;
  scaling.scales = table_of(name + "_scales", *given.scales);
  if (given.zeros) scaling.zeros = table_of(name + "_zeros", *given.zeros);
  scaling.block_rows = extents[0];
  scaling.block_k = extents[1];
  scaling.type = *given.type;
  return scaling;
}

void CheckScalingTypes(const Problem& p, Role role) {
  const Scaling& scaling = p.scaling[role];
  if (!scaling.present()) return;
  const char* const name = NameOf(role);
  const DType codes = (role == kA ? p.a : p.b).dtype;
  if (BitsOf(codes) > 8 || codes == DType::kE8M0) Reject(name, " is ", NameOf(codes), ", which cannot have scales");
  if (BitsOf(scaling.type) <= 8) Reject(name, "_type is ", NameOf(scaling.type), ", which is too narrow for scales");
  const auto check = [&](const char* table, const Matrix& matrix) {
    if (matrix.present && BitsOf(matrix.dtype) > BitsOf(p.accumulator())) {
      Reject(name, table, " is ", NameOf(matrix.dtype), ", which is wider than the sums");
    }
  };
  check("_scales", scaling.scales.matrix);
  check("_zeros", scaling.zeros.matrix);
}

}  // namespace splitk
