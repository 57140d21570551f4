#include "ffi/cuda/qr/householder.cuh"

namespace splitk::qr {

QrKernels ComplexKernels(Scalar scalar, int shape) {
  return scalar == Scalar::kC64 ? KernelsOf<Complex<float>, Scalar::kC64>(shape)
                                : KernelsOf<Complex<double>, Scalar::kC128>(shape);
}

}  // namespace splitk::qr
