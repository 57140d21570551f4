// A checked description of one call: sizes, strides and options. It says nothing of how the work is done.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "ffi/layout/arithmetic.h"
#include "ffi/layout/types.h"

namespace splitk {

constexpr int kMaxBatchAxes = 6;
constexpr int kMaxBlocks = 64;  // Of one operand.
constexpr int kMaxGpuBlocks = 4;
constexpr int kMaxStack = 4;                   // Matrices in one launch.
constexpr int64_t kMaxExtent = 2'000'000'000;  // Of M, N, K and the whole batch, each.

// The values of these three are stored in exported programs.
enum class Activation : uint8_t { kNone = 0, kRelu = 1, kGelu = 2, kSilu = 3 };
enum class Reduction : uint8_t { kAuto = 0, kCluster = 1, kWorkspace = 2 };
enum class Swizzle : uint8_t { kAuto = 0, kIdentity = 1, kHorizontal = 2 };

enum class Kind : uint8_t { kGemm, kPartials, kReduce };

// A strided matrix. Strides count elements, and are 0 along an axis that is broadcast or has size 1. Four-bit elements
// lie two to a byte, low nibble first, with no padding between lines.
struct Matrix {
  void* data = nullptr;
  int64_t row_stride = 0, col_stride = 0;
  DType dtype = DType::kF32;
  bool present = false;
  bool odd = false;  // The first element is the high nibble of its byte. Never so in a problem as Describe gives it.

  // The matrix that starts this many elements later.
  Matrix Advanced(int64_t elements) const {
    const int64_t bits = (elements + odd) * BitsOf(dtype);
    Matrix later = *this;
    later.data = static_cast<char*>(data) + bits / 8;
    later.odd = bits % 8 != 0;
    return later;
  }

  bool operator==(const Matrix&) const = default;
};

enum Role { kA, kB, kOut, kAlpha, kBeta, kC, kBias, kRoles };

// The batch axes, fastest first. An array that is shared along an axis has stride 0 there.
struct Batch {
  int rank = 0;
  Divisor size[kMaxBatchAxes];
  int64_t stride[kRoles][kMaxBatchAxes] = {};

  SPLITK_INLINE int64_t Offset(Role role, uint32_t entry) const { return Offset(stride[role], entry); }

  SPLITK_INLINE int64_t Offset(const int64_t (&strides)[kMaxBatchAxes], uint32_t entry) const {
    int64_t offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int axis = 0; axis < rank; ++axis) offset += size[axis].Pop(entry) * strides[axis];
    return offset;
  }

  bool operator==(const Batch&) const = default;
};

// One array of a load. Its rows are some or all of the operand's, and its columns are K. It has its own batch strides,
// so that Batch, which every kernel is launched with, stays small.
struct LoadPart {
  Matrix matrix;
  int64_t rows = 0;
  int64_t batch_stride[kMaxBatchAxes] = {};

  bool operator==(const LoadPart&) const = default;
};

// How an operand that is not simply one array is made as it is loaded:
//   operand[row, k] = type((blocks[row, k] - shift[row]) * weights[k])
// The arithmetic is in the accumulator's type, which is also that of `shift` and `weights`. Either may be absent.
struct OperandLoad {
  std::vector<LoadPart> blocks;  // Each has the rows after the last one's. There are none for a plain operand.
  LoadPart shift, weights;
  DType type = DType::kF32;

  bool present() const { return !blocks.empty(); }
  bool operator==(const OperandLoad&) const = default;
};

// How an operand that is stored as codes is made as it is loaded, with (i, j) = (row / block_rows, k / block_k):
//   operand[row, k] = type((codes[row, k] - zeros[i, j]) * scales[i, j])
// The arithmetic is in the accumulator's type. The tables' strides count blocks, and `zeros` may be absent. An axis
// that is one block has its own size as the block's.
struct Scaling {
  LoadPart scales, zeros;
  int64_t block_rows = 1, block_k = 1;
  DType type = DType::kF32;

  bool present() const { return scales.matrix.present; }
  bool operator==(const Scaling&) const = default;
};

enum class Cut : uint8_t { kNone, kM, kN, kK };

// One axis is cut into consecutive groups, whose sizes are known only where the call runs. A negative size counts as 0,
// and groups stop at the end of the axis.
//
// The arrays hold `held` of the groups, from number `*offset` on, and a held group that has no size is empty. They are
// the batch's slowest axis, so entry e is group e / (entries / held). If M or N is cut, `out` has stride 0 along that
// axis: each group gives its own rows, and all other rows are zero, whatever the epilogue. If K is cut, each group has
// its own result, and `a` and `b` have stride 0.
struct Ragged {
  Cut cut = Cut::kNone;
  int64_t count = 0, held = 1;
  LoadPart sizes;   // int32. Its `count` columns are the groups.
  LoadPart offset;  // One int32, or absent for 0.

  bool present() const { return cut != Cut::kNone; }
  bool operator==(const Ragged&) const = default;
};

// The matrices that a joined problem (stack.h) stands for.
struct Stack {
  int count = 0;
  int64_t rows[kMaxStack] = {};  // Each one's share of N, which the kernel has as its rows.
  bool gated = false;

