#include "ffi/cpu/handler.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <vector>

#include "ffi/call/overlap.h"
#include "ffi/call/stack.h"
#include "ffi/cpu/ragged.h"
#include "ffi/cpu/stages.h"
#include "ffi/planner/planner.h"

namespace splitk::cpu {
namespace {

namespace ffi = xla::ffi;

// A stage's tasks, which any number of threads claim one at a time. A helper that starts after the stage has ended
// finds none left, and touches nothing but this object.
class Tasks {
 public:
  explicit Tasks(const Stage& stage) : stage_(&stage), count_(stage.tasks) {}

  void Work() {
    int64_t finished = 0;
    std::exception_ptr error;
    for (int64_t task = claimed_++; task < count_; task = claimed_++, ++finished) {
      try {
        stage_->run(task);
      } catch (...) {
        error = std::current_exception();
      }
    }
    const std::lock_guard lock(mutex_);
    if (error) error_ = error;
    if ((finished_ += finished) == count_) done_.notify_one();
  }

  void Wait() {
    std::unique_lock lock(mutex_);
    done_.wait(lock, [&] { return finished_ == count_; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const Stage* const stage_;
  const int64_t count_;
  std::atomic<int64_t> claimed_ = 0;
  std::mutex mutex_;
  std::condition_variable done_;
  int64_t finished_ = 0;
  std::exception_ptr error_;
};

// The pool's handle points into the call frame, so only the handler's own thread uses it, and the handler returns only
// when all is done. It waits only for tasks that another thread is already running, so a pool full of callers cannot
// deadlock.
void RunOnPool(ffi::ThreadPool& pool, const Stage& stage) {
  const auto tasks = std::make_shared<Tasks>(stage);
  for (int64_t helpers = stage.tasks > 1 ? std::min(pool.num_threads(), stage.tasks) - 1 : 0; helpers > 0; --helpers) {
    pool.Schedule([tasks] { tasks->Work(); });
  }
  tasks->Work();
  tasks->Wait();
}

template <class RunStage>
void Run(const Call& call, const std::optional<Plan>& plan, Workspace workspace, RunStage run_stage) {
  std::vector<Problem> problems = DescribeEach(call);
  workspace = UsableWorkspace(call, workspace);
  std::vector<std::vector<char>> rooms;
  const auto detours = Redirect(call, problems, [&](int64_t bytes) { return rooms.emplace_back(bytes).data(); });
  const auto choose = [&](const Problem& dense, int64_t workspace_bytes) {
    return plan ? *plan : dense.needs_plan() ? MakePlan(dense, Device{}, workspace_bytes) : Plan{};
  };
  for (const Problem& problem : InTurn(std::move(problems), call.gated)) {
    const std::vector<Stage> stages = problem.ragged.present() ? MakeRaggedStages(problem, choose, workspace)
                                                               : MakeStages(problem, choose(problem, workspace.bytes),
                                                                            workspace.data, workspace.bytes);
    for (const Stage& stage : stages) run_stage(stage);
  }
  for (const Detour& detour : detours) std::memcpy(detour.out, detour.written, detour.bytes);
}

template <Target kTarget>
ffi::Error Handle(ffi::ThreadPool pool, XlaArgs args, XlaRets rets, XlaAttrs attrs) {
  return Guarded([&] {
    const XlaCall decoded = Decode(kTarget, args, rets, attrs);
    Run(decoded.call, std::nullopt, decoded.workspace, [&](const Stage& stage) { RunOnPool(pool, stage); });
  });
}

template <Target kTarget>
XLA_FFI_Error* Entry(XLA_FFI_CallFrame* frame) {
  static const auto* handler = BindCall(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()).To(Handle<kTarget>).release();
  return handler->Call(frame);
}

}  // namespace

XLA_FFI_Handler* HandlerOf(Target target) {
  constexpr XLA_FFI_Handler* kEntries[] = {Entry<Target::kGemmV1>, Entry<Target::kPartialsV1>, Entry<Target::kReduceV1>,
                                           Entry<Target::kGemmV2>};
  return kEntries[static_cast<int>(target)];
}

void RunDirectly(const Call& call, const std::optional<Plan>& plan, Workspace workspace) {
  Run(call, plan, workspace, [](const Stage& stage) {
    for (int64_t task = 0; task < stage.tasks; ++task) stage.run(task);
  });
}

}  // namespace splitk::cpu
