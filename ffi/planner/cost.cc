#include "ffi/planner/cost.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "ffi/layout/partition.h"
#include "ffi/layout/tiles.h"

namespace splitk {
namespace {

constexpr double kCyclesPerMicrosecond = 1800;
constexpr int kFittedMemoryRate = 3400;
constexpr double kMega = 1e6;

// Cycles of one multiprocessor for one stage of one block. Blocks that share it add their `busy` cycles, and overlap
// their `waiting` ones.
struct Cycles {
  double busy = 0, waiting = 0;
};

// Instructions that read 16 rows by 16 of K.
int LoadsOf(const StagedOperand& operand) {
  if (ReadAsMatrices(operand)) return 1;
  const Reading reading = operand.format.reading;
  return reading == Reading::kPermuted ? 2 : reading == Reading::kRowPairs || reading == Reading::kDepthPairs ? 4 : 8;
}

class Model {
 public:
  Model(const Problem& problem, const Device& device, const Plan& plan, const Geometry& geometry, const Costs& costs)
      : p_(problem),
        device_(device),
        plan_(plan),
        g_(geometry),
        c_(costs),
        tile_(TileOf(problem, plan)),
        blocks_(static_cast<double>(g_.blocks) * plan.slices),
        slice_k_(static_cast<double>(CeilDiv(CeilDiv(p_.k, kUnit), plan.slices)) * kUnit),
        rows_(static_cast<double>(p_.m) / g_.tiles_m),
        cols_(static_cast<double>(p_.n) / g_.tiles_n),
        a_bytes_(rows_ * g_.a.element_bytes),
        b_bytes_(cols_ * g_.b.element_bytes * ShareLoadingB()),
        incongruence_(ByBytes(Incongruence(g_.a), Incongruence(g_.b))),
        straddling_(ByBytes(Straddling(g_.a), Straddling(g_.b))) {}

  double Gemv() const {
    const double size = SizeOf(p_.a.dtype), warps = blocks_ * kGemvWarps, chip = device_.multiprocessors;
    const double loads = std::ceil(p_.k * plan_.tile_rows * size / 512);
    const double memory =
        DistinctMegabytes() * MemoryCost() * (1 + c_[kShortLines] * (g_.a.mn_major ? 128 / (rows_ * size) : 0));
    return c_[kLaunch] + c_[kStartGemv] +
           Blend({memory, std::ceil(warps / chip / 32) * std::ceil(loads / 8) * c_[kGemvRoundTrip],
                  std::ceil(warps / chip) * loads * c_[kGemvLoad] / kCyclesPerMicrosecond});
  }

  double Tiled() const {
    const int by_memory = (device_.shared_bytes + kReservedBytes) / (g_.shared_bytes + kReservedBytes);
    const int resident = std::clamp(by_memory, 1, ResidentByRegisters(p_, plan_));
    const double capacity = std::max<int64_t>(1, ClusterCapacity(device_, plan_.cluster, resident)) * plan_.cluster;
    const double full_waves = std::ceil(blocks_ / capacity) - 1;
    double time = c_[kLaunch] + Wave(blocks_ - full_waves * capacity) + Ends();
    if (full_waves > 0) time += full_waves * (Wave(capacity) + Ends() / resident);
    if (!plan_.workspace) return time;
    const int groups = plan_.slices / plan_.cluster;
    const double rounds = p_.options.batch_invariant ? groups / 8.0 : std::log2(groups);
    return time + c_[kReduce] + rounds * c_[kReduceRound] + plan_.workspace_bytes / kMega * c_[kWorkspace];
  }

