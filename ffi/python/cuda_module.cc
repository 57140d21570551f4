// jax_splitk._cuda: the GPU's handlers, and direct launches. Calls, plans and devices are jax_splitk._planner's
// classes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "ffi/cuda/host/direct.h"
#include "ffi/cuda/host/handler.h"
#include "ffi/cuda/host/runtime.h"
#include "ffi/cuda/qr/handler.h"
#include "ffi/python/handlers.h"

namespace nb = nanobind;
using namespace nb::literals;

NB_MODULE(_cuda, module) {
  using namespace splitk;
  nb::module_::import_("jax_splitk._planner");

  module.attr("RUNTIME_VERSION") = CUDART_VERSION;
  module.def("driver_version", [] {
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
  });
  module.def("device", DescribeDevice, "ordinal"_a);
  module.def("handled_calls", HandledCalls);
  module.def("handlers", [] {
    nb::dict targets = Capsules(CudaHandlerOf);
    targets[qr::kQrTarget] = nb::capsule(reinterpret_cast<void*>(qr::QrHandler));
    targets[qr::kSvdTarget] = nb::capsule(reinterpret_cast<void*>(qr::SvdHandler));
    return targets;
  });

  nb::class_<DeviceBuffer>(module, "Buffer")
      .def(nb::init<size_t>(), "size"_a)
      .def_prop_ro("address", &DeviceBuffer::address)
      .def("upload", &DeviceBuffer::Upload, "host"_a)
      .def("download", &DeviceBuffer::Download, "host"_a)
      .def("fill", &DeviceBuffer::Fill, "byte"_a);
  module.def("launch", LaunchAndWait, "call"_a, "plan"_a.none(), "workspace"_a, "workspace_bytes"_a,
             nb::call_guard<nb::gil_scoped_release>());
  module.def("time", TimeMicroseconds, "calls"_a, "plan"_a.none(), "workspace"_a, "workspace_bytes"_a, "replays"_a,
             nb::call_guard<nb::gil_scoped_release>());
}
