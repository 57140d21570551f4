// jax_splitk._cpu: the CPU's handlers, and direct launches. Calls and plans are jax_splitk._planner's classes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include "ffi/cpu/handler.h"
#include "ffi/layout/reject.h"
#include "ffi/python/handlers.h"

namespace splitk {
namespace {

void Launch(const Call& call, const std::optional<Plan>& plan, uintptr_t workspace, int64_t workspace_bytes) {
  const auto unusable = [](const Array& array) {
    const bool empty = std::count(array.shape.begin(), array.shape.end(), 0) > 0;
    return !empty && (!array.data || reinterpret_cast<uintptr_t>(array.data) * 8 % BitsOf(array.dtype) != 0);
  };
  if (call.AnyArray(unusable)) Reject("the address of an array is null or misaligned");
  cpu::RunDirectly(call, plan, {reinterpret_cast<void*>(workspace), workspace_bytes});
}

}  // namespace
}  // namespace splitk

namespace nb = nanobind;
using namespace nb::literals;

NB_MODULE(_cpu, module) {
  using namespace splitk;
  nb::module_::import_("jax_splitk._planner");
  module.def("handlers", [] { return Capsules(cpu::HandlerOf); });
  module.def("launch", Launch, "call"_a, "plan"_a.none(), "workspace"_a, "workspace_bytes"_a,
             nb::call_guard<nb::gil_scoped_release>());
}
