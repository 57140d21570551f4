#include "ffi/cuda/host/direct.h"

#include <algorithm>
#include <cmath>

#include "ffi/cuda/host/handler.h"
#include "ffi/cuda/host/runtime.h"

namespace splitk {
namespace {

template <class Handle, cudaError_t (*kDestroy)(Handle)>
struct Owned {
  Handle handle = nullptr;
  ~Owned() {
    if (handle) kDestroy(handle);
  }
};

}  // namespace

DeviceBuffer::DeviceBuffer(size_t bytes) : bytes_(bytes) { Check(cudaMalloc(&data_, bytes), "allocating"); }

DeviceBuffer::~DeviceBuffer() { cudaFree(data_); }

void DeviceBuffer::Upload(uintptr_t host) {
  Check(cudaMemcpy(data_, reinterpret_cast<const void*>(host), bytes_, cudaMemcpyHostToDevice), "uploading");
}

void DeviceBuffer::Download(uintptr_t host) const {
  Check(cudaMemcpy(reinterpret_cast<void*>(host), data_, bytes_, cudaMemcpyDeviceToHost), "downloading");
}

void DeviceBuffer::Fill(int byte) { Check(cudaMemset(data_, byte, bytes_), "filling a buffer"); }

void LaunchAndWait(const Call& call, const std::optional<Plan>& plan, uintptr_t workspace, int64_t workspace_bytes) {
  Enqueue(call, plan, {reinterpret_cast<void*>(workspace), workspace_bytes}, nullptr);
  Check(cudaStreamSynchronize(nullptr), "running a kernel");
}

double TimeMicroseconds(const std::vector<Call>& calls, const std::optional<Plan>& plan, uintptr_t workspace,
                        int64_t workspace_bytes, int replays) {
  Owned<cudaStream_t, cudaStreamDestroy> stream;
  Owned<cudaGraph_t, cudaGraphDestroy> graph;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable;
  Check(cudaStreamCreate(&stream.handle), "creating a stream");
  Check(cudaStreamBeginCapture(stream.handle, cudaStreamCaptureModeRelaxed), "recording a graph");
  try {
    for (const Call& call : calls)
      Enqueue(call, plan, {reinterpret_cast<void*>(workspace), workspace_bytes}, stream.handle);
  } catch (...) {
    cudaStreamEndCapture(stream.handle, &graph.handle);
    throw;
  }
  Check(cudaStreamEndCapture(stream.handle, &graph.handle), "recording a graph");
  Check(cudaGraphInstantiate(&executable.handle, graph.handle), "instantiating a graph");

  std::vector<Owned<cudaEvent_t, cudaEventDestroy>> ends(replays + 1);
  for (auto& end : ends) {
    Check(cudaEventCreate(&end.handle), "creating an event");
    Check(cudaGraphLaunch(executable.handle, stream.handle), "replaying a graph");
    Check(cudaEventRecord(end.handle, stream.handle), "recording an event");
  }
  Check(cudaStreamSynchronize(stream.handle), "running a graph");
  float least = INFINITY;
  for (int i = 0; i < replays; ++i) {
    float milliseconds = 0;
    Check(cudaEventElapsedTime(&milliseconds, ends[i].handle, ends[i + 1].handle), "reading an event");
    least = std::min(least, milliseconds);
  }
  return least * 1e3 / calls.size();
}

}  // namespace splitk
