// A call is a launch, then waves of blocks, then perhaps the reduce kernel. A block's main loop takes as long as the
// slowest of memory, L2, its loads and its arithmetic, and a little more. All times are in microseconds.
#include "ffi/planner/cost.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "ffi/layout/partition.h"
#include "ffi/planner/ragged.h"
#include "ffi/planner/step.h"

namespace splitk {
namespace {

constexpr double kCyclesPerMicrosecond = 1800;
constexpr double kL2Bytes = 50e6;

double Transfer(double bytes, double gigabytes_per_second) { return bytes / gigabytes_per_second / 1e3; }

// Blocks on one multiprocessor add their `busy` times, and overlap their `waiting` ones.
struct Time {
  double busy = 0, waiting = 0;
  double Shared(double blocks) const { return blocks * busy + waiting; }
};

class Model {
 public:
  Model(const Problem& problem, const Device& device, const Plan& plan, const Geometry& geometry, const Costs& costs)
      : p_(problem),
        device_(device),
        plan_(plan),
        g_(geometry),
        c_(costs),
        cluster_(ReducingBlocks(p_, plan)),
        blocks_(static_cast<double>(g_.blocks) * plan.slices),
        slice_k_(static_cast<double>(CeilDiv(CeilDiv(p_.k, kUnit), plan.slices)) * kUnit),
        rows_(static_cast<double>(p_.m) / g_.tiles_m),
        cols_(static_cast<double>(p_.n) / g_.tiles_n),
        loads_b_(g_.share_diagonal ? (g_.tiles_m - 1.0) / (g_.tiles_m + 1.0) : 1),
        a_bytes_(rows_ * BytesPerElement(p_, kA)),
        b_bytes_(cols_ * SizeOf(p_.b.dtype) * loads_b_) {}

  // A warp has eight loads of 512 bytes in flight, and a multiprocessor 32 warps.
  double Gemv() const {
    const double rounds = std::ceil(p_.k * plan_.tile_rows * SizeOf(p_.a.dtype) / (8 * 512.0));
    const double waves = std::ceil(blocks_ * kGemvWarps / (32.0 * device_.multiprocessors));
    const double line = g_.a.mn_major && g_.tiles_m > 1 ? a_bytes_ : INFINITY;
    return c_[kLaunch] +
           Overlapped({Memory(DistinctBytes() * (1 + c_[kBurstOverhead] / line)), 2 * waves * rounds * c_[kLatency]});
  }

  // Each block spends `search` on finding its work.
  double Tiled(double search = 0) const {
    const int by_memory = (device_.shared_bytes + kReservedBytes) / (g_.shared_bytes + kReservedBytes);
    const int resident = std::clamp(by_memory, 1, ResidentByRegisters(p_, plan_));
    const double capacity = std::max<int64_t>(1, ClusterCapacity(device_, cluster_, resident)) * cluster_;
    const double full_waves = std::ceil(blocks_ / capacity) - 1;
    const Time loading = Loading(), computing = Computing();
    // Nothing overlaps the start of the first stage's loads, or the last stages' arithmetic.
    const double late = 1 + c_[kLastLap] * FirstLap();
    const double ends = search + g_.threads / 32 * c_[kWarpLaunch] + cluster_ * c_[kClusterLaunch] +
                        (g_.parts.size() + (plan_.kernel == Kernel::kScaledMma)) * c_[kLatency] + loading.waiting +
                        EndsOfCodes(resident) + late * computing.Shared(1) + Finish();
    double time =
        c_[kLaunch] + blocks_ * c_[kBlockLaunch] + MainLoop(blocks_ - full_waves * capacity, loading, computing) + ends;
    if (full_waves > 0) {
      // A ragged call's blocks soon fall out of step, and then memory serves some while others start and end.
      const double between = (c_[kLatency] + ends) / resident, hidden = p_.ragged.present() ? between : 0;
      time += full_waves * (MainLoop(capacity, loading, computing, hidden) + between - hidden);
    }
    return plan_.workspace ? time + ReduceKernel() : time;
  }

