#include "ffi/cuda/host/runtime.h"

#include <cmath>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

#include "ffi/cuda/kernels.h"
#include "ffi/layout/reject.h"

namespace splitk {
namespace {

int CurrentOrdinal() {
  int ordinal = 0;
  Check(cudaGetDevice(&ordinal), "finding the GPU");
  return ordinal;
}

}  // namespace

void Check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const bool old_driver = status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion;
  const char* advice = old_driver ? ". Update the NVIDIA driver"
                       : status == cudaErrorNoKernelImageForDevice
                           ? ". Build jax_splitk with this GPU in JAX_SPLITK_CUDA_ARCHITECTURES"
                           : "";
  throw std::runtime_error(std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status) + advice);
}

Device DescribeDevice(int ordinal) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    Check(cudaDeviceGetAttribute(&value, name, ordinal), "describing the GPU");
    return value;
  };
  if (const int major = attribute(cudaDevAttrComputeCapabilityMajor); major < 8) {
    Reject("the kernels need compute capability 8.0 or later, and this GPU has ", major, ".",
           attribute(cudaDevAttrComputeCapabilityMinor), "; use jnp.dot on it");
  }
  const int previous = CurrentOrdinal();
  if (previous != ordinal) Check(cudaSetDevice(ordinal), "choosing the GPU");
  cudaFuncAttributes marker;
  const cudaError_t status = cudaFuncGetAttributes(&marker, MarkerKernel());
  if (previous != ordinal) cudaSetDevice(previous);
  Check(status, "loading the kernels");
  // Two transfers in each cycle, of a clock in kHz and a width in bits.
  const double rate = 2e-6 * attribute(cudaDevAttrMemoryClockRate) * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
  return {true, attribute(cudaDevAttrMultiProcessorCount), attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          marker.maxThreadsPerBlock == kHopperMark, static_cast<int>(std::lround(rate / 100)) * 100};
}

Device CurrentDevice() {
  thread_local std::map<int, Device> known;
  const int ordinal = CurrentOrdinal();
  const auto found = known.find(ordinal);
  return found != known.end() ? found->second : known[ordinal] = DescribeDevice(ordinal);
}

bool HoldsClusters(const void* kernel, const cudaLaunchConfig_t& launch, int cluster_blocks) {
  thread_local std::map<std::pair<int, int>, int> known;
  int& clusters = known[{CurrentOrdinal(), cluster_blocks}];
  if (clusters == 0) Check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &launch), "counting clusters");
  return int64_t{launch.gridDim.x} * launch.gridDim.y <= int64_t{clusters} * cluster_blocks;
}

}  // namespace splitk
