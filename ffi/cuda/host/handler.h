// XLA's way in to the GPU back end.
#pragma once

#include "ffi/layout/problem.h"
#include "xla/ffi/api/c_api.h"

namespace splitk {

XLA_FFI_Handler* CudaHandlerOf(Kind kind);

}  // namespace splitk
