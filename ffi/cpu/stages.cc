// The workspace holds accumulators as a dense [slice, entry, m, n] array, so a product that goes through it is a
// kPartials problem followed by a kReduce problem.
#include "ffi/cpu/stages.h"

#include <algorithm>

#include "ffi/cpu/tile.h"
#include "ffi/layout/epilogue.h"
#include "ffi/layout/partition.h"
#include "ffi/layout/reject.h"
#include "ffi/layout/swizzle.h"

namespace splitk::cpu {
namespace {

constexpr int kReduceWidth = 256;             // Sums that are carried through the slices together.
constexpr int64_t kReduceTaskWork = 1 << 16;  // Elements read by one task.

// A plain operand is a load with one block and nothing else.
OperandLoad LoadOf(const Problem& p, Role role) {
  if (p.loads[role].present()) return p.loads[role];
  LoadPart block{role == kA ? p.a : p.b, role == kA ? p.m : p.n};
  std::ranges::copy(p.batch.stride[role], block.batch_stride);
  return {{block}, {}, {}, block.matrix.dtype};
}

// Some rows of one batch entry of an operand.
OperandLoad PartOf(const OperandLoad& load, const Batch& batch, uint32_t entry, int64_t first, int rows) {
  const auto cut = [&](LoadPart block, int64_t begin, int64_t end) {
    block.matrix = block.matrix.Advanced(batch.Offset(block.batch_stride, entry) + begin * block.matrix.row_stride);
    block.rows = end - begin;
    return block;
  };
  OperandLoad part{{}, cut(load.shift, first, first + rows), cut(load.weights, first, first + rows), load.type};
  for (const LoadPart& block : load.blocks) {
    const int64_t begin = std::max<int64_t>(first, 0), end = std::min(first + rows, block.rows);
    if (begin < end) part.blocks.push_back(cut(block, begin, end));
    first -= block.rows;
  }
  return part;
}

ScaledPart PartOf(Scaling scaling, const Batch& batch, uint32_t entry, int64_t first) {
  for (LoadPart* table : {&scaling.scales, &scaling.zeros}) {
    table->matrix = table->matrix.Advanced(batch.Offset(table->batch_stride, entry));
  }
  return {scaling, first};
}

void AdvanceAlongK(OperandLoad& load, int64_t steps) {
  for (LoadPart& block : load.blocks) block.matrix = block.matrix.Advanced(steps * block.matrix.col_stride);
  load.weights.matrix = load.weights.matrix.Advanced(steps * load.weights.matrix.col_stride);
}

// A task is one slice of one tile.
template <class Acc>
class Product {
 public:
  Product(const Problem& problem, const Plan& plan)
      : p_(problem),
        a_(LoadOf(problem, kA)),
        b_(LoadOf(problem, kB)),
        plan_(plan),
        partition_(p_.k, plan.slices, plan.runs),
        order_(plan.swizzle, CeilDiv(p_.m, plan.tile_rows), CeilDiv(p_.n, plan.tile_cols), plan.mirror, plan.swap),
        tiles_(p_.entries * order_.tiles()) {}

  int64_t tasks() const { return tiles_ * plan_.slices; }

