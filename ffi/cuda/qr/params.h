// What the host and the kernels of tall QR and small SVD share.
#pragma once

#include <cstdint>

namespace splitk::qr {

enum class Scalar { kF32, kF64, kC64, kC128 };

constexpr int BytesOf(Scalar scalar) { return scalar == Scalar::kF32 ? 4 : scalar == Scalar::kC128 ? 16 : 8; }

constexpr int kMaxThreads = 256;
constexpr int kMaxLanes = 16;

// A thread keeps 128 registers of a tile.
constexpr int RowsPerThread(int bytes, int cols_per_thread) { return 512 / bytes / cols_per_thread; }
constexpr int MaxQrColumns(Scalar scalar) { return scalar == Scalar::kC128 ? 64 : 128; }

// How a block's threads hold a tile of rows. tile.cuh has the layout.
struct TileShape {
  int cols_per_thread;  // 4 or 8.
  int lanes;            // That share a row: a power of two.
  int threads;          // 128 or 256, and at least lanes * lanes.
  int rows;
};

// One level of the tree. Each block takes one slice of the rows of one matrix. All matrices are row-major.
struct Level {
  const void* a;  // [batch, rows, a_cols]
  const void* b;  // [batch, rows, cols - a_cols]: further columns, if any.
  // [batch, slices, cols, cols]. Factor writes each slice's R. Expand reads, and destroys, the slice's part of the next
  // level's Q, or uses it as scratch if there is one slice.
  void* triangles;
  void* q;             // [batch, rows, cols], or null. Factor leaves the reflectors' vectors here. It may be `a`.
  void* coefficients;  // [batch, slices, tiles, cols, 2]: the rest of each reflector, if there is a `q`.
  int64_t rows, slice_rows;
  int slices, tiles;  // Tiles in a whole slice.
  int cols, a_cols;
  TileShape tile;
};

const void* FactorKernel(Scalar scalar, int cols_per_thread);
const void* ExpandKernel(Scalar scalar, int cols_per_thread);

// Each block takes one matrix.
struct SvdParams {
  const void* a;  // [batch, n, n], like u and vh.
  void *u, *s, *vh;
  int n;
};

// The kernel works in double precision, on [n, 2 n] in shared memory, of which some GPUs have only 99 KiB.
constexpr bool IsComplex(Scalar scalar) { return scalar == Scalar::kC64 || scalar == Scalar::kC128; }
constexpr int MaxSvdColumns(Scalar scalar) { return IsComplex(scalar) ? 48 : 64; }
constexpr int SvdPitch(int n) { return (2 * n + 7) / 16 * 16 + 8; }  // Adjacent rows start in different banks.
constexpr int SvdSharedBytes(Scalar scalar, int n) { return n * SvdPitch(n) * (IsComplex(scalar) ? 16 : 8); }
constexpr int kLanesPerPair = 8;

const void* SvdKernel(Scalar scalar);

}  // namespace splitk::qr
