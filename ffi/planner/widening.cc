#include "ffi/planner/widening.h"

#include "ffi/layout/scaled_loops.h"

namespace splitk {
namespace {

constexpr int kRegisters = 8;  // Of two elements each.

// Instructions for addresses and branches.
constexpr int kPerTurn = 18, kPerStage = 38;

// Instructions that make one register.
double PerRegister(const ScaledLoop& loop) {
  const bool by_nibble = loop.mn_major() || loop.permuted();
  if (loop.codes == DType::kE2M1) return by_nibble ? 4.75 : 6;
  const double scaling = loop.through_f32() ? 5 : loop.scales_sums() || loop.scales == Scales::kNone ? 0 : 1;
  if (loop.codes == DType::kI4) return scaling + (by_nibble ? 2.25 : 3);
  return scaling + (!loop.through_f32() ? 5 : loop.codes == DType::kE4M3 ? 2 : 3);
}

}  // namespace

Step WideningOf(const Problem& problem, const Plan& plan, const Geometry& g) {
  const double stages = 16.0 * plan.k_warps / plan.stage_k;
  // Every lane of a row loads all of its K-major codes, unless they are permuted.
  const double loads = BitsOf(problem.a.dtype) / (g.a.mn_major ? 8.0 : 2.0);
  if (g.common_index < 0) {
    const int tables = 1 + problem.scaling[kA].zeros.matrix.present;
    return {.depth = 16,
            .wavefronts = 4 * loads * g.a.conflicts + 8 * tables + (VariesAlongK(problem) ? 32 : 16),
            .instructions = 220 + 40 * tables + kPerStage * stages,
            .turns = 3.0 + tables};
  }

  const ScaledLoop& loop = kScaledLoops[g.common_index];
  const double turns = 16.0 / loop.depth(), readings = 16.0 / loop.depth_of_entries();
  const double own_loads = loop.permuted() ? loads / 2 : loads;
  const double tables = loop.scales == Scales::kNone ? 0 : readings * (1 + loop.zeros);
  // A table takes a load for each strip, or else one that meets others in its bank, and then shuffles.
  const double per_table = loop.lanes_differ() || loop.group == 1 ? 24 : 12;
  const double per_column = (loop.scales_sums() ? readings : 0) + (loop.permuted() ? 0.25 : 0);
  return {.depth = 16,
          .wavefronts = 4 * own_loads * g.a.conflicts + tables * (loop.lanes_differ() ? 8 : 12),
          .instructions = kRegisters * PerRegister(loop) + tables * per_table + per_column * plan.warp_cols +
                          2 * own_loads + kPerTurn * turns + kPerStage * stages,
          .turns = turns};
}

}  // namespace splitk
