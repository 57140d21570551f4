// From XLA's call frame to a Call, for the handlers of both back ends. A handler is
//
//   template <Kind kKind>
//   xla::ffi::Error Handle(Context context, XlaArgs args, XlaRets rets, XlaAttrs attrs) {
//     return Guarded([&] {
//       const XlaCall decoded = Decode(kKind, args, rets, attrs);
//       Run(context, Describe(decoded.call), decoded.workspace, decoded.workspace_bytes);
//     });
//   }
//   XLA_FFI_DEFINE_HANDLER(kGemm, Handle<Kind::kGemm>, BindCall(xla::ffi::Ffi::Bind().Ctx<Context>()));
#pragma once

#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "ffi/call/call.h"
#include "xla/ffi/api/ffi.h"

namespace splitk {

using XlaArgs = xla::ffi::RemainingArgs;
using XlaRets = xla::ffi::RemainingRets;
using XlaAttrs = xla::ffi::Dictionary;

constexpr const char* TargetName(Kind kind) {
  constexpr const char* kNames[] = {"jax_splitk_gemm_v1", "jax_splitk_partials_v1", "jax_splitk_reduce_v1"};
  return kNames[static_cast<int>(kind)];
}

// Adds the three parameters that every handler ends with.
template <class Binding>
auto BindCall(Binding binding) {
  return std::move(binding).RemainingArgs().RemainingRets().Attrs();
}

struct XlaCall {
  Call call;
  void* workspace = nullptr;
  int64_t workspace_bytes = 0;
};

// Checks what only XLA's form can get wrong, and leaves the rest to Describe. Throws std::invalid_argument.
XlaCall Decode(Kind kind, XlaArgs args, XlaRets rets, XlaAttrs attrs);

// Runs `body`, and returns what it throws as an error: no exception may cross XLA's C interface.
template <class Body>
xla::ffi::Error Guarded(Body&& body) {
  const std::string_view prefix = "jax_splitk: ";
  try {
    body();
    return xla::ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return xla::ffi::Error::InvalidArgument(std::string(prefix) + error.what());
  } catch (const std::exception& error) {
    return xla::ffi::Error::Internal(std::string(prefix) + error.what());
  }
}

}  // namespace splitk
