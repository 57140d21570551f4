// What the host and the kernels of tall QR and small SVD share.
#pragma once

#include <cstdint>

namespace splitk::qr {

enum class Scalar { kF32, kF64, kC64, kC128 };

constexpr int BytesOf(Scalar scalar) { return scalar == Scalar::kF32 ? 4 : scalar == Scalar::kC128 ? 16 : 8; }

constexpr bool IsComplex(Scalar scalar) { return scalar == Scalar::kC64 || scalar == Scalar::kC128; }

constexpr int kMaxThreads = 256;  // Of the QR kernels, on one multiprocessor: they use all of its registers.

// How a block's threads hold a tile of rows. tile.cuh has the layout.
struct Shape {
  int lanes;  // That share a row.
  int cols_per_thread;
  int column_bytes;  // That a thread holds of each of its columns.
  unsigned scalars;  // A bit for each type that it is compiled for.

  constexpr int cols() const { return lanes * cols_per_thread; }
  constexpr int threads() const { return lanes > 8 ? 256 : 128; }
  constexpr int RowsPerThread(int bytes) const { return column_bytes / bytes; }
  constexpr int Rows(int bytes) const { return threads() / lanes * RowsPerThread(bytes); }
  constexpr bool Takes(Scalar scalar) const { return scalars >> static_cast<int>(scalar) & 1; }
};

// A matrix gets the first that is wide enough. A step takes about as long in each, so the narrowest is the fastest.
inline constexpr Shape kShapes[] = {{2, 4, 128, 0b1111}, {2, 6, 80, 0b0011},   {4, 4, 128, 0b1111},
                                    {8, 4, 128, 0b1111}, {8, 5, 112, 0b0011},  {8, 7, 80, 0b0011},
                                    {8, 8, 64, 0b0111},  {16, 4, 128, 0b1000}, {16, 8, 64, 0b0111}};
constexpr int kShapeCount = sizeof(kShapes) / sizeof(Shape);

constexpr int MaxQrColumns(Scalar scalar) { return scalar == Scalar::kC128 ? 64 : 128; }

// One level of the tree. Each block takes one slice of the rows of one matrix. All matrices are row-major.
struct Level {
  const void* a;  // [batch, rows, a_cols]
  const void* b;  // [batch, rows, cols - a_cols]: further columns, if any.
  // [batch, slices, cols, cols]. Factor writes each slice's R. Expand reads the slice's part of the next level's Q.
  void* triangles;
  void* q;             // [batch, rows, cols], or null. Factor leaves the reflectors' vectors here. It may be `a`.
  void* coefficients;  // [batch, slices, tiles, cols, 2]: the rest of each reflector, if there is a `q`.
  int64_t rows, slice_rows;
  int slices, tiles;  // Tiles in a whole slice.
  int cols, a_cols;
};

struct QrKernels {
  const void *factor, *expand;
  int shared_bytes;
};

// For kShapes[shape], which must take the type.
QrKernels RealKernels(Scalar scalar, int shape);
QrKernels ComplexKernels(Scalar scalar, int shape);

// Each block takes one matrix.
struct SvdParams {
  const void* a;  // [batch, n, n], like u and vh.
  void *u, *s, *vh;
  int n;
};

// The kernel works in double precision, on [n, 2 n] in shared memory, of which some GPUs have only 99 KiB.
constexpr int MaxSvdColumns(Scalar scalar) { return IsComplex(scalar) ? 48 : 64; }
constexpr int SvdPitch(int n) { return (2 * n + 7) / 16 * 16 + 8; }  // Adjacent rows start in different banks.
constexpr int SvdSharedBytes(Scalar scalar, int n) { return n * SvdPitch(n) * (IsComplex(scalar) ? 16 : 8); }
constexpr int kLanesPerPair = 8;

const void* SvdKernel(Scalar scalar);

}  // namespace splitk::qr
