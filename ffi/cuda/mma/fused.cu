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

SPLITK_DEVICE void PrefetchMaps(const FusedParams& p) {
  const uint32_t index = threadIdx.x - kLoadThreads;
  if (index < FusedParams::kBlocks && p.parts[index].source.layout.copy == Copy::kTmaTensor) {
    ptx::PrefetchTensorMap(&p.maps[index]);
  }
}

template <class Acc>
SPLITK_DEVICE void LoadSlice(const FusedParams& p, const Block& block, const BlockReducer<Acc>& reducer, int warp) {
  // Lane i looks at part i.
  const FusedPart& own = p.parts[min(Lane(), FusedParams::kParts - 1)];
  const bool of_a = Lane() < kMaxGpuBlocks, weights = Lane() >= FusedParams::kBlocks;
  const int row = weights ? 0 : of_a ? block.row : block.col;
  const bool in_tile = own.first_row < row + (of_a ? p.schedule.tile_rows : p.schedule.tile_cols) &&
                       row < own.first_row + own.source.rows;
  const uint32_t wanted =
      __ballot_sync(~0u, Lane() < FusedParams::kParts && in_tile && (of_a || weights || !block.diagonal));
  const int window = own.WindowOf(row);

  LoadStages(p, block, reducer, warp, [&](int k, int depth, const Ring& ring) {
#pragma unroll 1
    for (uint32_t left = wanted; left != 0; left &= left - 1) {
      const int index = __ffs(left) - 1, map = index % FusedParams::kBlocks;
      const FusedPart& part = p.parts[index];
      LoadArray(p, part.source, p.maps[map], p.steps[map], part.batch_stride, block, __shfl_sync(~0u, window, index), k,
                depth, ring);
      __syncwarp();
    }
  });
}

// The block that holds a row of an operand. A symmetric product's blocks are all in A's list, and perhaps only there.
SPLITK_DEVICE const FusedPart& PartOf(const FusedParams& p, Role role, int row) {
  const FusedPart* part = p.parts + role * kMaxGpuBlocks;
#pragma unroll 1
  while (row >= part->first_row + part->source.rows) ++part;
  return *part;
}

template <class Real>
SPLITK_DEVICE Real ShiftOf(const FusedParams& p, Role role, uint32_t entry, int row) {
  const LoadPart& shift = p.shifts[role];
  if (!shift.matrix.present) return 0;
  return static_cast<const Real*>(
      shift.matrix.data)[p.to.batch.Offset(shift.batch_stride, entry) + row * shift.matrix.row_stride];
}

SPLITK_DEVICE float RoundTo(DType type, float x) {
  return type == DType::kBF16 ? FromBF16(ToBF16(x)) : type == DType::kF16 ? FromF16(ToF16(x)) : x;
}

// As in non_finite.cuh.
SPLITK_DEVICE auto RowOf(const FusedParams& p, Role role, uint32_t entry, int row) {
  const FusedPart &part = PartOf(p, p.to.mirror ? kA : role, row), &weights = p.parts[FusedParams::kBlocks + role];
  const char* const first = RowAddress(part.source, p.to.batch, part.batch_stride, entry, row - part.first_row);
  const char* const first_weight = RowAddress(weights.source, p.to.batch, weights.batch_stride, entry, 0);
  return [=, &p, &part, &weights, shift = ShiftOf<float>(p, role, entry, row)](int k) {
    const float x = LoadAs<float>(first + k * part.source.k_bytes, p.stored[role], 0) - shift;
    if (weights.source.rows == 0) return RoundTo(p.types[role], x);
    return RoundTo(p.types[role], x * LoadAs<float>(first_weight + k * weights.source.k_bytes, DType::kF32, 0));
  };
}

// Where a row starts in a stage, and the bytes from one k to the next.
struct RowPlace {
  int offset, k_bytes;
};

// For `row` of the operand, in a tile that starts at `tile_row`. One copy of this serves every strip.
__device__ __noinline__ RowPlace PlaceOf(const FusedParams& p, const FusedPart& part, uint32_t entry, int tile_row,
                                         int row) {
  const StagedOperand& layout = part.source.layout;
  const int window = part.WindowOf(tile_row), size = layout.element_bytes;
  const int origin =
      layout.offset + layout.Shift(RowAddress(part.source, p.to.batch, part.batch_stride, entry, window));
  return {origin + (row - part.first_row - window) * (layout.mn_major ? size : layout.pitch),
          layout.mn_major ? layout.pitch : size};
}

