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

using splitk::NameOf;

const char* NameOf(Role role) {
  constexpr const char* kNames[kRoles] = {"a", "b", "out", "alpha", "beta", "c", "bias"};
  return kNames[role];
}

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

  // The array must exist, and have every label in `required` and none outside `required` and `optional`.
  void Add(Role role, Labels required, Labels optional) {
    const char* name = NameOf(role);
    if (!call_.arrays[role]) Reject(name, " is missing");
    const Array& array = *call_.arrays[role];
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
      if ((known_ & bit) && size != sizes_[label]) {
        Reject(LabelName(label), " has size ", size, " in ", name, " but ", sizes_[label], " in ", owners_[label]);
      }
      present |= bit;
      sizes_[label] = size;
      owners_[label] = name;
      if (empty || size == 1) continue;
      if (elements > kMaxElements / size) Reject(name, " is too large to address: ", ListOf(array.shape));
      strides_[role][label] = elements;
      elements *= size;
    }
    for (int label = 0; label < kLabels; ++label) {
      if ((required & ~present) >> label & 1) {
        Reject(name, " lacks ", LabelName(label), ": its axes are ", ListOf(array.axes));
      }
    }
    known_ |= present;
  }

  Labels known() const { return known_; }
  int64_t size(int64_t label) const { return sizes_[label]; }
  int64_t stride(Role role, int64_t label) const { return strides_[role][label]; }

  Matrix MatrixOf(Role role, Label rows, Label cols) const {
    const std::optional<Array>& array = call_.arrays[role];
    return array ? Matrix{array->data, stride(role, rows), stride(role, cols), array->dtype, true} : Matrix{};
  }

 private:
  const Call& call_;
  Labels known_ = 0;
  std::array<int64_t, kLabels> sizes_;
  std::array<const char*, kLabels> owners_ = {};
  int64_t strides_[kRoles][kLabels] = {};
};

Geometry GeometryOf(const Call& call) {
  Geometry geometry(call);
  geometry.Add(kOut, kM | kN | (call.kind == Kind::kPartials ? kSlice : 0), kBatch);
  const Labels of_out = geometry.known();
  if (call.kind == Kind::kReduce) {
    if (call.arrays[kB]) Reject("reduce takes no b");
    geometry.Add(kA, kSlice | kM | kN, of_out & kBatch);
  } else {
    geometry.Add(kA, kM | kK, of_out & kBatch);
    geometry.Add(kB, kN | kK, of_out & kBatch);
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
  for (auto label = out.axes.rbegin(); label != out.axes.rend(); ++label) {
    if (*label < kFirstBatchLabel || geometry.size(*label) == 1) continue;
    const int axis = p.batch.rank++;
    p.batch.size[axis] = Divisor(static_cast<uint32_t>(geometry.size(*label)));
    for (int role = 0; role < kRoles; ++role) p.batch.stride[role][axis] = geometry.stride(Role(role), *label);
  }
}

Matrix OperandOf(const Call& call, const Geometry& geometry, Role role, Label rows) {
  const Matrix matrix = geometry.MatrixOf(role, rows, kLabelK);
  if (matrix.row_stride > 1 && matrix.col_stride > 1) {
    Reject(LabelName(rows), " or K must be the innermost axis of ", NameOf(role), ": its axes are ",
           ListOf(call.arrays[role]->axes));
  }
  return matrix;
}

void CheckSymmetric(const Array& a, const Array& b) {
  const auto mirrors = [](int64_t in_a, int64_t in_b) { return in_b == (in_a == kLabelM ? kLabelN : in_a); };
  if (a.dtype == b.dtype && a.shape == b.shape && std::equal(a.axes.begin(), a.axes.end(), b.axes.begin(), mirrors)) {
    return;
  }
  Reject("symmetric needs b to be a with N for M, but a is ", NameOf(a.dtype), ListOf(a.shape), " with axes ",
         ListOf(a.axes), " and b is ", NameOf(b.dtype), ListOf(b.shape), " with axes ", ListOf(b.axes));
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

void CheckTypes(const Call& call, const Problem& p) {
  const DType a = p.a.dtype, b = p.b.dtype, out = p.epilogue.out.dtype;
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
}

}  // namespace

Problem Describe(const Call& call) {
  const Geometry geometry = GeometryOf(call);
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
    p.a = OperandOf(call, geometry, kA, kLabelM);
    p.b = OperandOf(call, geometry, kB, kLabelN);
    p.slice_stride = geometry.stride(kOut, kLabelSlice);
  }
  if (call.symmetric) {
    CheckSymmetric(*call.arrays[kA], *call.arrays[kB]);
    p.symmetric = true;
    p.b = p.a;  // The batch strides already agree, because the shapes and labels do.
  }
  p.epilogue = EpilogueOf(call, geometry);
  p.options = OptionsOf(call, geometry);
  CheckTypes(call, p);
  return p;
}

}  // namespace splitk
