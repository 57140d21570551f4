#include "ffi/call/ragged.h"

#include "ffi/layout/reject.h"

namespace splitk {

Role HolderOf(const Call& call) {
  const GroupArrays& given = call.groups;
  if (!given.label) {
    if (given.sizes || given.offset)
      Reject(given.sizes ? "group_sizes" : "group_offset", " needs the attribute ragged");
    return kRoles;
  }
  if (!given.sizes) Reject("ragged needs group_sizes");
  if (*given.label < kLabelM || *given.label > kLabelK) Reject("ragged is ", *given.label, "; it must be 0 to 2");
  return *given.label == kLabelM ? kB : *given.label == kLabelN ? kA : kOut;
}

Ragged RaggedOf(const Call& call, const Axes& axes) {
  const Role holder = HolderOf(call);
  if (holder == kRoles) return {};
  const auto part_of = [&](const char* name, const Array& array, Labels own) {
    if (array.dtype != DType::kI32) Reject(name, " is ", NameOf(array.dtype), "; it must be int32");
    return axes.PartOf(name, array, kLabelM, kLabelGroup, own, axes.known() & kBatch, own);
  };
  Ragged ragged;
  ragged.cut = holder == kB ? Cut::kM : holder == kA ? Cut::kN : Cut::kK;
  ragged.sizes = part_of("group_sizes", *call.groups.sizes, kGroup);
  if (call.groups.offset) ragged.offset = part_of("group_offset", *call.groups.offset, 0);
  ragged.count = SizeAlong(*call.groups.sizes, kLabelGroup);
  ragged.held = axes.size(kLabelGroup);
  if (ragged.held == 0 && holder != kOut) Reject(NameOf(holder), " must hold at least one group");
  return ragged;
}

}  // namespace splitk
