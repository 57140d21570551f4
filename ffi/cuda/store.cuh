// From quads to the output or the workspace. Lane 4g + t of a fragment holds rows g and g + 8 (2g and 2g + 1 when
// they are interleaved) of columns 2t and 2t + 1.
#pragma once

#include <cstdint>

#include "ffi/cuda/block.cuh"
#include "ffi/cuda/ptx/copy.cuh"
#include "ffi/planner/tiles.h"

namespace splitk {

// Whether the fragment that starts at (row, col) has anything to store.
SPLITK_DEVICE bool Wanted(const Destination& to, int row, int col) {
  return row < to.m && col < to.n && (!to.mirror || row < col + kFragmentCols);
}

// Lane 0's quad of the fragment at (row, col). Other fragments of that row follow it.
template <class Acc>
SPLITK_DEVICE Quad<Acc>* InWorkspace(const Destination& to, uint32_t entry, uint32_t row, uint32_t col) {
  const uint32_t fragment = (entry * to.fragment_rows.value() + row / kFragmentRows) * to.fragment_cols.value();
  return static_cast<Quad<Acc>*>(to.workspace) +
         (uint64_t{blockIdx.y} * to.group_fragments + fragment + col / kFragmentCols) * 32;
}

// Starts the epilogue's operands for one element on their way from memory.
SPLITK_DEVICE void PrefetchEpilogue(const Destination& to, uint32_t entry, int row, int col) {
  if (to.epilogue.plain || row >= to.m || col >= to.n) return;
  const auto prefetch = [&](const Matrix& matrix, Role role) {
    if (!matrix.present) return;
    const int64_t index = to.batch.Offset(role, entry) + row * matrix.row_stride + col * matrix.col_stride;
    ptx::Prefetch(static_cast<const char*>(matrix.data) + index * SizeOf(matrix.dtype));
  };
  prefetch(to.epilogue.alpha, kAlpha);
  prefetch(to.epilogue.bias, kBias);
}

template <class Acc>
class QuadWriter {
 public:
  SPLITK_DEVICE QuadWriter(const Destination& to, uint32_t entry, int64_t offset, int lane)
      : to_(to),
        writer_(to.epilogue, to.batch, entry, offset),
        row_(lane / 4 * (to.interleaved ? 2 : 1)),
        row_step_(to.interleaved ? 1 : 8),
        col_(lane % 4 * 2) {}

  SPLITK_DEVICE int row() const { return row_; }
  SPLITK_DEVICE int col() const { return col_; }

  // Stores this lane's quad of the fragment at (row, col).
  SPLITK_DEVICE void operator()(int row, int col, const Quad<Acc>& quad) const {
    row += row_;
    col += col_;
    if (to_.epilogue.plain && !to_.mirror && std::is_same_v<Acc, float>) return StorePlain(row, col, quad);
#pragma unroll 1
    for (int side = 0; side <= to_.mirror; ++side) {
      // Every load comes before the first store, so that their latencies overlap.
      Quad<Acc> values = quad;
      if (!to_.epilogue.plain) {
        ForEach(row, col, side, [&](int i, int r, int c) { values.v[i] = writer_.Apply(r, c, quad.v[i]); });
      }
      ForEach(row, col, side, [&](int i, int r, int c) { writer_.Store(r, c, values.v[i]); });
    }
  }

 private:
  template <class Visit>
  SPLITK_DEVICE void ForEach(int row, int col, int side, Visit visit) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int r = row + i / 2 * row_step_, c = col + i % 2;
      if (r < to_.m && c < to_.n && (!to_.mirror || r + side <= c)) visit(i, side ? c : r, side ? r : c);
    }
  }

  SPLITK_DEVICE void StorePlain(int row, int col, const Quad<Acc>& quad) const {
    const Matrix& out = to_.epilogue.out;
    const bool rows[] = {row < to_.m, row + row_step_ < to_.m}, cols[] = {col < to_.n, col + 1 < to_.n};
    const auto store = [&](auto convert) {
      auto* first = static_cast<decltype(convert(0.f))*>(out.data) + writer_.Index(row, col);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (rows[i / 2] && cols[i % 2]) {
          first[i / 2 * row_step_ * out.row_stride + i % 2 * out.col_stride] = convert(quad.v[i]);
        }
      }
    };
    if (out.dtype == DType::kBF16) {
      store([](float x) { return ToBF16(x); });
    } else if (out.dtype == DType::kF16) {
      store([](float x) { return ToF16(x); });
    } else {
      store([](float x) { return x; });
    }
  }

  const Destination& to_;
  Writer<Acc> writer_;
  int row_, row_step_, col_;
};

}  // namespace splitk
