// A tile of rows in a block's registers, and the sums down its columns.
//
// kLanes adjacent threads form a group, which holds kRows whole rows. Lane c of a group has columns c, kLanes + c, ...
// so that the columns still to be reduced stay evenly spread. Row k * kLanes + c, for k < kCols, is row k of group c:
// the row and the column of a pivot then both have the register index k, which is known at compile time. Later rows
// are dealt to the groups in turn, which makes a warp's accesses contiguous.
#pragma once

#include "ffi/cuda/qr/params.h"
#include "ffi/cuda/qr/scalar.cuh"

namespace splitk::qr {

template <class T, int kShape>
struct Tile {
  static constexpr int kLanes = kShapes[kShape].lanes, kCols = kShapes[kShape].cols_per_thread;
  static constexpr int kRows = kShapes[kShape].RowsPerThread(sizeof(T)), kThreads = kShapes[kShape].threads();
  static constexpr int kGroups = kThreads / kLanes, kWarps = kThreads / 32, kWidth = kLanes * kCols;
  static constexpr int kHeight = kGroups * kRows;
  static_assert(kRows >= kCols && kGroups >= kLanes && kThreads >= kWidth && kLanes % 2 == 0);

  // Each warp's part of each column's sum. One load fetches a whole chunk.
  static constexpr int kChunk = 16 / sizeof(T);
  struct alignas(16) Chunk {
    T parts[kChunk];
  };
  using Sums = Chunk[kWarps / kChunk][kWidth];

  const int lane = threadIdx.x % kLanes, group = threadIdx.x / kLanes;
  T x[kCols][kRows];

  SPLITK_DEVICE int Col(int k) const { return k * kLanes + lane; }

  // Calls visit(i, element) for those of this thread's rows that are among the first `rows`. `column` points into the
  // tile's first row. It counts on from row to row: fixed offsets would be kept for the next tile, in spilled
  // registers.
  template <class Element, class Visit>
  SPLITK_DEVICE void ForRows(Element* column, int rows, int pitch, Visit visit) const {
    const int early = group / kLanes * kWidth + group % kLanes, late = kCols * kGroups + group;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int step = i == 0 ? early : i < kCols ? kLanes : i == kCols ? late - early - (kWidth - kLanes) : kGroups;
      column += step * pitch, rows -= step;
      if (rows > 0) visit(i, *column);
    }
  }

  // What lies past `rows` reads as zero.
  SPLITK_DEVICE void Load(int k, const T* column, int rows, int pitch) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) x[k][i] = T{};
    ForRows(column, rows, pitch, [&](int i, const T& element) { x[k][i] = element; });
  }

  SPLITK_DEVICE void Store(T* to, int rows, int cols) const {
#pragma unroll
    for (int k = 0; k < kCols; ++k) {
      ForRows(to + Col(k), Col(k) < cols ? rows : 0, cols, [&](int i, T& element) { element = x[k][i]; });
    }
  }

  // Gives the whole group the column that its lane `owner` has.
  SPLITK_DEVICE void Spread(T (&v)[kRows], const T (&column)[kRows], int owner) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) v[i] = Shuffle(column[i], owner, kLanes);
  }

  // Posts this warp's part of v^H x, for the registers from `first` on. Its groups all store the same bits.
  SPLITK_DEVICE void PostSums(Sums& posted, const T (&v)[kRows], int first) const {
    T sums[kCols];
#pragma unroll
    for (int k = first; k < kCols; ++k) {
      T halves[2] = {};
#pragma unroll
      for (int i = 0; i < kRows; ++i) halves[i % 2] = Fma(Conj(v[i]), x[k][i], halves[i % 2]);
      sums[k] = halves[0] + halves[1];
    }
#pragma unroll
    for (int distance = 16; distance >= kLanes; distance /= 2) {
#pragma unroll
      for (int k = first; k < kCols; ++k) sums[k] = sums[k] + Swap(sums[k], distance);
    }
    const int warp = threadIdx.x / 32;
#pragma unroll
    for (int k = first; k < kCols; ++k) {
      posted[warp / kChunk][Col(k)].parts[warp % kChunk] = sums[k];
    }
  }

  // After a barrier, the whole tile's sum for a column. Every thread gets the same bits.
  SPLITK_DEVICE T Sum(const Sums& posted, int col) const {
    T parts[kWarps];
#pragma unroll
    for (int i = 0; i < kWarps / kChunk; ++i) {
      const Chunk chunk = posted[i][col];
#pragma unroll
      for (int j = 0; j < kChunk; ++j) parts[i * kChunk + j] = chunk.parts[j];
    }
    const auto four = [&](int i) { return (parts[i] + parts[i + 1]) + (parts[i + 2] + parts[i + 3]); };
    return kWarps == 4 ? four(0) : four(0) + four(kWarps - 4);
  }

  // x -= v w^T, for the registers from `first` on, and in that one for the lanes from `first_lane` on. A factor of zero
  // would not spare the others, since v may hold a NaN.
  SPLITK_DEVICE void Subtract(const T (&v)[kRows], const T (&w)[kCols], int first, int first_lane) {
#pragma unroll
    for (int k = kCols - 1; k >= first; --k) {
      if (k == first && lane < first_lane) break;
#pragma unroll
      for (int i = 0; i < kRows; ++i) x[k][i] = Fma(v[i], -w[k], x[k][i]);
    }
  }
};

}  // namespace splitk::qr
