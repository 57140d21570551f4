// The CPU's three XLA handlers.
#pragma once

#include "ffi/layout/problem.h"
#include "xla/ffi/api/c_api.h"

namespace splitk::cpu {

XLA_FFI_Handler* HandlerOf(Kind kind);

}  // namespace splitk::cpu