// Gives the registers that FloatReader and DoubleReader give. In place of a format, a load takes PlainLoads, or else a
// function that says how much of K is left from the start of the stage.
template <class Real, Role kRole, int kStrips>
class FusedReader {
 public:
  SPLITK_DEVICE FusedReader(const FusedParams& p, const Block& block, int row)
      : p_(p), weighted_(p.parts[FusedParams::kBlocks + kRole].source.rows > 0) {
    const int tile_row = kRole == kA ? block.row : block.col, rows = kRole == kA ? p.to.m : p.to.n;
    const auto place = [&](const FusedPart& part, int first, int r) {
      const RowPlace found = PlaceOf(p, part, block.entry, first, r);
      return RowPlace{found.offset + LaneK() * found.k_bytes, found.k_bytes};
    };
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      const int r = min(tile_row + row + 8 * s + Lane() / 4, rows - 1);  // Rows past the last repeat it.
      shifts_[s] = ShiftOf<Real>(p, kRole, block.entry, r);
      rows_[s] = place(PartOf(p, block.diagonal ? kA : kRole, r), tile_row, r);
    }
    weights_ = place(p.parts[FusedParams::kBlocks + kRole], 0, 0);
    __syncwarp();
  }

  template <bool kRound, class Left, int kDepth>
  SPLITK_DEVICE void Load(Left left, float (&r)[kDepth][kStrips][4], int stage, int k) const {
    float x[kStrips][4 * kDepth];
    Load(left, x, stage, k);
#pragma unroll
    for (int i = 0; i < kStrips * 4 * kDepth; ++i) {
      const int s = i % kStrips, v = i / kStrips;
      r[v / 4][s][v % 4] = kRound ? ptx::RoundToTf32(x[s][v]) : x[s][v];
    }
  }

  template <class Left, int kValues>
  SPLITK_DEVICE void Load(Left left, Real (&x)[kStrips][kValues], int stage, int k) const {
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kStrips * kValues; ++i) visit(x[i % kStrips][i / kStrips], i % kStrips, i / kStrips);
    };
    const auto read_as = [&]<class T>(T) {
      for_each([&](Real& value, int s, int v) {
        value = static_cast<Real>(At<T>(rows_[s], stage, k + ValueK(v))) - shifts_[s];
      });
    };
    const auto weight = [&](int v) { return weighted_ ? At<Real>(weights_, stage, k + ValueK(v)) : 1; };
    const auto weigh = [&] { for_each([&](Real& value, int, int v) { value *= weight(v); }); };
    if constexpr (std::is_same_v<Left, PlainLoads>) {
      read_as(Real{});
      if constexpr (kRole == kA) weigh();
    } else {
      if (p_.stored[kRole] == (kFloats ? DType::kF32 : DType::kF64)) {
        read_as(Real{});
      } else if constexpr (kFloats) {
        p_.stored[kRole] == DType::kBF16 ? read_as(__nv_bfloat16{}) : read_as(__half{});
      } else {
        read_as(float{});
      }
      if (weighted_) weigh();
      if constexpr (kFloats) {
        if (p_.types[kRole] == DType::kBF16)
          for_each([](float& value, int, int) { value = RoundTo(DType::kBF16, value); });
        if (p_.types[kRole] == DType::kF16)
          for_each([](float& value, int, int) { value = RoundTo(DType::kF16, value); });
      }
      // The zeros after the end of K must stay zeros.
      if (k + 4 * kValues > left()) {
        for_each([&](Real& value, int, int v) { value = k + LaneK() + ValueK(v) < left() ? value : 0; });
      }
    }
  }

 private:
  static constexpr bool kFloats = std::is_same_v<Real, float>;

  // A lane's value v is at k = LaneK() + ValueK(v).
  static SPLITK_DEVICE int LaneK() { return Lane() % 4 * (kFloats ? 2 : 1); }
  static SPLITK_DEVICE constexpr int ValueK(int v) { return kFloats ? v / 2 * 8 + v % 2 : 4 * v; }

  template <class T>
  static SPLITK_DEVICE T At(RowPlace place, int stage, int k) {
    return Read<T>(stage + place.offset + k * place.k_bytes);
  }

  const FusedParams& p_;
  const bool weighted_;
  RowPlace rows_[kStrips], weights_;
  Real shifts_[kStrips];
};

template <class Real, Role kRole, int kStrips>
struct ReaderOf<FusedParams, Real, kRole, kStrips> {
  using Type = FusedReader<Real, kRole, kStrips>;
};

const void* FusedMmaKernel(const Tile& tile) {
  return FindMmaKernel<Kernel::kFusedMma, Math::kTf32, Math::kTf32x3, Math::kF64>(tile);
}

}  // namespace splitk
