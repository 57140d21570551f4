// What Python calls, through ctypes, and handlers that XLA's CPU back end calls. The machine runs one launch at a time.
#include <array>
#include <mutex>
#include <string>
#include <vector>

#include "ffi/cuda/host/handler.h"
#include "tests/emulator/machine/machine.h"

namespace splitk {

void LaunchDoubling(int fault, const float* from, float* to);  // faults.cu.

namespace {

namespace ffi = xla::ffi;

std::mutex machine;

// XLA's buffers are global memory for the length of one call.
class Mapped {
 public:
  Mapped(XlaArgs args, XlaRets rets) {
    for (size_t i = 0; i < args.size(); ++i) Add(*args.get<ffi::AnyBuffer>(i));
    for (size_t i = 0; i < rets.size(); ++i) Add(**rets.get<ffi::AnyBuffer>(i));
  }

  ~Mapped() {
    for (void* data : buffers_) emulator::Unmap(data);
  }

 private:
  void Add(const ffi::AnyBuffer& buffer) {
    // An element of under a byte has no size in XLA's header.
    const size_t bytes = buffer.size_bytes();
    buffers_.push_back(buffer.untyped_data());
    emulator::Map(buffer.untyped_data(), bytes > 0 ? bytes : (buffer.element_count() + 1) / 2);
  }

  std::vector<void*> buffers_;
};

template <size_t kTarget>
XLA_FFI_Error* Entry(XLA_FFI_CallFrame* frame) {
  const auto handle = [](XlaArgs args, XlaRets rets, XlaAttrs attrs) {
    return Guarded([&] {
      const std::lock_guard lock(machine);
      const Mapped mapped(args, rets);
      const XlaCall decoded = Decode(static_cast<Target>(kTarget), args, rets, attrs);
      Enqueue(decoded.call, std::nullopt, decoded.workspace, nullptr);
    });
  };
  static const auto* handler = BindCall(ffi::Ffi::Bind()).To(handle).release();
  return handler->Call(frame);
}

template <size_t... kTargets>
XLA_FFI_Handler* EntryOf(size_t target, std::index_sequence<kTargets...>) {
  return std::array{Entry<kTargets>...}[target];
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void SetBuild(const char* command, const char* folder) { emulator::SetBuild(command, folder); }

size_t SizeOfCallAndPlan() { return sizeof(Call) + sizeof(Plan); }

void Seed(uint64_t seed) {
  const std::lock_guard lock(machine);
  emulator::Seed(seed);
}

void Map(void* data, size_t bytes) {
  const std::lock_guard lock(machine);
  emulator::Map(data, bytes);
}

void Unmap(void* data) {
  const std::lock_guard lock(machine);
  emulator::Unmap(data);
}

// Returns null, or what went wrong. `refused` says whether the call was at fault, rather than a kernel.
const char* LaunchCall(const Call* call, const Plan* plan, void* workspace, int64_t workspace_bytes, bool* refused) {
  thread_local std::string message;
  try {
    const std::lock_guard lock(machine);
    Enqueue(*call, plan ? std::optional(*plan) : std::nullopt, {workspace, workspace_bytes}, nullptr);
    return nullptr;
  } catch (const std::exception& error) {
    *refused = dynamic_cast<const std::invalid_argument*>(&error);
    return (message = error.what()).c_str();
  }
}

// Returns null, or what the emulator found.
const char* LaunchWithFault(int fault, const float* from, float* to) {
  thread_local std::string message;
  try {
    const std::lock_guard lock(machine);
    LaunchDoubling(fault, from, to);
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

// Null after the last.
const char* TargetName(size_t target) { return target < std::size(kTargetNames) ? kTargetNames[target] : nullptr; }

XLA_FFI_Handler* Handler(size_t target) { return EntryOf(target, std::make_index_sequence<std::size(kTargetNames)>{}); }
}
#pragma GCC visibility pop

}  // namespace splitk
