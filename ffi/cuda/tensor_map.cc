#include "ffi/cuda/tensor_map.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "ffi/cuda/runtime.h"

namespace splitk {
namespace {

// Looked up at run time, so that the module loads without a driver.
auto Encoder() {
  static const auto encode = [] {
    void* function = nullptr;
    Check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "looking for tensor maps");
    if (!function) throw std::runtime_error("the NVIDIA driver has no tensor maps; update it");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  return encode;
}

CUtensorMapSwizzle SwizzleOf(int line_bytes) {
  if (line_bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
  if (line_bytes == 64) return CU_TENSOR_MAP_SWIZZLE_64B;
  return line_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B : CU_TENSOR_MAP_SWIZZLE_NONE;
}

}  // namespace

Boxes MapOperand(const Problem& problem, Role role, const StagedOperand& layout, bool wgmma, int variant, CUtensorMap& map, BatchSteps& steps) {
  if (layout.copy != Copy::kBoxes) return {};

  // In a dense array the least batch stride divides the others, so one axis can reach every entry.
  const Batch& batch = problem.batch;
  int64_t least = 0, span = 1;
  for (int64_t stride : batch.stride[role]) {
    if (stride > 0) least = least ? std::min(least, stride) : stride;
  }
  for (int axis = 0; least > 0 && axis < batch.rank; ++axis) {
    steps.along[axis] = static_cast<int>(batch.stride[role][axis] / least);
    span += int64_t{steps.along[axis]} * (batch.size[axis].value() - 1);
  }

  // An axis of size 1 has stride 0 in the problem, and may have any other here.
  const cuuint64_t rows = role == kA ? problem.m : problem.n, k = problem.k;
  const int unit = layout.element_bytes << layout.log2_packing;
  const cuuint64_t sizes[] = {(layout.k_outer ? rows : k) >> layout.log2_packing, layout.k_outer ? k : rows,
                              static_cast<cuuint64_t>(span)};
  const cuuint64_t line_stride = layout.line_stride ? layout.line_stride : RoundUp(sizes[0] * unit, 16);
  const cuuint64_t strides[] = {line_stride, least ? static_cast<cuuint64_t>(least) * layout.element_bytes : line_stride};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(layout.pitch / unit), static_cast<cuuint32_t>(layout.box_lines), 1};
  const cuuint32_t dense[] = {1, 1, 1};
  constexpr CUtensorMapDataType kTypes[] = {CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                            CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_DATA_TYPE_UINT64};
  const CUresult status =
      Encoder()(&map, layout.rounded && layout.element_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : kTypes[__builtin_ctz(unit)], 3, (role == kA ? problem.a : problem.b).data, sizes, strides, box, dense,
                CU_TENSOR_MAP_INTERLEAVE_NONE, wgmma ? SwizzleOf(layout.pitch) : CU_TENSOR_MAP_SWIZZLE_NONE,
                variant & 8 ? CU_TENSOR_MAP_L2_PROMOTION_NONE : CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("CUDA refused a tensor map with error " + std::to_string(status));
  constexpr int16_t kStep = 64, kNone = 0;
  return {layout.box_lines * layout.pitch, wgmma ? kStep : kNone, wgmma ? kNone : kStep, layout.log2_packing, layout.k_outer, layout.read_once};
}

}  // namespace splitk