  void operator()(int64_t task) const {
    const uint32_t slice = static_cast<uint32_t>(task / tiles_);
    const TileIndex index = order_(static_cast<uint32_t>(task % tiles_));
    const int64_t row = int64_t{index.row} * plan_.tile_rows, col = int64_t{index.col} * plan_.tile_cols;
    Tile tile;
    tile.rows = static_cast<int>(std::min<int64_t>(plan_.tile_rows, p_.m - row));
    tile.cols = static_cast<int>(std::min<int64_t>(plan_.tile_cols, p_.n - col));
    tile.a = PartOf(a_, p_.batch, index.entry, row, tile.rows);
    tile.b = PartOf(b_, p_.batch, index.entry, col, tile.cols);
    tile.a_scaled = PartOf(p_.scaling[kA], p_.batch, index.entry, row);
    tile.b_scaled = PartOf(p_.scaling[kB], p_.batch, index.entry, col);
    tile.variant = static_cast<CpuVariant>(plan_.variant);
    tile.diagonal = plan_.mirror && row == col;

    const int pitch = SumsPitch(tile.cols);
    const std::vector<Acc> sums = SumSlice(tile, partition_.Slice(slice));
    const Writer<Acc> write(p_.epilogue, p_.batch, index.entry, slice * p_.slice_stride);
    for (int i = 0; i < tile.rows; ++i) {
      for (int j = tile.diagonal ? i : 0; j < tile.cols; ++j) {
        write(row + i, col + j, sums[i * pitch + j]);
        if (plan_.mirror && row + i != col + j) write(col + j, row + i, sums[i * pitch + j]);
      }
    }
  }

 private:
  // Moves the tile along K, to the last run.
  std::vector<Acc> SumSlice(Tile& tile, Range units) const {
    std::vector<Acc> sums(tile.rows * SumsPitch(tile.cols)), run_sums;
    Runs runs = partition_.RunsOf(units);
    int64_t begin = int64_t{units.begin} * kUnit, at = 0;
    for (int run = 0; run < runs.count() && begin < p_.k; ++run) {
      AdvanceAlongK(tile.a, begin - at);
      AdvanceAlongK(tile.b, begin - at);
      tile.k = std::min(int64_t{runs.Next()} * kUnit, p_.k - begin);
      tile.a_scaled.k = tile.b_scaled.k = at = begin;
      begin += tile.k;
      if (run > 0) run_sums.assign(sums.size(), 0);
      Accumulate(tile, run > 0 ? run_sums.data() : sums.data());
      for (size_t i = 0; i < run_sums.size(); ++i) sums[i] = Add(sums[i], run_sums[i]);
    }
    return sums;
  }

  Problem p_;
  OperandLoad a_, b_;
  Plan plan_;
  Partition partition_;
  TileOrder order_;
  int64_t tiles_;
};

// A task is a range of the output's elements, counted as [entry, m, n].
template <class Acc>
class Reducer {
 public:
  explicit Reducer(const Problem& problem)
      : p_(problem),
        elements_(p_.entries * p_.m * p_.n),
        per_task_(RoundUp(CeilDiv(kReduceTaskWork, p_.k + 1), kReduceWidth)) {}

  int64_t tasks() const { return CeilDiv(elements_, per_task_); }

  void operator()(int64_t task) const {
    const int64_t end = std::min((task + 1) * per_task_, elements_);
    for (int64_t element = task * per_task_; element < end;) {
      const int64_t line = element / p_.n, col = element % p_.n;
      const int count = static_cast<int>(std::min({int64_t{kReduceWidth}, p_.n - col, end - element}));
      Reduce(static_cast<uint32_t>(line / p_.m), line % p_.m, col, count);
      element += count;
    }
  }

 private:
  void Reduce(uint32_t entry, int64_t row, int64_t col, int count) const {
    const Matrix& a = p_.a;
    const int64_t first = p_.batch.Offset(kA, entry) + row * a.row_stride + col * a.col_stride;
    Acc sums[kReduceWidth] = {};
    for (int64_t slice = 0; slice < p_.k; ++slice) {
      for (int j = 0; j < count; ++j) {
        const Acc term = LoadAs<Acc>(a.data, a.dtype, first + slice * p_.slice_stride + j * a.col_stride);
        sums[j] = slice == 0 ? term : Add(sums[j], term);
      }
    }
    const Writer<Acc> write(p_.epilogue, p_.batch, entry);
    for (int j = 0; j < count; ++j) write(row, col + j, sums[j]);
  }

