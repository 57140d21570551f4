#include "ffi/cuda/host/parameters.h"

#include <algorithm>
#include <bit>
#include <type_traits>

#include "ffi/cuda/host/tensor_map.h"
#include "ffi/layout/items.h"
#include "ffi/layout/reject.h"

namespace splitk {
namespace {

StagedSource SourceOf(const Problem& p, Role role, const StagedOperand& layout, int tile) {
  StagedSource source{};
  source.layout = layout;
  source.data = static_cast<const char*>((role == kA ? p.a : p.b).data);
  source.end = source.data + p.elements(role) * layout.element_bytes;
  source.row_bytes = layout.mn_major ? layout.element_bytes : layout.line_stride;
  source.k_bytes = layout.mn_major ? layout.line_stride : layout.element_bytes;
  source.rows = static_cast<int>(role == kA ? p.m : p.n);
  source.tile = tile;
  source.segment = Divisor(layout.segmented ? layout.line_bytes / layout.element_bytes : INT32_MAX);
  return source;
}

void SetWarps(const Plan& plan, const Geometry& g, TiledParams& params) {
  const auto along = [&](int tile, int warp) {
    return Divisor(plan.kernel == Kernel::kFma ? FmaThreads(tile) : CeilDiv(tile, warp));
  };
  params.stage_k = plan.stage_k;
  params.common_index = g.common_index;
  params.warps_m = along(plan.tile_rows, plan.warp_rows);
  params.warps_n = along(plan.tile_cols, plan.warp_cols);
}

Boxes BoxesOf(const StagedOperand& layout, const Plan& plan) {
  const int bits = BitsOf(layout.format.dtype), unit = layout.element_bytes << layout.log2_packing;
  Boxes boxes{};
  boxes.offset = layout.offset, boxes.step = layout.box_step(), boxes.bytes = layout.box_bytes();
  boxes.log2_unit = std::countr_zero<unsigned>(8 * unit / bits);
  boxes.mn_major = layout.mn_major;
  boxes.evict_first = layout.evict_first;
  if (layout.swizzled) {
    boxes.most = layout.line_bytes / kSwizzledLine;
    boxes.next_x = kSwizzledLine / unit;
    boxes.log2_depth = layout.mn_major ? 0 : std::countr_zero<unsigned>(8 * kSwizzledLine / bits);
  } else {
    boxes.most = plan.stage_k / layout.box_lines;
    boxes.next_y = layout.box_lines;
    boxes.log2_depth = std::countr_zero<unsigned>(layout.box_lines);
  }
  return boxes;
}

TableSource TableSourceOf(const Problem& p, const LoadPart& part, const StagedTable& layout) {
  const Scaling& scaling = p.scaling[kA];
  const char* const data = static_cast<const char*>(part.matrix.data);
  const int head = reinterpret_cast<uintptr_t>(data) % 16, bits = BitsOf(layout.dtype);
  TableSource table{layout, 8 * head, {}, {}};
  if (!part.matrix.present) return table;
  int64_t last = (p.m - 1) / scaling.block_rows * layout.row_stride + (p.k - 1) / scaling.block_k * layout.k_stride;
  for (int axis = 0; axis < p.batch.rank; ++axis) {
    table.batch_stride[axis] = part.batch_stride[axis] * bits;
    last += table.batch_stride[axis] * (p.batch.size[axis].value() - 1);
  }
  table.memory[0] = {data - head, data + CeilDiv(last + bits, 8)};
  return table;
}

// A batch has no head, since a block would first have to find its entry.
Head HeadOf(const Problem& p, std::span<const Problem> parts, const Plan& plan, const Geometry& g) {
  constexpr int64_t kOfBlock = 32 << 10, kOfGrid = 4 << 20;  // Bytes. Memory delivers that in about a microsecond.
  Head head{};
  if (p.entries > 1) return head;
  const int size = SizeOf(p.a.dtype);
  const int64_t bytes = std::min(kOfBlock, kOfGrid / (g.blocks * plan.slices));
  const int64_t rows = std::min<int64_t>(p.m, plan.tile_rows), depth = p.k / plan.slices;
  const int64_t line_bytes = g.a.mn_major ? rows * size : std::min(bytes / rows, depth * size);
  head.log2_pieces_in_line = std::bit_width<uint64_t>(line_bytes / Head::kPieceBytes / 2);
  head.pieces = std::min(bytes / Head::kPieceBytes, (g.a.mn_major ? depth : rows) << head.log2_pieces_in_line);
  for (size_t i = 0; i < std::max<size_t>(parts.size(), 1); ++i) {
    const Problem own = parts.empty() ? p : Swapped(parts[i]);
    const char* const data = static_cast<const char*>(own.a.data);
    head.memory[i] = {data, data + own.elements(kA) * size, InMemory(own, kA).line_stride};
  }
  return head;
}

// Points a kernel at each matrix of a stack. `parts` are not swapped, and the codes of a scaled one are K-major.
template <class Params>
void PointAtStack(Params& params, const Problem& p, std::span<const Problem> parts, const Geometry& g) {
  constexpr bool kScaled = std::is_same_v<Params, ScaledParams>;
  StackParams& stack = params.stack;
  stack.rows[0] = static_cast<int>(p.m), stack.epilogues[0] = p.epilogue;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Problem own = Swapped(parts[i]), mapped = kScaled ? CodesAsBytes(own) : own;
    StagedOperand layout = g.a;
    layout.line_stride = InMemory(mapped, kA).line_stride;
    MapOperand(mapped, kA, layout, true, i == 0 ? params.maps[kA] : stack.later_maps[i - 1]);
    stack.rows[i] = static_cast<int>(own.m), stack.epilogues[i] = own.epilogue;
    if constexpr (kScaled) {
      const Scaling& scaling = own.scaling[kA];
      for (int t = 0; t < scaling.present() + params.has_zeros; ++t) {
        params.tables[t].memory[i] = TableSourceOf(own, t == 0 ? scaling.scales : scaling.zeros, g.tables[t]).memory[0];
      }
    }
  }
}

}  // namespace

