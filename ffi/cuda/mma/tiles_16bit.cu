#include "ffi/cuda/mma/kernel.cuh"

namespace splitk {

const void* MmaKernel16Bit(const Tile& tile) {
  return FindMmaKernel<Kernel::kMma, false, Math::kF16, Math::kBF16>(tile);
}

}  // namespace splitk
