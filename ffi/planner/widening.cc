#include "ffi/planner/widening.h"

#include "ffi/layout/scaled_loops.h"

namespace splitk {
namespace {

constexpr int kRegisters = 8;  // Of two elements each.

// Instructions that make one register.
double PerRegister(const ScaledLoop& loop) {
  if (loop.codes == DType::kE2M1) return loop.mn_major ? 5.75 : 6.5;
  if (loop.codes == DType::kI4) return loop.scales_sums() ? 3 : 4;
  return loop.codes == DType::kI8 && loop.scales == Scales::kF32 ? 8 : 7;
}

}  // namespace

Step WideningOf(const Problem& problem, const Plan& plan, const Geometry& g) {
  const bool general = g.common_index < 0;
  const ScaledLoop& loop = kScaledLoops[general ? 0 : g.common_index];
  const double steps = 16.0 / TileOf(problem, plan).step_k(), stages = 16.0 * plan.k_warps / plan.stage_k;
  // Every lane of a row loads all of its K-major codes.
  const double loads = BitsOf(problem.a.dtype) / (g.a.mn_major ? 8.0 : 2.0);
  // An entry is a load that meets others in its bank, a conversion, and four shuffles.
  const double entries =
      general ? 1 + problem.scaling[kA].zeros.matrix.present : (1 + loop.integers()) * 16.0 / loop.group;
  const double sums = loop.scales_sums() ? plan.warp_cols * 16.0 / loop.group : 0;
  const double making = general ? 14 * kRegisters + 40 * entries : PerRegister(loop) * kRegisters + 11 * entries + sums;
  return {.depth = 16,
          .wavefronts = 4 * loads * g.a.conflicts + 12 * entries,
          .instructions = making + 2 * loads + 14 * steps + 40 * stages,
          .turns = general ? 4 : steps};
}

}  // namespace splitk
