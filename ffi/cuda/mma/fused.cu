// The mma kernel for operands that are made as they are read: type((blocks[row, k] - shift[row]) * weights[k]).
//
// Layout. A stage holds each block's rows of the tile, and each operand's weights, as the mma kernel would hold a whole
// operand (layout/parts.h). Of each strip a lane reads one row, so it finds that row's block once, and keeps its place
// and its shift in registers. The blocks of one operand have one type, but each has its own layout.
//
// Barriers. Those of the mma kernel.
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/mma/kernel.cuh"
#include "ffi/cuda/pipeline/scalars.cuh"

namespace splitk {

// Every warp reads the parameters in step, and only those of the parts that exist. A load of constants that differs
// between lanes, or that misses, costs as much as a stage.

SPLITK_DEVICE void PrefetchMaps(const FusedParams& p) {
  const int index = Warp() - kLoadWarps;
  const FusedOperand& operand = p.operands[index / kMaxGpuBlocks & 1];
  const int slot = index & (kMaxGpuBlocks - 1);
  if (index < 0 || slot >= operand.blocks || operand.parts[slot].source.layout.copy != Copy::kTmaTensor) return;
  if (ptx::Elect()) ptx::PrefetchTensorMap(&operand.maps[slot]);
}

template <class Acc>
SPLITK_DEVICE void LoadSlice(const FusedParams& p, const Block& block, const BlockReducer<Acc>& reducer, int warp) {
  LoadStages(p, block, reducer, warp, [&](int k, int depth, const Ring& ring) {
#pragma unroll 1
    for (int role = kA; role <= kB; ++role) {
      const FusedOperand& operand = p.operands[role];
      const int blocks = role == kB && block.diagonal ? 0 : operand.blocks;
      const int row = role == kA ? block.row : block.col,
                tile = role == kA ? p.schedule.tile_rows : p.schedule.tile_cols;
#pragma unroll 1
      for (int slot = 0; slot < blocks + operand.weighted; ++slot) {
        const FusedPart& part = slot < blocks ? operand.parts[slot] : operand.weights;
        if (slot < blocks && (part.first_row >= row + tile || part.first_row + part.source.rows <= row)) continue;
        LoadArray(p, part.source, operand.maps[slot % kMaxGpuBlocks], operand.steps[slot % kMaxGpuBlocks],
                  part.batch_stride, block, part.WindowOf(row), k, depth, ring);
        __syncwarp();
      }
    }
  });
}

// The first of an entry's shifts, or null.
template <class Real>
SPLITK_DEVICE const Real* ShiftsOf(const FusedParams& p, Role role, uint32_t entry) {
  const LoadPart& shift = p.operands[role].shift;
  if (!shift.matrix.present) return nullptr;
  return static_cast<const Real*>(shift.matrix.data) + (entry == 0 ? 0 : p.to.batch.Offset(shift.batch_stride, entry));
}

SPLITK_DEVICE float RoundTo(DType type, float x) {
  return type == DType::kBF16 ? ptx::RoundToBF16(x) : type == DType::kF16 ? FromF16(ToF16(x)) : x;
}

// As in non_finite.cuh. A symmetric product's blocks are all in A's list, and perhaps only there.
SPLITK_DEVICE auto RowOf(const FusedParams& p, Role role, uint32_t entry, int row) {
  const FusedOperand& operand = p.operands[role];
  const FusedPart* part = p.operands[p.to.mirror ? kA : role].parts;
#pragma unroll 1
  while (row >= part->first_row + part->source.rows) ++part;
  const char* const first = RowAddress(part->source, p.to.batch, part->batch_stride, entry, row - part->first_row);
  const char* const weights = RowAddress(operand.weights.source, p.to.batch, operand.weights.batch_stride, entry, 0);
  const float* const shifts = ShiftsOf<float>(p, role, entry);
  return [=, &operand, shift = shifts ? shifts[row * operand.shift.matrix.row_stride] : 0](int k) {
    const float x = LoadAs<float>(first + k * part->source.k_bytes, operand.stored, 0) - shift;
    if (!operand.weighted) return RoundTo(operand.type, x);
    return RoundTo(operand.type, x * LoadAs<float>(weights + k * operand.weights.source.k_bytes, DType::kF32, 0));
  };
}

// Gives the registers that FloatReader and DoubleReader give. In place of a format, a load takes a Usual one, or else a
// function that says how much of K is left from the start of the stage.
template <class Real, Role kRole, int kStrips>
class FusedReader {
 public:
  SPLITK_DEVICE FusedReader(const FusedParams& p, const Block& block, int row)
      : stored_(p.operands[kRole].stored), type_(p.operands[kRole].type), weighted_(p.operands[kRole].weighted) {
    const int tile_row = kRole == kA ? block.row : block.col, last = (kRole == kA ? p.to.m : p.to.n) - 1;
    const auto row_of = [&](int s) { return min(tile_row + row + 8 * s + Lane() / 4, last); };  // Later rows repeat it.
    const Real* const shifts = ShiftsOf<Real>(p, kRole, block.entry);
#pragma unroll
    for (int s = 0; s < kStrips; ++s)
      shifts_[s] = shifts ? shifts[row_of(s) * p.operands[kRole].shift.matrix.row_stride] : 0;

    // Of the first row that the part has in the stage.
    const auto place_of = [&](const FusedPart& part) {
      const StagedOperand& layout = part.source.layout;
      const int window = part.WindowOf(tile_row), k_bytes = layout.mn_major ? layout.pitch : layout.element_bytes;
      const int shift = layout.Shift(RowAddress(part.source, p.to.batch, part.batch_stride, block.entry, window));
      return RowPlace{layout.offset + shift + LaneK() * k_bytes, k_bytes};
    };
    const FusedOperand& source = p.operands[block.diagonal ? kA : kRole];
#pragma unroll 1
    for (int slot = 0; slot < source.blocks; ++slot) {
      const FusedPart& part = source.parts[slot];
      const RowPlace first = place_of(part);
      const int first_row = part.first_row + part.WindowOf(tile_row);
      const int row_bytes = part.source.layout.mn_major ? part.source.layout.element_bytes : part.source.layout.pitch;
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        if (row_of(s) >= first_row) rows_[s] = {first.offset + (row_of(s) - first_row) * row_bytes, first.k_bytes};
      }
    }
    if (weighted_) weights_ = place_of(p.operands[kRole].weights);
  }

