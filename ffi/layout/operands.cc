#include "ffi/layout/operands.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "ffi/layout/items.h"
#include "ffi/layout/partition.h"

namespace splitk {
namespace {

constexpr int kBankBytes = 128;
constexpr int kLeastBulkLine = 256;  // A bulk copy has a fixed cost, and shorter lines move faster as chunks.
constexpr int kMostFlatLine = 512;   // Up to here, one copy for all lines is worth any bank conflicts.

// How a warp reads a fragment: eight groups of four lanes, with the groups on rows and the lanes along K.
struct Access {
  int element_bytes;
  bool mn_major;
  bool pairs;  // A lane takes two neighbours along K.
};

Access AccessOf(const StagedOperand& operand) {
  const int size = operand.element_bytes;
  const Reading reading = operand.format.reading;
  if (reading == Reading::kRowPairs) return {2 * size, true, true};
  if (reading == Reading::kPermuted || (reading == Reading::kDepthPairs && size == 4)) return {8, false, false};
  return {size, operand.mn_major, size < 8};
}

int CountConflicts(Access access, int pitch) {
  const int row_step = access.mn_major ? access.element_bytes : pitch;
  const int k_step = (access.mn_major ? pitch : access.element_bytes) * (access.pairs ? 2 : 1);
  const int word_bytes = std::max(access.element_bytes, 4), lanes = kBankBytes / word_bytes;
  std::array<int, 32> words{}, load{};
  for (int lane = 0; lane < lanes; ++lane) {
    words[lane] = (lane / 4 * row_step + lane % 4 * k_step) / word_bytes;
    if (std::find(words.begin(), words.begin() + lane, words[lane]) == words.begin() + lane) {
      ++load[words[lane] % lanes];
    }
  }
  return *std::max_element(load.begin(), load.end());
}

int Conflicts(const StagedOperand& operand, int pitch) {
  if (ReadAsMatrices(operand)) return std::min(pitch & -pitch, kBankBytes) / 16;
  // Pitches beyond one row of banks repeat those of the second row.
  using Table = std::array<std::array<uint8_t, 2 * kBankBytes>, 16>;
  static const Table table = [] {
    Table t{};
    for (int kind = 0; kind < 16; ++kind) {
      for (int p = 0; p < 2 * kBankBytes; ++p)
        t[kind][p] = CountConflicts({1 << kind / 4, (kind & 2) != 0, (kind & 1) != 0}, p);
    }
    return t;
  }();
  const Access access = AccessOf(operand);
  const int kind = __builtin_ctz(access.element_bytes) * 4 + access.mn_major * 2 + access.pairs;
  return table[kind][pitch < kBankBytes ? pitch : kBankBytes + pitch % kBankBytes];
}

// A narrow load has time for two passes over the banks.
int FreeConflicts(const StagedOperand& operand) {
  return ReadAsMatrices(operand) || AccessOf(operand).element_bytes == 8 ? 1 : 2;
}

// The pitch with the fewest conflicts that cost anything, and then the one that suits TMA best.
int PaddedPitch(const StagedOperand& operand, bool tma) {
  const bool by_tma = tma && (operand.aligned || operand.line_bytes >= kLeastBulkLine);
  const auto drawbacks = [&](int pitch) {
    const int conflicts = Conflicts(operand, pitch);
    return std::tuple(std::max(conflicts, FreeConflicts(operand)), by_tma ? -SharedAlignment(operand, pitch) : 0,
                      conflicts);
  };
  // No two lines share a chunk.
  const int least = operand.SpanOf(operand.line_bytes);
  const int first = least + static_cast<int>((operand.line_stride - least) & 15);
  int best = first;
  for (int pitch = first; pitch < first + kBankBytes; pitch += 16) {
    if (drawbacks(pitch) < drawbacks(best)) best = pitch;
  }
  return best;
}

Reading ReadingOf(const Problem& problem, const Plan& plan, Role role, const StagedOperand& operand) {
  const int size = operand.element_bytes;
  const Reading by_element = operand.mn_major ? Reading::kMnMajorElements : Reading::kKMajorElements;
  if (plan.kernel == Kernel::kFma || plan.kernel == Kernel::kFusedMma || size == 8) return by_element;
  const bool scaled = ReadsCodes(plan.kernel);
  // K-major codes are not read with ldmatrix, but meet the same banks.
  if (scaled && role == kA) return operand.mn_major ? Reading::kMnMajorMatrices : Reading::kKMajorMatrices;
  if (!scaled && SizeOf(problem.a.dtype) == 1 && !problem.options.batch_invariant && !MnMajor(problem.a) &&
      !MnMajor(problem.b) && Aligned(problem, kA) && Aligned(problem, kB)) {
    return Reading::kPermuted;
  }
  if (!operand.mn_major && !operand.aligned) return by_element;
  if (!operand.mn_major) return size == 2 ? Reading::kKMajorMatrices : Reading::kDepthPairs;
  if (operand.aligned && (size == 2 || (size == 1 && role == kA))) return Reading::kMnMajorMatrices;
  const bool two_strips = role == kA || plan.warp_cols > kFragmentCols;
  return size > 1 && two_strips && Aligned(problem, role, 2 * size) ? Reading::kRowPairs : by_element;
}

// TMA writes padded lines more slowly than swizzled ones, which matters at the rate that 8-bit operands need. The
// kernels that stream codes take B only swizzled, as wgmma does.
bool Swizzles(const Problem& problem, const Plan& plan, Role role, int tile, StagedOperand& operand) {
  const int64_t rows = role == kA ? problem.m : problem.n;
  const int lines = operand.mn_major ? plan.stage_k : static_cast<int>(std::min<int64_t>(rows, tile));
  const int width = (operand.mn_major ? tile : plan.stage_k) * operand.element_bytes;
  const bool wanted = operand.element_bytes == 1 || StreamsCodes(plan.kernel);
  if (!ReadAsMatrices(operand) || !wanted || !plan.tma || plan.mirror || !Mappable(problem, role) ||
      width % kSwizzledLine != 0 || lines > kMaxBox) {
    return false;
  }
  operand.copy = Copy::kTmaTensor;
  operand.swizzled = true;
  operand.pitch = kSwizzledLine;
  operand.line_bytes = width;
  operand.box_lines = lines;
  operand.bytes = tile * plan.stage_k * operand.element_bytes;
  return true;
}

}  // namespace

bool MnMajor(const Matrix& operand) { return operand.col_stride > 1 || operand.row_stride == 1; }

bool Aligned(const Problem& problem, Role role, int bytes) {
  const Matrix& matrix = role == kA ? problem.a : problem.b;
  uint64_t strides = (MnMajor(matrix) ? matrix.col_stride : matrix.row_stride) | CutsLines(problem, role);
  for (int axis = 0; axis < problem.batch.rank; ++axis) strides |= problem.batch.stride[role][axis];
  return (strides * BitsOf(matrix.dtype) | reinterpret_cast<uintptr_t>(matrix.data) * 8) % (bytes * 8) == 0;
}

int64_t LeastBatchStride(const Problem& problem, Role role) {
  int64_t least = 0;
  for (int64_t stride : problem.batch.stride[role]) {
    if (stride > 0 && (least == 0 || stride < least)) least = stride;
  }
  return least;
}

int SharedAlignment(const StagedOperand& operand, int pitch) {
  const int64_t difference = (operand.line_stride - pitch) | kBankBytes;
  return static_cast<int>(difference & -difference);
}

bool ReadAsMatrices(const StagedOperand& operand) {
  const Reading reading = operand.format.reading;
  return reading == Reading::kMnMajorMatrices || reading == Reading::kKMajorMatrices ||
         (reading == Reading::kPermuted && operand.element_bytes == 1);
}

// TMA takes strides below 2^40 bytes and 32-bit coordinates.
bool Mappable(const Problem& problem, Role role) {
  const Batch& batch = problem.batch;
  int64_t span = 0;
  for (int axis = 0; axis < batch.rank; ++axis) span += batch.stride[role][axis] * (batch.size[axis].value() - 1);
  return Aligned(problem, role) && problem.k > 0 && span < int64_t{1} << 37 &&
         (span == 0 || span / LeastBatchStride(problem, role) < INT32_MAX);
}

StagedOperand InMemory(const Problem& problem, Role role) {
  const Matrix& matrix = role == kA ? problem.a : problem.b;
  StagedOperand operand;
  operand.format.dtype = matrix.dtype;
  operand.element_bytes = SizeOf(matrix.dtype);
  operand.mn_major = MnMajor(matrix);
  operand.line_stride = (operand.mn_major ? matrix.col_stride : matrix.row_stride) * operand.element_bytes;
  operand.aligned = Aligned(problem, role);
  return operand;
}

StagedOperand Boxed(const Problem& problem, const Plan& plan, Role role, int tile) {
  StagedOperand operand = InMemory(problem, role);
  const int size = operand.element_bytes;
  operand.pitch = operand.line_bytes = std::min((operand.mn_major ? tile : plan.stage_k) * size, kSwizzledLine);
  operand.bytes = tile * plan.stage_k * size;
  operand.copy = Copy::kTmaTensor;
  operand.swizzled = true;
  operand.box_lines = operand.mn_major ? plan.stage_k : tile;
  return operand;
}

StagedOperand Staged(const Problem& problem, const Plan& plan, Role role, int tile, bool on_grid) {
  StagedOperand operand = InMemory(problem, role);
  const int64_t rows = role == kA ? problem.m : problem.n;
  const int size = operand.element_bytes;
  if (operand.mn_major && rows > tile && (tile * size % 16 || !on_grid)) operand.aligned = false;
  operand.line_bytes = size * (operand.mn_major ? static_cast<int>(std::min<int64_t>(rows, tile)) : plan.stage_k);
  operand.format.reading = ReadingOf(problem, plan, role, operand);
  if (Swizzles(problem, plan, role, tile, operand)) return operand;

  operand.pitch = PaddedPitch(operand, plan.tma);
  const int64_t whole_line = size * (operand.mn_major ? rows : problem.k);
  operand.log2_packing = __builtin_ctzll(whole_line | 8) - __builtin_ctz(size);
  operand.box_lines =
      static_cast<int>(operand.mn_major ? std::min(plan.stage_k, kUnit) : std::min<int64_t>(rows, tile));
  const bool boxes = plan.tma && operand.aligned && Mappable(problem, role) && operand.box_lines <= kMaxBox &&
                     operand.pitch / size >> operand.log2_packing <= kMaxBox;
  if (operand.mn_major && operand.line_stride == operand.line_bytes && !CutsLines(problem, role)) {
    const int tolerated = std::max(FreeConflicts(operand), Conflicts(operand, operand.pitch));
    operand.flat = plan.kernel == Kernel::kFma || operand.line_bytes < (plan.tma && !boxes ? kMostFlatLine : 64) ||
                   Conflicts(operand, operand.line_bytes) <= tolerated;
    if (operand.flat) operand.pitch = operand.line_bytes;
  }
  if (boxes && !operand.flat) {
    operand.copy = Copy::kTmaTensor;
  } else if (plan.tma && (operand.flat || operand.line_bytes >= kLeastBulkLine)) {
    operand.copy = Copy::kTmaBulk;
  }
  const bool stages_on_grid =
      operand.mn_major || plan.stage_k <= kUnit || problem.k % (int64_t{plan.stage_k} * plan.slices) == 0;
  operand.segmented = operand.copy == Copy::kTmaTensor && stages_on_grid && whole_line > operand.line_bytes &&
                      whole_line % operand.line_bytes == 0;
  operand.conflicts = Conflicts(operand, operand.pitch);
  // Rows past the operand's last are read too, and their sums dropped. They stay inside the operand's own part.
  const int bytes = operand.mn_major ? plan.stage_k * operand.pitch + tile * size : tile * operand.pitch;
  operand.bytes = RoundUp(bytes + 48, 128);
  return operand;
}

}  // namespace splitk