  // Ratios and orders of magnitude. None of them tells one shape from its neighbours.
  Features Describe(double microseconds) const {
    const auto size = [](double value) { return std::log2(static_cast<float>(std::clamp(value, 1e-3, 1e9))); };
    const auto flag = [](bool value) { return value ? 1.f : 0.f; };
    const auto capped = [](double value, double most) { return static_cast<float>(std::min(value, most)); };
    const bool tiled = plan_.kernel != Kernel::kGemv;
    const double crowd = blocks_ / device_.multiprocessors, stages = tiled ? slice_k_ / plan_.stage_k : 1;
    const Cycles math = tiled ? Computing() : Cycles{}, loading = tiled ? Loading() : Cycles{};
    const auto share = [&](Cycles cycles) {
      return capped(stages * (cycles.busy + cycles.waiting) / kCyclesPerMicrosecond / microseconds, 2);
    };
    const double megabytes = slice_k_ * (a_bytes_ + b_bytes_) / kMega;
    return {flag(plan_.kernel == Kernel::kWgmma),
            flag(plan_.kernel == Kernel::kFma),
            flag(!tiled),
            flag(plan_.workspace),
            flag(plan_.multicast),
            flag(plan_.mirror),
            flag(plan_.cluster > 1),
            flag(plan_.cluster > 2),
            flag(plan_.cluster > 8),
            flag(plan_.slices == 1),
            flag(g_.a.mn_major),
            flag(g_.b.mn_major),
            flag(p_.epilogue.out.row_stride <= 1),
            flag(g_.a.copy == Copy::kCpAsync),
            flag(g_.b.copy == Copy::kCpAsync),
            flag(g_.a.flat),
            flag(g_.b.flat),
            flag(g_.tiles_m == 1),
            flag(g_.tiles_n == 1),
            flag(p_.entries == 1),
            flag(blocks_ > ClusterCapacity(device_, plan_.cluster, 1) * plan_.cluster),
            flag(2 * g_.shared_bytes < device_.shared_bytes),
            flag(p_.highest || g_.a.element_bytes == 8),
            capped(crowd, 1),
            capped(crowd, 3),
            capped(rows_ / plan_.tile_rows, 1),
            capped(cols_ / plan_.tile_cols, 1),
            share(math),
            share(loading),
            capped(DistinctMegabytes() * MemoryCost() / microseconds, 2),
            size(microseconds),
            size(crowd),
            size(plan_.tile_rows),
            size(plan_.tile_cols),
            size(plan_.cluster),
            size(plan_.slices),
            size(plan_.k_warps),
            size(stages),
            size(std::max(plan_.stages, 1)),
            size(1 + g_.stage_bytes),
            size(a_bytes_),
            size(cols_ * SizeOf(p_.b.dtype)),
            size(g_.tiles_n),
            size(g_.a.element_bytes),
            flag(g_.common_index < 0),
            flag(g_.exit == Exit::kThroughShared),
            flag(g_.sums_overlaps),
            flag(g_.a.swizzled),
            flag(g_.in_order),
            flag(plan_.stages <= 2),
            flag(stages <= plan_.stages),
            capped(incongruence_, 1),
            capped(plan_.workspace_bytes / kMega / microseconds, 1),
            capped(megabytes / microseconds * 20, 2),
            capped(blocks_ * megabytes / microseconds / 5, 2),
            size(crowd * std::max(plan_.stages, 1) * (1 + g_.stage_bytes)),
            size(g_.tiles_m),
            size(1 + g_.a.line_bytes),
            size(1 + g_.sums_bytes / 1024.0),
            size(g_.threads),
            flag(tile_.rewrites_b()),
            capped(straddling_, 1),
            capped(Unevenness(), 1),
            flag(g_.a.evict_first && g_.tiles_n > 1),
            capped(Rereads(), 4)};
  }

 private:
  // Parts of the chip work at once, but never overlap perfectly.
  double Blend(std::initializer_list<double> times) const {
    const double longest = std::max(times);
    if (longest == 0) return 0;
    double sum = 0;
    const double power = c_[plan_.kernel == Kernel::kWgmma ? kBlendWgmma : kBlend];
    for (double time : times) sum += 4 * time > longest ? std::pow(time / longest, power) : 0;
    return longest * std::pow(sum, 1 / power);
  }

  // A GPU with slower memory than the one that was fitted is slower in the rest too, so it keeps the fitted balance.
  double MemoryCost() const {
    return c_[kMemory] * kFittedMemoryRate / std::max(device_.memory_rate, kFittedMemoryRate);
  }

  double DistinctMegabytes() const {
    return (p_.elements(kA) * SizeOf(p_.a.dtype) + (p_.symmetric ? 0 : p_.elements(kB) * SizeOf(p_.b.dtype))) / kMega;
  }

  // The share of blocks that load B themselves.
  double ShareLoadingB() const { return !g_.share_diagonal ? 1 : (g_.tiles_m - 1.0) / (g_.tiles_m + 1.0); }

