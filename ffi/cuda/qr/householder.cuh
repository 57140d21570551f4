// One level of TSQR: Householder QR of each slice of the rows, and the product that turns its reflectors into Q.
//
// A block walks down its slice a tile at a time, and folds each tile into the slice's triangle. The reflector of column
// j is I - gain * u u^H, where u is `head` in the pivot row and the tile's column j below it. The pivot row is row j of
// the triangle. In the first tile it is the tile's own row j, which moves out into the triangle: starting from a
// triangle of zeros would be modified Gram-Schmidt, whose Q loses its orthogonality.
//
// A step is bound by latency, so it has one barrier, and everything that can be is known at compile time.
#pragma once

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
  const R squares = fma(Re(pivot), Re(pivot), rest), length = Sqrt(squares), norm = copysign(length, Re(pivot));
  const T head = pivot + Cast<T>(norm);
  T gain;
  if constexpr (Real<T>) {
    gain = Reciprocal(fma(fabs(pivot), length, squares));
  } else {
    gain = Conj(head) * Reciprocal(Abs2(head)) * Reciprocal(norm);
  }
  const bool negligible = rest < PowerOfTwo<R>(kNegligible<R>);
  diagonal = negligible ? Re(pivot) : -norm;
  return {negligible ? Cast<T>(-Re(pivot)) : head, negligible ? T{} : gain};
}

// A block's shared memory. Columns past the matrix's last hold anything at all, and reach no result.
template <class T, int kShape>
struct Shared {
  using Layout = Tile<T, kShape>;
  static constexpr int kLanes = Layout::kLanes, kWidth = Layout::kWidth;
  static constexpr bool kHasRoom = kLanes < 16;

  typename Layout::Sums sums[2];  // Steps alternate between the two.
  T triangle[kWidth * (kWidth + kLanes) / 2];
  Reflector<T> reflectors[kWidth];  // Of the tile.
  RealOf<T> scales[kWidth];
  union {
    int largest[Layout::kWarps][kWidth];
    // See Vectors. The padding spreads a group's lanes over the banks.
    typename Layout::Chunk vectors[kHasRoom ? Layout::kRows / Layout::kChunk : 1][kLanes][Layout::kGroups + 1];
  };

  static SPLITK_DEVICE Shared& Get() {
    extern __shared__ Complex<double> shared[];
    return *reinterpret_cast<Shared*>(shared);
  }

  // Row first * kLanes + owner of the triangle, which is stored from column first * kLanes on.
  SPLITK_DEVICE T& At(int first, int owner, int col) {
    const int skipped = first * kLanes;
    return triangle[skipped * (2 * kWidth + kLanes - skipped) / 2 + owner * (kWidth - skipped) + col - skipped];
  }

  SPLITK_DEVICE T& At(int row, int col) { return At(row / kLanes, row % kLanes, col); }

  SPLITK_DEVICE void SetRow(int first, int owner, const T (&row)[Layout::kCols]) {
#pragma unroll
    for (int k = first; k < Layout::kCols; ++k) At(first, owner, k * kLanes + threadIdx.x % kLanes) = row[k];
  }
};

// This block's share of a level.
template <class T, int kTileRows>
struct Slice {
  const Level& p;

  SPLITK_DEVICE int64_t Start(int tile) const {
    return blockIdx.x % p.slices * p.slice_rows + int64_t{tile} * kTileRows;
  }

  // Counted through the whole batch.
  SPLITK_DEVICE int64_t FirstRow(int tile) const { return blockIdx.x / p.slices * p.rows + Start(tile); }

  // Not positive past the slice's end.
  SPLITK_DEVICE int Rows(int tile) const {
    const int64_t left = min(p.slice_rows - int64_t{tile} * kTileRows, p.rows - Start(tile));
    return static_cast<int>(min(left, int64_t{kTileRows}));
  }

  SPLITK_DEVICE int LastTile() const {
    return static_cast<int>((min(p.slice_rows, p.rows - Start(0)) - 1) / kTileRows);
  }

  SPLITK_DEVICE T* Triangle() const { return static_cast<T*>(p.triangles) + int64_t{blockIdx.x} * p.cols * p.cols; }

  SPLITK_DEVICE Reflector<T>* Reflectors(int tile) const {
    return static_cast<Reflector<T>*>(p.coefficients) + (int64_t{blockIdx.x} * p.tiles + tile) * p.cols;
  }
};

