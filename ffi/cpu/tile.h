// What the CPU's kernel does: the sums of one output tile over one run of K.
#pragma once

#include <cstdint>

#include "ffi/layout/plan.h"
#include "ffi/layout/problem.h"

namespace splitk::cpu {

// The tables of a scaled operand start at their batch entry, and the tile's first element is (row, k) of the operand.
struct ScaledPart {
  Scaling scaling;
  int64_t row = 0, k = 0;
};

// `a` is [rows, k] and `b` is [cols, k]. Each has at least one block, and none that is empty. All of their arrays start
// at the tile's first element, in its batch entry.
struct Tile {
  OperandLoad a, b;
  ScaledPart a_scaled, b_scaled;
  int rows, cols;
  int64_t k;
  CpuVariant variant;
  bool diagonal;  // `b` is `a` but for the weights, and only the sums with row <= col are wanted.
};

// A row of sums is padded to whole vectors.
constexpr int SumsPitch(int cols) { return RoundUp(cols, cols > 8 ? 16 : 8); }

// Adds the tile's products to sums[row * SumsPitch(cols) + col], and leaves junk in the sums that are not wanted.
// Acc is float, double or int32_t.
//
// Every sum is built alike, whatever the tile, the layouts and the order of the operands: K is cut into chains of a
// fixed length, a chain is multiply-added in K's order from zero, and the chains are added to the sum in turn.
template <class Acc>
void Accumulate(const Tile& tile, Acc* sums);

}  // namespace splitk::cpu