  // A padded box also reads the start of the next tile's line.
  double Overhang(const StagedOperand& operand, int64_t tiles) const {
    const bool reads_on = operand.copy == Copy::kTmaTensor && !operand.segmented &&
                          operand.pitch > operand.line_bytes && (!operand.mn_major || tiles > 1);
    return reads_on ? 128.0 / operand.line_bytes : 0;
  }

  // From 0 to 1: how much more work L2 has with TMA's bytes, for where they land. See SharedAlignment.
  static double Incongruence(const StagedOperand& operand) {
    if (operand.swizzled || operand.copy == Copy::kCpAsync) return 0;
    return (128.0 / SharedAlignment(operand, operand.pitch) - 1) / 7;
  }

  // The same for a swizzled box, whose lines cross those of L2 unless the stride is a multiple of their length.
  static double Straddling(const StagedOperand& operand) {
    const int congruence = SharedAlignment(operand, 0);
    return operand.swizzled && congruence < operand.pitch ? (128.0 / congruence - 1) / 7 : 0;
  }

  // From 0 to 1: how much less the last tile loads than the first. It runs ahead by that much, and what it brings into
  // L2 may be gone when the others want it.
  double Unevenness() const {
    const auto bytes = [&](int64_t row, int64_t col) {
      return 1.0 * std::min<int64_t>(p_.m - row * plan_.tile_rows, plan_.tile_rows) * g_.a.element_bytes +
             std::min<int64_t>(p_.n - col * plan_.tile_cols, plan_.tile_cols) * g_.b.element_bytes;
    };
    return 1 - bytes(g_.tiles_m - 1, g_.tiles_n - 1) / bytes(0, 0);
  }

  double MegabytesFromL2() const { return blocks_ * slice_k_ * (a_bytes_ + b_bytes_ / (1 + plan_.multicast)) / kMega; }

  // How often the average byte comes from L2 again.
  double Rereads() const { return std::max(0.0, MegabytesFromL2() / std::max(DistinctMegabytes(), 1e-9) - 1); }

  // The mean of a figure for A and one for B.
  double ByBytes(double a, double b) const { return (a * a_bytes_ + b * b_bytes_) / (a_bytes_ + b_bytes_); }

  // The time that `blocks` blocks take in the main loop, when all run at once.
  double Wave(double blocks) const {
    const double alone = ClusterCapacity(device_, plan_.cluster, 1) * plan_.cluster;
    const double sharing = std::max(std::ceil(blocks / device_.multiprocessors), blocks > alone ? 2.0 : 1.0);
    const auto shortness = [](const StagedOperand& operand) { return operand.flat ? 0 : 128.0 / operand.line_bytes; };

    const double block_megabytes = slice_k_ * (a_bytes_ + b_bytes_) / kMega;
    const double distinct = DistinctMegabytes() * blocks / blocks_, crowd = blocks / device_.multiprocessors;
    const double from_l2 = MegabytesFromL2() * blocks / blocks_, rereads = Rereads();
    const double misplaced = 1 + c_[kIncongruent] * incongruence_ + c_[kStraddling] * straddling_;
    const double overhang = ByBytes(Overhang(g_.a, g_.tiles_m), Overhang(g_.b, g_.tiles_n));
    const double waste = c_[kShortLines] * ByBytes(g_.tiles_m > 1 || !g_.a.mn_major ? shortness(g_.a) : 0,
                                                   g_.tiles_n > 1 || !g_.b.mn_major ? shortness(g_.b) : 0) +
                         c_[kOverhang] * overhang + (plan_.cluster > 2) * c_[kClustered] +
                         (c_[kRereads] * std::min(rereads, 2.0) + c_[kCrowding]) * std::min(crowd, 2.0) +
                         c_[kUneven] * Unevenness() * std::min(rereads, 1.0);

    const double stages = slice_k_ / plan_.stage_k;
    const auto time = [&](Cycles cycles) {
      return stages * (sharing * cycles.busy + cycles.waiting) / kCyclesPerMicrosecond;
    };
    // wgmma holds on to a stage that it reads in place until the next one has started.
    const bool holds_on = plan_.kernel == Kernel::kWgmma && tile_.math != Math::kTf32;
    const double in_flight = std::max(1, plan_.stages - (holds_on ? 2 : 1));
    const double memory = std::hypot(distinct * MemoryCost() * (1 + waste), from_l2 * c_[kL2Share] * misplaced);
    const double math = time(Computing());
    // A deep ring lets some blocks run ahead, and those left behind need time to catch up.
    const double lap = std::min(1.0, plan_.stages / stages);
    return Blend({memory, from_l2 * c_[kL2] * (1 + overhang / 2) * misplaced, sharing * block_megabytes * c_[kPort],
                  std::max(0.0, stages - plan_.stages) / in_flight * c_[kRoundTrip], time(Loading()), math}) +
           lap * (memory * c_[kLapMemory] + math * c_[holds_on && g_.a.element_bytes == 2 ? kLapWgmma : kLapStaged]) +
           blocks * c_[kPerBlock] + (sharing > 1) * c_[kSharedMultiprocessor];
  }