  bool present() const { return count > 0; }
  bool operator==(const Stack&) const = default;
};

// out = activation(alpha * sum + beta * c + bias). Every matrix here is [m, n]; alpha and beta are the matrix where
// it is present, and the value otherwise.
struct Epilogue {
  Matrix out;
  bool plain = true;  // Nothing but the conversion to out's type.
  Activation activation = Activation::kNone;
  double alpha_value = 1, beta_value = 1;
  Matrix alpha, beta, c, bias;

  int operands() const { return alpha.present + beta.present + c.present + bias.present; }
  bool operator==(const Epilogue&) const = default;
};

struct Options {
  int slices = 0;  // 0 leaves it to the planner. For kPartials, the size of the result's slice axis.
  Reduction reduction = Reduction::kAuto;
  Swizzle swizzle = Swizzle::kAuto;
  bool batch_invariant = false;

  bool operator==(const Options&) const = default;
};

// For kGemm and kPartials, `a` is [m, k] and `b` is [n, k], and each has a stride of at most 1 along one of its two
// axes. For kReduce, `a` is one [m, n] slice of the partials, `k` counts them, and there is no `b`.
// For an operand with a load, the matrix and its batch strides are those of the first block, and for a scaled one those
// of its codes. A call with a load is neither scaled nor ragged, and at most one operand is scaled.
struct Problem {
  Kind kind = Kind::kGemm;
  int64_t m = 0, n = 0, k = 0;
  int64_t entries = 1;  // The product of the batch sizes.
  Matrix a, b;
  OperandLoad loads[2];  // Of kA and kB.
  Scaling scaling[2];
  Ragged ragged;
  Stack stack;
  int64_t slice_stride = 0;  // In `out` for kPartials, in `a` for kReduce.
  bool highest = false;      // f32 operands keep their accuracy instead of being rounded to tf32.
  bool symmetric = false;    // `b` is `a`, with the same strides, blocks and shift. Their weights may differ.
  Batch batch;
  Epilogue epilogue;
  Options options;

  bool empty() const { return m == 0 || n == 0 || entries == 0; }
  bool needs_plan() const { return kind != Kind::kReduce && !empty(); }

  // Of operand kA or kB, over all of its batch entries. A ragged problem's stand-in may have too many for an integer.
  template <class Count = int64_t>
  Count elements(Role role) const {
    Count count = (role == kA ? m : n) * k;
    for (int axis = 0; axis < batch.rank; ++axis) count *= batch.stride[role][axis] != 0 ? batch.size[axis].value() : 1;
    return count;
  }

  bool has_loads() const { return loads[kA].present() || loads[kB].present(); }
  bool is_scaled() const { return scaling[kA].present() || scaling[kB].present(); }

  // What operand kA or kB is multiplied as.
  DType type(Role role) const {
    if (scaling[role].present()) return scaling[role].type;
    return loads[role].present() ? loads[role].type : (role == kA ? a : b).dtype;
  }

  DType accumulator() const {
    if (kind != Kind::kReduce) return FindTypePair(type(kA), type(kB))->accumulator;
    return SizeOf(a.dtype) == 2 ? DType::kF32 : a.dtype;
  }

  // One dense copy of the result, in the accumulator's type.
  int64_t sum_bytes() const { return entries * m * n * SizeOf(accumulator()); }

  bool operator==(const Problem&) const = default;
};

// The size of the axis that the groups cut.
inline int64_t CutExtent(const Problem& p) {
  return p.ragged.cut == Cut::kM ? p.m : p.ragged.cut == Cut::kN ? p.n : p.k;
}

// A dense problem that stands for a ragged one in plans: every group has an even share of the cut axis.
inline Problem EvenGroups(Problem p) {
  const int64_t share = CeilDiv(CutExtent(p), std::max<int64_t>(p.ragged.count, 1));
  (p.ragged.cut == Cut::kM ? p.m : p.ragged.cut == Cut::kN ? p.n : p.k) = share;
  p.ragged = {};
  return p;
}

// The same call as out^T = b * a^T. No data moves.
inline Problem Swapped(Problem p) {
  const auto swap = [](auto& x, auto& y) {
    const auto first = x;
    x = y;
    y = first;
  };
  swap(p.m, p.n);
  swap(p.a, p.b);
  swap(p.loads[kA], p.loads[kB]);
  swap(p.scaling[kA], p.scaling[kB]);
  Cut& cut = p.ragged.cut;
  cut = cut == Cut::kM ? Cut::kN : cut == Cut::kN ? Cut::kM : cut;
  for (int axis = 0; axis < p.batch.rank; ++axis) swap(p.batch.stride[kA][axis], p.batch.stride[kB][axis]);
  Epilogue& e = p.epilogue;
  Matrix* const matrices[] = {&e.out, &e.alpha, &e.beta, &e.c, &e.bias};
  for (Matrix* matrix : matrices) swap(matrix->row_stride, matrix->col_stride);
  return p;
}

}  // namespace splitk
