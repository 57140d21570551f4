// One level of TSQR: Householder QR of each slice of the rows, and the product that turns its reflectors into Q.
//
// A block walks down its slice a tile at a time, and folds each tile into the slice's triangle. The reflector of column
// j is I - gain * u u^H, where u is `head` in the pivot row and the tile's column j below it. The pivot row is row j of
// the triangle. In the first tile it is the tile's own row j, which moves out into the triangle: starting from a
// triangle of zeros would be modified Gram-Schmidt, whose Q loses its orthogonality.
//
// Columns past the last one hold anything at all, and reach no result.
// The triangle stays in global memory, where only thread j touches column j. It reads one row ahead.
#pragma once

#include "ffi/cuda/ptx/copy.cuh"
#include "ffi/cuda/qr/tile.cuh"

namespace splitk::qr {

// Each column is scaled by a power of two that takes its largest entry to 2^kScaled, which changes no rounding. Then no
// sum of squares overflows, and one under 2^kNegligible, which underflow may have spoilt, is far below the column's
// rounding errors.
template <Real R>
constexpr int kScaled = sizeof(R) == 4 ? 40 : 480;
template <Real R>
constexpr int kNegligible = sizeof(R) == 4 ? -100 : -960;

template <class T>
struct Reflector {
  T head, gain;

  // Of the diagonal entry that it leaves. The top level takes it off R's row and Q's column, which makes them unique.
  SPLITK_DEVICE RealOf<T> Sign() const { return Re(head) > 0 ? -1 : 1; }
};

// Takes a column to (diagonal, 0, ..., 0) with a real diagonal. `below` is the sum of squares under its pivot.
template <class T, class R>
SPLITK_DEVICE Reflector<T> Reflect(T pivot, R below, R& diagonal) {
  const R rest = Real<T> ? below : fma(Im(pivot), Im(pivot), below);
  const bool negligible = rest < PowerOfTwo<R>(kNegligible<R>);
  // The stand-in keeps the square root and the division on their fast paths.
  const R norm = copysign(sqrt(fma(Re(pivot), Re(pivot), negligible ? R{1} : rest)), Re(pivot));
  const T head = pivot + Cast<T>(norm);
  T gain;
  if constexpr (Real<T>) {
    gain = 1 / (norm * head);
  } else {
    gain = Conj(head) * (1 / Abs2(head)) * (1 / norm);
  }
  diagonal = negligible ? Re(pivot) : -norm;
  return {Select(negligible, Cast<T>(-diagonal), head), Select(negligible, T{}, gain)};
}

// This block's share of a level.
template <class T>
struct Slice {
  int64_t first_row, rows;  // The first row is counted through the whole batch.
  T* triangle;
  Reflector<T>* reflectors;

  SPLITK_DEVICE explicit Slice(const Level& p) {
    const int64_t block = blockIdx.x, start = blockIdx.x % p.slices * p.slice_rows;
    first_row = blockIdx.x / p.slices * p.rows + start;
    rows = min(p.slice_rows, p.rows - start);
    triangle = static_cast<T*>(p.triangles) + block * p.cols * p.cols;
    reflectors = static_cast<Reflector<T>*>(p.coefficients) + (p.q ? block * p.tiles * p.cols : 0);
  }