  Cycles Loading() const {
    const auto cycles = [&](const StagedOperand& operand, double rows) -> Cycles {
      const double lines = operand.flat ? 1 : operand.mn_major ? plan_.stage_k : rows;
      const double bytes = operand.flat ? 1.0 * operand.line_bytes * plan_.stage_k : operand.line_bytes;
      if (operand.copy == Copy::kTmaTensor) {
        const double box_lines = operand.swizzled ? 1.0 * operand.bytes / operand.pitch : lines;
        return {box_lines * CeilDiv(operand.pitch, 128) *
                    (c_[operand.swizzled ? kBoxLine : kPaddedLine] + Straddling(operand) * c_[kStraddlingLine]),
                0};
      }
      if (operand.copy == Copy::kTmaBulk) return {0, lines * c_[kBulkLine]};
      const double passes = operand.flat ? bytes / 512 : lines / 4 * std::ceil((bytes + 15 * !operand.aligned) / 128);
      return {0, passes * c_[kChunkPass] + lines / 4 * c_[kChunkLine]};
    };
    const Cycles a = cycles(g_.a, rows_), b = cycles(g_.b, cols_);
    const double waiting = a.waiting + ShareLoadingB() * b.waiting + c_[kLoadStage];
    return {a.busy + ShareLoadingB() * b.busy, waiting * kLoadWarps / std::min(kLoadWarps, plan_.stages)};
  }

  Cycles Computing() const {
    const double steps = plan_.stage_k / 16.0;
    if (tile_.rewrites_b()) {
      // Shared memory has the stage written and read, and B's buffer written and then read by each warpgroup.
      const double warpgroups = plan_.tile_rows / tile_.rows;
      const double lines = (2 * g_.stage_bytes + (1 + warpgroups) * g_.buffer_bytes / 2) / kSwizzledLine;
      if (tile_.math == Math::kSplitBF16)
        return {lines * c_[kRewriteLine], c_[kSplitLatency] + tile_.cols * c_[kSplitColumn]};
      return {lines * c_[kRewriteLine] + warpgroups * steps * c_[kRewriteStep], c_[kRewriteLatency]};
    }
    if (plan_.kernel == Kernel::kWgmma) {
      const double each = std::hypot(plan_.tile_cols * c_[kWgmmaColumn], c_[kWgmmaStep]);
      if (!tile_.widens()) return {steps * each * plan_.tile_rows / tile_.rows, steps * c_[kWgmmaLatency]};
      return {steps * std::hypot(each, c_[kWidenWgmma]) * plan_.tile_rows / tile_.rows, steps * c_[kWidenLatency]};
    }
    if (plan_.kernel == Kernel::kFma) {
      const bool packed = g_.a.mn_major && g_.a.aligned && g_.b.mn_major && g_.b.aligned;
      const double turns =
          1.0 * plan_.stage_k * FmaThreads(plan_.tile_rows) * FmaThreads(plan_.tile_cols) / (kMathWarps * 32);
      const double each =
          (packed ? c_[kFmaPacked] : c_[kFmaScalar] * std::max(2, (g_.a.conflicts + g_.b.conflicts) / 2) / 2) +
          (tile_.math == Math::kF64) * c_[kFmaDouble];
      return {turns * each, c_[kFmaStage]};
    }

    // Per warp and 16 of K: cycles of shared memory, which all warps share, and of the scheduler, of which there are
    // four.
    const auto shared = [&](const StagedOperand& o, int rows) {
      const double cycles_per_load = std::max(o.conflicts * std::max(2.0 * o.element_bytes / LoadsOf(o), 1.0), 2.0);
      return rows / 16.0 * LoadsOf(o) * cycles_per_load * c_[kSharedLoad];
    };
    const auto issue = [&](const StagedOperand& o, int rows) {
      const double convert = tile_.math == Math::kTf32x3 ? c_[kSplit]
                             : tile_.math == Math::kTf32
                                 ? c_[kRound]
                                 : (o.element_bytes == 1 && tile_.math != Math::kInt8) * c_[kWiden];
      return rows / 16.0 * (LoadsOf(o) * c_[kLoadIssue] + convert);
    };
    const Cost mma = tile_.math == Math::kTf32     ? kMmaTf32
                     : tile_.math == Math::kTf32x3 ? kMmaTf32x3
                     : tile_.math == Math::kF64    ? kMmaDouble
                                                   : kMmaHalf;
    const int warps = g_.threads / 32 - kLoadWarps;
    const double overheads = 16.0 / tile_.step_k();
    const double computed =
        tile_.math == Math::kF64 && plan_.mirror && g_.tiles_m * g_.tiles_n == 1 ? c_[kTriangle] : 1;
    const double scheduler = computed * tile_.rows * tile_.cols / 128.0 * c_[mma] + issue(g_.a, tile_.rows) +
                             issue(g_.b, tile_.cols) + overheads * c_[kStepIssue];
    const double busy =
        std::hypot(warps * (shared(g_.a, tile_.rows) + shared(g_.b, tile_.cols)), CeilDiv(warps, 4) * scheduler);
    const double latency = c_[kStepLatency] + (g_.common_index < 0) * c_[kBranches];
    return {steps / plan_.k_warps * busy, steps / plan_.k_warps * overheads * latency + c_[kStageLatency]};
  }

