#include "ffi/cuda/host/runtime.h"

#include <cmath>
#include <future>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

#include "ffi/cuda/kernels.h"
#include "ffi/layout/partition.h"
#include "ffi/layout/reject.h"

namespace splitk {
namespace {

int CurrentOrdinal() {
  int ordinal = 0;
  Check(cudaGetDevice(&ordinal), "finding the GPU");
  return ordinal;
}

// Of blocks that each take a whole multiprocessor, so that any kernel's cluster of this size fits.
int LargestCluster(int shared_bytes) {
  const void* const kernel = MarkerKernel();
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), "sizing clusters");
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "sizing clusters");
  for (unsigned size = kMaxCluster; size > 1; --size) {
    cudaLaunchAttribute attribute{};
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t launch{dim3(size), dim3(32), static_cast<size_t>(shared_bytes), nullptr, &attribute, 1};
    int clusters = 0;
    if (cudaOccupancyMaxActiveClusters(&clusters, kernel, &launch) == cudaSuccess && clusters > 0) return size;
    cudaGetLastError();  // A size that the GPU does not support is an error.
  }
  return 1;
}

Device DescribeCurrent(int ordinal) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    Check(cudaDeviceGetAttribute(&value, name, ordinal), "describing the GPU");
    return value;
  };
  if (const int major = attribute(cudaDevAttrComputeCapabilityMajor); major < 8) {
    Reject("the kernels need compute capability 8.0 or later, and this GPU has ", major, ".",
           attribute(cudaDevAttrComputeCapabilityMinor), "; use jnp.dot on it");
  }
  cudaFuncAttributes marker;
  Check(cudaFuncGetAttributes(&marker, MarkerKernel()), "loading the kernels");
  const bool hopper = marker.maxThreadsPerBlock == kHopperMark;
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  // Two transfers in each cycle, of a clock in kHz and a width in bits.
  const double rate = 2e-6 * attribute(cudaDevAttrMemoryClockRate) * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
  return {.gpu = true,
          .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
          .shared_bytes = shared_bytes,
          .hopper = hopper,
          .memory_rate = static_cast<int>(std::lround(rate / 100)) * 100,
          .largest_cluster = hopper ? LargestCluster(shared_bytes) : 1};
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

// On a thread of its own: putting this thread's device back afterwards would create a context on that one, which is
// GPU 0 if none was ever chosen.
Device DescribeDevice(int ordinal) {
  const auto describe = [ordinal] {
    Check(cudaSetDevice(ordinal), "choosing the GPU");
    return CurrentDevice();
  };
  return std::async(std::launch::async, describe).get();
}

Device CurrentDevice() {
  thread_local std::map<int, Device> known;
  const int ordinal = CurrentOrdinal();
  const auto found = known.find(ordinal);
  return found != known.end() ? found->second : known[ordinal] = DescribeCurrent(ordinal);
}

void AllowSharedBytes(const void* kernel, int bytes) {
  thread_local std::map<std::pair<int, const void*>, bool> known;
  bool& allowed = known[{CurrentOrdinal(), kernel}];
  if (allowed) return;
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "asking for shared memory");
  allowed = true;
}

bool HoldsClusters(const void* kernel, const cudaLaunchConfig_t& launch, int cluster_blocks) {
  thread_local std::map<std::pair<int, int>, int> known;
  int& clusters = known[{CurrentOrdinal(), cluster_blocks}];
  if (clusters == 0) Check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &launch), "counting clusters");
  return int64_t{launch.gridDim.x} * launch.gridDim.y <= int64_t{clusters} * cluster_blocks;
}

}  // namespace splitk
