#include "ffi/cpu/handler.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "ffi/call/xla_call.h"
#include "ffi/cpu/stages.h"
#include "ffi/planner/planner.h"

namespace splitk::cpu {
namespace {

namespace ffi = xla::ffi;

// Runs a call's stages on XLA's thread pool. No thread ever waits for another, since the pool may be full of callers:
// workers claim tasks until none is left, and whoever finishes a stage's last task starts the next stage.
class Execution : public std::enable_shared_from_this<Execution> {
 public:
  Execution(ffi::ThreadPool pool, std::vector<Stage> stages, ffi::Promise done)
      : pool_(pool), stages_(std::move(stages)), progress_(stages_.size()), done_(std::move(done)) {}

  // XLA may free the pool's context once the call is done. It is still alive here, because this thread holds a task
  // back until it has scheduled the helpers.
  void Start(size_t stage) {
    if (stage == stages_.size() || failed_) return Finish();
    progress_[stage].claimed = 1;
    const int64_t tasks = stages_[stage].tasks;
    for (int64_t helpers = tasks > 1 ? std::min(pool_.num_threads(), tasks) - 1 : 0; helpers > 0; --helpers) {
      pool_.Schedule([self = shared_from_this(), stage] { self->Work(stage, self->progress_[stage].claimed++); });
    }
    Work(stage, 0);
  }

 private:
  struct Progress {
    std::atomic<int64_t> claimed{0}, finished{0};
  };

  void Work(size_t stage, int64_t task) {
    const int64_t tasks = stages_[stage].tasks;
    int64_t finished = 0;
    for (; task < tasks; task = progress_[stage].claimed++, ++finished) {
      ffi::Error error = Guarded([&] { stages_[stage].run(task); });
      if (error.failure() && !failed_.exchange(true)) error_ = std::move(error);
    }
    if (finished > 0 && (progress_[stage].finished += finished) == tasks) Start(stage + 1);
  }

  void Finish() { failed_ ? done_.SetError(error_) : done_.SetAvailable(); }

  ffi::ThreadPool pool_;
  const std::vector<Stage> stages_;
  std::vector<Progress> progress_;
  ffi::Promise done_;
  std::atomic<bool> failed_{false};
  ffi::Error error_;
};

template <Kind kKind>
ffi::Future Handle(ffi::ThreadPool pool, XlaArgs args, XlaRets rets, XlaAttrs attrs) {
  ffi::Promise done;
  ffi::Future future(done);
  std::shared_ptr<Execution> execution;
  ffi::Error error = Guarded([&] {
    const XlaCall decoded = Decode(kKind, args, rets, attrs);
    const Problem problem = Describe(decoded.call);
    const Plan plan = problem.needs_plan() ? MakePlan(problem, Device{}, decoded.workspace_bytes) : Plan{};
    std::vector<Stage> stages = MakeStages(problem, plan, decoded.workspace, decoded.workspace_bytes);
    execution = std::make_shared<Execution>(pool, std::move(stages), done);
  });
  error.failure() ? done.SetError(std::move(error)) : execution->Start(0);
  return future;
}

template <Kind kKind>
XLA_FFI_Error* Entry(XLA_FFI_CallFrame* frame) {
  static const auto* handler = BindCall(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()).To(Handle<kKind>).release();
  return handler->Call(frame);
}

}  // namespace

XLA_FFI_Handler* HandlerOf(Kind kind) {
  if (kind == Kind::kGemm) return Entry<Kind::kGemm>;
  return kind == Kind::kPartials ? Entry<Kind::kPartials> : Entry<Kind::kReduce>;
}

}  // namespace splitk::cpu
