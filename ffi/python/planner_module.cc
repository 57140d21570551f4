// jax_splitk._planner: both back ends' planners, and the classes that the other two modules' functions take.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ffi/call/call.h"
#include "ffi/call/stack.h"
#include "ffi/layout/loads.h"
#include "ffi/layout/partition.h"
#include "ffi/layout/plan.h"
#include "ffi/layout/reject.h"
#include "ffi/layout/scaled_loops.h"
#include "ffi/layout/stack.h"
#include "ffi/layout/tiles.h"
#include "ffi/planner/cost.h"
#include "ffi/planner/planner.h"

namespace splitk {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

using splitk::NameOf;

const char* NameOf(Kind kind) {
  constexpr const char* kNames[] = {"gemm", "partials", "reduce"};
  return kNames[static_cast<int>(kind)];
}

const char* NameOf(Swizzle swizzle) {
  constexpr const char* kNames[] = {"auto", "identity", "horizontal"};
  return kNames[static_cast<int>(swizzle)];
}

// The value up to `last` that has this name.
template <class Enum>
Enum Parse(const char* what, const std::string& name, Enum last) {
  std::string known;
  for (int value = 0; value <= static_cast<int>(last); ++value) {
    const char* candidate = NameOf(static_cast<Enum>(value));
    if (name == candidate) return static_cast<Enum>(value);
    known += (value ? ", " : "") + std::string(candidate);
  }
  Reject(what, " is \"", name, "\"; it must be one of ", known);
}

DType ParseType(const std::string& name) { return Parse("dtype", name, static_cast<DType>(kTypeCount - 1)); }

// Prints every property, so that a new field cannot be left out.
nb::str Repr(nb::handle self) {
  nb::list fields;
  for (nb::handle name : self.type().attr("__dict__")) {
    if (!nb::hasattr(self.type().attr(name), "fget")) continue;
    fields.append(nb::str("{}={!r}").format(name, self.attr(name)));
  }
  return nb::str("{}({})").format(self.type().attr("__name__"), nb::str(", ").attr("join")(fields));
}

void BindCallClasses(nb::module_& module) {
  nb::class_<Array>(module, "Array")
      .def(
          "__init__",
          [](Array* self, const std::string& dtype, std::vector<int64_t> shape, std::vector<int64_t> axes,
             uintptr_t data) {
            const DType type = ParseType(dtype);
            new (self) Array{reinterpret_cast<void*>(data), type, std::move(shape), std::move(axes)};
          },
          "dtype"_a, "shape"_a, "axes"_a, "data"_a = 0);

  using Optional = std::optional<Array>;
  nb::class_<LoadArrays>(module, "Load")
      .def(
          "__init__",
          [](LoadArrays* self, const std::string& type, std::vector<Array> blocks, Optional shift, Optional weights,
             Optional scales, Optional zeros, std::optional<std::vector<int64_t>> block) {
            const DType parsed = ParseType(type);
            new (self)
                LoadArrays{parsed,           std::move(blocks), std::move(shift), std::move(weights), std::move(scales),
                           std::move(zeros), std::move(block)};
          },
          "type"_a, "blocks"_a = nb::list(), "shift"_a = nb::none(), "weights"_a = nb::none(), "scales"_a = nb::none(),
          "zeros"_a = nb::none(), "block"_a = nb::none());
  nb::class_<GroupArrays>(module, "Groups")
      .def(nb::init<int64_t, Array, Optional>(), "label"_a, "sizes"_a, "offset"_a = nb::none());

  using OptionalLoad = std::optional<LoadArrays>;
  nb::class_<Call>(module, "Call")
      .def(
          "__init__",
          [](Call* self, const std::string& kind, const Array& a, const Array& out, Optional b, Optional alpha,
             Optional beta, Optional c, Optional bias, double alpha_value, double beta_value, int64_t activation,
             bool highest, bool symmetric, int64_t slices, int64_t reduction, int64_t swizzle, bool batch_invariant,
             OptionalLoad a_load, OptionalLoad b_load, std::optional<GroupArrays> groups) {
            new (self) Call{Parse("kind", kind, Kind::kReduce),
                            {a, b, out, alpha, beta, c, bias},
                            alpha_value,
                            beta_value,
                            activation,
                            slices,
                            reduction,
                            swizzle,
                            highest,
                            symmetric,
                            batch_invariant,
                            {a_load.value_or(LoadArrays{}), b_load.value_or(LoadArrays{})},
                            groups.value_or(GroupArrays{})};
          },
          "kind"_a, nb::kw_only(), "a"_a, "out"_a, "b"_a = nb::none(), "alpha"_a = nb::none(), "beta"_a = nb::none(),
          "c"_a = nb::none(), "bias"_a = nb::none(), "alpha_value"_a = 1.0, "beta_value"_a = 1.0, "activation"_a = 0,
          "highest"_a = false, "symmetric"_a = false, "slices"_a = 0, "reduction"_a = 0, "swizzle"_a = 0,
          "batch_invariant"_a = false, "a_load"_a = nb::none(), "b_load"_a = nb::none(), "groups"_a = nb::none());
  module.def(
      "stack",
      [](const std::vector<Call>& products, bool gated) {
        if (products.empty()) Reject("a stack has at least one product");
        Call call = products.front();
        call.later.assign(products.begin() + 1, products.end());
        call.gated = gated;
        return call;
      },
      "products"_a, "gated"_a = false);
}

void BindPlanClasses(nb::module_& module) {
  nb::class_<Device>(module, "Device")
      .def(nb::init<bool, int, int, bool, int, int>(), "gpu"_a, "multiprocessors"_a, "shared_bytes"_a, "hopper"_a,
           "memory_rate"_a, "largest_cluster"_a)
      .def_ro("gpu", &Device::gpu)
      .def_ro("multiprocessors", &Device::multiprocessors)
      .def_ro("shared_bytes", &Device::shared_bytes)
      .def_ro("hopper", &Device::hopper)
      .def_ro("memory_rate", &Device::memory_rate)
      .def_ro("largest_cluster", &Device::largest_cluster)
      .def("__repr__", Repr);

  nb::class_<Plan>(module, "Plan")
      .def(nb::init<>())
      .def_prop_rw(
          "kernel", [](const Plan& plan) { return NameOf(plan.kernel); },
          [](Plan& plan, const std::string& name) { plan.kernel = Parse("kernel", name, Kernel::kGemv); })
      .def_rw("swap", &Plan::swap)
      .def_rw("tile_rows", &Plan::tile_rows)
      .def_rw("tile_cols", &Plan::tile_cols)
      .def_rw("mirror", &Plan::mirror)
      .def_prop_rw(
          "swizzle", [](const Plan& plan) { return NameOf(plan.swizzle); },
          [](Plan& plan, const std::string& name) { plan.swizzle = Parse("swizzle", name, Swizzle::kHorizontal); })
      .def_rw("slices", &Plan::slices)
      .def_rw("runs", &Plan::runs)
      .def_rw("cluster", &Plan::cluster)
      .def_rw("workspace", &Plan::workspace)
      .def_rw("workspace_bytes", &Plan::workspace_bytes)
      .def_rw("apart", &Plan::apart)
      .def_rw("warp_rows", &Plan::warp_rows)
      .def_rw("warp_cols", &Plan::warp_cols)
      .def_rw("k_warps", &Plan::k_warps)
      .def_rw("stage_k", &Plan::stage_k)
      .def_rw("stages", &Plan::stages)
      .def_rw("tma", &Plan::tma)
      .def_rw("multicast", &Plan::multicast)
      .def_rw("variant", &Plan::variant)
      .def_rw("microseconds", &Plan::microseconds)
      .def("__copy__", [](const Plan& plan) { return plan; })
      .def("__deepcopy__", [](const Plan& plan, nb::handle) { return plan; })
      .def("__repr__", Repr);
}

// A stacked call is planned as one problem, or else as its first.
Problem DescribeForPlanner(const Call& call, bool join = true) {
  const std::vector<Problem> problems = DescribeEach(call);
  const Problem problem = (join ? Joined(problems, call.gated) : std::nullopt).value_or(problems.front());
  if (problem.kind == Kind::kReduce) Reject("reduce has no plan");
  if (problem.empty()) Reject("an empty result has no plan");
  return problem;
}

// One call's plans, to be estimated again and again with other costs.
class Estimator {
 public:
  Estimator(const Call& call, const Device& device, std::vector<Plan> plans)
      : problems_{DescribeForPlanner(call), Swapped(DescribeForPlanner(call))},
        device_(device),
        plans_(std::move(plans)) {
    for (const Plan& plan : plans_) geometries_.push_back(GeometryOf(problems_[plan.swap], plan));
  }

