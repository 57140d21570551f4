#include "ffi/cuda/host/handler.h"

#include "ffi/call/xla_call.h"
#include "ffi/cuda/host/launch.h"

namespace splitk {
namespace {

namespace ffi = xla::ffi;

template <Kind kKind>
ffi::Error Handle(cudaStream_t stream, XlaArgs args, XlaRets rets, XlaAttrs attrs) {
  return Guarded([&] {
    const XlaCall decoded = Decode(kKind, args, rets, attrs);
    Launch(Describe(decoded.call), nullptr, {decoded.workspace, decoded.workspace_bytes}, stream);
  });
}

template <Kind kKind>
XLA_FFI_Error* Entry(XLA_FFI_CallFrame* frame) {
  static const auto* handler = BindCall(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>())
                                   .To(Handle<kKind>, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  return handler->Call(frame);
}

}  // namespace

XLA_FFI_Handler* CudaHandlerOf(Kind kind) {
  if (kind == Kind::kGemm) return Entry<Kind::kGemm>;
  return kind == Kind::kPartials ? Entry<Kind::kPartials> : Entry<Kind::kReduce>;
}

}  // namespace splitk
