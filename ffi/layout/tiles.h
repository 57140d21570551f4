// The compiled tiles. The planner, the dispatch and the tests all read this table.
#pragma once

#include <cstdint>

#include "ffi/layout/plan.h"

namespace splitk {

// An 8-bit operand, whose format is chosen at run time, is always on the kernel's rows. A bf16 operand beside an f32
// one is widened as it is read, except on the rows of wgmma, where the f32 one is split. tf32 holds every 16-bit
// number, so the fused kernel has no 16-bit tiles.
inline Math MathOf(const Problem& problem, Kernel kernel) {
  const Math math = FindTypePair(problem.type(kA), problem.type(kB))->math;
  if (kernel == Kernel::kFusedMma && (math == Math::kF16 || math == Math::kBF16)) return Math::kTf32;
  if (ReadsCodes(kernel) && math == Math::kByteF16) return Math::kF16;
  if (ReadsCodes(kernel) && math == Math::kByteBF16) return Math::kBF16;
  if (math != Math::kTf32) return math;
  if (problem.highest) return Math::kTf32x3;
  return kernel == Kernel::kWgmma && problem.a.dtype == DType::kBF16 ? Math::kSplitBF16 : math;
}

// Tensor cores work on fragments of 16 x 8 sums.
constexpr int kFragmentRows = 16;
constexpr int kFragmentCols = 8;

// A block has this many loading warps, and then at most this many computing ones.
constexpr int kLoadWarps = 4;
constexpr int kLoadThreads = kLoadWarps * 32;
constexpr int kMathWarps = 8;
constexpr int kTmaMathWarps = 16;  // Those of the tma_mma kernel, unless it is ragged.
constexpr int kLeastMulticastCols = 128;
constexpr int kFmaTile = 4;
constexpr int kGemvWarps = 4;

// A block of the kernel that reduces the workspace.
constexpr int kWorkspaceThreads = 128;  // At most one fragment.
constexpr int kWorkspaceSharedBytes = kWorkspaceThreads * sizeof(double);
constexpr int WorkspaceRegisters(int accumulator_bytes) { return accumulator_bytes == 8 ? 128 : 80; }

// The fma kernel's threads along one side of its tile: a power of two, so that shuffles can add across the rest.
constexpr int FmaThreads(int extent) { return extent <= kFmaTile ? 1 : 2 * FmaThreads(CeilDiv(extent, 2)); }

// What one warpgroup (wgmma), one team (staged wgmma) or one warp (mma, scaled) holds. A block arranges them at run
// time.
struct Tile {
  Kernel kernel;
  Math math;
  int rows, cols;
  bool ragged = false;  // Its blocks find their work from group sizes.

  bool operator==(const Tile&) const = default;

  constexpr int accumulator_registers() const {
    return (TiledByWarp(kernel) ? rows * cols / 32 : cols / 2) *
           (math == Math::kF64 || math == Math::kSplitBF16 ? 2 : 1);
  }

  constexpr bool widens() const { return math == Math::kByteF16 || math == Math::kByteBF16; }

  // Whether B is converted into two buffers of its own before it is multiplied.
  constexpr bool rewrites_b() const {
    return kernel == Kernel::kWgmma && (math == Math::kTf32 || math == Math::kSplitBF16);
  }

  // Whether two blocks can share their loads of B.
  constexpr bool multicasts() const {
    return kernel == Kernel::kWgmma && cols >= kLeastMulticastCols && !widens() && !rewrites_b();
  }

  // Whether its blocks can take their rows from several matrices.
  constexpr bool stacks() const {
    return !ragged && (StreamsCodes(kernel) || (kernel == Kernel::kWgmma && !rewrites_b() && cols <= 128));
  }

  // Whether an mma tile that covers a whole Gram matrix has a loop that reads its operand once.
  constexpr bool reads_once() const {
    return kernel == Kernel::kMma && rows == cols && !widens() && math != Math::kFp8 && math != Math::kInt8;
  }