  // Of a stand-in. `idle` more blocks find no item and leave. Few blocks may have all of the work, and then each takes
  // what one multiprocessor can get from L2.
  double Ragged(double idle) const {
    const double scan = c_[kLatency] + p_.ragged.count / g_.threads * c_[kTurn] / kCyclesPerMicrosecond;
    const double at_once = device_.multiprocessors * ResidentByRegisters(p_, plan_);
    const double longest = c_[kLaunch] + Transfer(slice_k_ * (a_bytes_ + b_bytes_), c_[kStoreRate]) + Finish() +
                           (plan_.workspace ? ReduceKernel() : 0);
    return std::max(Tiled(scan), longest + scan) + idle * (c_[kBlockLaunch] + (scan + c_[kLatency]) / at_once);
  }

 private:
  bool staged() const { return plan_.kernel != Kernel::kWgmma; }

  double Overlapped(std::initializer_list<double> times) const {
    double sum = 0;
    for (double time : times) sum += std::pow(time, c_[kOverlap]);
    return std::pow(sum, 1 / c_[kOverlap]);
  }

  double Memory(double bytes) const { return Transfer(bytes, device_.memory_rate * c_[kMemoryEfficiency]); }

  double DistinctBytes() const {
    return p_.elements<double>(kA) * BytesPerElement(p_, kA) +
           (p_.symmetric ? 0 : p_.elements<double>(kB) * SizeOf(p_.b.dtype));
  }

  // The mean of a figure over the bytes that a block loads.
  template <class Figure>
  double Mean(Figure of) const {
    return (of(g_.a, g_.tiles_m) * a_bytes_ + of(g_.b, g_.tiles_n) * b_bytes_) / (a_bytes_ + b_bytes_);
  }

  // Of `blocks` blocks that run at once, and have `other` work that needs no memory.
  double MainLoop(double blocks, Time loading, Time computing, double other = 0) const {
    const double alone = ClusterCapacity(device_, cluster_, 1) * cluster_;
    const double sharing = std::max(std::ceil(blocks / device_.multiprocessors), blocks > alone ? 2.0 : 1.0);
    const double distinct = DistinctBytes() * blocks / blocks_;
    const double from_l2 = blocks * slice_k_ * (a_bytes_ + b_bytes_ / (1 + plan_.multicast));
    const double bursts = Mean([](const StagedOperand& o, int64_t tiles) {
      return o.mn_major && tiles == 1 ? 0 : (o.aligned ? 1.0 : 8.0) / o.line_bytes;
    });
    const double misaligned = Mean([](const StagedOperand& o, int64_t) {
      return o.copy == Copy::kCpAsync ? 0 : (128.0 / SharedAlignment(o, o.swizzled ? 0 : o.pitch) - 1) / 7;
    });
    const double again = std::clamp(from_l2 - distinct, 0.0, 2 * distinct) * Drift(blocks, distinct);
    const double stages = slice_k_ / plan_.stage_k;
    // More requests than memory needs only queue, and the blocks that it serves last end late.
    const double queued = std::min(1.0, distinct * std::min(1.0, plan_.stages / stages) / (0.5 * kL2Bytes));
    // wgmma holds on to a stage that it reads in place until the next one has started.
    const bool holds_on = plan_.kernel == Kernel::kWgmma && TileOf(p_, plan_).math != Math::kTf32;
    const double in_flight = std::max(1, plan_.stages - 1 - holds_on);
    const double burst_overhead = c_[ReadsCodes(plan_.kernel) ? kCodeBurstOverhead : kBurstOverhead];
    const double on_chip = Overlapped(
        {Transfer(from_l2 * (1 - misaligned), c_[kL2Rate]) + Transfer(from_l2 * misaligned, c_[kMisalignedRate]),
         std::max(0.0, stages - plan_.stages) / in_flight * c_[kLatency],
         stages * (sharing * loading.busy + loading.waiting / std::min(kLoadWarps, plan_.stages)),
         stages * computing.Shared(sharing)});
    return Overlapped(
        {Memory((distinct + again) * (1 + burst_overhead * bursts + c_[kQueueing] * queued)), on_chip + other});
  }

