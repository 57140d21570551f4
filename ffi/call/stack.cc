#include "ffi/call/stack.h"

#include <algorithm>

#include "ffi/call/axes.h"
#include "ffi/layout/reject.h"

namespace splitk {
namespace {

void CheckStack(const Call& call) {
  const LoadArrays& b = call.loads[kB];
  if (b.blocks.size() >= kMaxBlocks) Reject("b has ", b.blocks.size() + 1, " blocks; the most is ", kMaxBlocks);
  const auto check = [&](const char* name, bool first, const std::vector<Array>& later) {
    if (later.size() == (first ? b.blocks.size() : 0)) return;
    Reject("a stacked call needs ", name, " for every block of b or for none");
  };
  check("b_scales", b.scales.has_value(), b.later_scales);
  check("b_zeros", b.zeros.has_value(), b.later_zeros);
}

}  // namespace

std::vector<Problem> DescribeEach(const Call& call) {
  if (!call.stacked) return {Describe(call)};
  CheckStack(call);
  Axes whole(call);
  whole.Add(kOut, kM | kN, 0);
  const Matrix out = whole.MatrixOf(kOut, kLabelM, kLabelN);
  if (!call.arrays[kB]) Reject("b is missing");

  const LoadArrays& given = call.loads[kB];
  Call one = call;
  LoadArrays& own = one.loads[kB];
  one.stacked = false;
  own.blocks = own.later_scales = own.later_zeros = {};
  int64_t& columns = one.arrays[kOut]->shape[one.arrays[kOut]->axes[1] == kLabelN];

  std::vector<Problem> problems;
  int64_t first = 0;
  for (size_t i = 0; i <= given.blocks.size(); ++i, first += columns) {
    if (i > 0) one.arrays[kB] = given.blocks[i - 1];
    if (i > 0 && given.scales) own.scales = given.later_scales[i - 1];
    if (i > 0 && given.zeros) own.zeros = given.later_zeros[i - 1];
    const Array& b = *one.arrays[kB];
    columns = b.shape.size() == b.axes.size() ? SizeAlong(b, kLabelN) : 0;  // Describe refuses the other case.
    Problem& p = problems.emplace_back(Describe(one));
    if (!p.epilogue.plain || p.has_loads() || p.ragged.present() || p.symmetric || p.kind != Kind::kGemm) {
      Reject("a stacked call is a gemm with no epilogue, shift, weights, conversion, symmetry or groups");
    }
    if (first + columns <= whole.size(kLabelN)) p.epilogue.out = out.Advanced(first * out.col_stride);
  }
  if (first != whole.size(kLabelN))
    Reject("N has size ", first, " in the blocks of b but ", whole.size(kLabelN), " in out");
  return problems;
}

void Redirect(std::vector<Problem>& problems, const Array& out, void* to) {
  for (Problem& p : problems) {
    void*& data = p.epilogue.out.data;
    data = static_cast<char*>(to) + (static_cast<char*>(data) - static_cast<char*>(out.data));
  }
}

}  // namespace splitk
