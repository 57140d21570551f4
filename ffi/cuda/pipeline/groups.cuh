// How a block of a ragged call finds its item. ffi/layout/items.h says what they are.
//
// Every block scans all the sizes, so there is no launch before it and nothing to share. Each thread adds a few
// neighbouring groups, and the thread whose groups hold the item then walks them again. All sums saturate, so any sizes
// give ranges inside the axis.
//
// Barriers. Two of the whole block, before any other. The scan uses bytes of shared memory that no mbarrier has.
#pragma once

#include <cstdint>

#include "ffi/cuda/pipeline/block.cuh"

namespace splitk {

// A place along the cut axis, and in the keys by which a group is looked up: each group has a range of them.
struct alignas(8) Tally {
  uint32_t elements, keys;

  friend SPLITK_DEVICE Tally operator+(Tally x, Tally y) {
    constexpr uint32_t kMost = kMaxExtent;
    static_assert(2 * kMaxExtent <= UINT32_MAX);
    return {min(x.elements + y.elements, kMost), min(x.keys + y.keys, kMost)};
  }
};

struct alignas(16) FoundGroup {
  int number;  // -1 if no group has the key.
  int key;     // Counted from the group's first.
  Range range;
};

struct ScanMemory {
  FoundGroup found;
  Tally of_warps[kLoadWarps + kMathWarps];
};
constexpr int kScanOffset = kBarrierBytes - sizeof(ScanMemory);

// The sum over the threads before this one.
SPLITK_DEVICE Tally Before(Tally sum, ScanMemory& memory) {
  const auto of_lower_lane = [&](int distance) {
    const Tally lower{__shfl_up_sync(~0u, sum.elements, distance), __shfl_up_sync(~0u, sum.keys, distance)};
    return Lane() < distance ? Tally{} : lower;
  };
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) sum = sum + of_lower_lane(distance);
  const int warp = threadIdx.x / 32;
  if (Lane() == 31) memory.of_warps[warp] = sum;
  Tally before = of_lower_lane(1);
  __syncthreads();
#pragma unroll
  for (int other = 0; other < kLoadWarps + kMathWarps - 1; ++other) {
    if (other < warp) before = before + memory.of_warps[other];
  }
  return before;
}

// By the whole block. `keys_of(size)` counts a group's keys. Group number `count` is the rest of the axis.
template <class KeysOf>
SPLITK_DEVICE FoundGroup FindGroup(const GroupParams& p, const int32_t* sizes, uint32_t key, KeysOf keys_of) {
  ScanMemory& memory = *reinterpret_cast<ScanMemory*>(shared_memory + kScanOffset);
  const auto tally_of = [&](int group) {
    const uint32_t size = group < p.count ? min(max(__ldg(sizes + group * p.size_stride), 0), p.extent) : p.extent;
    return Tally{size, keys_of(size)};
  };
  const int first = threadIdx.x * p.per_thread, end = min(first + p.per_thread, p.count + 1);
  Tally sum{};
#pragma unroll 4
  for (int group = first; group < end; ++group) sum = sum + tally_of(group);
  if (threadIdx.x == 0) memory.found = {-1, 0, {0, 0}};
  Tally at = Before(sum, memory);
  if (at.keys <= key && key < (at + sum).keys) {
    int group = first;
    Tally next;
#pragma unroll 1
    for (; (next = at + tally_of(group)).keys <= key; ++group) at = next;
    const Range range{min(static_cast<int>(at.elements), p.extent), min(static_cast<int>(next.elements), p.extent)};
    memory.found = {group, static_cast<int>(key - at.keys), range};
  }
  __syncthreads();
  const FoundGroup found = memory.found;
  return {Uniform(found.number), Uniform(found.key), {Uniform(found.range.begin), Uniform(found.range.end)}};
}

struct Item {
  enum Work { kNothing, kZeros, kProduct } work;
  uint32_t entry;     // With its group's axis, unless it is zeros.
  Range range;        // Its columns, or the whole group's K.
  int chunk, chunks;  // Of K.
  uint32_t slot;      // Of chunk 0. The others' follow.
};

