#include "ffi/cuda/qr/householder.cuh"

namespace splitk::qr {

QrKernels RealKernels(Scalar scalar, int shape) {
  return scalar == Scalar::kF32 ? KernelsOf<float, Scalar::kF32>(shape) : KernelsOf<double, Scalar::kF64>(shape);
}

}  // namespace splitk::qr