// Scales a new tile's columns. Thread j looks after column j: `largest` is its magnitude in the slice so far, which
// bounds the triangle's column too, and `filled` is how many entries that column has.
template <class T, int kShape>
SPLITK_DEVICE void Scale(Tile<T, kShape>& tile, Shared<T, kShape>& shared, int& largest, int filled) {
  using R = RealOf<T>;
#pragma unroll
  for (int k = 0; k < tile.kCols; ++k) {
    int most = 0;
#pragma unroll
    for (int i = 0; i < tile.kRows; ++i) most = max(most, Magnitude(tile.x[k][i]));
#pragma unroll
    for (int distance = 16; distance >= tile.kLanes; distance /= 2) most = max(most, Swap(most, distance));
    if (threadIdx.x % 32 < tile.kLanes) shared.largest[threadIdx.x / 32][tile.Col(k)] = most;
  }
  __syncthreads();
  if (const int col = threadIdx.x; col < tile.kWidth) {
    const int before = ShiftTo<R>(kScaled<R>, largest);
#pragma unroll
    for (int warp = 0; warp < tile.kWarps; ++warp) largest = max(largest, shared.largest[warp][col]);
    const int shift = ShiftTo<R>(kScaled<R>, largest);
    shared.scales[col] = PowerOfTwo<R>(shift);
#pragma unroll 1
    for (int row = 0; shift != before && row < filled; ++row) {
      shared.At(row, col) = shared.At(row, col) * PowerOfTwo<R>(-before) * PowerOfTwo<R>(shift);
    }
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < tile.kCols; ++k) {
    const R scale = shared.scales[tile.Col(k)];
#pragma unroll
    for (int i = 0; i < tile.kRows; ++i) tile.x[k][i] = tile.x[k][i] * scale;
  }
}

// Reduces the column that lane `owner` has in register `first`. The column stays, as the reflector's vector. All
// threads read the pivot row before the barrier, and group 0 replaces it afterwards.
template <class T, int kShape>
SPLITK_DEVICE void FactorStep(Tile<T, kShape>& tile, Shared<T, kShape>& shared, int first, int owner, bool first_tile) {
  constexpr int kCols = Tile<T, kShape>::kCols;
  const int j = first * tile.kLanes + owner;
  if (first_tile) {
#pragma unroll
    for (int k = first; k < kCols; ++k) {
      if (tile.group != owner || tile.Col(k) < j) continue;
      shared.At(first, owner, tile.Col(k)) = tile.x[k][first];
      tile.x[k][first] = T{};
    }
    __syncthreads();
  }
  T v[tile.kRows], row[kCols], w[kCols];
  auto& sums = shared.sums[owner & 1];
  tile.Spread(v, tile.x[first], owner);
  tile.PostSums(sums, v, first);
  const T pivot = shared.At(first, owner, j);
#pragma unroll
  for (int k = first; k < kCols; ++k) row[k] = shared.At(first, owner, tile.Col(k));
  __syncthreads();

  const RealOf<T> below = Re(tile.Sum(sums, j));
#pragma unroll
  for (int k = first; k < kCols; ++k) w[k] = tile.Sum(sums, tile.Col(k));
  RealOf<T> diagonal;
  const Reflector<T> h = Reflect(pivot, below, diagonal);
#pragma unroll
  for (int k = first; k < kCols; ++k) {
    w[k] = h.gain * Fma(Conj(h.head), row[k], w[k]);
    row[k] = Fma(h.head, -w[k], row[k]);
  }
  if (tile.group == 0) shared.SetRow(first, owner, row);
  if (threadIdx.x == owner) shared.At(first, owner, j) = Cast<T>(diagonal), shared.reflectors[j] = h;
  tile.Subtract(v, w, first, owner + 1);
}

template <class T, int kShape>
__global__ void __launch_bounds__(Tile<T, kShape>::kThreads, 1) Factor(const Level p) {
  using R = RealOf<T>;
  Tile<T, kShape> tile;
  auto& shared = Shared<T, kShape>::Get();
  const Slice<T, tile.kHeight> slice{p};
  const int n = p.cols, b_cols = n - p.a_cols, own_col = threadIdx.x;
  int largest = 0;

  for (int t = 0, rows; (rows = slice.Rows(t)) > 0; ++t) {
    const T* const a = static_cast<const T*>(p.a) + slice.FirstRow(t) * p.a_cols;
    const T* const b = static_cast<const T*>(p.b) + slice.FirstRow(t) * b_cols;
#pragma unroll
    for (int k = 0; k < tile.kCols; ++k) {
      const int col = tile.Col(k);
      const bool in_a = col < p.a_cols;
      tile.Load(k, in_a ? a + col : b + (col - p.a_cols), col < n ? rows : 0, in_a ? p.a_cols : b_cols);
    }
    Scale(tile, shared, largest, t > 0 && own_col < n ? own_col + 1 : 0);
#pragma unroll
    for (int first = 0; first < tile.kCols; ++first) {
      const int steps = min(n - first * tile.kLanes, +tile.kLanes);
#pragma unroll 1
      for (int owner = 0; owner < steps; ++owner) FactorStep(tile, shared, first, owner, t == 0);
    }
    __syncthreads();
    if (p.q) {
      if (own_col < n) slice.Reflectors(t)[own_col] = shared.reflectors[own_col];
      tile.Store(static_cast<T*>(p.q) + slice.FirstRow(t) * n, rows, n);
    }
  }

  if (own_col >= n) return;
  const R unscale = PowerOfTwo<R>(-ShiftTo<R>(kScaled<R>, largest));
#pragma unroll 4
  for (int row = 0; row < n; ++row) {
    const R sign = p.slices == 1 ? shared.reflectors[row].Sign() : 1;
    slice.Triangle()[row * n + own_col] = row <= own_col ? shared.At(row, own_col) * (sign * unscale) : T{};
  }
}

