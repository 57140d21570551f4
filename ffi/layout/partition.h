// How K is cut, which fixes the order of every sum.
//
// K is counted in units of 64. The units are dealt evenly into slices, which run in parallel, and each slice's units
// are dealt evenly into runs. A run is one chain of multiply-adds that starts from zero. Tensor cores truncate along
// such a chain, so its length is bounded, and runs and slices are then added with ordinary rounded additions.
//
// One slice of n runs and n slices of one run have the same boundaries and, added left to right, the same bits. Batch
// invariance rests on that: n depends on K alone, and the planner is free to choose between the two.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ffi/layout/arithmetic.h"

namespace splitk {

constexpr int kUnit = 64;
constexpr int kMaxSlices = 65535;
constexpr int kMaxCluster = 16;
constexpr int kMaxRunUnits = 64;

struct Range {
  int begin, end;
  SPLITK_INLINE int size() const { return end - begin; }
};

// Yields the lengths of a slice's runs in units, first to last.
class Runs {
 public:
  SPLITK_INLINE Runs(int units, const Divisor& count)
      : count_(count.value()), quotient_(count.Divide(units)), remainder_(units - quotient_ * count_) {}

  SPLITK_INLINE Runs(int units, int count) : count_(count), quotient_(units / count), remainder_(units % count) {}

  SPLITK_INLINE int count() const { return count_; }

  SPLITK_INLINE int Next() {
    carry_ += remainder_;
    if (carry_ < count_) return quotient_;
    carry_ -= count_;
    return quotient_ + 1;
  }

 private:
  int count_, quotient_, remainder_, carry_ = 0;
};

class Partition {
 public:
  Partition() = default;
  Partition(int64_t k, int slices, int runs)
      : slices_(slices), runs_(runs), quotient_(CeilDiv(k, kUnit) / slices), remainder_(CeilDiv(k, kUnit) % slices) {}

  // Units slice * T / S up to (slice + 1) * T / S.
  SPLITK_INLINE Range Slice(uint32_t slice) const { return {Start(slice), Start(slice + 1)}; }
  SPLITK_INLINE Runs RunsOf(Range slice) const { return Runs(slice.size(), runs_); }

 private:
  SPLITK_INLINE int Start(uint32_t slice) const { return slice * quotient_ + slices_.Divide(slice * remainder_); }

  Divisor slices_, runs_;
  uint32_t quotient_ = 0, remainder_ = 0;
};

// The fewest runs that keep those of the longest slice within `run_units`.
inline int RunsPerSlice(int64_t k, int slices, int run_units) {
  return static_cast<int>(std::max<int64_t>(1, CeilDiv(CeilDiv(CeilDiv(k, kUnit), slices), run_units)));
}

// The number of runs in a batch-invariant sum. Up to K = 32768 they fit one portable cluster; beyond, there are enough
// of them to occupy a GPU with one output tile, and never more than can be slices.
SPLITK_INLINE int InvariantRuns(int64_t k) {
  const int64_t units = CeilDiv(k, kUnit);
  if (units <= 4 * kMaxRunUnits) return static_cast<int>(std::clamp<int64_t>(units / 8, 1, 4));
  if (units <= 8 * kMaxRunUnits) return 8;
  const int64_t bounded = std::min<int64_t>(CeilDiv(units, kMaxRunUnits), int64_t{kMaxSlices});
  return static_cast<int>(std::max(std::min<int64_t>(units / 16, 128), bounded));
}

}  // namespace splitk
