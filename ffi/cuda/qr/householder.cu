// The instances of the kernels in householder.cuh.
#include "ffi/cuda/qr/householder.cuh"

namespace splitk::qr {
namespace {

template <class T, int kCols>
const void* Instance(bool expand) {
  return reinterpret_cast<const void*>(expand ? Expand<T, kCols> : Factor<T, kCols>);
}

const void* Find(Scalar scalar, int cols_per_thread, bool expand) {
  const bool wide = cols_per_thread == 8;
  if (scalar == Scalar::kF32) return wide ? Instance<float, 8>(expand) : Instance<float, 4>(expand);
  if (scalar == Scalar::kF64) return wide ? Instance<double, 8>(expand) : Instance<double, 4>(expand);
  if (scalar == Scalar::kC64) return wide ? Instance<Complex<float>, 8>(expand) : Instance<Complex<float>, 4>(expand);
  return wide ? nullptr : Instance<Complex<double>, 4>(expand);
}

}  // namespace

const void* FactorKernel(Scalar scalar, int cols_per_thread) { return Find(scalar, cols_per_thread, false); }
const void* ExpandKernel(Scalar scalar, int cols_per_thread) { return Find(scalar, cols_per_thread, true); }

}  // namespace splitk::qr
