// Runs seeded random calls, sound and malformed, through Describe, the planners and the CPU back end, and checks the
// results. run.sh builds it with AddressSanitizer and UBSan.
//
//   driver [count [first seed]]
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <stdexcept>
#include <string>

#include "ffi/cpu/stages.h"
#include "ffi/layout/partition.h"
#include "ffi/planner/planner.h"
#include "tests/sanitize/cases.h"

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
std::string Launch(const Call& call, const std::optional<Plan>& plan, Random& random) {
  const Array& out = *call.arrays[kOut];
  const size_t out_bytes = ElementsOf(out) * SizeOf(out.dtype), workspace_bytes = plan ? plan->workspace_bytes : 0;
  const std::unique_ptr<char[]> workspace(new char[workspace_bytes]);
  std::memset(workspace.get(), 0xff, workspace_bytes);
  std::memset(out.data, 0xff, out_bytes);
  for (const cpu::Stage& stage :
       cpu::MakeStages(Describe(call), plan.value_or(Plan{}), workspace.get(), workspace_bytes)) {
    std::vector<int64_t> tasks;
    for (int64_t task = 0; task < stage.tasks; ++task) tasks.push_back(task);
    random.Shuffle(tasks);
    for (int64_t task : tasks) stage.run(task);
  }
  return {static_cast<const char*>(out.data), out_bytes};
}

void CheckOutput(const Array& out, const std::vector<Expected>& expected) {
  const double in_sum = out.dtype == DType::kI32 ? 0 : out.dtype == DType::kF64 ? 1e-14 : 1e-6;
  const double in_store = out.dtype == DType::kBF16 ? 0x1p-8 : out.dtype == DType::kF16 ? 0x1p-11 : 0;
  const bool half = out.dtype == DType::kF16;
  for (size_t i = 0; i < expected.size(); ++i) {
    const auto [value, scale] = expected[i];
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
  const Reference reference(call);
  std::vector<Expected> expected;
  for (int64_t i = 0; i < ElementsOf(out); ++i) expected.push_back(reference(i));
  if (problem.empty() || problem.kind == Kind::kReduce) {
    Launch(call, std::nullopt, random);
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
  // A GPU's planner may refuse a forced option, but must stay within its workspace.
  const int64_t bytes = random.Between(0, 1 << 20);
  const bool refused = Rejects([&] {
    Expect(MakePlan(problem, DeviceNamed("H100"), bytes).workspace_bytes <= bytes, "a plan exceeds its workspace");
  });
  Expect(!refused || call.slices || call.reduction || call.batch_invariant, "an H100 has no plan");
}

// A call whose `a` is a load, against the plain call on that operand written out: the bits must be the same.
template <class Real>
void CheckLoad(DType sums, DType type, Random& random) {
  const PerLabel sizes = DrawSizes(random);
  const int64_t m = sizes[kLabelM], n = sizes[kLabelN], k = sizes[kLabelK];
  std::vector<std::unique_ptr<char[]>> owned;
  const auto draw = [&](DType dtype, std::vector<int64_t> shape, std::vector<int64_t> axes) {
    Array array{nullptr, dtype, std::move(shape), std::move(axes)};
    array.data = owned.emplace_back(new char[ElementsOf(array) * SizeOf(dtype)]).get();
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
  const auto resize = [&](Label label, int64_t size) {
    for (std::optional<Array>& array : call.arrays) {
      for (size_t axis = 0; array && axis < array->axes.size(); ++axis) {
        if (array->axes[axis] == label) array->shape[axis] = size;
      }
    }
  };
  random.Pick<std::function<void()>>({
      [&] { call.arrays[random.Pick({kA, kOut})].reset(); },
      [&] { a.axes.pop_back(); },
      [&] { a.axes[0] = a.axes[1]; },
      [&] { out.axes[0] = random.Pick<int64_t>({-1, kLabelK, 10, 64, INT64_MIN, INT64_MAX}); },
      [&] { ++out.shape[std::find(out.axes.begin(), out.axes.end(), kLabelM) - out.axes.begin()]; },
      [&] { resize(kLabelM, random.Pick<int64_t>({-1, kMaxExtent + 1, INT64_MIN, INT64_MAX})); },
      [&] { call.kind == Kind::kGemm ? void(call.kind = Kind::kReduce) : resize(kLabelSlice, kMaxSlices + 1); },
      [&] { out.dtype = random.Pick({DType::kI8, DType::kE4M3, a.dtype == DType::kF64 ? DType::kF32 : DType::kF64}); },
      [&] { call.arrays[kBias] = Array{nullptr, DType::kI32, {}, {}}; },
      [&] { call.activation = random.Pick({-1, 4, 256}); },
      [&] { call.reduction = random.Pick({-1, 3, 256}); },
      [&] { call.swizzle = random.Pick({-1, 3, 256}); },
      [&] { call.slices = -1; },
  })();
}

// A small change, after which the call may or may not be sound.
void Disturb(Call& call, Random& random) {
  std::optional<Array>& array = call.arrays[random.Between(0, kRoles - 1)];
  if (!array || array->axes.empty()) {
    call.symmetric = !call.symmetric;
    return;
  }
  const size_t axis = random.Between(0, array->axes.size() - 1);
  random.Pick<std::function<void()>>({
      [&] { array.reset(); },
      [&] { array->dtype = static_cast<DType>(random.Between(0, static_cast<int>(DType::kE5M2))); },
      [&] { array->axes[axis] = random.Between(0, 9); },
      [&] { array->shape[axis] = random.Between(0, 3); },
      [&] { std::swap(array->axes[axis], array->axes.back()), std::swap(array->shape[axis], array->shape.back()); },
      [&] { array->axes.pop_back(), array->shape.pop_back(); },
      [&] { call.kind = random.Pick({Kind::kGemm, Kind::kPartials, Kind::kReduce}); },
  })();
}

// Sizes up to the limits, with no data: the checks and the planners must not overflow.
void PlanHuge(Call call, Random& random) {
  PerLabel sizes;
  for (int64_t& size : sizes) size = random.Pick<int64_t>({1, 1, 7, 70'000, kMaxExtent});
  for (std::optional<Array>& array : call.arrays) {
    for (size_t axis = 0; array && axis < array->axes.size(); ++axis) array->shape[axis] = sizes[array->axes[axis]];
  }
  if (call.kind == Kind::kReduce) return;
  for (const char* device : {"cpu", "H100"}) {
    Rejects([&] { MakePlan(Describe(call), DeviceNamed(device), kAmpleWorkspace); });
  }
}

void CheckSeed(uint64_t seed) {
  Random random(seed);
  const Call call = DrawCall(random);
  CheckCall(call, random);
  PlanHuge(call, random);
  CheckLoad<float>(DType::kF32, random.Pick({DType::kF32, DType::kBF16, DType::kF16}), random);
  CheckLoad<double>(DType::kF64, DType::kF64, random);

  Call broken = call;
  Break(broken, random);
  Expect(Rejects([&] { Describe(broken); }), "a malformed call was accepted");

  Call disturbed = call;
  Disturb(disturbed, random);
  if (!Rejects([&] { Describe(disturbed); })) CheckCall(disturbed, random);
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