  // Whether a wgmma tile has the registers to apply an epilogue by itself.
  constexpr bool fuses_epilogue() const { return cols <= 16; }

  // Whether the sum of the finished runs fits in registers too. If not it waits in local memory.
  constexpr bool total_in_registers() const {
    if (ReadsCodes(kernel)) return false;
    if (kernel == Kernel::kFusedMma || (kernel == Kernel::kMma && math == Math::kTf32x3))
      return accumulator_registers() <= 16;
    return accumulator_registers() <= (kernel != Kernel::kWgmma || rewrites_b() ? 32 : widens() ? 16 : 64);
  }

  // How much of K is taken at a time, which for wgmma is a stage. A small tile takes more, to spread its branches and
  // latencies.
  constexpr int step_k() const {
    if (kernel == Kernel::kWgmma) return math == Math::kTf32 && cols > 32 ? 32 : 64;
    if (kernel == Kernel::kStagedWgmma) return math == Math::kTf32 || math == Math::kTf32x3 ? 32 : 64;
    if (ReadsCodes(kernel)) return kernel == Kernel::kScaledMma && cols > 32 ? 32 : 64;
    const int fragments = rows * cols / (kFragmentRows * kFragmentCols);
    if (math == Math::kTf32 || math == Math::kTf32x3 || math == Math::kF64) return fragments <= 2 ? 32 : 16;
    return fragments <= 4 ? 64 : fragments <= 8 ? 32 : 16;
  }