  // Blocks that share an operand rely on L2, and so on keeping in step. Deep rings let them drift apart, most of all
  // where the last tile has less to load than the first, and over a stream that is several times L2's size.
  double Drift(double blocks, double distinct) const {
    const auto width = [&](int64_t row, int64_t col) {
      return 1.0 * std::clamp<int64_t>(p_.m - row * plan_.tile_rows, 0, plan_.tile_rows) +
             std::min<int64_t>(p_.n - col * plan_.tile_cols, plan_.tile_cols);
    };
    const double uneven = 1 - width(g_.tiles_m - 1, g_.tiles_n - 1) / width(0, 0);
    const double rings = std::min(1.0, blocks * plan_.stages * g_.stage_bytes / (0.5 * kL2Bytes));
    return c_[kDrift] * (rings * rings / 4 + uneven) * std::min(1.0, distinct / (4 * kL2Bytes));
  }

  // What a block that reads codes spends outside its main loop, more or less than any other. Such blocks have long
  // prologues, which add up on a multiprocessor, and start their first stages one after another.
  double EndsOfCodes(int resident) const {
    if (!ReadsCodes(plan_.kernel)) return 0;
    const double sharing = std::min<double>(resident, std::ceil(blocks_ / device_.multiprocessors));
    return (sharing - 1) * c_[kCodePrologue] + FirstLap() * c_[kCodeStage] +
           plan_.k_warps * cluster_ * c_[kCodeSource] + plan_.workspace * c_[kCodeWorkspace] - c_[kCodeHeadStart];
  }

  double FirstLap() const { return std::min<double>(plan_.stages, slice_k_ / plan_.stage_k); }

  // One stage. TMA is busy with boxes, and a loading warp waits on its own instructions.
  Time Loading() const {
    Time time;
    const auto add = [&](const StagedOperand& o, double rows, double share) {
      const double lines = o.flat ? 1 : o.mn_major ? plan_.stage_k : rows, scale = share / kCyclesPerMicrosecond;
      if (o.copy == Copy::kTmaTensor) {
        time.busy += scale * c_[kTmaLine] * (o.swizzled ? 1.0 * o.bytes / o.pitch : lines * CeilDiv(o.pitch, 128));
      } else if (o.copy == Copy::kTmaBulk) {
        time.waiting += scale * c_[kBulkCopy] * lines;
      } else {
        time.waiting += scale * c_[kCpAsync] *
                        (o.flat ? o.line_bytes * plan_.stage_k / 2048.0 : lines / 4 * CeilDiv(o.line_bytes + 15, 256));
      }
    };
    for (const Part& part : g_.parts) add(part.layout, part.tile, part.role == kA ? 1 : loads_b_);
    if (g_.parts.empty()) add(g_.a, rows_, 1), add(g_.b, cols_, loads_b_);
    if (StreamsCodes(plan_.kernel)) return time;
    for (const StagedTable& table : g_.tables) {
      time.waiting += c_[kCpAsync] * CeilDiv(table.lines << table.log2_lanes, 32) / kCyclesPerMicrosecond;
    }
    return time;
  }

  // One stage.
  Time Computing() const {
    const Step step = StepOf(p_, plan_, g_);
    const double scale = plan_.stage_k / step.depth / kCyclesPerMicrosecond;
    const double busy = Overlapped(
        {step.wavefronts * c_[kWavefront], step.instructions, step.mma_syncs * c_[kMmaSync] + step.tensor_cycles});
    if (ReadsCodes(plan_.kernel)) {
      const double of_one_warp = step.instructions / CeilDiv(g_.threads / 32 - kLoadWarps, 4);
      return {scale * busy * c_[kCodeIssue], scale * (step.turns * c_[kCodeTurn] + of_one_warp * c_[kCodeStall])};
    }
    const double release = staged() * c_[kBarrier] / kCyclesPerMicrosecond;
    return {scale * busy, scale * (step.turns * c_[kTurn] + step.barriers * c_[kBarrier]) + release};
  }

