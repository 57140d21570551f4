#include "ffi/call/call.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

#include "ffi/layout/partition.h"
#include "ffi/layout/reject.h"

namespace splitk {
namespace {

constexpr int kLabels = kFirstBatchLabel + kMaxBatchAxes;
constexpr int64_t kMaxElements = int64_t{1} << 59;  // Keeps every offset in bytes within an int64_t.
constexpr Role kEpilogueRoles[] = {kAlpha, kBeta, kC, kBias};

// A set of labels, one bit each.
using Labels = uint32_t;
constexpr Labels kM = 1 << kLabelM, kN = 1 << kLabelN, kK = 1 << kLabelK, kSlice = 1 << kLabelSlice;
constexpr Labels kBatch = ((1 << kMaxBatchAxes) - 1) << kFirstBatchLabel;

using Strides = std::array<int64_t, kLabels>;

using splitk::NameOf;

const char* NameOf(Role role) {
  constexpr const char* kNames[kRoles] = {"a", "b", "out", "alpha", "beta", "c", "bias"};
  return kNames[role];
}

// As version 2 of the custom call names them.
std::string BlockName(Role role, size_t index) {
  return NameOf(role) + (index ? std::string(".").append(std::to_string(index)) : "");
}
std::string ShiftName(Role role) { return NameOf(role) + std::string("_shift"); }
std::string WeightsName(Role role) { return NameOf(role) + std::string("_weights"); }

constexpr Label RowsOf(Role role) { return role == kA ? kLabelM : kLabelN; }

std::string LabelName(int64_t label) {
  constexpr const char* kNames[] = {"M", "N", "K", "the slice axis"};
  return label < kFirstBatchLabel ? kNames[label] : "batch axis " + std::to_string(label);
}

std::string ListOf(const std::vector<int64_t>& values) {
  std::string text;
  for (int64_t value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
  return "[" + text + "]";
}

// The size of each label, and each array's stride along it, gathered one array at a time.
class Geometry {
 public:
  explicit Geometry(const Call& call) : call_(call) { sizes_.fill(1); }

  void Add(Role role, Labels required, Labels optional, Labels partial = 0) {
    if (!call_.arrays[role]) Reject(NameOf(role), " is missing");
    strides_[role] = StridesOf(NameOf(role), *call_.arrays[role], required, optional, partial);
  }

  // The array must have every label in `required` and none outside `required` and `optional`. Along those in `partial`
  // it has a size of its own.
  Strides StridesOf(const char* name, const Array& array, Labels required, Labels optional, Labels partial) {
    Strides strides = {};
    if (array.shape.size() != array.axes.size()) {
      Reject(name, " has shape ", ListOf(array.shape), " but axes ", ListOf(array.axes));
    }
    const bool empty = std::count(array.shape.begin(), array.shape.end(), 0) > 0;
    Labels present = 0;
    int64_t elements = 1;
    for (size_t axis = array.axes.size(); axis-- > 0;) {
      const int64_t label = array.axes[axis], size = array.shape[axis];
      if (label < 0 || label >= kLabels) Reject(name, " has the label ", label, "; labels are 0 to ", kLabels - 1);
      const Labels bit = Labels{1} << label;
      if (present & bit) Reject(name, " has ", LabelName(label), " twice: its axes are ", ListOf(array.axes));
      if (!((required | optional) & bit)) {
        Reject(name, " cannot have ", LabelName(label), bit & kBatch ? ", which out lacks" : "", ": its axes are ",
               ListOf(array.axes));
      }
      if (size < 0 || size > kMaxExtent) {
        Reject(LabelName(label), " has size ", size, " in ", name, "; sizes are 0 to ", kMaxExtent);
      }
      if ((known_ & bit & ~partial) && size != sizes_[label]) {
        Reject(LabelName(label), " has size ", size, " in ", name, " but ", sizes_[label], " in ", owners_[label]);
      }
      present |= bit;
      if (!(known_ & bit)) {
        sizes_[label] = size;
        owners_[label] = name;
      }
      if (empty || size == 1) continue;
      if (elements > kMaxElements / size) Reject(name, " is too large to address: ", ListOf(array.shape));
      strides[label] = elements;
      elements *= size;
    }
    for (int label = 0; label < kLabels; ++label) {
      if ((required & ~present) >> label & 1) {
        Reject(name, " lacks ", LabelName(label), ": its axes are ", ListOf(array.axes));
      }
    }
    known_ |= present;
    return strides;
  }

  Labels known() const { return known_; }
  int64_t size(int64_t label) const { return sizes_[label]; }
  int64_t stride(Role role, int64_t label) const { return strides_[role][label]; }

  // Calls `visit(axis, label)` for each axis of the problem's Batch.
  template <class Visit>
  void ForEachBatchAxis(Visit visit) const {
    int axis = 0;
    const std::vector<int64_t>& labels = call_.arrays[kOut]->axes;
    for (auto label = labels.rbegin(); label != labels.rend(); ++label) {
      if (*label >= kFirstBatchLabel && size(*label) != 1) visit(axis++, *label);
    }
  }

  Matrix MatrixOf(Role role, Label rows, Label cols) const {
    const std::optional<Array>& array = call_.arrays[role];
    return array ? Matrix{array->data, stride(role, rows), stride(role, cols), array->dtype, true} : Matrix{};
  }

 private:
  const Call& call_;
  Labels known_ = 0;
  std::array<int64_t, kLabels> sizes_;
  std::array<const char*, kLabels> owners_ = {};
  Strides strides_[kRoles] = {};
};

Geometry GeometryOf(const Call& call) {
  Geometry geometry(call);
  geometry.Add(kOut, kM | kN | (call.kind == Kind::kPartials ? kSlice : 0), kBatch);
  const Labels of_out = geometry.known();
  if (call.kind == Kind::kReduce) {
    if (call.arrays[kB]) Reject("reduce takes no b");
    geometry.Add(kA, kSlice | kM | kN, of_out & kBatch);
  } else {
    geometry.Add(kA, kM | kK, of_out & kBatch, call.loads[kA].blocks.empty() ? 0 : kM);
    geometry.Add(kB, kN | kK, of_out & kBatch, call.loads[kB].blocks.empty() ? 0 : kN);
  }
  for (Role role : kEpilogueRoles) {
    if (!call.arrays[role]) continue;
    if (call.kind == Kind::kPartials) Reject("partials has no epilogue, but ", NameOf(role), " is present");
    geometry.Add(role, 0, of_out);
  }
  return geometry;
}

void SetBatch(const Call& call, const Geometry& geometry, Problem& p) {
  const Array& out = *call.arrays[kOut];
  for (int label = kFirstBatchLabel; label < kLabels; ++label) {
    // Saturating, so that a later axis of size 0 still empties the batch.
    p.entries = std::min(p.entries * geometry.size(label), kMaxExtent + 1);
  }
  if (p.entries > kMaxExtent) Reject("the batch has more than ", kMaxExtent, " entries: out is ", ListOf(out.shape));
  const int64_t tiles = CeilDiv(p.m, 8) * CeilDiv(p.n, 8);
  if (p.entries > 0 && tiles > kMaxExtent / p.entries) {
    Reject("batch * ceil(M / 8) * ceil(N / 8) is more than ", kMaxExtent, ": out is ", ListOf(out.shape));
  }
  if (p.entries == 0) return;
  geometry.ForEachBatchAxis([&](int axis, int64_t label) {
    p.batch.rank = axis + 1;
    p.batch.size[axis] = Divisor(static_cast<uint32_t>(geometry.size(label)));
    for (int role = 0; role < kRoles; ++role) p.batch.stride[role][axis] = geometry.stride(Role(role), label);
  });
}

void CheckInnermost(const std::string& name, const Array& array, const Matrix& matrix, Label rows) {
  if (matrix.row_stride <= 1 || matrix.col_stride <= 1) return;
  Reject(LabelName(rows), " or K must be the innermost axis of ", name, ": its axes are ", ListOf(array.axes));
}

Matrix OperandOf(const Call& call, const Geometry& geometry, Role role) {
  const Matrix matrix = geometry.MatrixOf(role, RowsOf(role), kLabelK);
  CheckInnermost(NameOf(role), *call.arrays[role], matrix, RowsOf(role));
  return matrix;
}

// Whether operand kA or kB is simply one array.
bool IsPlain(const Call& call, Role role) {
  const LoadArrays& given = call.loads[role];
  const bool converted = given.type && (!call.arrays[role] || *given.type != call.arrays[role]->dtype);
  return given.blocks.empty() && !given.shift && !given.weights && !converted;
}

// The geometry already knows every label, so nothing here changes it.
OperandLoad LoadOf(const Call& call, Geometry& geometry, Role role) {
  if (IsPlain(call, role)) return {};
  if (call.kind != Kind::kGemm) Reject("only gemm takes blocks, a shift, weights or a type for ", NameOf(role));
  const LoadArrays& given = call.loads[role];
  if (given.blocks.size() >= kMaxBlocks) {
    Reject(NameOf(role), " has ", given.blocks.size() + 1, " blocks; the most is ", kMaxBlocks);
  }
  const Label rows = RowsOf(role);
  const Labels of_rows = Labels{1} << rows;
  const auto block_of = [&](const std::string& name, const Array& array, Labels required, Labels partial) {
    const Strides strides = geometry.StridesOf(name.c_str(), array, required, geometry.known() & kBatch, partial);
    LoadPart block{{array.data, strides[rows], strides[kLabelK], array.dtype, true}, geometry.size(rows)};
    if (partial) block.rows = array.shape[std::ranges::find(array.axes, rows) - array.axes.begin()];
    geometry.ForEachBatchAxis([&](int axis, int64_t label) { block.batch_stride[axis] = strides[label]; });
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
  if (total != geometry.size(rows)) {
    Reject(LabelName(rows), " has size ", total, " in the blocks of ", NameOf(role), " but ", geometry.size(rows),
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

Epilogue EpilogueOf(const Call& call, const Geometry& geometry) {
  Epilogue e;
  e.out = geometry.MatrixOf(kOut, kLabelM, kLabelN);
  e.alpha = geometry.MatrixOf(kAlpha, kLabelM, kLabelN);
  e.beta = geometry.MatrixOf(kBeta, kLabelM, kLabelN);
  e.c = geometry.MatrixOf(kC, kLabelM, kLabelN);
  e.bias = geometry.MatrixOf(kBias, kLabelM, kLabelN);
  e.alpha_value = call.alpha;
  e.beta_value = call.beta;
  e.activation = EnumOf("activation", call.activation, Activation::kSilu);
  e.plain = !e.alpha.present && call.alpha == 1 && !e.c.present && !e.bias.present && call.activation == 0;
  if (call.kind == Kind::kPartials && !e.plain) {
    Reject("partials has no epilogue, but alpha is ", call.alpha, " and activation is ", call.activation);
  }
  return e;
}

Options OptionsOf(const Call& call, const Geometry& geometry) {
  Options options;
  options.swizzle = EnumOf("swizzle", call.swizzle, Swizzle::kHorizontal);
  options.batch_invariant = call.batch_invariant;
  const Reduction reduction = EnumOf("reduction", call.reduction, Reduction::kWorkspace);
  if (call.slices < 0) Reject("slices is ", call.slices, "; it must not be negative");

  const int64_t units = std::max<int64_t>(1, CeilDiv(geometry.size(kLabelK), kUnit));
  const int64_t slices = call.kind == Kind::kGemm ? std::min(call.slices, units) : geometry.size(kLabelSlice);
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
  if (SizeOf(load.type) == 1) {
    Reject(NameOf(role), " is multiplied as ", NameOf(load.type), ", so it must be one plain array of that type");
  }
  for (size_t i = 0; i < load.blocks.size(); ++i) {
    const DType type = load.blocks[i].matrix.dtype;
    if (type == DType::kI32 || SizeOf(type) > SizeOf(accumulator)) {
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
    if (SizeOf(a) == 1) Reject("reduce cannot add partials of ", NameOf(a));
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
  for (Role role : {kA, kB}) CheckLoadTypes(p.loads[role], role, accumulator);
}

}  // namespace

Problem Describe(const Call& call) {
  Geometry geometry = GeometryOf(call);
  Problem p;
  p.kind = call.kind;
  p.m = geometry.size(kLabelM);
  p.n = geometry.size(kLabelN);
  p.highest = call.highest;
  SetBatch(call, geometry, p);
  if (call.kind == Kind::kReduce) {
    if (call.symmetric) Reject("reduce cannot be symmetric");
    p.k = geometry.size(kLabelSlice);
    p.a = geometry.MatrixOf(kA, kLabelM, kLabelN);
    p.slice_stride = geometry.stride(kA, kLabelSlice);
  } else {
    p.k = geometry.size(kLabelK);
    p.a = OperandOf(call, geometry, kA);
    p.b = OperandOf(call, geometry, kB);
    p.slice_stride = geometry.stride(kOut, kLabelSlice);
  }
  for (Role role : {kA, kB}) p.loads[role] = LoadOf(call, geometry, role);
  if (call.symmetric) {
    CheckSymmetric(call, p);
    p.symmetric = true;
    p.b = p.a;  // The batch strides already agree, because the shapes and labels do.
    ShareArrays(p.a, p.loads[kA], p.loads[kB]);
  }
  p.epilogue = EpilogueOf(call, geometry);
  p.options = OptionsOf(call, geometry);
  CheckTypes(call, p);
  return p;
}

}  // namespace splitk