  // What a block does before and after its main loop.
  double Ends() const {
    const Cycles computing = Computing();
    double time = c_[plan_.kernel == Kernel::kWgmma ? kStartWgmma : kStartStaged] +
                  (c_[kFirstLoad] * Loading().waiting + c_[kLastMath] * (computing.busy + computing.waiting)) /
                      kCyclesPerMicrosecond;
    const double megabytes = 1.0 * plan_.tile_rows * plan_.tile_cols * SizeOf(p_.accumulator()) / kMega;
    if (!tile_.total_in_registers()) time += (plan_.runs - 1) * megabytes * plan_.k_warps * c_[kLocalTotal];
    time += megabytes / plan_.cluster *
            c_[plan_.workspace                   ? kDump
               : p_.epilogue.out.row_stride <= 1 ? kOutputDown
                                                 : kOutputAcross];
    time += plan_.multicast * c_[kPair];
    if (g_.exit != Exit::kThroughShared) return time;

    const int fragments = CeilDiv(plan_.tile_rows, kFragmentRows) * CeilDiv(plan_.tile_cols, kFragmentCols);
    const int rounds = CeilDiv(CeilDiv(fragments, plan_.cluster), g_.threads / 32);
    const double store = plan_.workspace ? c_[kCollect] / 2 : c_[kCollect] + plan_.mirror * c_[kMirror];
    time += rounds * (store + plan_.cluster * plan_.k_warps * c_[kPerSource]) + g_.sums_overlaps * c_[kInboxOverlap];
    if (plan_.cluster == 1) return time;
    return time + c_[kCluster] + plan_.cluster * c_[kPerRank] +
           megabytes * plan_.k_warps * (1 - 1.0 / plan_.cluster) * c_[kRemote];
  }

  const Problem& p_;
  const Device& device_;
  const Plan& plan_;
  const Geometry& g_;
  const Costs& c_;
  const Tile tile_;
  const double blocks_, slice_k_;
  const double rows_, cols_;        // Of an average tile, without what hangs over the edge.
  const double a_bytes_, b_bytes_;  // That it loads for each k.
  const double incongruence_, straddling_;
};

}  // namespace

Estimate EstimateOf(const Problem& problem, const Device& device, const Plan& plan, const Geometry& geometry,
                    const Costs& costs) {
  const Model model(problem, device, plan, geometry, costs);
  const double microseconds = plan.kernel == Kernel::kGemv ? model.Gemv() : model.Tiled();
  return {microseconds, model.Describe(microseconds)};
}

}  // namespace splitk
