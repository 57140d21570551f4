#include "ffi/cuda/mma/kernel.cuh"

namespace splitk {

const void* MmaKernel8Bit(const Tile& tile) {
  return FindMmaKernel<Kernel::kMma, false, Math::kByteF16, Math::kByteBF16, Math::kFp8, Math::kInt8>(tile);
}

}  // namespace splitk
