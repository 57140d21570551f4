#include "ffi/cuda/host/handler.h"

#include <algorithm>
#include <atomic>

#include "ffi/call/overlap.h"
#include "ffi/call/stack.h"
#include "ffi/cuda/host/launch.h"
#include "ffi/cuda/host/runtime.h"
#include "ffi/layout/reject.h"
#include "ffi/layout/stack.h"
#include "ffi/planner/memo.h"
#include "ffi/planner/planner.h"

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
  std::vector<Problem> problems = DescribeEach(call);
  if (std::ranges::all_of(problems, &Problem::empty)) return;
  workspace = UsableWorkspace(call, workspace);
  const auto detours = Redirect(call, problems, [&](int64_t bytes) { return TakeRoom(workspace, bytes); });

  const Device device = CurrentDevice();
  const auto choose = [&](const Problem& p) {
    return p.needs_plan() ? RememberedPlan(p, device, workspace.bytes) : Plan{};
  };
  const std::optional<Problem> joined = Joined(problems, call.gated);
  Plan together;
  if (joined) together = plan ? *plan : PlanOfStack(*joined, problems, choose);
  if (joined && !together.apart) {
    Launch(*joined, together, device, workspace, stream, problems);
  } else {
    for (const Problem& p : InTurn(std::move(problems), call.gated)) {
      if (!p.empty()) Launch(p, plan && !joined ? *plan : choose(p), device, workspace, stream);
    }
  }
  for (const Detour& detour : detours) {
    Check(cudaMemcpyAsync(detour.out, detour.written, detour.bytes, cudaMemcpyDeviceToDevice, stream),
          "copying the result");
  }
}

int64_t HandledCalls() { return handled_calls; }

XLA_FFI_Handler* CudaHandlerOf(Target target) {
  constexpr XLA_FFI_Handler* kEntries[] = {Entry<Target::kGemmV1>, Entry<Target::kPartialsV1>, Entry<Target::kReduceV1>,
                                           Entry<Target::kGemmV2>};
  return kEntries[static_cast<int>(target)];
}

}  // namespace splitk
