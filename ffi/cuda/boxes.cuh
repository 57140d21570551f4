// Loads one operand's part of a stage with TMA. ffi/cuda/tensor_map.h describes the map.
#pragma once

#include <cstdint>

#include "ffi/cuda/params.h"
#include "ffi/cuda/ptx/copy.cuh"

namespace splitk {

// The coordinate of a batch entry along the map's third axis.
SPLITK_DEVICE int BatchCoordinate(const BatchSteps& steps, const Batch& batch, uint32_t entry) {
  int z = 0;
#pragma unroll 1
  for (int axis = 0; entry != 0; ++axis) z += batch.size[axis].Pop(entry) * steps.along[axis];
  return z;
}

// By one thread.
SPLITK_DEVICE void LoadBoxes(const CUtensorMap& map, const Boxes& boxes, int count, uint32_t to, int row, int k, int z,
                             uint32_t barrier) {
  int x = (boxes.k_outer ? row : k) >> boxes.log2_packing, y = boxes.k_outer ? k : row;
#pragma unroll 1
  do {
    ptx::CopyBox(to, &map, x, y, z, barrier, ptx::CachePolicy(boxes.read_once));
    to += boxes.bytes, x += boxes.x_step, y += boxes.y_step;
  } while (--count > 0);
}

}  // namespace splitk
