// Tells the host which of the build's architectures the driver chose. A Hopper GPU may be running the portable code.
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/ptx/sync.cuh"

namespace splitk {
namespace {

__global__ __launch_bounds__(SPLITK_HOPPER ? kHopperMark : kHopperMark / 2) void Marker() {}

}  // namespace

const void* MarkerKernel() { return reinterpret_cast<const void*>(Marker); }

}  // namespace splitk
