#include "ffi/planner/cost.h"

#include <algorithm>
#include <cmath>

#include "ffi/partition.h"
#include "ffi/planner/tiles.h"

namespace splitk {

double EstimateMicroseconds(const Problem& p, const Device& device, const Plan& plan, const Geometry& g,
                            const Costs& c) {
  const double blocks = double(g.blocks) * plan.slices;
  const double ra = std::min<double>(p.m, plan.tile_rows) * SizeOf(p.a.dtype), rb = std::min<double>(p.n, plan.tile_cols) * SizeOf(p.b.dtype);
  const double dram = double(p.entries) * p.k * (p.m * SizeOf(p.a.dtype) + (p.symmetric ? 0 : p.n * SizeOf(p.b.dtype))) / 3e6;
  if (plan.kernel == Kernel::kGemv) return 2.5 + std::max(dram, std::ceil(blocks / 1056) * p.k * ra / 4096 * 0.8) + (ra < 32 && g.a.k_outer) * dram;
  const double slice_k = CeilDiv(CeilDiv(p.k, kUnit), plan.slices) * kUnit;
  const int resident = std::min(ResidentByRegisters(p, plan), (device.shared_bytes + 1024) / (g.shared_bytes + 1024));
  const double waves = std::ceil(blocks / std::max<double>(1, ClusterCapacity(device, plan.cluster, resident) * plan.cluster));
  const double per_sm = std::max(waves, std::ceil(blocks / device.multiprocessors));
  const double bytes = slice_k * (ra + (g.b.bytes ? rb : 0));
  double clk;
  const Math math = MathOf(p);
  if (plan.kernel == Kernel::kWgmma) {
    clk = plan.tile_rows / 64 * std::max(plan.tile_cols / 2.0, 16 + plan.tile_cols / 4.0) * 1.15;
  } else if (plan.kernel == Kernel::kFma) {
    clk = FmaThreads(plan.tile_rows) * FmaThreads(plan.tile_cols) * 0.5 * (math == Math::kF64 ? 18 : 12);
  } else {
    const double warps = plan.tile_rows / plan.warp_rows * (plan.tile_cols / plan.warp_cols);
    const double frags = plan.warp_rows * plan.warp_cols / 128.0;
    const double per = math == Math::kF64 ? 16 : math == Math::kTf32x3 ? 10 : math == Math::kTf32 ? 3.2 : 1.6;
    const auto lds = [&](const StagedOperand& o, int rows) { return rows / 8.0 * o.conflicts * (o.element_bytes == 8 ? 8 : o.element_bytes <= 2 && o.aligned ? 2 : 4); };
    const double loads = lds(g.a, plan.warp_rows) + lds(g.b, plan.warp_cols);
    clk = std::max(std::hypot(frags * per, loads) * 8, 120.0) / plan.k_warps;
    (void)warps;
  }
  const double terms[] = {dram, blocks * bytes / 6e6, per_sm * bytes / 7e4, per_sm * slice_k / 16 * clk / 1750};
  double sum = 0;
  for (double t : terms) sum += t * t * t * t;
  return c[kStart] + std::pow(sum, 0.25) + waves * 0.7 + (plan.cluster > 1) * 0.3 + per_sm * g.inbox_bytes / 6e4 + plan.workspace * 1.3 + plan.workspace_bytes / 2e6;
}

}  // namespace splitk
