// From XLA's call frame to a Call, for the handlers of both back ends. The frame, and every context that is decoded
// from it, lives only until the handler returns.
#pragma once

#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "ffi/call/call.h"
#include "ffi/layout/plan.h"
#include "xla/ffi/api/ffi.h"

namespace splitk {

using XlaArgs = xla::ffi::RemainingArgs;
using XlaRets = xla::ffi::RemainingRets;
using XlaAttrs = xla::ffi::Dictionary;

enum class Target : uint8_t { kGemmV1, kPartialsV1, kReduceV1, kGemmV2 };

constexpr const char* kTargetNames[] = {"jax_splitk_gemm_v1", "jax_splitk_partials_v1", "jax_splitk_reduce_v1",
                                        "jax_splitk_gemm_v2"};

constexpr const char* NameOf(Target target) { return kTargetNames[static_cast<int>(target)]; }

// Adds the three parameters that every handler ends with.
template <class Binding>
auto BindCall(Binding binding) {
  return std::move(binding).RemainingArgs().RemainingRets().Attrs();
}

struct XlaCall {
  Call call;
  Workspace workspace;
};

// Checks what only XLA's form can get wrong, and leaves the rest to Describe. Throws std::invalid_argument.
XlaCall Decode(Target target, XlaArgs args, XlaRets rets, XlaAttrs attrs);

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