Destination DestinationOf(const Problem& p) {
  Destination to{};
  to.m = static_cast<int>(p.m);
  to.n = static_cast<int>(p.n);
  to.fragment_rows = Divisor(CeilDiv(to.m, kFragmentRows));
  to.fragment_cols = Divisor(CeilDiv(to.n, kFragmentCols));
  to.group_fragments = static_cast<uint32_t>(p.entries * to.fragment_rows.value() * to.fragment_cols.value());
  to.slice_stride = p.kind == Kind::kPartials ? p.slice_stride : 0;
  to.epilogue = p.epilogue;
  to.batch = p.batch;
  return to;
}

GroupParams GroupParamsOf(const Problem& p, const Plan& plan, int threads) {
  const Ragged& ragged = p.ragged;
  const Items items = ItemsOf(p, plan);
  GroupParams groups{};
  groups.sizes = static_cast<const int32_t*>(ragged.sizes.matrix.data);
  groups.offset = static_cast<const int32_t*>(ragged.offset.matrix.data);
  groups.size_stride = ragged.sizes.matrix.col_stride;
  groups.count = static_cast<int>(ragged.count);
  groups.extent = static_cast<int>(CutExtent(p));
  groups.per_thread = CeilDiv(groups.count + 1, threads);
  groups.along_k = ragged.cut == Cut::kK;
  groups.invariant = p.options.batch_invariant && p.options.slices == 0;
  groups.held = static_cast<uint32_t>(ragged.held);
  groups.entries = static_cast<uint32_t>(p.entries / ragged.held);
  groups.marks = static_cast<uint32_t>(items.marks);
  groups.slots = static_cast<uint32_t>(items.slots);
  groups.items = Divisor(static_cast<uint32_t>(items.count));
  groups.length = Divisor(items.length);
  groups.run_units =
      Divisor(p.options.batch_invariant ? kMaxRunUnits : CeilDiv(CeilDiv(items.length, kUnit), plan.runs));
  std::ranges::copy(ragged.sizes.batch_stride, groups.sizes_stride);
  std::ranges::copy(ragged.offset.batch_stride, groups.offset_stride);
  return groups;
}