  // Of a tile. Not positive past the slice's end.
  SPLITK_DEVICE int RowsOf(const Level& p, int tile) const {
    return static_cast<int>(min(rows - int64_t{tile} * p.tile.rows, int64_t{p.tile.rows}));
  }
};

template <class T>
SPLITK_DEVICE void PrefetchElements(const T* first, int count) {
  constexpr int kLine = 128 / sizeof(T);
#pragma unroll 1
  for (int i = threadIdx.x * kLine; i < count; i += blockDim.x * kLine) ptx::PrefetchToL2(first + i);
}

// Raises `largest` to the magnitude of each of this thread's columns, over the whole tile.
template <class T, int kCols>
SPLITK_DEVICE void FindLargest(const Tile<T, kCols>& tile, int (&largest)[kCols]) {
  __shared__ int by_warp[kMaxWarps][kCols * kMaxLanes];
#pragma unroll
  for (int k = 0; k < kCols; ++k) {
#pragma unroll
    for (int i = 0; i < tile.kRows; ++i) largest[k] = max(largest[k], Magnitude(tile.x[k][i]));
  }
#pragma unroll 1
  for (int distance = 16; distance >= tile.lanes; distance /= 2) {
#pragma unroll
    for (int k = 0; k < kCols; ++k) largest[k] = max(largest[k], Shuffle(largest[k], (threadIdx.x & 31) ^ distance));
  }
  if ((threadIdx.x & 31) < tile.lanes) {
#pragma unroll
    for (int k = 0; k < kCols; ++k) by_warp[threadIdx.x / 32][tile.Col(k)] = largest[k];
  }
  __syncthreads();
#pragma unroll 4
  for (int warp = 0; warp < tile.warps; ++warp) {
#pragma unroll
    for (int k = 0; k < kCols; ++k) largest[k] = max(largest[k], by_warp[warp][tile.Col(k)]);
  }
}

template <class T, int kCols>
__global__ void __launch_bounds__(kMaxThreads, 1) Factor(const Level p) {
  using R = RealOf<T>;
  __shared__ Exchange<T, kCols> exchanges[2];
  const Slice<T> slice(p);
  Tile<T, kCols> tile(p.tile);
  const int n = p.cols, b_cols = n - p.a_cols, own_col = threadIdx.x;
  int largest[kCols] = {};  // So far in the slice, so that it bounds the triangle too.

  for (int t = 0, rows; (rows = slice.RowsOf(p, t)) > 0; ++t) {
    const int64_t first_row = slice.first_row + int64_t{t} * p.tile.rows;
    const T* const a = static_cast<const T*>(p.a) + first_row * p.a_cols;
    const T* const b = static_cast<const T*>(p.b) + first_row * b_cols;
#pragma unroll
    for (int k = 0; k < kCols; ++k) {
      const int col = tile.Col(k);
      const bool in_a = col < p.a_cols;
      tile.Load(tile.x[k], in_a ? a + col : b + (col - p.a_cols), col < n ? rows : 0, in_a ? p.a_cols : b_cols);
    }
    T* element = slice.triangle + own_col;
    T ahead = t > 0 && own_col < n ? *element : T{};
    FindLargest(tile, largest);
    PrefetchElements(a + rows * p.a_cols, slice.RowsOf(p, t + 1) * p.a_cols);
    PrefetchElements(b + rows * b_cols, slice.RowsOf(p, t + 1) * b_cols);
#pragma unroll
    for (int k = 0; k < kCols; ++k) {
      const R scale = PowerOfTwo<R>(ShiftTo<R>(kScaled<R>, largest[k]));
#pragma unroll
      for (int i = 0; i < tile.kRows; ++i) tile.x[k][i] = tile.x[k][i] * scale;
    }
    const int own_shift = ShiftTo<R>(kScaled<R>, tile.Own(largest));
    const bool is_final = p.slices == 1 && t == p.tiles - 1;

#pragma unroll
    for (int first = 0; first < kCols; ++first) {
#pragma unroll 1
      for (int owner = 0, j = first * tile.lanes; owner < tile.lanes && j < n; ++owner, ++j, element += n) {
        auto& exchange = exchanges[j & 1];  // FindLargest's barrier lies between two tiles.
        if (t > 0) {
          if (own_col < n) exchange.pivot_row[tile.group][tile.lane] = ahead * PowerOfTwo<R>(own_shift);
          if (own_col < n && j + 1 < n) ahead = element[n];
        } else if (tile.group == owner) {
#pragma unroll
          for (int k = first; k < kCols; ++k) {
            exchange.pivot_row[k][tile.lane] = tile.x[k][first];
            if (k > first || tile.lane >= owner) tile.x[k][first] = T{};
          }
        }
        T v[tile.kRows];
        tile.Spread(v, tile.x[first], owner);
        tile.PostSums(exchange, v, first);
        __syncthreads();

        T sums[kCols + 1], w[kCols];
        tile.CollectSums(sums, exchange, first, owner);
        R diagonal;
        const Reflector<T> h = Reflect(exchange.pivot_row[first][owner], Re(sums[kCols]), diagonal);
#pragma unroll
        for (int k = first; k < kCols; ++k)
          w[k] = h.gain * Fma(Conj(h.head), exchange.pivot_row[k][tile.lane], sums[k]);
        const T right = Fma(h.head, -tile.Own(w, first), exchange.pivot_row[tile.group % kCols][tile.lane]);
        const T entry = Select(own_col > j, right, Cast<T>(diagonal)) * PowerOfTwo<R>(-own_shift);
        if (own_col < n) *element = Select(own_col < j, T{}, Select(is_final && h.Sign() < 0, -entry, entry));
        if (p.q && own_col == 0) slice.reflectors[int64_t{t} * n + j] = h;
        tile.Subtract(v, w, first, owner + 1);
      }
    }
    if (p.q) tile.Store(static_cast<T*>(p.q) + first_row * n, rows, n);
  }
}

// Factor in reverse. The triangle is upper triangular here too, so reflector j leaves the columns before j alone.
template <class T, int kCols>
__global__ void __launch_bounds__(kMaxThreads, 1) Expand(const Level p) {
  __shared__ Exchange<T, kCols> exchanges[2];
  const Slice<T> slice(p);
  Tile<T, kCols> tile(p.tile);
  const int n = p.cols, own_col = threadIdx.x;
  if (p.slices == 1 && own_col < n) {
    const T sign = Cast<T>(slice.reflectors[int64_t{p.tiles - 1} * n + own_col].Sign());
    for (int j = 0; j < n; ++j) slice.triangle[j * n + own_col] = Select(j == own_col, sign, T{});
  }

  for (int t = static_cast<int>((slice.rows - 1) / p.tile.rows), turn = 0; t >= 0; --t) {
    const int rows = slice.RowsOf(p, t);
    T* const q = static_cast<T*>(p.q) + (slice.first_row + int64_t{t} * p.tile.rows) * n;
    T* element = slice.triangle + (n - 1) * n + own_col;
    T ahead = own_col < n ? *element : T{};
    if (t > 0) PrefetchElements(q - p.tile.rows * n, p.tile.rows * n);
#pragma unroll
    for (int k = 0; k < kCols; ++k) {
#pragma unroll
      for (int i = 0; i < tile.kRows; ++i) tile.x[k][i] = T{};
    }

#pragma unroll
    for (int first = kCols - 1; first >= 0; --first) {
      if (first * tile.lanes >= n) continue;
      T vectors[tile.kRows];
      const bool present = tile.Col(first) < n;
      tile.Load(vectors, q + tile.Col(first), present ? rows : 0, n);
      const Reflector<T> held = present ? slice.reflectors[int64_t{t} * n + tile.Col(first)] : Reflector<T>{};
#pragma unroll 1
      for (int owner = min(tile.lanes, n - first * tile.lanes) - 1; owner >= 0; --owner, element -= n) {
        const int j = first * tile.lanes + owner;
        auto& exchange = exchanges[turn ^= 1];
        if (own_col < n) exchange.pivot_row[tile.group][tile.lane] = ahead;
        if (own_col < n && j > 0) ahead = element[-n];
        T v[tile.kRows];
        tile.Spread(v, vectors, owner);
        tile.PostSums(exchange, v, first);
        const T head = Shuffle(held.head, owner), gain = Conj(Shuffle(held.gain, owner));
        __syncthreads();

        T sums[kCols + 1], w[kCols], pivot_row[kCols];
        tile.CollectSums(sums, exchange, first, owner);
#pragma unroll
        for (int k = first; k < kCols; ++k) {
          pivot_row[k] = exchange.pivot_row[k][tile.lane];
          w[k] = gain * Fma(Conj(head), pivot_row[k], sums[k]);
          pivot_row[k] = Fma(head, -w[k], pivot_row[k]);
        }
        if (own_col >= j && own_col < n) *element = tile.Own(pivot_row, first);
        tile.Subtract(v, w, first, owner);
        if (t == 0 && tile.group == owner) {
#pragma unroll
          for (int k = first; k < kCols; ++k) {
            if (k > first || tile.lane >= owner) tile.x[k][first] = pivot_row[k];
          }
        }
      }
    }
    tile.Store(q, rows, n);
  }
}

}  // namespace splitk::qr
