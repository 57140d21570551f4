#include "ffi/layout/stack.h"

#include <numeric>

namespace splitk {
namespace {

// The kernel finds a table's entry from the row of the whole stack, so each table must lie in its chunks as it would if
// it went on from the first one.
bool Continues(const Matrix& first, const Matrix& table, int64_t blocks) {
  const auto bit = [](const Matrix& x) { return static_cast<int64_t>(reinterpret_cast<uintptr_t>(x.data) % 16 * 8); };
  return table.dtype == first.dtype && table.row_stride == first.row_stride && table.col_stride == first.col_stride &&
         (bit(first) + blocks * first.row_stride * BitsOf(first.dtype) - bit(table)) % StagedTable::kChunkBits == 0;
}

bool Follows(const Problem& first, const Problem& p, int64_t column) {
  if (p.n == 0 || p.n % kStackRows != 0 || !Mappable(p, kB) || p.b.dtype != first.b.dtype) return false;
  if (MnMajor(p.b) != MnMajor(first.b) || p.scaling[kA].present()) return false;
  const Scaling &x = first.scaling[kB], &y = p.scaling[kB];
  if (!x.present()) return true;
  const int64_t blocks = column / x.block_rows;
  return !MnMajor(p.b) && x.block_rows == y.block_rows && x.block_k == y.block_k && p.n % x.block_rows == 0 &&
         Continues(x.scales.matrix, y.scales.matrix, blocks) && Continues(x.zeros.matrix, y.zeros.matrix, blocks);
}

}  // namespace

std::optional<Problem> Joined(std::span<const Problem> parts) {
  if (parts.size() < 2 || parts.size() > kMaxStack || parts.front().empty()) return std::nullopt;
  Problem joined = parts.front();
  joined.n = 0;
  for (const Problem& part : parts) {
    if (!Follows(parts.front(), part, joined.n)) return std::nullopt;
    joined.n += part.n;
    joined.stack_unit = std::gcd(joined.stack_unit, part.n);
  }
  return joined;
}

bool ReadsStack(const Problem& joined, const Plan& plan, const Geometry& geometry) {
  const bool kernel = plan.kernel == Kernel::kWgmma || ReadsCodes(plan.kernel);
  return kernel && plan.swap && !plan.multicast && geometry.a.copy == Copy::kTmaTensor &&
         joined.stack_unit % plan.tile_rows == 0;
}

}  // namespace splitk