  // The most that a thread may have. 64 and 80 let blocks share a multiprocessor, and 144 (128 for f64) leaves room
  // there for a block of the reduce kernel.
  constexpr int registers() const {
    if (kernel == Kernel::kFma) return math == Math::kF64 ? 128 : 80;
    const int sums = accumulator_registers();
    if (kernel == Kernel::kFusedMma) return sums <= 16 || (sums <= 32 && math == Math::kTf32) ? 128 : 168;
    if (ReadsCodes(kernel)) return sums <= 16 ? 80 : sums <= 32 ? 144 : 168;
    if (kernel == Kernel::kStagedWgmma) return sums > 32 || math == Math::kTf32x3 ? 168 : 144;
    if (math == Math::kSplitBF16) return sums <= 16 ? 80 : sums <= 32 ? 128 : 144;
    if (rewrites_b()) return sums <= 4 ? 128 : 144;
    if (kernel == Kernel::kWgmma && widens()) return sums <= 16 ? 128 : sums <= 32 ? 144 : 168;
    if (kernel == Kernel::kWgmma) return sums <= 16 ? 64 : sums <= 32 ? 80 : sums <= 64 ? 144 : 168;
    if (math == Math::kF64) return sums <= 8 ? 80 : sums <= 16 ? 128 : 168;
    return sums <= 8 ? 80 : math == Math::kTf32x3 && sums > 32 ? 168 : 144;
  }
};

// clang-format off
#define SPLITK_WGMMA(math, cols) {Kernel::kWgmma, math, 64, cols}
#define SPLITK_WGMMA_TILES(math) \
  SPLITK_WGMMA(math, 8), SPLITK_WGMMA(math, 16), SPLITK_WGMMA(math, 32), SPLITK_WGMMA(math, 64)
#define SPLITK_STAGED(math, rows, cols) {Kernel::kStagedWgmma, math, rows, cols}
#define SPLITK_STAGED_TILES(math) SPLITK_STAGED(math, 64, 64), SPLITK_STAGED(math, 128, 128)
#define SPLITK_MMA(math, rows, cols) {Kernel::kMma, math, rows, cols}
#define SPLITK_MMA_TILES(math) SPLITK_MMA(math, 32, 8), SPLITK_MMA(math, 64, 32)
#define SPLITK_FITTED_TILES(math) SPLITK_MMA(math, 16, 16), SPLITK_MMA(math, 32, 32), SPLITK_MMA(math, 48, 40)
#define SPLITK_FUSED(math, rows, cols) {Kernel::kFusedMma, math, rows, cols}
#define SPLITK_FUSED_TILES(math) SPLITK_FUSED(math, 16, 16), SPLITK_FUSED(math, 32, 32)
#define SPLITK_RAGGED(math, rows, cols) {Kernel::kMma, math, rows, cols, true}
#define SPLITK_RAGGED_HALVES(math) \
  SPLITK_RAGGED(math, 32, 8), SPLITK_RAGGED(math, 32, 16), SPLITK_RAGGED(math, 64, 32)
#define SPLITK_RAGGED_WGMMA(math) \
  {Kernel::kWgmma, math, 64, 16, true}, {Kernel::kWgmma, math, 64, 32, true}, {Kernel::kWgmma, math, 64, 64, true}
#define SPLITK_RAGGED_WIDE(math) SPLITK_RAGGED(math, 16, 16), SPLITK_RAGGED(math, 32, 32)
#define SPLITK_RAGGED_SCALED(math, cols) {Kernel::kScaledMma, math, 32, cols, true}
#define SPLITK_SCALED(math, cols) {Kernel::kScaledMma, math, 32, cols}
#define SPLITK_SCALED_WGMMA(math, cols) {Kernel::kScaledWgmma, math, 32, cols}
#define SPLITK_TMA(math, cols, ragged) {Kernel::kTmaMma, math, 32, cols, ragged}
#define SPLITK_SCALED_TILES(math) \
  SPLITK_SCALED(math, 8), SPLITK_SCALED(math, 16), SPLITK_SCALED(math, 32), SPLITK_SCALED(math, 64), \
  SPLITK_TMA(math, 8, false), SPLITK_TMA(math, 16, false), SPLITK_SCALED_WGMMA(math, 32), SPLITK_SCALED_WGMMA(math, 64)

constexpr Tile kTiles[] = {
    SPLITK_WGMMA_TILES(Math::kF16), SPLITK_WGMMA(Math::kF16, 128), SPLITK_WGMMA(Math::kF16, 256),
    SPLITK_WGMMA_TILES(Math::kBF16), SPLITK_WGMMA(Math::kBF16, 128), SPLITK_WGMMA(Math::kBF16, 256),
    SPLITK_WGMMA_TILES(Math::kTf32), SPLITK_WGMMA(Math::kTf32, 128),
    SPLITK_WGMMA_TILES(Math::kSplitBF16),
    SPLITK_WGMMA_TILES(Math::kByteF16), SPLITK_WGMMA(Math::kByteF16, 128),
    SPLITK_WGMMA_TILES(Math::kByteBF16), SPLITK_WGMMA(Math::kByteBF16, 128),
    SPLITK_STAGED_TILES(Math::kF16), SPLITK_STAGED_TILES(Math::kBF16), SPLITK_STAGED_TILES(Math::kTf32),
    SPLITK_STAGED_TILES(Math::kTf32x3), SPLITK_STAGED(Math::kTf32x3, 128, 64), SPLITK_STAGED(Math::kTf32x3, 128, 96),
    SPLITK_STAGED(Math::kFp8, 128, 64), SPLITK_STAGED(Math::kFp8, 128, 128),
    SPLITK_MMA_TILES(Math::kF16), SPLITK_FITTED_TILES(Math::kF16),
    SPLITK_MMA(Math::kF16, 32, 40), SPLITK_MMA(Math::kF16, 32, 56),
    SPLITK_MMA_TILES(Math::kBF16), SPLITK_FITTED_TILES(Math::kBF16),
    SPLITK_MMA(Math::kBF16, 32, 40), SPLITK_MMA(Math::kBF16, 32, 56),
    SPLITK_MMA_TILES(Math::kTf32), SPLITK_FITTED_TILES(Math::kTf32), SPLITK_MMA(Math::kTf32, 32, 24),
    SPLITK_MMA(Math::kTf32x3, 16, 8), SPLITK_FITTED_TILES(Math::kTf32x3),
    SPLITK_MMA(Math::kF64, 16, 8), SPLITK_FITTED_TILES(Math::kF64),
    SPLITK_MMA(Math::kF64, 32, 56), SPLITK_MMA(Math::kF64, 48, 24),
    SPLITK_MMA_TILES(Math::kByteF16), SPLITK_MMA(Math::kByteF16, 64, 16),
    SPLITK_MMA_TILES(Math::kByteBF16), SPLITK_MMA(Math::kByteBF16, 64, 16),
    SPLITK_MMA_TILES(Math::kFp8), SPLITK_MMA(Math::kFp8, 64, 16),
    SPLITK_MMA_TILES(Math::kInt8), SPLITK_MMA(Math::kInt8, 64, 16),
    SPLITK_FUSED_TILES(Math::kTf32), SPLITK_FUSED(Math::kTf32, 48, 40), SPLITK_FUSED_TILES(Math::kTf32x3),
    SPLITK_FUSED_TILES(Math::kF64), SPLITK_FUSED(Math::kF64, 48, 24),
    SPLITK_SCALED_TILES(Math::kF16), SPLITK_SCALED_TILES(Math::kBF16),
    SPLITK_RAGGED_HALVES(Math::kF16), SPLITK_RAGGED_HALVES(Math::kBF16),
    SPLITK_RAGGED_WIDE(Math::kTf32), SPLITK_RAGGED(Math::kTf32, 48, 40),
    SPLITK_RAGGED_WIDE(Math::kTf32x3), SPLITK_RAGGED_WIDE(Math::kF64),
    SPLITK_RAGGED_WGMMA(Math::kF16), SPLITK_RAGGED_WGMMA(Math::kBF16),
    SPLITK_RAGGED_SCALED(Math::kF16, 16), SPLITK_RAGGED_SCALED(Math::kBF16, 16),
    SPLITK_TMA(Math::kF16, 16, true), SPLITK_TMA(Math::kBF16, 8, true), SPLITK_TMA(Math::kBF16, 16, true),
};
// clang-format on

#undef SPLITK_WGMMA
#undef SPLITK_WGMMA_TILES
#undef SPLITK_STAGED
#undef SPLITK_STAGED_TILES
#undef SPLITK_MMA
#undef SPLITK_MMA_TILES
#undef SPLITK_FITTED_TILES
#undef SPLITK_FUSED
#undef SPLITK_FUSED_TILES
#undef SPLITK_RAGGED
#undef SPLITK_RAGGED_HALVES
#undef SPLITK_RAGGED_WGMMA
#undef SPLITK_RAGGED_WIDE
#undef SPLITK_RAGGED_SCALED
#undef SPLITK_SCALED
#undef SPLITK_SCALED_WGMMA
#undef SPLITK_TMA
#undef SPLITK_SCALED_TILES

constexpr int kTileCount = sizeof(kTiles) / sizeof(Tile);

// Whether the wgmma kernel multiplies aligned operands of these types. It widens 8-bit rows, beside K-major columns.
constexpr bool WgmmaTakes(DType a, DType b, bool b_mn_major) {
  const TypePair* const pair = FindTypePair(a, b);
  for (const Tile& tile : kTiles) {
    if (pair && tile.kernel == Kernel::kWgmma && tile.math == pair->math)
      return !tile.widens() || (SizeOf(a) == 1 && !b_mn_major);
  }
  return false;
}

// The one on mma.sync that reads the problem's operands.
inline Kernel KernelOf(const Problem& problem) {
  return problem.is_scaled() ? Kernel::kScaledMma : problem.has_loads() ? Kernel::kFusedMma : Kernel::kMma;
}

inline Tile TileOf(const Problem& problem, const Plan& plan) {
  return {plan.kernel, MathOf(problem, plan.kernel), plan.warp_rows, plan.warp_cols, problem.ragged.present()};
}

}  // namespace splitk
