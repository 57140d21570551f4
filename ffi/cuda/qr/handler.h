// The entry points of tall QR and small SVD. docs/custom-calls.md has their format.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace splitk::qr {

constexpr const char* kQrTarget = "jax_splitk_qr_v2";
constexpr const char* kSvdTarget = "jax_splitk_svd_v2";

XLA_FFI_Error* QrHandler(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* SvdHandler(XLA_FFI_CallFrame* frame);

}  // namespace splitk::qr
