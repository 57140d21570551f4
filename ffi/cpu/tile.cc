#include "ffi/cpu/tile.h"

#include <algorithm>
#include <cmath>

#include "ffi/epilogue.h"

namespace splitk::cpu {
namespace {

template <class Acc>
Acc Element(const Matrix& matrix, int64_t row, int64_t k) {
  const int64_t index = row * matrix.row_stride + k * matrix.col_stride;
  if (SizeOf(matrix.dtype) > 1) return LoadAs<Acc>(matrix.data, matrix.dtype, index);
  const uint8_t bits = static_cast<const uint8_t*>(matrix.data)[index];
  if (matrix.dtype == DType::kI8) return static_cast<int8_t>(bits);
  if (matrix.dtype == DType::kE5M2) return FromF16(bits << 8);
  return (bits & 0x7f) == 0x7f ? NAN : 256 * FromF16((bits & 0x80) << 8 | (bits & 0x7f) << 7);
}

}  // namespace

template <class Acc>
void Multiply(const Tile& tile, Acc* sums) {
  for (int row = 0; row < tile.rows; ++row) {
    for (int col = 0; col < tile.cols; ++col) {
      Acc sum = 0;
      for (int64_t first = 0; first < tile.k; first += 128) {
        Acc chain = 0;
        for (int64_t k = first; k < std::min(first + 128, tile.k); ++k) {
          chain += Element<Acc>(tile.a, row, k) * Element<Acc>(tile.b, col, k);
        }
        sum = Add(sum, chain);
      }
      sums[row * kMaxCpuTile + col] = sum;
    }
  }
}

template void Multiply(const Tile&, float*);
template void Multiply(const Tile&, double*);
template void Multiply(const Tile&, int32_t*);

}  // namespace splitk::cpu
