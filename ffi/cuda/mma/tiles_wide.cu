#include "ffi/cuda/mma/kernel.cuh"

namespace splitk {

const void* MmaKernelWide(const Tile& tile) {
  return FindMmaKernel<Kernel::kMma, false, Math::kTf32, Math::kTf32x3, Math::kF64>(tile);
}

}  // namespace splitk
