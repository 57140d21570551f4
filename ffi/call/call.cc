#include "ffi/call/call.h"

#include <algorithm>
#include <string>

#include "ffi/call/axes.h"
#include "ffi/call/ragged.h"
#include "ffi/call/scaling.h"
#include "ffi/layout/partition.h"
#include "ffi/layout/reject.h"

namespace splitk {
namespace {

constexpr Role kEpilogueRoles[] = {kAlpha, kBeta, kC, kBias};

// As version 2 of the custom call names them.
std::string BlockName(Role role, size_t index) {
  return NameOf(role) + (index ? std::string(".").append(std::to_string(index)) : "");
}
std::string ShiftName(Role role) { return NameOf(role) + std::string("_shift"); }
std::string WeightsName(Role role) { return NameOf(role) + std::string("_weights"); }

Axes AxesOf(const Call& call) {
  Axes axes(call);
  const auto groups_in = [holder = HolderOf(call)](Role role) { return role == holder ? kGroup : 0; };
  axes.Add(kOut, kM | kN | (call.kind == Kind::kPartials ? kSlice : 0) | groups_in(kOut), kBatch);
  const Labels of_out = axes.known();
  if (call.kind == Kind::kReduce) {
    if (call.arrays[kB]) Reject("reduce takes no b");
    axes.Add(kA, kSlice | kM | kN, of_out & kBatch);
  } else {
    axes.Add(kA, kM | kK | groups_in(kA), of_out & kBatch, call.loads[kA].blocks.empty() ? 0 : kM);
    axes.Add(kB, kN | kK | groups_in(kB), of_out & kBatch, call.loads[kB].blocks.empty() ? 0 : kN);
  }
  for (Role role : kEpilogueRoles) {
    if (!call.arrays[role]) continue;
    if (call.kind == Kind::kPartials) Reject("partials has no epilogue, but ", NameOf(role), " is present");
    axes.Add(role, 0, of_out | (axes.known() & kGroup));
  }
  return axes;
}

void SetBatch(const Call& call, const Axes& axes, Problem& p) {
  const Array& out = *call.arrays[kOut];
  for (int label = kFirstBatchLabel; label < kLabels; ++label) {
    // Saturating, so that a later axis of size 0 still empties the batch.
    p.entries = std::min(p.entries * axes.size(label), kMaxExtent + 1);
  }
  if (p.entries > kMaxExtent) Reject("the batch has more than ", kMaxExtent, " entries: out is ", ListOf(out.shape));
  const int64_t tiles = CeilDiv(p.m, 8) * CeilDiv(p.n, 8);
  if (p.entries > 0 && tiles > kMaxExtent / p.entries) {
    Reject("batch * ceil(M / 8) * ceil(N / 8) is more than ", kMaxExtent, ": out is ", ListOf(out.shape));
  }
  if (p.entries == 0) return;
  axes.ForEachBatchAxis([&](int axis, int64_t label) {
    if (axis == kMaxBatchAxes) Reject("a ragged call has at most ", kMaxBatchAxes - 1, " batch axes beside its groups");
    p.batch.rank = axis + 1;
    p.batch.size[axis] = Divisor(static_cast<uint32_t>(axes.size(label)));
    for (int role = 0; role < kRoles; ++role) p.batch.stride[role][axis] = axes.stride(Role(role), label);
  });
}

void CheckInnermost(const std::string& name, const Array& array, const Matrix& matrix, Label rows) {
  if (matrix.row_stride <= 1 || matrix.col_stride <= 1) return;
  Reject(LabelName(rows), " or K must be the innermost axis of ", name, ": its axes are ", ListOf(array.axes));
}

Matrix OperandOf(const Call& call, const Axes& axes, Role role) {
  const Matrix matrix = axes.MatrixOf(role, RowsOf(role), kLabelK);
  CheckInnermost(NameOf(role), *call.arrays[role], matrix, RowsOf(role));
  return matrix;
}

bool HasNoLoad(const Call& call, Role role) {
  const LoadArrays& given = call.loads[role];
  const bool converted = given.type && (!call.arrays[role] || *given.type != call.arrays[role]->dtype);
  return given.blocks.empty() && !given.shift && !given.weights && (!converted || given.scales);
}

OperandLoad LoadOf(const Call& call, const Axes& axes, Role role) {
  if (HasNoLoad(call, role)) return {};
  if (call.kind != Kind::kGemm) Reject("only gemm takes blocks, a shift, weights or a type for ", NameOf(role));
  const LoadArrays& given = call.loads[role];
  if (given.blocks.size() >= kMaxBlocks) {
    Reject(NameOf(role), " has ", given.blocks.size() + 1, " blocks; the most is ", kMaxBlocks);
  }
  const Label rows = RowsOf(role);
  const Labels of_rows = Labels{1} << rows;
  const auto block_of = [&](const std::string& name, const Array& array, Labels required, Labels partial) {
    LoadPart block = axes.PartOf(name, array, rows, kLabelK, required, axes.known() & kBatch, partial);
    block.rows = partial ? SizeAlong(array, rows) : axes.size(rows);
    CheckInnermost(name, array, block.matrix, rows);
    return block;
  };

  OperandLoad load;
  load.type = given.type.value_or(call.arrays[role]->dtype);
  int64_t total = 0;
  for (size_t i = 0; i <= given.blocks.size(); ++i) {
    const Array& array = i == 0 ? *call.arrays[role] : given.blocks[i - 1];
    load.blocks.push_back(block_of(BlockName(role, i), array, of_rows | kK, of_rows));
    total += load.blocks.back().rows;
  }
  if (total != axes.size(rows)) {
    Reject(LabelName(rows), " has size ", total, " in the blocks of ", NameOf(role), " but ", axes.size(rows),
           " in out");
  }
  if (given.shift) load.shift = block_of(ShiftName(role), *given.shift, of_rows, 0);
  if (given.weights) load.weights = block_of(WeightsName(role), *given.weights, kK, 0);
  return load;
}

void CheckMirrored(const std::string& a_name, const Array& a, const std::string& b_name, const Array& b) {
  const auto mirrors = [](int64_t in_a, int64_t in_b) { return in_b == (in_a == kLabelM ? kLabelN : in_a); };
  if (a.dtype == b.dtype && a.shape == b.shape && std::equal(a.axes.begin(), a.axes.end(), b.axes.begin(), mirrors)) {
    return;
  }
  Reject("symmetric needs ", b_name, " to be ", a_name, " with N for M, but ", a_name, " is ", NameOf(a.dtype),
         ListOf(a.shape), " with axes ", ListOf(a.axes), " and ", b_name, " is ", NameOf(b.dtype), ListOf(b.shape),
         " with axes ", ListOf(b.axes));
}

void CheckSymmetric(const Call& call, const Problem& p) {
  CheckMirrored("a", *call.arrays[kA], "b", *call.arrays[kB]);
  const LoadArrays &a = call.loads[kA], &b = call.loads[kB];
  if (a.blocks.size() != b.blocks.size() || a.shift.has_value() != b.shift.has_value() || p.type(kA) != p.type(kB)) {
    Reject("symmetric needs a and b to have the same blocks, shift and type");
  }
  for (size_t i = 0; i < a.blocks.size(); ++i) {
    CheckMirrored(BlockName(kA, i + 1), a.blocks[i], BlockName(kB, i + 1), b.blocks[i]);
  }
  if (a.shift) CheckMirrored(ShiftName(kA), *a.shift, ShiftName(kB), *b.shift);
}

// Makes `b` read the arrays of `a`, which mirror its own. If only one has a load, that is for its weights.
void ShareArrays(const Matrix& first, const OperandLoad& a, OperandLoad& b) {
  if (!b.present()) return;
  if (a.present()) b.blocks = a.blocks;
  b.blocks.front().matrix = first;
  b.shift = a.shift;
}

template <class Enum>
Enum EnumOf(const char* name, int64_t value, Enum last) {
  if (value < 0 || value > static_cast<int>(last)) {
    Reject(name, " is ", value, "; it must be 0 to ", static_cast<int>(last));
  }
  return static_cast<Enum>(value);
}

Epilogue EpilogueOf(const Call& call, const Axes& axes) {
  Epilogue e;
  e.out = axes.MatrixOf(kOut, kLabelM, kLabelN);
  e.alpha = axes.MatrixOf(kAlpha, kLabelM, kLabelN);
  e.beta = axes.MatrixOf(kBeta, kLabelM, kLabelN);
  e.c = axes.MatrixOf(kC, kLabelM, kLabelN);
  e.bias = axes.MatrixOf(kBias, kLabelM, kLabelN);
  e.alpha_value = call.alpha;
  e.beta_value = call.beta;
  e.activation = EnumOf("activation", call.activation, Activation::kSilu);
  e.plain = !e.alpha.present && call.alpha == 1 && !e.c.present && !e.bias.present && call.activation == 0;
  if (call.kind == Kind::kPartials && !e.plain) {
    Reject("partials has no epilogue, but alpha is ", call.alpha, " and activation is ", call.activation);
  }
  return e;
}

Options OptionsOf(const Call& call, const Axes& axes) {
  Options options;
  options.swizzle = EnumOf("swizzle", call.swizzle, Swizzle::kHorizontal);
  options.batch_invariant = call.batch_invariant;
  const Reduction reduction = EnumOf("reduction", call.reduction, Reduction::kWorkspace);
  if (call.slices < 0) Reject("slices is ", call.slices, "; it must not be negative");

  const int64_t units = std::max<int64_t>(1, CeilDiv(axes.size(kLabelK), kUnit));
  const int64_t slices = call.kind == Kind::kGemm ? std::min(call.slices, units) : axes.size(kLabelSlice);
  if (slices > kMaxSlices) Reject("there are ", slices, " slices; the most is ", kMaxSlices);
  if (call.kind == Kind::kPartials && slices == 0) Reject("partials needs at least 1 slice, but out has 0");
  if (call.kind != Kind::kReduce) options.slices = static_cast<int>(slices);
  if (call.kind == Kind::kGemm) options.reduction = reduction;
  if (options.reduction == Reduction::kCluster && slices > kMaxCluster) {
    Reject("slices is ", slices, "; the most with reduction=\"cluster\" is ", kMaxCluster);
  }
  return options;
}

bool IsHalf(DType type) { return type == DType::kF16 || type == DType::kBF16; }

void CheckLoadTypes(const OperandLoad& load, Role role, DType accumulator) {
  if (!load.present()) return;
  if (BitsOf(load.type) <= 8) {
    Reject(NameOf(role), " is multiplied as ", NameOf(load.type), ", so it must be one plain array of that type");
  }
  for (size_t i = 0; i < load.blocks.size(); ++i) {
    const DType type = load.blocks[i].matrix.dtype;
    if (type == DType::kI32 || !IsPlain(type) || SizeOf(type) > SizeOf(accumulator)) {
      Reject(BlockName(role, i), " is ", NameOf(type), ", which cannot be loaded as ", NameOf(load.type));
    }
  }
  const auto check = [&](const std::string& name, const Matrix& matrix) {
    if (!matrix.present || matrix.dtype == accumulator) return;
    Reject(name, " is ", NameOf(matrix.dtype), "; it must have the type of the sums, ", NameOf(accumulator));
  };
  check(ShiftName(role), load.shift.matrix);
  check(WeightsName(role), load.weights.matrix);
}

void CheckTypes(const Call& call, const Problem& p) {
  const DType a = p.type(kA), b = p.type(kB), out = p.epilogue.out.dtype;
  if (p.kind == Kind::kReduce) {
    if (BitsOf(a) <= 8) Reject("reduce cannot add partials of ", NameOf(a));
  } else if (!FindTypePair(a, b)) {
    Reject("no kernel multiplies ", NameOf(a), " with ", NameOf(b));
  }

  const DType accumulator = p.accumulator();
  const auto check_real = [&](Role role) {
    const DType type = call.arrays[role]->dtype;
    const bool wide = accumulator == DType::kF64;
    if (wide ? type == DType::kF64 : IsHalf(type) || type == DType::kF32) return;
    Reject(NameOf(role), " is ", NameOf(type), "; with sums in ", NameOf(accumulator), " it must be ",
           wide ? "float64" : "float16, bfloat16 or float32");
  };
  if (p.kind == Kind::kPartials) {
    if (out != accumulator) Reject("out is ", NameOf(out), "; these partials are ", NameOf(accumulator));
  } else if (out == DType::kI32 && accumulator == DType::kI32) {
    if (!p.epilogue.plain) Reject("out is int32, which allows no epilogue");
  } else {
    check_real(kOut);
  }
  for (Role role : kEpilogueRoles) {
    if (call.arrays[role]) check_real(role);
  }
  for (Role role : {kA, kB}) {
    CheckLoadTypes(p.loads[role], role, accumulator);
    CheckScalingTypes(p, role);
  }
}

// What cannot go together.
void CheckFeatures(const Call& call, const Problem& p) {
  if (!p.is_scaled() && !p.ragged.present()) return;
  const char* const what = p.ragged.present() ? "a ragged call" : "a scaled call";
  if (p.kind != Kind::kGemm) Reject(what, " must be a gemm");
  if (call.symmetric && p.ragged.cut != Cut::kK) Reject(what, " cannot be symmetric, unless the groups cut K");
  if (p.has_loads()) Reject(what, " takes no blocks, shift, weights or conversion");
  if (p.scaling[kA].present() && p.scaling[kB].present()) Reject("only one of a and b may have scales");
  for (Role role : {kA, kB}) {
    if (!p.scaling[role].present() || !p.ragged.present() || p.ragged.cut == (role == kA ? Cut::kN : Cut::kM)) continue;
    Reject(NameOf(role), " has scales, so the groups cannot cut it");
  }
}

}  // namespace

Problem Describe(const Call& call) {
  Axes axes = AxesOf(call);
  Problem p;
  p.kind = call.kind;
  p.m = axes.size(kLabelM);
  p.n = axes.size(kLabelN);
  p.highest = call.highest;
  SetBatch(call, axes, p);
  if (call.kind == Kind::kReduce) {
    if (call.symmetric) Reject("reduce cannot be symmetric");
    p.k = axes.size(kLabelSlice);
    p.a = axes.MatrixOf(kA, kLabelM, kLabelN);
    p.slice_stride = axes.stride(kA, kLabelSlice);
  } else {
    p.k = axes.size(kLabelK);
    p.a = OperandOf(call, axes, kA);
    p.b = OperandOf(call, axes, kB);
    p.slice_stride = axes.stride(kOut, kLabelSlice);
  }
  for (Role role : {kA, kB}) {
    p.loads[role] = LoadOf(call, axes, role);
    p.scaling[role] = ScalingOf(call, axes, role);
  }
  p.ragged = RaggedOf(call, axes);
  CheckFeatures(call, p);
  if (call.symmetric) {
    CheckSymmetric(call, p);
    p.symmetric = true;
    p.b = p.a;  // The batch strides already agree, because the shapes and labels do.
    ShareArrays(p.a, p.loads[kA], p.loads[kB]);
  }
  p.epilogue = EpilogueOf(call, axes);
  p.options = OptionsOf(call, axes);
  CheckTypes(call, p);
  return p;
}

}  // namespace splitk
