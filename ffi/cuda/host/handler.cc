#include "ffi/cuda/host/handler.h"

#include <atomic>

#include "ffi/call/overlap.h"
#include "ffi/cuda/host/launch.h"
#include "ffi/cuda/host/runtime.h"
#include "ffi/layout/reject.h"
#include "ffi/planner/memo.h"

namespace splitk {
namespace {

namespace ffi = xla::ffi;

// Takes room for the result off the end of the workspace.
void* TakeRoom(Workspace& workspace, int64_t bytes) {
  if (workspace.bytes < bytes) {
    Reject("the result shares memory with an operand, and the workspace (", workspace.bytes,
           " bytes) has no room for a copy of it (", bytes,
           " bytes). Export the program again with this release, or pass the result through lax.optimization_barrier");
  }
  workspace.bytes = (workspace.bytes - bytes) / 16 * 16;
  return static_cast<char*>(workspace.data) + workspace.bytes;
}

std::atomic<int64_t> handled_calls = 0;

template <Target kTarget>
ffi::Error Handle(cudaStream_t stream, XlaArgs args, XlaRets rets, XlaAttrs attrs) {
  handled_calls.fetch_add(1, std::memory_order_relaxed);
  return Guarded([&] {
    const XlaCall decoded = Decode(kTarget, args, rets, attrs);
    Enqueue(decoded.call, std::nullopt, decoded.workspace, stream);
  });
}

template <Target kTarget>
XLA_FFI_Error* Entry(XLA_FFI_CallFrame* frame) {
  static const auto* handler = BindCall(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>())
                                   .To(Handle<kTarget>, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  return handler->Call(frame);
}

}  // namespace

void Enqueue(const Call& call, const std::optional<Plan>& plan, Workspace workspace, cudaStream_t stream) {
  Problem problem = Describe(call);
  if (problem.empty()) return;
  workspace = UsableWorkspace(call, workspace);
  const Array& out = *call.arrays[kOut];
  void*& written = problem.epilogue.out.data;
  if (ResultOverlapsOperand(call)) written = TakeRoom(workspace, BytesOf(out));

  const Device device = CurrentDevice();
  const auto choose = [&] { return problem.needs_plan() ? RememberedPlan(problem, device, workspace.bytes) : Plan{}; };
  Launch(problem, plan ? *plan : choose(), device, workspace, stream);
  if (written != out.data) {
    Check(cudaMemcpyAsync(out.data, written, BytesOf(out), cudaMemcpyDeviceToDevice, stream), "copying the result");
  }
}

int64_t HandledCalls() { return handled_calls; }

XLA_FFI_Handler* CudaHandlerOf(Target target) {
  constexpr XLA_FFI_Handler* kEntries[] = {Entry<Target::kGemmV1>, Entry<Target::kPartialsV1>, Entry<Target::kReduceV1>,
                                           Entry<Target::kGemmV2>};
  return kEntries[static_cast<int>(target)];
}

}  // namespace splitk
