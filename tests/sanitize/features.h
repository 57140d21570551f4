// Gives a drawn call what version 2 adds: groups and scales. Neither needs the call to have data.
#pragma once

#include "ffi/layout/partition.h"
#include "tests/sanitize/cases.h"

namespace splitk::test {

// An array with some of the axes of `like` that are in `labels`, in any order.
inline Array DrawLike(const Array& like, Labels labels, DType dtype, Random& random) {
  Array array{nullptr, dtype, {}, {}};
  for (int64_t label : random.Some(like.axes)) {
    if (labels >> label & 1) InsertAxis(array, random.Between(0, array.axes.size()), label, SizeAlong(like, label));
  }
  return array;
}

inline void AddGroups(Call& call, Random& random) {
  const Label cut = call.symmetric ? kLabelK : random.Pick({kLabelM, kLabelN, kLabelK});
  const int64_t held = random.Between(cut == kLabelK ? 0 : 1, 4);
  GroupArrays& groups = call.groups;
  groups.label = cut;
  groups.sizes = DrawLike(*call.arrays[kOut], kBatch, DType::kI32, random);
  const int64_t count = random.OneIn(2) ? held : random.Between(0, 8);
  InsertAxis(*groups.sizes, random.Between(0, groups.sizes->axes.size()), kLabelGroup, count);
  if (random.OneIn(2)) groups.offset = DrawLike(*call.arrays[kOut], kBatch, DType::kI32, random);

  Array& holder = *call.arrays[cut == kLabelM ? kB : cut == kLabelN ? kA : kOut];
  InsertAxis(holder, random.Between(0, holder.axes.size() - (cut != kLabelK)), kLabelGroup, held);
  for (Role role : {kAlpha, kBeta, kC, kBias}) {
    std::optional<Array>& array = call.arrays[role];
    if (array && random.OneIn(2)) InsertAxis(*array, random.Between(0, array->axes.size()), kLabelGroup, held);
  }
}

// Turns the operand into codes that are multiplied as the type it had, if the rules allow that.
inline void AddScales(Call& call, Role role, Random& random) {
  Array& codes = *call.arrays[role];
  const bool cut = call.groups.label && *call.groups.label != RowsOf(role == kA ? kB : kA);
  if (call.symmetric || cut || BitsOf(codes.dtype) <= 8) return;
  LoadArrays& load = call.loads[role];
  load.type = codes.dtype;
  codes.dtype = random.Pick({DType::kI4, DType::kU4, DType::kE2M1, DType::kI8, DType::kU8, DType::kE4M3, DType::kE5M2});
  const auto side = [&] { return random.Pick<int64_t>({1, 1, 3, 16, 32, 128, 333, kMaxExtent}); };
  load.block = {side(), side()};
  load.scales = DrawLike(codes, ~Labels{0}, random.Pick({*load.type, DType::kF32, DType::kE4M3, DType::kE8M0}), random);
  if (random.OneIn(2)) load.zeros = DrawLike(codes, ~Labels{0}, random.Pick({codes.dtype, *load.type}), random);

  // The GPU takes codes only in lines of whole 16-byte chunks, and streams them only in whole units of K.
  const bool may_grow = std::max(call.arrays[kA]->axes.back(), call.arrays[kB]->axes.back()) < kFirstBatchLabel;
  const bool for_gpu = may_grow && BitsOf(*load.type) == 16 && !random.OneIn(3);
  for (Label label : {RowsOf(role), kLabelK}) {
    const int multiple = !for_gpu ? 1 : label == kLabelK ? kUnit : label == codes.axes.back() ? 32 : 1;
    Resize(call, label, RoundUp(SizeAlong(codes, label), multiple));
  }
}

inline Call DrawGemm(Random& random) {
  for (;;) {
    if (Call call = DrawCall(random); call.kind == Kind::kGemm) return call;
  }
}

// With groups, scales or both.
inline Call DrawScaledOrRagged(Random& random) {
  for (;;) {
    Call call = DrawGemm(random);
    if (random.OneIn(2)) AddGroups(call, random);
    if (!random.OneIn(3)) AddScales(call, random.Pick({kA, kB}), random);
    if (call.groups.label || call.loads[kA].scales || call.loads[kB].scales) return call;
  }
}

// A call that can be one product of a stack.
inline Call DrawStackable(Random& random) {
  for (;;) {
    Call call = DrawGemm(random);
    if (call.symmetric || call.arrays[kOut]->axes.size() > 2) continue;
    if (random.OneIn(2)) AddScales(call, kB, random);
    return call;
  }
}

}  // namespace splitk::test
