// The kernel for tiny outputs, which would leave a tensor core's fragment nearly empty.
//
// Layout. The stages are the mma kernel's. A thread holds 4 x 4 sums, a few neighbouring threads cover the output, and
// all the others spread along K. A stage is a run.
//
// Barriers. A stage is `full` when it has landed, and `empty` when every computing thread has read it.
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/pipeline/cursor.cuh"
#include "ffi/cuda/pipeline/scalars.cuh"

namespace splitk {
namespace {

template <class T>
class RowReader : Cursor {
 public:
  SPLITK_DEVICE RowReader(const StagedParams& p, Role role, const Block& block, int row) : Cursor(p, role, block) {
    Place(row, 0);
  }

  SPLITK_DEVICE bool packed() const { return layout_.mn_major && layout_.aligned; }

  template <bool kPacked>
  SPLITK_DEVICE Pack<T, kFmaTile> Load(int stage, int k) const {
    const int at = At(stage, k), step = layout_.mn_major ? sizeof(T) : pitch_;
    if (kPacked) return Read<Pack<T, kFmaTile>>(at);
    return {{Read<T>(at), Read<T>(at + step), Read<T>(at + 2 * step), Read<T>(at + 3 * step)}};
  }
};

template <bool kPacked, class T, class Acc>
SPLITK_DEVICE void AddStage(Acc (&sums)[kFmaTile][kFmaTile], const RowReader<T>& a, const RowReader<T>& b, int stage,
                            Range ks, int stride) {
  Acc run[kFmaTile][kFmaTile] = {};
#pragma unroll 2
  for (int k = ks.begin; k < ks.end; k += stride) {
    const auto x = a.template Load<kPacked>(stage, k), y = b.template Load<kPacked>(stage, k);
#pragma unroll
    for (int i = 0; i < kFmaTile; ++i) {
#pragma unroll
      for (int j = 0; j < kFmaTile; ++j) run[i][j] = fma(static_cast<Acc>(x.v[i]), static_cast<Acc>(y.v[j]), run[i][j]);
    }
  }
#pragma unroll
  for (int i = 0; i < kFmaTile * kFmaTile; ++i) sums[i / kFmaTile][i % kFmaTile] += run[i / kFmaTile][i % kFmaTile];
}

template <class T>
__global__ __maxnreg__((Tile{Kernel::kFma, sizeof(T) == 8 ? Math::kF64 : Math::kTf32, 0, 0}
                            .registers())) void SplitKFma(const __grid_constant__ StagedParams p) {
  using Acc = AccumulatorOf<T>;
  const int warp = Warp() - kLoadWarps;
  const Block block(p.schedule);
  const BlockReducer<Acc> reducer(p.reducer, p.to, block);
  if (warp < 0) LoadSlice(p, block, reducer, warp + kLoadWarps);

  // Both counts are powers of two. A thread beyond the tile repeats the first one's work, and drops it.
  uint32_t first_k = threadIdx.x - kLoadThreads;
  const int row = p.warps_m.Pop(first_k) * kFmaTile, col = p.warps_n.Pop(first_k) * kFmaTile;
  const bool inside = row < p.schedule.tile_rows && col < p.schedule.tile_cols;
  const int sharers = p.warps_m.value() * p.warps_n.value();
  Acc sums[kFmaTile][kFmaTile] = {};
  if (warp >= 0) {
    const RowReader<T> a(p, kA, block, inside ? row : 0), b(p, kB, block, inside ? col : 0);
    const int stride = kMathWarps * 32 / sharers;
    const Range slice = ElementsOf(p.schedule, block);
    Ring ring(p.schedule);
    StartConsuming<kStagedArrivals>(p.schedule, reducer, ring, warp, kMathWarps * 32);
#pragma unroll 1
    for (int k = slice.begin; k < slice.end; k += p.stage_k) {
      const Range ks = {static_cast<int>(first_k), min(p.stage_k, slice.end - k)};
      ring.WaitUntilFull();
      a.packed() && b.packed() ? AddStage<true>(sums, a, b, ring.offset(), ks, stride)
                               : AddStage<false>(sums, a, b, ring.offset(), ks, stride);
      ring.Release();
      ring.Advance();
    }
#pragma unroll 1
    for (int distance = sharers; distance < 32; distance *= 2) {
#pragma unroll
      for (int i = 0; i < kFmaTile * kFmaTile; ++i) {
        sums[i / kFmaTile][i % kFmaTile] += __shfl_xor_sync(~0u, sums[i / kFmaTile][i % kFmaTile], distance);
      }
    }
  }
  reducer.Open();
  if (warp >= 0 && Lane() < sharers && inside) {
    // Each 2 x 2 corner is one lane's quad of an interleaved fragment.
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int i = corner / 2 * 2, j = corner % 2 * 2, r = row + i, c = col + j;
      reducer.PutLocal(r / kFragmentRows, c / kFragmentCols, r % kFragmentRows * 2 + c % kFragmentCols / 2, warp,
                       {{sums[i][j], sums[i][j + 1], sums[i + 1][j], sums[i + 1][j + 1]}});
    }
  }
  reducer.Collect();
}

}  // namespace

const void* FmaKernel(DType operands) {
  return ForFloatType(operands, [](auto x) { return SplitKFma<decltype(x)>; });
}

}  // namespace splitk
