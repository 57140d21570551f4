#include "ffi/cuda/host/tensor_map.h"

#include <stdexcept>
#include <string>

#include "ffi/cuda/host/runtime.h"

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

BatchSteps MapOperand(const Problem& problem, Role role, const StagedOperand& layout, bool whole_lines,
                      CUtensorMap& map) {
  BatchSteps steps{};
  if (layout.copy != Copy::kTmaTensor) return steps;

  // One axis, in steps of the least stride, reaches every batch entry.
  const Batch& batch = problem.batch;
  const int64_t least = LeastBatchStride(problem, role);
  int64_t span = 1;
  for (int axis = 0; least > 0 && axis < batch.rank; ++axis) {
    steps.along[axis] = static_cast<int>(batch.stride[role][axis] / least);
    span += int64_t{steps.along[axis]} * (batch.size[axis].value() - 1);
  }

  const int64_t rows = role == kA ? problem.m : problem.n;
  const int64_t whole_line = (layout.mn_major ? rows : problem.k) * layout.element_bytes;
  const int64_t segment = layout.segmented ? layout.line_bytes : whole_line;
  const int unit = layout.element_bytes << layout.log2_packing;
  cuuint32_t rank = 0, box[4], dense[] = {1, 1, 1, 1};
  cuuint64_t sizes[4], strides[4];
  const auto add_axis = [&](int64_t size, int64_t stride, int in_box) {
    // An axis of size 1 may have any stride that TMA takes.
    sizes[rank] = size, strides[rank] = size > 1 ? stride : RoundUp(whole_line, 16), box[rank++] = in_box;
  };
  add_axis(segment / unit, unit, layout.pitch / unit);
  if (!whole_lines) add_axis(whole_line / segment, segment, 1);
  add_axis(layout.mn_major ? problem.k : rows, layout.line_stride, layout.box_lines);
  add_axis(span, least * layout.element_bytes, 1);

  // Of a K-major operand the next stage wants the rest of the 256 bytes, and memory delivers them faster together.
  const CUtensorMapL2promotion promotion =
      layout.mn_major ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  constexpr CUtensorMapDataType kTypes[] = {CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                            CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_DATA_TYPE_UINT64};
  const CUresult status = Encoder()(&map, kTypes[__builtin_ctz(unit)], rank, (role == kA ? problem.a : problem.b).data,
                                    sizes, strides + 1, box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                    layout.swizzled ? SwizzleOf(layout.pitch) : CU_TENSOR_MAP_SWIZZLE_NONE, promotion,
                                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("CUDA refused a tensor map with error " + std::to_string(status));
  return steps;
}

}  // namespace splitk