  Problem p_;
  int64_t elements_, per_task_;
};

template <template <class> class Tasks, class... Args>
Stage StageOf(const Problem& p, const Args&... args) {
  const auto stage = [](auto tasks) { return Stage{tasks.tasks(), tasks}; };
  if (p.accumulator() == DType::kF64) return stage(Tasks<double>(p, args...));
  if (p.accumulator() == DType::kI32) return stage(Tasks<int32_t>(p, args...));
  return stage(Tasks<float>(p, args...));
}

// A plan may come from anywhere.
void CheckPlan(const Problem& p, const Plan& plan, int64_t workspace_bytes) {
  const auto check_range = [](const char* name, int64_t value, int64_t least, int64_t most) {
    if (value < least || value > most) Reject("the plan's ", name, " is ", value, ", not ", least, " to ", most);
  };
  if (plan.kernel != Kernel::kCpu) Reject("the CPU cannot run the ", NameOf(plan.kernel), " kernel");
  check_range("variant", plan.variant, kBestInstructions, kBaselineInstructions);
  check_range("tile_rows", plan.tile_rows, 1, kMaxCpuTile);
  check_range("tile_cols", plan.tile_cols, 1, kMaxCpuTile);
  check_range("slices", plan.slices, 1, kMaxSlices);
  check_range("runs", plan.runs, 1, CeilDiv(kMaxExtent, kUnit));
  check_range("cluster", plan.cluster, 1, 1);
  const int64_t rows = CeilDiv(plan.swap ? p.n : p.m, plan.tile_rows);
  const int64_t cols = CeilDiv(plan.swap ? p.m : p.n, plan.tile_cols);
  check_range("number of tiles", p.entries * rows * cols, 0, kMaxExtent);
  if (plan.mirror && !(p.symmetric && plan.tile_rows == plan.tile_cols)) {
    Reject("a mirrored plan needs a symmetric call and square tiles");
  }
  if (p.kind == Kind::kPartials) {
    check_range("slices", plan.slices, p.options.slices, p.options.slices);
    if (plan.workspace) Reject("partials has no workspace");
  } else if (!plan.workspace) {
    if (plan.slices > 1) Reject("a plan of ", plan.slices, " slices needs the workspace");
  } else if (plan.slices > workspace_bytes / p.sum_bytes()) {
    Reject("the plan needs a workspace of ", plan.slices, " x ", p.sum_bytes(), " bytes, but it has ", workspace_bytes);
  }
}

// Returns the workspace as a matrix, and gives `role` its batch strides and the problem its slice stride.
Matrix PlaceWorkspace(Problem& p, Role role, void* workspace) {
  int64_t stride = p.m * p.n;
  for (int axis = 0; axis < p.batch.rank; ++axis) {
    p.batch.stride[role][axis] = stride;
    stride *= p.batch.size[axis].value();
  }
  p.slice_stride = stride;
  return {workspace, p.n, 1, p.accumulator(), true};
}

}  // namespace

std::vector<Stage> MakeStages(const Problem& problem, const Plan& plan, void* workspace, int64_t workspace_bytes) {
  if (problem.empty()) return {};
  if (problem.kind == Kind::kReduce) return {StageOf<Reducer>(problem)};

  CheckPlan(problem, plan, workspace_bytes);
  const Problem p = plan.swap ? Swapped(problem) : problem;
  if (!plan.workspace) return {StageOf<Product>(p, plan)};
  if (!workspace || reinterpret_cast<uintptr_t>(workspace) % SizeOf(p.accumulator()) != 0) {
    Reject("the workspace's address, ", workspace, ", is null or misaligned");
  }

  Problem partials = p;
  partials.kind = Kind::kPartials;
  partials.epilogue = Epilogue{};
  partials.epilogue.out = PlaceWorkspace(partials, kOut, workspace);

  Problem reduce = p;
  reduce.a = PlaceWorkspace(reduce, kA, workspace);
  reduce.kind = Kind::kReduce;
  reduce.k = plan.slices;
  return {StageOf<Product>(partials, plan), StageOf<Reducer>(reduce)};
}

}  // namespace splitk::cpu
