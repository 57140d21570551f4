// What the CPU's kernels do: the sums of one output tile over one run of K.
#pragma once

#include <cstdint>

#include "ffi/cpu/planner.h"
#include "ffi/problem.h"

namespace splitk::cpu {

// `a` is [rows, k] and `b` is [cols, k], and both start at the tile's first element.
struct Tile {
  Matrix a, b;
  int rows, cols;
  int64_t k;
  CpuVariant variant;
  bool diagonal;  // `b` is `a`, and only the sums with row <= col are wanted.
};

// Writes sum (row, col) to sums[row * kMaxCpuTile + col]. Acc is float, double or int32_t.
template <class Acc>
void Multiply(const Tile& tile, Acc* sums);

}  // namespace splitk::cpu
