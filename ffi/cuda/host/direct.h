// Launches without XLA, for tests and sweeps. Not public API.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ffi/call/call.h"
#include "ffi/layout/plan.h"

namespace splitk {

// An allocation of its own, of exactly the size asked for, so that a memory checker sees any overrun.
class DeviceBuffer {
 public:
  explicit DeviceBuffer(size_t bytes);
  DeviceBuffer(const DeviceBuffer&) = delete;
  ~DeviceBuffer();

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data_); }
  void Upload(uintptr_t host);
  void Download(uintptr_t host) const;
  void Fill(int byte);

 private:
  void* data_ = nullptr;
  size_t bytes_;
};

// Runs the call and waits for it.
void LaunchAndWait(const Call& call, const std::optional<Plan>& plan, uintptr_t workspace, int64_t workspace_bytes);

// Records the calls in one CUDA graph, and returns the least time per call over `replays` replays after a first.
double TimeMicroseconds(const std::vector<Call>& calls, const std::optional<Plan>& plan, uintptr_t workspace,
                        int64_t workspace_bytes, int replays);

}  // namespace splitk