  std::vector<double> operator()(const Costs& costs) const {
    std::vector<double> times;
    for (const Plan& plan : plans_) {
      times.push_back(Microseconds(problems_[plan.swap], device_, plan, geometries_[times.size()], costs));
    }
    return times;
  }

 private:
  Problem problems_[2];
  Device device_;
  std::vector<Plan> plans_;
  std::vector<Geometry> geometries_;
};

// For the tests of every tile, and for fitting the cost model.
void BindTuning(nb::module_& module) {
  const auto copy_of = [](const StagedOperand& o) {
    return std::array{"cp_async", "tma_bulk", "tma_tensor"}[int(o.copy)];
  };
  nb::class_<Geometry>(module, "Geometry")
      .def_prop_ro("tiles", [](const Geometry& g) { return std::array{g.tiles_m, g.tiles_n}; })
      .def_prop_ro("copies", [=](const Geometry& g) { return std::array{copy_of(g.a), copy_of(g.b)}; })
      .def_prop_ro("swizzled", [](const Geometry& g) { return std::array{g.a.swizzled, g.b.swizzled}; })
      .def_prop_ro(
          "exit",
          [](const Geometry& g) { return std::array{"through_shared", "to_workspace", "to_output"}[int(g.exit)]; })
      .def_ro("loop", &Geometry::common_index)
      .def_ro("blocks", &Geometry::blocks)
      .def_ro("stage_bytes", &Geometry::stage_bytes)
      .def_ro("shared_bytes", &Geometry::shared_bytes)
      .def("__repr__", Repr);
  module.def(
      "geometry",
      [](const Call& call, const Plan& plan) {
        const Problem problem = DescribeForPlanner(call);
        return GeometryOf(plan.swap ? Swapped(problem) : problem, plan);
      },
      "call"_a, "plan"_a);
  module.def(
      "tiles",
      [](bool ragged) {
        nb::list tiles;
        for (const Tile& t : kTiles) {
          if (t.ragged == ragged) tiles.append(nb::make_tuple(NameOf(t.kernel), NameOf(t.math), t.rows, t.cols));
        }
        return tiles;
      },
      "ragged"_a = false);
  module.def("scaled_loops", [] {
    nb::list loops;
    for (const ScaledLoop& loop : kScaledLoops) {
      loops.append(NameOf(loop));
    }
    return loops;
  });
  nb::class_<Estimator>(module, "Estimator")
      .def(nb::init<const Call&, const Device&, std::vector<Plan>>(), "call"_a, "device"_a, "plans"_a)
      .def("__call__", &Estimator::operator(), "costs"_a);
  // For tests/emulator, which is built without nanobind.
  module.def("address_of", [](const Call& call) { return reinterpret_cast<uintptr_t>(&call); });
  module.def("address_of", [](const Plan& plan) { return reinterpret_cast<uintptr_t>(&plan); });
  module.attr("CALL_AND_PLAN_BYTES") = sizeof(Call) + sizeof(Plan);
}

void Bind(nb::module_& module) {
  BindTuning(module);
  BindCallClasses(module);
  BindPlanClasses(module);
  module.def(
      "wgmma_takes",
      [](const std::string& a, const std::string& b, bool b_mn_major) {
        return WgmmaTakes(ParseType(a), ParseType(b), b_mn_major);
      },
      "a"_a, "b"_a, "b_mn_major"_a);
  module.def(
      "gpu_reads",
      [](const std::vector<std::string>& blocks, const std::string& accumulator) {
        if (blocks.empty()) Reject("an operand has at least one block");
        std::vector<DType> types;
        for (const std::string& name : blocks) types.push_back(ParseType(name));
        return GpuReads(types, ParseType(accumulator));
      },
      "blocks"_a, "accumulator"_a);
  module.def("device_named", DeviceNamed, "name"_a);
  module.def(
      "plan",
      [](const Call& call, const Device& device, int64_t workspace_bytes) {
        const auto choose = [&](const Problem& p) { return MakePlan(p, device, workspace_bytes); };
        const Problem problem = DescribeForPlanner(call, device.gpu);
        const Plan plan = problem.stack.present() ? PlanOfStack(problem, DescribeEach(call), choose) : choose(problem);
        return plan.apart ? choose(DescribeForPlanner(call, false)) : plan;
      },
      "call"_a, "device"_a, "workspace_bytes"_a);
  module.def(
      "candidates",
      [](const Call& call, const Device& device, int64_t workspace_bytes) {
        return Candidates(DescribeForPlanner(call, device.gpu), device, workspace_bytes);
      },
      "call"_a, "device"_a, "workspace_bytes"_a);

  nb::list pairs;
  for (const TypePair& pair : kTypePairs) {
    pairs.append(nb::make_tuple(NameOf(pair.a), NameOf(pair.b), NameOf(pair.accumulator), NameOf(pair.math)));
  }
  module.attr("TYPE_PAIRS") = nb::tuple(pairs);
  module.attr("JAXLIB_VERSION") = SPLITK_JAXLIB_VERSION;
  module.attr("UNIT") = kUnit;
  module.attr("MAX_RUN_UNITS") = kMaxRunUnits;
  module.attr("MAX_SLICES") = kMaxSlices;
  module.attr("MAX_CLUSTER") = kMaxCluster;
  module.attr("MAX_BATCH_AXES") = kMaxBatchAxes;
  module.attr("MAX_STACK") = kMaxStack;
  module.attr("STACK_ROWS") = kStackRows;
  module.attr("MAX_BLOCKS") = kMaxBlocks;
  module.attr("MAX_EXTENT") = kMaxExtent;
}

}  // namespace
}  // namespace splitk

NB_MODULE(_planner, module) { splitk::Bind(module); }