// By the whole block. `entry` is one of the batch axes beside the groups. Along K, the marks' items come first: they
// are the long ones.
SPLITK_DEVICE Item FindItem(const GroupParams& p, const Batch& batch, uint32_t entry, uint32_t index) {
  const int32_t *sizes = p.sizes, *offsets = p.offset;
  if (entry != 0) sizes += batch.Offset(p.sizes_stride, entry), offsets += batch.Offset(p.offset_stride, entry);
  const uint32_t offset = p.offset ? __ldg(offsets) : 0;

  // Groups are looked up by their tiles of columns, by their elements of K, or by their number.
  const bool marked = p.along_k && index < p.marks, numbered = p.along_k && !marked;
  const uint32_t mark = index + 1, own = index - p.marks;
  const FoundGroup group =
      FindGroup(p, sizes,
                marked     ? mark * p.length.value()
                : numbered ? offset + own
                           : index,
                [&](uint32_t size) -> uint32_t {
                  return marked ? size : numbered ? 1 : p.length.Divide(size + p.length.value() - 1);
                });
  // Both are under 2^31, so a difference that wraps is past every held group.
  const uint32_t held = numbered ? own : Uniform(group.number - offset);
  const bool exists = group.number >= 0 && group.number < p.count && held < p.held;

  Item item{Item::kProduct, held * p.entries + entry, group.range, 0, 1, entry * p.slots};
  if (p.along_k) {
    if (!exists) item.range = {0, 0};
    const uint32_t marks_before = p.length.Divide(item.range.begin);
    item.chunks = max(p.length.Divide(item.range.size() + p.length.value() - 1), 1u);
    // Of two groups that are split, the later has more marks before it by at least the earlier's chunks less one.
    item.slot += marks_before + min(held, marks_before);
    if (marked) item.chunk = mark - marks_before;
    if (marked && (!exists || item.chunk == 0 || item.chunk >= item.chunks)) item.work = Item::kNothing;
  } else {
    const int skipped = group.key * p.length.value(), left = group.range.size() - skipped;
    if (left <= 0) return {Item::kNothing};
    item.range.begin += skipped;
    item.range.end = item.range.begin + min(left, static_cast<int>(p.length.value()));
    item.slot += index;
    if (!exists) item.work = Item::kZeros, item.entry = entry;
  }
  return item;
}

SPLITK_DEVICE void WriteZeros(const Destination& to, uint32_t entry, Range rows, Range cols) {
  const Matrix& out = to.epilogue.out;
  const bool along_rows = out.row_stride == 1;
  const Range lines = along_rows ? cols : rows, along = along_rows ? rows : cols;
  const int64_t line_stride = along_rows ? out.col_stride : out.row_stride, stride = along_rows ? 1 : out.col_stride;
  const int64_t first = to.batch.Offset(kOut, entry);
#pragma unroll 1
  for (int line = lines.begin + threadIdx.x / 32; line < lines.end; line += blockDim.x / 32) {
#pragma unroll 1
    for (int i = along.begin + Lane(); i < along.end; i += 32) {
      const int64_t at = first + line * line_stride + i * stride;
      out.dtype == DType::kF64 ? StoreAs(out.data, out.dtype, at, 0.0) : StoreAs(out.data, out.dtype, at, 0.f);
    }
  }
}

// By the whole block, whose schedule counts each item as a batch entry. Moves it to its item, and returns whether it
// has a product to make. The answer is the same throughout a cluster.
template <class Params>
SPLITK_DEVICE bool TakeItem(const GroupParams& p, const Params& tiled, Block& block) {
  if (tiled.to.workspace) ptx::LaunchDependents();
  uint32_t entry = block.entry;
  const uint32_t index = p.items.Pop(entry);
  const Item item = FindItem(p, tiled.to.batch, entry, index);
  if (item.work == Item::kZeros && blockIdx.y == 0) {
    WriteZeros(tiled.to, entry, {block.row, min(block.row + tiled.schedule.tile_rows, tiled.to.m)}, item.range);
  }
  if (item.work != Item::kProduct) return false;

  block.ragged = true;
  block.entry = item.entry;
  Share& share = block.share;
  share.slot = item.slot + item.chunk;
  if (p.along_k) {
    const int units = CeilDiv(item.range.size(), kUnit), each = units / item.chunks, longer = units % item.chunks;
    const auto start = [&](int chunk) { return chunk * each + min(chunk, longer); };
    block.units = {start(item.chunk), start(item.chunk + 1)};
    share.k = item.range;
    share.cols = {0, tiled.to.n};
    share.runs =
        p.invariant ? InvariantRuns(item.range.size()) : p.run_units.Divide(max(block.units.size() - 1, 0)) + 1;
    share.alone = item.chunks == 1;
  } else {
    block.col = item.range.begin;
    share.k = {0, tiled.schedule.k};
    share.cols = item.range;
    share.runs = tiled.schedule.partition.RunsOf(block.units).count();
  }
  return true;
}

}  // namespace splitk