WgmmaParams WgmmaParamsOf(const Problem& p, std::span<const Problem> parts, const Plan& plan, const Geometry& g) {
  WgmmaParams params{};
  for (Role role : {kA, kB}) {
    const StagedOperand& layout = role == kA ? g.a : g.b;
    params.steps[role] = MapOperand(p, role, layout, true, params.maps[role]);
    WgmmaSource& source = params.sources[role];
    source.bytes = layout.bytes;
    source.box_bytes = layout.box_bytes();
    source.boxes = layout.bytes / layout.box_bytes() / (role == kB && plan.multicast ? 2 : 1);
    source.line_bytes = layout.line_bytes;
    source.line_elements = layout.line_bytes / layout.element_bytes;
    source.element_bytes = layout.element_bytes;
    source.mn_major = layout.mn_major;
    source.evict_first = layout.evict_first;
  }
  params.a_dtype = p.a.dtype;
  params.head = HeadOf(p, parts, plan, g);
  PointAtStack(params, p, parts, g);
  return params;
}

StagedParams StagedParamsOf(const Problem& p, const Plan& plan, const Geometry& g) {
  StagedParams params{};
  SetWarps(plan, g, params);
  for (Role role : {kA, kB}) {
    const StagedOperand& layout = role == kA ? g.a : g.b;
    params.steps[role] = MapOperand(p, role, layout, false, params.maps[role]);
    params.sources[role] = SourceOf(p, role, layout, role == kA ? plan.tile_rows : plan.tile_cols);
  }
  return params;
}

FusedParams FusedParamsOf(const Problem& p, const Plan& plan, const Geometry& g) {
  FusedParams params{};
  SetWarps(plan, g, params);
  for (Role role : {kA, kB}) {
    FusedOperand& operand = params.operands[role];
    operand.stored = (role == kA ? p.a : p.b).dtype;
    operand.type = p.type(role);
    operand.shift = p.loads[role].shift;
  }
  for (const Part& part : g.parts) {
    const Problem own = AsOperand(p, part.role, part.slot);
    FusedOperand& operand = params.operands[part.role];
    FusedPart& to = part.slot == kWeightsSlot ? operand.weights : operand.parts[part.slot];
    to.first_row = part.first_row;
    to.source = SourceOf(own, kA, part.layout, part.tile);
    std::ranges::copy(own.batch.stride[kA], to.batch_stride);
    if (part.slot == kWeightsSlot) {
      operand.weighted = true;
    } else {
      operand.steps[part.slot] = MapOperand(own, kA, part.layout, false, operand.maps[part.slot]);
      ++operand.blocks;
    }
  }
  return params;
}

ScaledParams ScaledParamsOf(const Problem& p, const Problem& bytes, std::span<const Problem> parts, const Plan& plan,
                            const Geometry& g) {
  if (!g.a.aligned) Reject("the address of the codes, ", p.a.data, ", is not a multiple of 16");
  ScaledParams params{};
  SetWarps(plan, g, params);
  const bool streams = StreamsCodes(plan.kernel);
  if (streams) params.boxes[kA] = BoxesOf(g.a, plan), params.boxes[kB] = BoxesOf(g.b, plan);
  const int a_tile = g.a.mn_major ? plan.tile_rows * BitsOf(p.a.dtype) / 8 : plan.tile_rows;
  params.steps[kA] = MapOperand(bytes, kA, g.a, streams, params.maps[kA]);
  params.steps[kB] = MapOperand(p, kB, g.b, streams, params.maps[kB]);
  params.sources[kA] = SourceOf(bytes, kA, g.a, a_tile);
  params.sources[kB] = SourceOf(p, kB, g.b, plan.tile_cols);

  const Scaling& scaling = p.scaling[kA];
  params.block_rows = Divisor(scaling.block_rows);
  params.block_k = Divisor(scaling.block_k);
  params.log2_block_k = std::bit_width<uint64_t>(scaling.block_k - 1);
  params.varies_along_k = scaling.present() && VariesAlongK(p);
  params.has_zeros = scaling.zeros.matrix.present;
  params.tables[0] = TableSourceOf(p, scaling.scales, g.tables[0]);
  params.tables[1] = params.has_zeros ? TableSourceOf(p, scaling.zeros, g.tables[1]) : params.tables[0];
  for (TableSource& table : params.tables)
    table.layout.offset += streams ? kBarrierBytes + plan.stages * g.stage_bytes : 0;
  PointAtStack(params, p, parts, g);
  return params;
}

}  // namespace splitk
