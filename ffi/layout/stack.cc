#include "ffi/layout/stack.h"

#include <tuple>

#include "ffi/layout/tiles.h"

namespace splitk {
namespace {

// One layout in shared memory serves the tables of every matrix.
bool Alike(const Matrix& x, const Matrix& y) {
  const auto head = [](const Matrix& table) { return reinterpret_cast<uintptr_t>(table.data) % 16; };
  return x.present == y.present && x.dtype == y.dtype && x.row_stride == y.row_stride && x.col_stride == y.col_stride &&
         head(x) == head(y);
}

auto Demands(const Epilogue& e) { return std::tuple(e.c.present, e.operands(), !e.plain); }

bool Follows(const Problem& first, const Problem& p) {
  if (p.a != first.a || p.m != first.m || p.k != first.k || p.options != first.options) return false;
  if (p.n == 0 || p.n % kStackRows != 0 || !Mappable(p, kB) || p.b.dtype != first.b.dtype) return false;
  if (MnMajor(p.b) != MnMajor(first.b) || p.scaling[kA].present()) return false;
  const Scaling &x = first.scaling[kB], &y = p.scaling[kB];
  if (!x.present() && !y.present()) return true;
  return !MnMajor(p.b) && x.block_rows == y.block_rows && x.block_k == y.block_k && x.type == y.type &&
         Alike(x.scales.matrix, y.scales.matrix) && Alike(x.zeros.matrix, y.zeros.matrix);
}

}  // namespace

std::optional<Problem> Joined(std::span<const Problem> parts, bool gated) {
  if (parts.size() < 2 || parts.size() > kMaxStack || parts.front().empty()) return std::nullopt;
  Problem joined = parts.front();
  joined.n = 0;
  joined.stack.gated = gated;
  for (const Problem& part : parts) {
    if (!Follows(parts.front(), part) || part.n > kMaxExtent / kMaxStack) return std::nullopt;
    joined.n += part.n;
    joined.stack.rows[joined.stack.count++] = part.n;
    // The way out of a block must suit the epilogue that asks the most of it.
    if (Demands(part.epilogue) > Demands(joined.epilogue)) joined.epilogue = part.epilogue;
  }
  return joined;
}

bool ReadsStack(const Problem& joined, const Plan& plan, const Geometry& geometry) {
  return TileOf(joined, plan).stacks() && plan.swap && !plan.multicast && !plan.workspace &&
         geometry.a.copy == Copy::kTmaTensor && (!joined.stack.gated || geometry.tiles_n == 1);
}

std::array<int, kMaxStack - 1> StartsOf(const Stack& stack, const Plan& plan) {
  std::array<int, kMaxStack - 1> starts;
  starts.fill(INT32_MAX);
  for (int i = 0, start = 0; i + 1 < stack.count; ++i) starts[i] = start += RoundUp(stack.rows[i], plan.tile_rows);
  return starts;
}

}  // namespace splitk
