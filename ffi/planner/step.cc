#include "ffi/planner/step.h"

#include <algorithm>

#include "ffi/planner/widening.h"

namespace splitk {
namespace {

// What a warp spends on 16 rows by 16 of K of a staged operand.
struct Reads {
  double wavefronts, instructions;
};

Reads ReadsOf(const StagedOperand& operand, Math math) {
  const Reading reading = operand.format.reading;
  const bool pairs = reading == Reading::kRowPairs || reading == Reading::kDepthPairs;
  const double loads = ReadAsMatrices(operand) ? 1 : reading == Reading::kPermuted ? 2 : pairs ? 4 : 8;
  // A load takes two passes, however narrow.
  const double passes = std::max(operand.conflicts * std::max(2 * operand.element_bytes / loads, 1.0), 2.0);
  const double packing = operand.element_bytes < 4 && loads > 2 ? 4 : 0;
  const double converting = math == Math::kTf32x3                               ? 24
                            : math == Math::kTf32                               ? 8
                            : operand.element_bytes == 1 && math != Math::kInt8 ? 12
                                                                                : 0;
  return {loads * passes, loads + packing + converting};
}

// Instructions of 32 bytes along K, for each 16 of it.
double Passes(Math math) { return math == Math::kTf32x3 ? 6 : math == Math::kTf32 || math == Math::kSplitBF16 ? 2 : 1; }

Step Wgmma(const Tile& tile, const Plan& plan, const Geometry& g) {
  const double groups = plan.tile_rows / tile.rows, sixteens = plan.stage_k / 16.0;
  const double issued = groups * sixteens * Passes(tile.math);
  Step step{.depth = 1.0 * plan.stage_k, .tensor_cycles = issued * tile.cols / 2};
  step.wavefronts = issued * tile.cols / 4 + g.a.bytes / 128.0;
  if (tile.widens()) {
    step.instructions = groups * sixteens * (g.a.mn_major ? 14 : 18);
    step.wavefronts += g.a.mn_major ? 0 : groups * sixteens * 24;
  }
  if (tile.rewrites_b()) {
    step.wavefronts += 2 * tile.cols * plan.stage_k * sizeof(float) / 128.0;
    step.instructions = sixteens * (tile.cols / 4.0 + (tile.math == Math::kTf32 ? 12 * groups : 0));
    step.barriers = 1;
  }
  return step;
}

Step StagedWgmma(const Tile& tile, const Plan& plan, const Geometry& g) {
  const double sixteens = tile.step_k() / 16.0, planes = tile.math == Math::kTf32x3 ? 2 : 1;
  const double issued = 2 * sixteens * Passes(tile.math);
  const double reads_b = g.share_diagonal && g.tiles_m == 1 ? 0 : 1;
  const double a_warps = plan.k_warps * plan.tile_rows / 16.0, b_warps = reads_b * plan.k_warps * plan.tile_cols / 16.0;
  const Reads a = ReadsOf(g.a, tile.math), b = ReadsOf(g.b, tile.math);
  return {
      .depth = 1.0 * tile.step_k() * plan.k_warps,
      .wavefronts = sixteens * (a_warps * a.wavefronts + b_warps * b.wavefronts) + plan.k_warps * planes * tile.cols +
                    issued * tile.cols / 4,
      .instructions = 2 * (sixteens * (a.instructions + reads_b * b.instructions) + (planes - 1) * 2 * tile.cols + 32),
      .tensor_cycles = issued * tile.cols / 2,
      .turns = 2,
      .barriers = tile.math == Math::kFp8 ? 2 : planes};
}

Step Mma(const Tile& tile, const Plan& plan, const Geometry& g) {
  const double warps = g.threads / 32 - kLoadWarps, sixteens = tile.step_k() / 16.0;
  const double each = CeilDiv(static_cast<int>(warps), 4) * sixteens;
  const double a_count = tile.rows / 16.0, b_count = g.common_index == kReadOnce ? 0 : tile.cols / 16.0;
  // A lone tile of a Gram matrix leaves out some of what is under the diagonal.
  const bool triangle = plan.mirror && g.tiles_m * g.tiles_n == 1 && (b_count == 0 || tile.math == Math::kF64);
  const double fragments = tile.rows * tile.cols / 128.0 * (triangle && tile.rows > 16 ? 0.75 : 1);
  const Reads a = ReadsOf(g.a, tile.math), b = ReadsOf(g.b, tile.math);
  // Three products and their additions wait for each other, more so in a tile that has no registers to spare.
  const double per_fragment = tile.math != Math::kTf32x3          ? Passes(tile.math)
                              : tile.accumulator_registers() > 32 ? 38
                                                                  : 28;
  Step step{.depth = 1.0 * tile.step_k() * plan.k_warps,
            .wavefronts = warps * sixteens * (a_count * a.wavefronts + b_count * b.wavefronts),
            .instructions = each * (a_count * a.instructions + b_count * b.instructions + fragments * per_fragment),
            .turns = g.common_index < 0            ? 2.0
                     : g.common_index == kReadOnce ? 1.5
                                                   : 1.0};
  if (tile.kernel == Kernel::kFusedMma) {
    // An address, a subtraction and perhaps a multiplication for each element.
    step.instructions += each * (a_count + b_count) * 8 * (tile.math == Math::kF64 ? 4 : 2);
    if (g.common_index < 0) step.turns *= 2;
  }
  if (tile.math == Math::kF64) {
    step.tensor_cycles = each * fragments * 64;
  } else {
    step.mma_syncs = each * fragments * Passes(tile.math);
  }
  return step;
}

// The mma kernel's count, with the codes' own in place of A's.
Step Scaled(const Problem& problem, const Tile& tile, const Plan& plan, const Geometry& g) {
  const double warps = g.threads / 32 - kLoadWarps, sixteens = tile.step_k() / 16.0;
  const double each = CeilDiv(static_cast<int>(warps), 4) * sixteens;
  const double b_count = tile.cols / 16.0, fragments = tile.rows * tile.cols / 128.0;
  const Step a = WideningOf(problem, plan, g);
  if (tile.kernel == Kernel::kScaledWgmma) {
    const double issued = 2 * each;
    return {.depth = 1.0 * tile.step_k() * plan.k_warps,
            .wavefronts = warps * sixteens * a.wavefronts + issued * tile.cols / 4,
            .instructions = each * a.instructions + 2 * issued,
            .tensor_cycles = issued * tile.cols / 2,
            .turns = 1};
  }
  const Reads b = ReadsOf(g.b, tile.math);
  return {.depth = 1.0 * tile.step_k() * plan.k_warps,
          .wavefronts = warps * sixteens * (a.wavefronts + b_count * b.wavefronts),
          .instructions = each * (a.instructions + b_count * b.instructions + fragments),
          .mma_syncs = each * fragments,
          .turns = sixteens * a.turns};
}

// A turn is one k for each thread.
Step Fma(const Plan& plan, const Geometry& g) {
  const bool packed = g.a.mn_major && g.a.aligned && g.b.mn_major && g.b.aligned;
  const double loads = packed ? 2 : 8, slowdown = g.a.element_bytes == 8 ? 2 : 1;
  const double passes = packed ? g.a.element_bytes : std::max(2.0, slowdown * (g.a.conflicts + g.b.conflicts) / 2);
  return {.depth = 32.0 * kMathWarps / (FmaThreads(plan.tile_rows) * FmaThreads(plan.tile_cols)),
          .wavefronts = kMathWarps * loads * passes,
          .instructions = 2 * (2 * loads + 16 * slowdown + (g.a.element_bytes == 2 ? 8 : 0)),
          .turns = 0.25};
}

}  // namespace

Step StepOf(const Problem& problem, const Plan& plan, const Geometry& geometry) {
  const Tile tile = TileOf(problem, plan);
  if (plan.kernel == Kernel::kWgmma) return Wgmma(tile, plan, geometry);
  if (plan.kernel == Kernel::kStagedWgmma) return StagedWgmma(tile, plan, geometry);
  if (ReadsCodes(plan.kernel)) return Scaled(problem, tile, plan, geometry);
  return TiledByWarp(plan.kernel) ? Mma(tile, plan, geometry) : Fma(plan, geometry);
}

}  // namespace splitk