  template <bool kRound, class F, int kDepth>
  SPLITK_DEVICE void Load(F format, float (&r)[kDepth][kStrips][4], int stage, int k) const {
    float x[kStrips][4 * kDepth];
    Load(format, x, stage, k);
#pragma unroll
    for (int i = 0; i < kStrips * 4 * kDepth; ++i) {
      const int s = i % kStrips, v = i / kStrips;
      r[v / 4][s][v % 4] = kRound && !std::is_same_v<F, Usual<__nv_bfloat16>> ? ptx::RoundToTf32(x[s][v]) : x[s][v];
    }
  }

  template <class T, int kValues>
  SPLITK_DEVICE void Load(Usual<T>, Real (&x)[kStrips][kValues], int stage, int k) const {
    ReadShifted<T>(x, stage, k);
    if constexpr (kRole == kA) Weigh(x, stage, k);
    if constexpr (sizeof(T) == 2) Round(x, DType::kBF16);
  }

  template <int kValues>
  SPLITK_DEVICE void Load(UnweightedA, Real (&x)[kStrips][kValues], int stage, int k) const {
    ReadShifted<Real>(x, stage, k);
  }

  template <class Left, int kValues>
  SPLITK_DEVICE void Load(Left left, Real (&x)[kStrips][kValues], int stage, int k) const {
    if (stored_ == (kFloats ? DType::kF32 : DType::kF64)) {
      ReadShifted<Real>(x, stage, k);
    } else if constexpr (kFloats) {
      stored_ == DType::kBF16 ? ReadShifted<__nv_bfloat16>(x, stage, k) : ReadShifted<__half>(x, stage, k);
    } else {
      ReadShifted<float>(x, stage, k);
    }
    if (weighted_) Weigh(x, stage, k);
    if constexpr (kFloats) {
      if (type_ == DType::kBF16) Round(x, DType::kBF16);
      if (type_ == DType::kF16) Round(x, DType::kF16);
    }
    // The zeros after the end of K must stay zeros.
    if (k + 4 * kValues > left()) {
      ForEach(x, [&](Real& value, int, int v) { value = k + LaneK() + ValueK(v) < left() ? value : 0; });
    }
  }

 private:
  static constexpr bool kFloats = std::is_same_v<Real, float>;

  // Where a lane's first element of a row is in a stage, and the bytes from one k to the next.
  struct RowPlace {
    int offset = 0, k_bytes = 0;
  };

  // A lane's value v is at k = LaneK() + ValueK(v).
  static SPLITK_DEVICE int LaneK() { return Lane() % 4 * (kFloats ? 2 : 1); }
  static SPLITK_DEVICE constexpr int ValueK(int v) { return kFloats ? v / 2 * 8 + v % 2 : 4 * v; }

  template <class T>
  static SPLITK_DEVICE T At(RowPlace place, int stage, int k) {
    return Read<T>(stage + place.offset + k * place.k_bytes);
  }

  // Calls `visit(value, strip, v)`.
  template <int kValues, class Visit>
  static SPLITK_DEVICE void ForEach(Real (&x)[kStrips][kValues], Visit visit) {
#pragma unroll
    for (int i = 0; i < kStrips * kValues; ++i) visit(x[i % kStrips][i / kStrips], i % kStrips, i / kStrips);
  }

  template <class T, int kValues>
  SPLITK_DEVICE void ReadShifted(Real (&x)[kStrips][kValues], int stage, int k) const {
    ForEach(x, [&](Real& value, int s, int v) {
      value = static_cast<Real>(At<T>(rows_[s], stage, k + ValueK(v))) - shifts_[s];
    });
  }

  template <int kValues>
  SPLITK_DEVICE void Weigh(Real (&x)[kStrips][kValues], int stage, int k) const {
    Real weights[kValues];
#pragma unroll
    for (int v = 0; v < kValues; ++v) weights[v] = weighted_ ? At<Real>(weights_, stage, k + ValueK(v)) : 1;
    ForEach(x, [&](Real& value, int, int v) { value *= weights[v]; });
  }

  template <int kValues>
  static SPLITK_DEVICE void Round(float (&x)[kStrips][kValues], DType type) {
    ForEach(x, [&](float& value, int, int) { value = RoundTo(type, value); });
  }

  const DType stored_, type_;
  const bool weighted_;
  RowPlace rows_[kStrips], weights_;
  Real shifts_[kStrips];
};

template <class Real, Role kRole, int kStrips>
struct ReaderOf<FusedParams, Real, kRole, kStrips> {
  using Type = FusedReader<Real, kRole, kStrips>;
};

const void* FusedMmaKernel(const Tile& tile) {
  return FindMmaKernel<Kernel::kFusedMma, false, Math::kTf32, Math::kTf32x3, Math::kF64>(tile);
}

}  // namespace splitk
