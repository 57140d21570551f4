// What both back ends' modules give to JAX.
#pragma once

#include <nanobind/nanobind.h>

#include "ffi/call/xla_call.h"

namespace splitk {

// A capsule for each custom call target.
inline nanobind::dict Capsules(XLA_FFI_Handler* (*handler_of)(Target)) {
  nanobind::dict targets;
  for (size_t i = 0; i < std::size(kTargetNames); ++i) {
    targets[kTargetNames[i]] = nanobind::capsule(reinterpret_cast<void*>(handler_of(static_cast<Target>(i))));
  }
  return targets;
}

}  // namespace splitk
