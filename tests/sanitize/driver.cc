// Runs seeded random calls, sound and malformed, through Describe, the planners and the CPU back end, and checks the
// results. run.sh builds it with AddressSanitizer and UBSan.
//
//   driver [count [first seed]]
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <stdexcept>
#include <string>

#include "ffi/call/stack.h"
#include "ffi/cpu/ragged.h"
#include "ffi/layout/partition.h"
#include "ffi/layout/stack.h"
#include "ffi/planner/planner.h"
#include "tests/sanitize/features.h"
#include "tests/sanitize/reference.h"

namespace splitk::test {
namespace {

constexpr int64_t kAmpleWorkspace = int64_t{1} << 40;

void Expect(bool condition, const std::string& failure) {
  if (!condition) throw std::runtime_error(failure);
}

bool Rejects(const std::function<void()>& action) {
  try {
    action();
    return false;
  } catch (const std::invalid_argument&) {
    return true;
  }
}

// Runs each stage's tasks in a random order, over NaN in the output and the workspace. Returns the output's bytes.
std::string Launch(const Call& call, const cpu::Planner& planner, int64_t workspace_bytes, Random& random) {
  const Array& out = *call.arrays[kOut];
  const std::unique_ptr<char[]> workspace(new char[workspace_bytes]);
  std::memset(workspace.get(), 0xff, workspace_bytes);
  for (const Call* product : ProductsOf(call))
    std::memset(product->arrays[kOut]->data, 0xff, BytesOf(*product->arrays[kOut]));
  for (const Problem& p : InTurn(DescribeEach(call), call.gated)) {
    for (const cpu::Stage& stage :
         p.ragged.present() ? cpu::MakeRaggedStages(p, planner, {workspace.get(), workspace_bytes})
                            : cpu::MakeStages(p, planner(p, workspace_bytes), workspace.get(), workspace_bytes)) {
      std::vector<int64_t> tasks;
      for (int64_t task = 0; task < stage.tasks; ++task) tasks.push_back(task);
      random.Shuffle(tasks);
      for (int64_t task : tasks) stage.run(task);
    }
  }
  return {static_cast<const char*>(out.data), static_cast<size_t>(BytesOf(out))};
}

std::string Launch(const Call& call, const Plan& plan, Random& random) {
  return Launch(call, [&](const Problem&, int64_t) { return plan; }, plan.workspace_bytes, random);
}

// With the planner's choice for each part, in no more workspace than the call's options need, or in a little more.
void LaunchAsPlanned(const Call& call, Random& random) {
  const Array& out = *call.arrays[kOut];
  const bool forced = call.slices || call.reduction || call.batch_invariant;
  const int64_t slices = forced ? std::max<int64_t>(call.slices, call.batch_invariant ? 64 : 1) : random.Between(0, 3);
  int64_t elements = 0;
  for (const Call* product : ProductsOf(call)) elements += ElementsOf(*product->arrays[kOut]);
  const int64_t sum_bytes = elements * (out.dtype == DType::kF64 ? 8 : 4);
  const auto planner = [](const Problem& p, int64_t bytes) {
    return p.needs_plan() ? MakePlan(p, DeviceNamed("cpu"), bytes) : Plan{};
  };
  Launch(call, planner, slices * sum_bytes + random.Pick({0, 0, 1, 1000}), random);
}

// A GPU's planner may refuse a call, but must stay within its workspace. Returns whether it found a plan.
bool PlansForH100(const Problem& problem, Random& random) {
  const int64_t bytes = random.Between(0, 1 << 20);
  return !Rejects([&] {
    Expect(MakePlan(problem, DeviceNamed("H100"), bytes).workspace_bytes <= bytes, "a plan exceeds its workspace");
  });
}

void CheckOutput(const Array& out, const std::vector<Expected>& expected) {
  const double in_sum = out.dtype == DType::kI32 ? 0 : out.dtype == DType::kF64 ? 1e-14 : 1e-6;
  const double in_store = out.dtype == DType::kBF16 ? 0x1p-8 : out.dtype == DType::kF16 ? 0x1p-11 : 0;
  const bool half = out.dtype == DType::kF16;
  for (size_t i = 0; i < expected.size(); ++i) {
    const auto [value, scale] = expected[i];
    if (!std::isfinite(scale)) continue;  // A disturbed call's scales took a weight past f16's range.
    const double got = Read(out, i), allowed = in_sum * scale + in_store * std::abs(value) + (half ? 0x1p-25 : 0);
    if (std::abs(got - value) <= allowed || (half && std::abs(value) > 65500 && got * value > 4e9)) continue;
    Expect(false, "element " + std::to_string(i) + " is " + std::to_string(got) + ", not " + std::to_string(value));
  }
}

// The call must have passed Describe.
void CheckCall(Call call, Random& random) {
  const Buffers buffers(call, random);
  const Problem problem = Describe(call);
  const Array& out = *call.arrays[kOut];
  const std::vector<Expected> expected = ResultOf(call);
  if (problem.empty() || problem.kind == Kind::kReduce || problem.ragged.present()) {
    LaunchAsPlanned(call, random);
    if (problem.needs_plan()) PlansForH100(problem, random);
    return CheckOutput(out, expected);
  }

  const std::vector<Plan> plans = Candidates(problem, DeviceNamed("cpu"), kAmpleWorkspace);
  const std::string first = Launch(call, plans.front(), random);
  CheckOutput(out, expected);

  // Tiles never change a bit, and with batch invariance nothing that the planner chooses does.
  Plan plan = plans[random.Between(0, plans.size() - 1)];
  plan.tile_rows = random.Between(3, random.Pick({20, kMaxCpuTile}));
  plan.tile_cols = plan.mirror ? plan.tile_rows : random.Between(3, kMaxCpuTile);
  const bool same = Launch(call, plan, random) == first;
  Expect(same || (!call.batch_invariant && plan.slices != plans.front().slices), "two plans gave different bits");
  CheckOutput(out, expected);

  plan.variant = kBaselineInstructions;
  plan.runs = random.Between(1, 5);
  Launch(call, plan, random);
  CheckOutput(out, expected);

  if (plan.workspace) {
    --plan.workspace_bytes;
    Expect(Rejects([&] { Launch(call, plan, random); }), "a plan ran in too small a workspace");
  }
  const bool may_refuse = call.slices || call.reduction || call.batch_invariant || problem.is_scaled();
  Expect(PlansForH100(problem, random) || may_refuse, "an H100 has no plan");
}

// A stacked call, against the result of each of its matrices alone.
void CheckStack(Random& random) {
  std::vector<Call> parts(random.Between(1, kMaxStack + 1), DrawStackable(random));
  const bool whole_tiles = random.OneIn(8) && ElementsOf(*parts.front().arrays[kA]) < 10'000;
  const int64_t widest = SizeAlong(*parts.front().arrays[kB], kLabelN) / 2 + 1;
  // Only an f32 result holds a product of two unrounded.
  const bool gated = parts.size() == 2 && parts.front().arrays[kOut]->dtype == DType::kF32 &&
                     Describe(parts.front()).accumulator() == DType::kF32 && !random.OneIn(4);
  const auto draw_width = [&] { return whole_tiles ? kStackRows * random.Between(1, 2) : random.Between(0, widest); };
  const int64_t first_width = draw_width();
  std::vector<Buffers> buffers;
  std::vector<std::vector<Expected>> expected;
  for (Call& part : parts) {
    Resize(part, kLabelN, gated ? first_width : draw_width());
    buffers.emplace_back(part, random);
    part.arrays[kA] = parts.front().arrays[kA];
    expected.push_back(ResultOf(part));
  }
  for (size_t i = 0; gated && i < expected[1].size(); ++i) {
    expected[1][i] = {expected[0][i].value * expected[1][i].value, 2 * expected[0][i].scale * expected[1][i].scale};
  }

  Call stack = parts.front();
  stack.later.assign(parts.begin() + 1, parts.end());
  stack.gated = gated;
  LaunchAsPlanned(stack, random);
  for (size_t i = 0; i < parts.size(); ++i) CheckOutput(*parts[i].arrays[kOut], expected[i]);
  if (const std::optional<Problem> joined = Joined(DescribeEach(stack), gated)) PlansForH100(*joined, random);

  stack.gated = true;
  if (parts.size() == 2) Resize(stack, kLabelN, SizeAlong(*parts[1].arrays[kB], kLabelN) + 1);
  Expect(Rejects([&] { DescribeEach(stack); }), "a gate was accepted that is not a pair of one shape");
}

// A call whose `a` is a load, against the plain call on that operand written out: the bits must be the same.
template <class Real>
void CheckLoad(DType sums, DType type, Random& random) {
  const PerLabel sizes = DrawSizes(random);
  const int64_t m = sizes[kLabelM], n = sizes[kLabelN], k = sizes[kLabelK];
  std::vector<std::unique_ptr<char[]>> owned;
  const auto draw = [&](DType dtype, std::vector<int64_t> shape, std::vector<int64_t> axes) {
    Array array{nullptr, dtype, std::move(shape), std::move(axes)};
    array.data = owned.emplace_back(new char[BytesOf(array)]).get();
    Fill(array, random);
    return array;
  };
  Call plain;
  plain.arrays[kA] = draw(type, {m, k}, {kLabelM, kLabelK});
  plain.arrays[kB] = draw(type, {k, n}, {kLabelK, kLabelN});
  plain.arrays[kOut] = draw(sums, {m, n}, {kLabelM, kLabelN});
  Call loaded = plain;
  LoadArrays& load = loaded.loads[kA];
  load.type = type;
  if (random.OneIn(2)) load.shift = draw(sums, {m}, {kLabelM});
  if (random.OneIn(2)) load.weights = draw(sums, {k}, {kLabelK});
  for (int64_t first = 0; first < m || load.blocks.empty();) {
    const int64_t rows = random.OneIn(3) || load.blocks.size() > 8 ? m - first : random.Between(0, m - first);
    const DType stored = random.Pick({sums, type, DType::kF32, DType::kF16, DType::kI8, DType::kE4M3});
    const bool k_major = random.OneIn(2);
    const Array& block = load.blocks.emplace_back(k_major ? draw(stored, {rows, k}, {kLabelM, kLabelK})
                                                          : draw(stored, {k, rows}, {kLabelK, kLabelM}));
    for (int64_t i = 0; i < rows * k; ++i) {
      const int64_t row = first + (k_major ? i / k : i % rows), step = k_major ? i % k : i / rows;
      const Real shift = load.shift ? Read(*load.shift, row) : 0, weight = load.weights ? Read(*load.weights, step) : 1;
      StoreAs(plain.arrays[kA]->data, type, row * k + step, (static_cast<Real>(Read(block, i)) - shift) * weight);
    }
    first += rows;
  }
  loaded.arrays[kA] = load.blocks.front();
  load.blocks.erase(load.blocks.begin());

  Plan plan;
  plan.swap = random.OneIn(2);
  plan.tile_rows = random.Between(3, kMaxCpuTile);
  plan.tile_cols = random.Between(3, kMaxCpuTile);
  plan.runs = random.Between(1, 5);
  plan.variant = random.Pick({kBestInstructions, kBaselineInstructions});
  Expect(Launch(loaded, plan, random) == Launch(plain, plan, random), "a load gave other bits than its operand");
}

// Each of these turns any sound call into one that must be rejected.
void Break(Call& call, Random& random) {
  Array &a = *call.arrays[kA], &out = *call.arrays[kOut];
  random.Pick<std::function<void()>>({
      [&] { call.arrays[random.Pick({kA, kOut})].reset(); },
      [&] { a.axes.pop_back(); },
      [&] { a.axes[0] = a.axes[1]; },
      [&] { out.axes[0] = random.Pick<int64_t>({-1, kLabelK, kLabels, 64, INT64_MIN, INT64_MAX}); },
      [&] { ++out.shape[std::find(out.axes.begin(), out.axes.end(), kLabelM) - out.axes.begin()]; },
      [&] { Resize(call, kLabelM, random.Pick<int64_t>({-1, kMaxExtent + 1, INT64_MIN, INT64_MAX})); },
      [&] { call.kind == Kind::kGemm ? void(call.kind = Kind::kReduce) : Resize(call, kLabelSlice, kMaxSlices + 1); },
      [&] {
        out.dtype = random.Pick({DType::kI8, DType::kE4M3, out.dtype == DType::kF64 ? DType::kF32 : DType::kF64});
      },
      [&] { call.arrays[kBias] = Array{nullptr, DType::kI32, {}, {}}; },
      [&] { call.activation = random.Pick({-1, 4, 256}); },
      [&] { call.reduction = random.Pick({-1, 3, 256}); },
      [&] { call.swizzle = random.Pick({-1, 3, 256}); },
      [&] { call.slices = -1; },
  })();
}

// A small change, after which the call may or may not be sound.
void Disturb(Call& call, Random& random) {
  LoadArrays& load = call.loads[call.loads[kA].scales ? kA : kB];
  std::optional<Array>& added = *random.Pick({&load.scales, &load.zeros, &call.groups.sizes, &call.groups.offset});
  std::optional<Array>& array = added && !random.OneIn(3) ? added : call.arrays[random.Between(0, kRoles - 1)];
  if (!array || array->axes.empty()) {
    call.symmetric = !call.symmetric;
    return;
  }
  const size_t axis = random.Between(0, array->axes.size() - 1);
  random.Pick<std::function<void()>>({
      [&] { array.reset(); },
      [&] { array->dtype = static_cast<DType>(random.Between(0, kTypeCount - 1)); },
      [&] { array->axes[axis] = random.Between(0, kLabelGroup); },
      [&] { array->shape[axis] = random.Between(0, 3); },
      [&] { std::swap(array->axes[axis], array->axes.back()), std::swap(array->shape[axis], array->shape.back()); },
      [&] { array->axes.pop_back(), array->shape.pop_back(); },
      [&] { call.kind = random.Pick({Kind::kGemm, Kind::kPartials, Kind::kReduce}); },
  })();
}

// Sizes up to the limits, with no data: the checks and the planners must not overflow.
void PlanHuge(Call call, Random& random) {
  for (int label = 0; label < kLabels; ++label) {
    Resize(call, label, random.Pick<int64_t>({1, 1, 7, 70'000, 1 << 17, kMaxExtent}));
  }
  if (call.kind == Kind::kReduce) return;
  for (const char* device : {"cpu", "H100"}) {
    Rejects([&] { MakePlan(Describe(call), DeviceNamed(device), kAmpleWorkspace); });
  }
}

void CheckCallAndItsVariants(const Call& call, Random& random) {
  CheckCall(call, random);
  PlanHuge(call, random);

  Call broken = call;
  Break(broken, random);
  Expect(Rejects([&] { Describe(broken); }), "a malformed call was accepted");

  Call disturbed = call;
  Disturb(disturbed, random);
  if (!Rejects([&] { Describe(disturbed); })) CheckCall(disturbed, random);
}

void CheckSeed(uint64_t seed) {
  Random random(seed);
  CheckCallAndItsVariants(DrawCall(random), random);
  CheckCallAndItsVariants(DrawScaledOrRagged(random), random);
  CheckStack(random);
  CheckLoad<float>(DType::kF32, random.Pick({DType::kF32, DType::kBF16, DType::kF16}), random);
  CheckLoad<double>(DType::kF64, DType::kF64, random);
}

}  // namespace
}  // namespace splitk::test

int main(int argc, char** argv) {
  const long count = argc > 1 ? std::atol(argv[1]) : 2000, first = argc > 2 ? std::atol(argv[2]) : 0;
  if (count <= 0) {
    std::fprintf(stderr, "usage: %s [count [first seed]]\n", argv[0]);
    return 2;
  }
  for (long seed = first; seed < first + count; ++seed) {
    try {
      splitk::test::CheckSeed(seed);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "seed %ld: %s\n", seed, error.what());
      return 1;
    }
  }
  std::printf("%ld seeds passed\n", count);
}
