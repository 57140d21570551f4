// The second kernel of a ragged product: adds an item's sums, or a group's chunks, and applies the epilogue once.
//
// Layout. The workspace's entries are slots (layout/items.h). The grid covers every item of columns, or every mark of
// K, where the mark with a group's chunk 1 adds that group's. A warp takes a fragment, and where those are few, several
// warps each add a stretch of its terms.
//
// Barriers. Those of the scan, before griddepcontrol.wait, which every thread passes. Then one more if warps share.
#include "ffi/cuda/kernels.h"
#include "ffi/cuda/output/store.cuh"
#include "ffi/cuda/pipeline/groups.cuh"

namespace splitk {
namespace {

template <class Acc>
__global__ __launch_bounds__(kReduceThreads, 2) void ReduceGroups(const __grid_constant__ GroupReduceParams p) {
  const Destination& to = p.to;
  const bool along_k = p.groups.along_k;
  uint32_t entry = blockIdx.x;
  const int warp = Warp(), ways = 1 << p.log2_ways, way = warp & (ways - 1);
  uint32_t fragment = (p.blocks.Pop(entry) * (kReduceThreads / 32) + warp) >> p.log2_ways;
  const uint32_t index = p.owners.Pop(entry);
  const Item item = FindItem(p.groups, to.batch, entry, index);
  if (item.work != Item::kProduct || item.chunk != along_k) return ptx::WaitForPrimaryGrid();

  const Range cols = along_k ? Range{0, to.n} : item.range;
  const int slot_col = to.fragment_cols.Pop(fragment) * kFragmentCols;
  const int row = fragment * kFragmentRows, col = cols.begin + slot_col;
  const bool wanted = Wanted(to, row, col) && col < cols.end;
  const int terms = along_k ? item.chunks : p.terms, each = (terms + ways - 1) >> p.log2_ways;
  const int count = wanted ? min(each, terms - way * each) : 0;
  const uint64_t stride =
      uint64_t{32} * (along_k ? to.fragment_rows.value() * to.fragment_cols.value() : to.group_fragments);
  const Quad<Acc>* const first = InWorkspace<Acc>(to, 0, item.slot, row, slot_col) + way * each * stride + Lane();

  Quad<Acc> sum;
#pragma unroll 1
  for (int mirrored = 0; mirrored <= to.mirror; ++mirrored) {
    PlaceWriter<Acc, 4> write(to, to.epilogue, item.entry, 0,
                              Place<4>(to, wanted && way == 0 ? row : to.m, col, Lane(), 0, mirrored));
    write.KeepColumns(cols.end - col);
    if (!mirrored) {
      ptx::WaitForPrimaryGrid();
      sum = AddInOrder<kGroupTermsAtOnce * sizeof(float) / sizeof(Acc)>(first, stride, count);
      if (ways > 1) {
        Quad<Acc>* const mine = reinterpret_cast<Quad<Acc>*>(shared_memory + kBarrierBytes) + threadIdx.x;
        *mine = sum;
        __syncthreads();
        sum = AddInOrder<4>(mine, 32, way == 0 ? ways : 0);
      }
    }
    write(sum.v);
  }
}

}  // namespace

const void* ReduceGroupsKernel(DType accumulator) {
  return reinterpret_cast<const void*>(accumulator == DType::kF64 ? ReduceGroups<double> : ReduceGroups<float>);
}

}  // namespace splitk
