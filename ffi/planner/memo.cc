#include "ffi/planner/memo.h"

#include <tuple>
#include <unordered_map>

#include "ffi/planner/planner.h"

namespace splitk {
namespace {

constexpr size_t kMostRemembered = 4096;

// MakePlan's arguments, whole. The plan is made from the key, so it cannot depend on anything that the key leaves out.
using Key = std::tuple<Problem, Device, int64_t>;

struct Hash {
  size_t operator()(const Key& key) const {
    const Problem& p = std::get<Problem>(key);
    return ((static_cast<size_t>(p.m) * 8191 + p.n) * 8191 + p.k) * 8191 + p.entries;
  }
};

// Drops what changes from call to call. Of an address, only the alignment matters.
Problem Anonymous(Problem p) {
  Epilogue& e = p.epilogue;
  const auto forget = [](Matrix& x) { x.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(x.data) % 16); };
  for (Matrix* x : {&p.a, &p.b, &e.out, &e.alpha, &e.beta, &e.c, &e.bias}) forget(*x);
  for (OperandLoad& load : p.loads) {
    for (LoadPart& block : load.blocks) forget(block.matrix);
    forget(load.shift.matrix);
    forget(load.weights.matrix);
  }
  for (Scaling& scaling : p.scaling) {
    forget(scaling.scales.matrix);
    forget(scaling.zeros.matrix);
  }
  forget(p.ragged.sizes.matrix);
  forget(p.ragged.offset.matrix);
  e.alpha_value = e.beta_value = 1;
  return p;
}

}  // namespace

Plan RememberedPlan(const Problem& problem, const Device& device, int64_t workspace_bytes) {
  thread_local std::unordered_map<Key, Plan, Hash> plans;
  const Key key{Anonymous(problem), device, workspace_bytes};
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  const Plan plan = std::apply(MakePlan, key);
  if (plans.size() == kMostRemembered) plans.clear();
  return plans[key] = plan;
}

}  // namespace splitk
