#include "ffi/call/stack.h"

#include "ffi/layout/reject.h"

namespace splitk {
namespace {

void CheckGated(const std::vector<Problem>& problems) {
  if (problems.size() != 2) Reject("a gated call has two products, not ", problems.size());
  const Problem &gate = problems[0], &gated = problems[1];
  if (gate.m != gated.m || gate.n != gated.n) {
    Reject("the results of a gated call differ: ", gate.m, " by ", gate.n, " and ", gated.m, " by ", gated.n);
  }
  for (const Problem& p : problems) {
    if (p.accumulator() != DType::kF32) Reject("a gated call has sums in float32, not ", NameOf(p.accumulator()));
  }
}

}  // namespace

std::vector<const Call*> ProductsOf(const Call& call) {
  std::vector<const Call*> products = {&call};
  for (const Call& later : call.later) products.push_back(&later);
  return products;
}

std::vector<Problem> DescribeEach(const Call& call) {
  std::vector<Problem> problems;
  for (const Call* product : ProductsOf(call)) {
    const Problem& p = problems.emplace_back(Describe(*product));
    const bool one_matrix = p.kind == Kind::kGemm && product->arrays[kOut]->shape.size() == 2;
    if (!call.later.empty() && (!one_matrix || p.has_loads() || p.ragged.present() || p.symmetric)) {
      Reject("a stacked call is a gemm with no batch, shift, weights, conversion, symmetry or groups");
    }
  }
  if (call.gated) CheckGated(problems);
  return problems;
}

std::vector<Problem> InTurn(std::vector<Problem> problems, bool gated) {
  if (!gated) return problems;
  // A reduction of one term, in place.
  Problem gate;
  gate.kind = Kind::kReduce;
  gate.m = problems[1].m, gate.n = problems[1].n, gate.k = 1;
  gate.a = gate.epilogue.out = problems[1].epilogue.out;
  gate.epilogue.alpha = problems[0].epilogue.out;
  gate.epilogue.plain = false;
  problems.push_back(gate);
  return problems;
}

}  // namespace splitk
