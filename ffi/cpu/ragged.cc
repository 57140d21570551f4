#include "ffi/cpu/ragged.h"

#include <algorithm>
#include <utility>

#include "ffi/layout/partition.h"

namespace splitk::cpu {
namespace {

// Elements `begin` up to `end` of the cut axis, in one entry of the batch. Either M or K is cut.
Problem PartOf(Problem p, uint32_t entry, int64_t begin, int64_t end) {
  const bool rows = p.ragged.cut == Cut::kM;
  const auto move = [&](Matrix& x, const int64_t (&strides)[kMaxBatchAxes], int64_t stride) {
    if (x.present) x = x.Advanced(p.batch.Offset(strides, entry) + begin * stride);
  };
  move(p.a, p.batch.stride[kA], rows ? p.a.row_stride : p.a.col_stride);
  move(p.b, p.batch.stride[kB], rows ? 0 : p.b.col_stride);
  for (LoadPart* table : {&p.scaling[kB].scales, &p.scaling[kB].zeros}) move(table->matrix, table->batch_stride, 0);
  Epilogue& e = p.epilogue;
  const std::pair<Role, Matrix*> results[] = {
      {kOut, &e.out}, {kAlpha, &e.alpha}, {kBeta, &e.beta}, {kC, &e.c}, {kBias, &e.bias}};
  for (const auto& [role, x] : results) move(*x, p.batch.stride[role], rows ? x->row_stride : 0);
  (rows ? p.m : p.k) = end - begin;
  p.options.slices = static_cast<int>(std::min<int64_t>(p.options.slices, std::max<int64_t>(CeilDiv(p.k, kUnit), 1)));
  p.entries = 1;
  p.batch = {};
  p.ragged = {};
  return p;
}

// The rows of `out` that no group gives: an empty sum with no epilogue.
Problem Zeros(Problem part) {
  part.k = 0;
  const Matrix out = part.epilogue.out;
  part.epilogue = {};
  part.epilogue.out = out;
  part.options = {};
  return part;
}

std::vector<Problem> PartsOf(const Problem& p) {
  const Ragged& r = p.ragged;
  const int64_t extent = CutExtent(p), entries = p.entries / r.held;
  std::vector<Problem> parts;
  for (uint32_t entry = 0; entry < entries; ++entry) {
    const auto read = [&](const LoadPart& x, int64_t index) -> int64_t {
      return static_cast<const int32_t*>(x.matrix.data)[p.batch.Offset(x.batch_stride, entry) + index];
    };
    const auto end_of = [&](int64_t group, int64_t begin) {
      if (group < 0 || group >= r.count) return begin;
      return std::min(begin + std::max<int64_t>(read(r.sizes, group * r.sizes.matrix.col_stride), 0), extent);
    };
    const int64_t offset = r.offset.matrix.present ? read(r.offset, 0) : 0;
    int64_t begin = 0;
    for (int64_t group = 0; group < std::min(offset, r.count); ++group) begin = end_of(group, begin);
    if (r.cut == Cut::kM && begin > 0) parts.push_back(Zeros(PartOf(p, entry, 0, begin)));
    for (int64_t held = 0; held < r.held; ++held) {
      const int64_t end = end_of(offset + held, begin);
      if (r.cut == Cut::kK || end > begin) parts.push_back(PartOf(p, held * entries + entry, begin, end));
      begin = end;
    }
    if (r.cut == Cut::kM && begin < extent) parts.push_back(Zeros(PartOf(p, entry, begin, extent)));
  }
  return parts;
}

Stage SideBySide(std::vector<Stage> stages) {
  std::vector<int64_t> starts = {0};
  for (const Stage& stage : stages) starts.push_back(starts.back() + stage.tasks);
  const int64_t tasks = starts.back();
  return {tasks, [stages = std::move(stages), starts = std::move(starts)](int64_t task) {
            const size_t index = std::ranges::upper_bound(starts, task) - starts.begin() - 1;
            stages[index].run(task - starts[index]);
          }};
}

}  // namespace

std::vector<Stage> MakeRaggedStages(const Problem& problem, const Planner& planner, Workspace workspace) {
  if (problem.empty()) return {};
  const std::vector<Problem> parts = PartsOf(problem.ragged.cut == Cut::kN ? Swapped(problem) : problem);
  // Every part is sure of as many slices as the whole result has room for, and may have what earlier ones left.
  int64_t reserved = 0;
  for (const Problem& part : parts) reserved += part.sum_bytes();
  const int64_t sure = std::min<int64_t>(workspace.bytes / reserved, std::max(problem.options.slices, 1));
  std::vector<Stage> steps[2];
  for (const Problem& part : parts) {
    reserved -= part.sum_bytes();
    const int64_t room = workspace.bytes - sure * reserved;
    const Plan plan = planner(part, room);
    int step = 0;
    for (Stage& stage : MakeStages(part, plan, workspace.data, room)) steps[step++].push_back(std::move(stage));
    const int64_t used = plan.workspace ? plan.slices * part.sum_bytes() : 0;
    workspace = {static_cast<char*>(workspace.data) + used, workspace.bytes - used};
  }
  return {SideBySide(std::move(steps[0])), SideBySide(std::move(steps[1]))};
}

}  // namespace splitk::cpu
