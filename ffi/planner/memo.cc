#include "ffi/planner/memo.h"

#include <array>
#include <map>

#include "ffi/planner/planner.h"

namespace splitk {
namespace {

constexpr size_t kMostRemembered = 4096;

// All that the planner reads.
using Key = std::array<int64_t, 28 + 3 * kMaxBatchAxes>;

Key KeyOf(const Problem& p, const Device& device, int64_t workspace_bytes) {
  Key key{};
  size_t size = 0;
  const auto add = [&](auto... values) { ((key.at(size++) = static_cast<int64_t>(values)), ...); };
  add(device.multiprocessors, device.shared_bytes, device.hopper, device.memory_rate, workspace_bytes);
  add(p.kind, p.m, p.n, p.k, p.highest, p.symmetric);
  add(p.epilogue.plain, p.epilogue.c.present, p.epilogue.out.row_stride <= 1, p.epilogue.out.col_stride <= 1);
  add(p.options.slices, p.options.reduction, p.options.swizzle, p.options.batch_invariant, p.batch.rank);
  for (const Matrix* x : {&p.a, &p.b}) {
    add(x->dtype, x->row_stride, x->col_stride, reinterpret_cast<uintptr_t>(x->data) % 16);
  }
  for (int axis = 0; axis < p.batch.rank; ++axis) {
    add(p.batch.size[axis].value(), p.batch.stride[kA][axis], p.batch.stride[kB][axis]);
  }
  return key;
}

}  // namespace

Plan RememberedPlan(const Problem& problem, const Device& device, int64_t workspace_bytes) {
  thread_local std::map<Key, Plan> plans;
  const Key key = KeyOf(problem, device, workspace_bytes);
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  const Plan plan = MakePlan(problem, device, workspace_bytes);
  if (plans.size() == kMostRemembered) plans.clear();
  return plans[key] = plan;
}

}  // namespace splitk