  // From a block's last stage to its last store.
  double Finish() const {
    const double bytes = 1.0 * plan_.tile_rows * plan_.tile_cols * SizeOf(p_.accumulator());
    const bool scattered = !plan_.workspace && p_.epilogue.out.row_stride > 1;
    double time = Transfer(bytes / cluster_, c_[scattered ? kScatterRate : kStoreRate]);
    if (plan_.multicast) time += c_[kLatency];
    if (!TileOf(p_, plan_).total_in_registers())
      time += Transfer((plan_.runs - 1) * bytes * plan_.k_warps, c_[kStoreRate]);
    if (g_.exit != Exit::kThroughShared) return time;

    const int fragments = CeilDiv(plan_.tile_rows, kFragmentRows) * CeilDiv(plan_.tile_cols, kFragmentCols);
    const int warps = g_.threads / 32, rounds = CeilDiv(CeilDiv(fragments, cluster_), warps);
    time += c_[kPut] * fragments * plan_.k_warps / (warps - kLoadWarps);
    time += c_[kCollect] * rounds * (plan_.workspace ? 0.5 : 1 + (plan_.mirror || p_.stack.gated));
    time += LateTerms();
    if (cluster_ == 1) return time;
    const double remote = bytes * plan_.k_warps * (1 - 1.0 / cluster_);
    return time + g_.sums_overlaps * c_[kLatency] + Transfer(remote, c_[kStoreRate]);
  }

  // The loading warps fetch the epilogue's operands after they have asked for their last stage. If that had to wait for
  // room in the ring, only the ring's last lap hides the fetch.
  double LateTerms() const {
    const double share = FirstLap() * plan_.stage_k / slice_k_, fetch = p_.epilogue.operands() * c_[kLatency];
    if (plan_.workspace || share >= 1) return 0;
    return std::clamp(fetch + 2 * c_[kLatency] - Memory(DistinctBytes() * share), 0.0, fetch);
  }

  double ReduceKernel() const {
    // An invariant sum is added from left to right, with a cluster's worth of loads in flight.
    const int more_rounds = p_.options.batch_invariant ? (plan_.slices - 1) / kMaxCluster : 0;
    // Where it has to wait for room, about half of its prologue shows.
    const double late = ReduceKernelFitsBeside(p_, plan_, g_, device_) ? 0 : 0.5;
    return c_[kReduceKernel] + (more_rounds + late) * c_[kLatency] +
           Transfer(plan_.workspace_bytes, c_[kWorkspaceRate]);
  }

  const Problem& p_;
  const Device& device_;
  const Plan& plan_;
  const Geometry& g_;
  const Costs& c_;
  const int cluster_;
  const double blocks_, slice_k_;
  const double rows_, cols_;        // Of an average tile, without what hangs over the edge.
  const double loads_b_;            // The share of blocks that load B: those on the diagonal of a Gram matrix do not.
  const double a_bytes_, b_bytes_;  // That an average block loads for each k.
};

}  // namespace

double BytesPerElement(const Problem& problem, Role role) {
  const Scaling& scaling = problem.scaling[role];
  double bits = BitsOf((role == kA ? problem.a : problem.b).dtype);
  for (const Matrix& table : {scaling.scales.matrix, scaling.zeros.matrix}) {
    if (table.present) bits += 1.0 * BitsOf(table.dtype) / scaling.block_rows / scaling.block_k;
  }
  return bits / 8;
}

double Microseconds(const Problem& problem, const Device& device, const Plan& plan, const Geometry& geometry,
                    const Costs& costs) {
  if (problem.ragged.present()) {
    const std::vector<StandIn> stand_ins = StandInsOf(problem, plan);
    double total = 0;
    for (const StandIn& even : stand_ins) {
      Geometry g = geometry;
      g.blocks = even.blocks;
      g.tiles_n = CeilDiv(even.problem.n, plan.tile_cols);
      const double idle = 1.0 * std::max<int64_t>(geometry.blocks - g.blocks, 0) * even.plan.slices;
      total += Model(even.problem, device, even.plan, g, costs).Ragged(idle);
    }
    return total / stand_ins.size();
  }
  const Model model(problem, device, plan, geometry, costs);
  return plan.kernel == Kernel::kGemv ? model.Gemv() : model.Tiled();
}

}  // namespace splitk
