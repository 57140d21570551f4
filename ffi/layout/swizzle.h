// Which output tile and batch entry a block or task works on. The slice is a separate axis.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ffi/layout/problem.h"

namespace splitk {

struct TileIndex {
  uint32_t entry, row, col;
};

// The batch is the slowest axis. Within an entry:
//   identity    M is fastest, in bands of a few tile columns so that blocks that run together share operands in L2;
//   horizontal  N is fastest;
//   symmetric   only the tiles with row <= col exist, column by column (identity) or row by row (horizontal).
class TileOrder {
 public:
  static constexpr uint32_t kBand = 8;

  TileOrder() = default;

  // `rows` and `cols` count tiles as the kernel sees them. With `swapped`, its rows are the caller's N.
  TileOrder(Swizzle swizzle, uint32_t rows, uint32_t cols, bool symmetric, bool swapped)
      : one_column_(cols == 1),
        symmetric_(symmetric),
        horizontal_(swizzle == Swizzle::kHorizontal),
        swapped_(swapped && !symmetric) {
    const uint32_t along_m = swapped ? cols : rows, along_n = swapped ? rows : cols;
    // A band is walked row by row, so one band of every column is the horizontal order.
    const uint32_t band = horizontal_ ? along_n : along_m > kBand ? std::min(along_n, kBand) : 1;
    tiles_ = Divisor(static_cast<uint32_t>(Count(rows, cols, symmetric)));
    band_ = Divisor(band);
    band_tiles_ = Divisor(band * along_m);
    last_band_ = Divisor(std::max(along_n % band, 1u));
    along_n_ = along_n;
  }

  static int64_t Count(int64_t rows, int64_t cols, bool symmetric) {
    return symmetric ? rows * (rows + 1) / 2 : rows * cols;
  }

  SPLITK_INLINE uint32_t tiles() const { return tiles_.value(); }

  // `index` runs up to tiles() times the number of batch entries.
  SPLITK_INLINE TileIndex operator()(uint32_t index) const {
    uint32_t tile = tiles_.Pop(index);
    if (one_column_) return {index, tile, 0};
    if (symmetric_) {
      uint32_t line = 0;
      for (uint32_t length = horizontal_ ? along_n_ : 1; tile >= length; ++line) {
        tile -= length;
        length = horizontal_ ? length - 1 : length + 1;
      }
      return horizontal_ ? TileIndex{index, line, line + tile} : TileIndex{index, tile, line};
    }
    uint32_t m = band_tiles_.Pop(tile);
    const uint32_t first = tile * band_.value();
    const uint32_t n = first + (first + band_.value() <= along_n_ ? band_.Pop(m) : last_band_.Pop(m));
    return swapped_ ? TileIndex{index, n, m} : TileIndex{index, m, n};
  }

 private:
  Divisor tiles_;
  bool one_column_ = true, symmetric_ = false, horizontal_ = false, swapped_ = false;
  Divisor band_, band_tiles_, last_band_;
  uint32_t along_n_ = 1;
};

}  // namespace splitk
