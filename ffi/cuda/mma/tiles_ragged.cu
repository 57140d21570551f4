#include "ffi/cuda/mma/kernel.cuh"

namespace splitk {

const void* MmaKernelRagged(const Tile& tile) {
  return FindMmaKernel<Kernel::kMma, true, Math::kF16, Math::kBF16, Math::kTf32, Math::kTf32x3, Math::kF64>(tile);
}

}  // namespace splitk