// Takes the vectors of kLanes reflectors out of the tile, and leaves zeros. They go to shared memory if it has room,
// which frees their registers, and where one load does the work of four shuffles.
template <class T, int kShape>
struct Vectors {
  static constexpr int kRows = Tile<T, kShape>::kRows, kChunk = Tile<T, kShape>::kChunk;
  static_assert(kRows % kChunk == 0);
  Tile<T, kShape>& tile;
  Shared<T, kShape>& shared;
  T own[kRows];

  SPLITK_DEVICE Vectors(Tile<T, kShape>& tile, Shared<T, kShape>& shared, int first) : tile(tile), shared(shared) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      own[i] = tile.x[first][i], tile.x[first][i] = T{};
      if (shared.kHasRoom) shared.vectors[i / kChunk][tile.lane][tile.group].parts[i % kChunk] = own[i];
    }
    __syncwarp();
  }

  SPLITK_DEVICE void Read(T (&v)[kRows], int owner) const {
    if constexpr (Shared<T, kShape>::kHasRoom) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) v[i] = shared.vectors[i / kChunk][owner][tile.group].parts[i % kChunk];
    } else {
      tile.Spread(v, own, owner);
    }
  }
};

// FactorStep in reverse. The triangle is upper triangular here too, so reflector j leaves the columns before j alone.
template <class T, int kShape>
SPLITK_DEVICE void ExpandStep(Tile<T, kShape>& tile, Shared<T, kShape>& shared, const Vectors<T, kShape>& vectors,
                              int first, int owner, bool first_tile) {
  constexpr int kCols = Tile<T, kShape>::kCols;
  const int j = first * tile.kLanes + owner;
  T v[tile.kRows], row[kCols], w[kCols];
  auto& sums = shared.sums[owner & 1];
  vectors.Read(v, owner);
  tile.PostSums(sums, v, first);
  const Reflector<T> h = shared.reflectors[j];
#pragma unroll
  for (int k = first; k < kCols; ++k) row[k] = shared.At(first, owner, tile.Col(k));
  __syncthreads();

#pragma unroll
  for (int k = first; k < kCols; ++k) {
    w[k] = Conj(h.gain) * Fma(Conj(h.head), row[k], tile.Sum(sums, tile.Col(k)));
    row[k] = Fma(h.head, -w[k], row[k]);
  }
  if (tile.group == 0) shared.SetRow(first, owner, row);
  tile.Subtract(v, w, first, owner);
#pragma unroll
  for (int k = first; k < kCols; ++k) {
    if (first_tile && tile.group == owner && (k > first || tile.lane >= owner)) tile.x[k][first] = row[k];
  }
}

template <class T, int kShape>
__global__ void __launch_bounds__(Tile<T, kShape>::kThreads, 1) Expand(const Level p) {
  Tile<T, kShape> tile;
  auto& shared = Shared<T, kShape>::Get();
  const Slice<T, tile.kHeight> slice{p};
  const int n = p.cols, own_col = threadIdx.x;
#pragma unroll 4
  for (int i = threadIdx.x; i < n * n; i += tile.kThreads) {
    const int row = i / n, col = i % n;
    if (row > col) continue;
    shared.At(row, col) = p.slices > 1 ? slice.Triangle()[i]
                          : row == col ? Cast<T>(slice.Reflectors(p.tiles - 1)[row].Sign())
                                       : T{};
  }

  for (int t = slice.LastTile(); t >= 0; --t) {
    const int rows = slice.Rows(t);
    T* const q = static_cast<T*>(p.q) + slice.FirstRow(t) * n;
    // The vectors wait in the registers of the columns that Q has not yet reached.
#pragma unroll
    for (int k = tile.kCols - 1; k >= 0; --k) tile.Load(k, q + tile.Col(k), tile.Col(k) < n ? rows : 0, n);
    if (own_col < n) shared.reflectors[own_col] = slice.Reflectors(t)[own_col];
    __syncthreads();
#pragma unroll
    for (int first = tile.kCols - 1; first >= 0; --first) {
      const Vectors vectors(tile, shared, first);
#pragma unroll 1
      for (int owner = min(n - first * tile.kLanes, +tile.kLanes) - 1; owner >= 0; --owner) {
        ExpandStep(tile, shared, vectors, first, owner, t == 0);
      }
    }
    tile.Store(q, rows, n);
  }
}

template <class T, Scalar kScalar, int kShape = 0>
QrKernels KernelsOf(int shape) {
  if constexpr (kShape < kShapeCount) {
    if constexpr (kShapes[kShape].Takes(kScalar)) {
      constexpr int kBytes = sizeof(Shared<T, kShape>);
      static_assert(kBytes <= 99 << 10, "some GPUs have no more");
      if (shape == kShape) {
        return {reinterpret_cast<const void*>(Factor<T, kShape>), reinterpret_cast<const void*>(Expand<T, kShape>),
                kBytes};
      }
    }
    return KernelsOf<T, kScalar, kShape + 1>(shape);
  } else {
    return {};
  }
}

}  // namespace splitk::qr
