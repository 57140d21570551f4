// The CUDA runtime's functions. A launch checks a GPU's limits and runs at once, and every error is an exception.
#include <cstring>

#include "tests/emulator/machine/state.h"

using namespace emulator;

namespace {

struct Allowed {
  size_t shared_bytes = 48 * 1024;
  unsigned cluster = kHopper ? 8 : 1;
};

std::map<const void*, Allowed> allowed;

void Require(bool holds, const char* what, dim3 size) {
  if (!holds) Fail("a launch cannot have %s of (%u, %u, %u)", what, size.x, size.y, size.z);
}

uint64_t Volume(dim3 size) { return uint64_t{size.x} * size.y * size.z; }

}  // namespace

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed) {
    if (kHopper) allowed[kernel].cluster = value ? 16 : 8;
  } else {
    if (value > (kHopper ? 227 : 163) * 1024) Fail("a kernel cannot have %d bytes of shared memory", value);
    allowed[kernel].shared_bytes = value;
  }
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  const dim3 grid = config->gridDim, block = config->blockDim;
  launch = {kernel, static_cast<char*>(arguments[0]), grid,  block,
            {},     config->dynamicSmemBytes,         false, launch.number + 1};
  for (const cudaLaunchAttribute* a = config->attrs; a != config->attrs + config->numAttrs; ++a) {
    if (a->id == cudaLaunchAttributeClusterDimension) {
      launch.cluster = {a->val.clusterDim.x, a->val.clusterDim.y, a->val.clusterDim.z};
    } else {
      launch.dependent = a->val.programmaticStreamSerializationAllowed;
    }
  }
  const dim3 size = launch.cluster;
  Require(Volume(grid) > 0 && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535, "a grid", grid);
  Require(Volume(block) > 0 && Volume(block) <= 1024 && block.z <= 64, "blocks", block);
  Require(Volume(size) > 0 && Volume(size) <= allowed[kernel].cluster, "clusters", size);
  Require(grid.x % size.x == 0 && grid.y % size.y == 0 && grid.z % size.z == 0, "part of a cluster in a grid", grid);
  if (launch.shared_bytes > allowed[kernel].shared_bytes) {
    Fail("a launch asks for %zu bytes of shared memory, and may have %zu", launch.shared_bytes,
         allowed[kernel].shared_bytes);
  }
  RunGrid();
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  launch.dependent = false;
  CheckGlobal("cudaMemcpyAsync", from, bytes, 1, false);
  CheckGlobal("cudaMemcpyAsync", to, bytes, 1, true);
  const uintptr_t x = reinterpret_cast<uintptr_t>(to), y = reinterpret_cast<uintptr_t>(from);
  if (x < y + bytes && y < x + bytes) Fail("cudaMemcpyAsync cannot copy between ranges that overlap");
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t) {
  launch.dependent = false;
  if (bytes > 0) CheckGlobal("cudaMemsetAsync", to, bytes, 1, true);
  std::memset(to, byte, bytes);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long) {
  const bool known = std::strcmp(name, "cuTensorMapEncodeTiled") == 0;
  *function = known ? reinterpret_cast<void*>(cuTensorMapEncodeTiled) : nullptr;
  return cudaSuccess;
}
