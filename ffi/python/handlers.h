// What both back ends' modules give to JAX.
#pragma once

#include <nanobind/nanobind.h>

#include "ffi/call/xla_call.h"

namespace splitk {

// A capsule for each custom call target.
inline nanobind::dict Capsules(XLA_FFI_Handler* (*handler_of)(Kind)) {
  nanobind::dict targets;
  for (Kind kind : {Kind::kGemm, Kind::kPartials, Kind::kReduce}) {
    targets[TargetName(kind)] = nanobind::capsule(reinterpret_cast<void*>(handler_of(kind)));
  }
  return targets;
}

}  // namespace splitk
