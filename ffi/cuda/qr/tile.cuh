// A tile of rows in a block's registers, and the sums down its columns.
//
// `lanes` adjacent threads form a group, which holds kRows whole rows. Lane c of a group has columns c, lanes + c, ...
// so that the columns still to be reduced stay evenly spread. Row k * lanes + c, for k < kCols, is row k of group c:
// the row and the column of a pivot then both have the register index k, which is known at compile time. Later rows
// are dealt to the groups in turn, which makes a warp's accesses contiguous.
#pragma once

#include "ffi/cuda/qr/params.h"
#include "ffi/cuda/qr/scalar.cuh"

namespace splitk::qr {

constexpr int kMaxWarps = kMaxThreads / 32;

// What the warps tell each other in one step. Steps alternate between two of these, so one barrier a step is enough.
template <class T, int kCols>
struct Exchange {
  T sums[kMaxWarps][kCols][kMaxLanes];
  T pivot_row[kCols][kMaxLanes];
};

template <class T, int kCols>
struct Tile {
  static constexpr int kRows = RowsPerThread(sizeof(T), kCols);
  static_assert(kRows >= kCols);

  const int lanes, groups, warps, lane, group;
  T x[kCols][kRows];

  SPLITK_DEVICE explicit Tile(const TileShape& shape)
      : lanes(shape.lanes),
        groups(shape.rows / kRows),
        warps(shape.threads / 32),
        lane(threadIdx.x & (lanes - 1)),
        group(threadIdx.x / lanes) {}

  SPLITK_DEVICE int Col(int k) const { return k * lanes + lane; }

  // Calls visit(i, element) for those of this thread's rows that are among the first `rows`. `column` points into the
  // tile's first row. Both count on from row to row: fixed offsets would be kept for the next tile, in spilled
  // registers.
  template <class Element, class Visit>
  SPLITK_DEVICE void ForRows(Element* column, int rows, int pitch, Visit visit) const {
    const int early = (group & -lanes) * kCols + (group & (lanes - 1)), late = kCols * groups + group;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int step = i == 0 ? early : i < kCols ? lanes : i == kCols ? late - early - (kCols - 1) * lanes : groups;
      column += step * pitch, rows -= step;
      if (rows > 0) visit(i, *column);
    }
  }

  // What lies past `rows` reads as zero.
  SPLITK_DEVICE void Load(T (&to)[kRows], const T* column, int rows, int pitch) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) to[i] = T{};
    ForRows(column, rows, pitch, [&](int i, const T& element) { to[i] = element; });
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
    for (int i = 0; i < kRows; ++i) v[i] = Shuffle(column[i], (threadIdx.x & 31 & -lanes) + owner);
  }

  // Posts this warp's part of v^H x, for the registers from `first` on.
  SPLITK_DEVICE void PostSums(Exchange<T, kCols>& exchange, const T (&v)[kRows], int first) const {
    T sums[kCols];
#pragma unroll
    for (int k = first; k < kCols; ++k) {
      T halves[2] = {};
#pragma unroll
      for (int i = 0; i < kRows; ++i) halves[i % 2] = Fma(Conj(v[i]), x[k][i], halves[i % 2]);
      sums[k] = halves[0] + halves[1];
    }
#pragma unroll 1
    for (int distance = 16; distance >= lanes; distance /= 2) {
#pragma unroll
      for (int k = first; k < kCols; ++k) sums[k] = sums[k] + Shuffle(sums[k], (threadIdx.x & 31) ^ distance);
    }
    if ((threadIdx.x & 31) < lanes) {
#pragma unroll
      for (int k = first; k < kCols; ++k) exchange.sums[threadIdx.x / 32][k][lane] = sums[k];
    }
  }

  // After a barrier: the whole tile's sums for this thread's columns and, last, for the column that `owner` has in
  // register `first`. Every thread gets the same bits.
  SPLITK_DEVICE void CollectSums(T (&sums)[kCols + 1], const Exchange<T, kCols>& exchange, int first, int owner) const {
    const auto four = [&](int warp, int k) {
      const auto part = [&](int i) { return exchange.sums[warp + i][k < kCols ? k : first][k < kCols ? lane : owner]; };
      return (part(0) + part(1)) + (part(2) + part(3));
    };
#pragma unroll
    for (int k = kCols; k >= first; --k) sums[k] = four(0, k);
    if (warps > 4) {
#pragma unroll
      for (int k = kCols; k >= first; --k) sums[k] = sums[k] + four(4, k);
    }
  }

  // Of one value for each of this thread's columns, that of column threadIdx.x.
  template <class Value>
  SPLITK_DEVICE Value Own(const Value (&values)[kCols], int first = 0) const {
    Value own = values[first];
#pragma unroll
    for (int k = first + 1; k < kCols; ++k) own = Select(group == k, values[k], own);
    return own;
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
