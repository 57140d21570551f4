// From quads to the output or the workspace.
//
// This code runs once, after the last byte has arrived, so each instruction adds its whole latency to the call. That is
// why a writer works out its addresses and fetches the epilogue's operands when it is made, before the sums are there.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ffi/cuda/output/place.cuh"
#include "ffi/layout/tiles.h"

namespace splitk {

// Whether the fragment that starts at (row, col) has anything to store.
SPLITK_DEVICE bool Wanted(const Destination& to, int row, int col) {
  return row < to.m && col < to.n && (!to.mirror || row < col + kFragmentCols);
}

// Lane 0's quad of the fragment at (row, col). Other fragments of that row follow it.
template <class Acc>
SPLITK_DEVICE Quad<Acc>* InWorkspace(const Destination& to, uint32_t group, uint32_t entry, uint32_t row,
                                     uint32_t col) {
  const uint32_t fragment = (entry * to.fragment_rows.value() + row / kFragmentRows) * to.fragment_cols.value();
  return static_cast<Quad<Acc>*>(to.workspace) +
         (uint64_t{group} * to.group_fragments + fragment + col / kFragmentCols) * 32;
}

SPLITK_DEVICE int64_t EntryOffset(const Destination& to, Role role, uint32_t entry) {
  return entry == 0 ? 0 : to.batch.Offset(role, entry);
}

// Starts the epilogue's operands on their way from memory, for a writer that is made later.
SPLITK_DEVICE void PrefetchTerms(const Destination& to, const Epilogue& e, uint32_t entry, const Place<4>& place) {
  const auto prefetch = [&](const Matrix& matrix, Role role) {
    if (matrix.present) Address<4>(matrix, EntryOffset(to, role, entry), place).Prefetch(place.valid);
  };
  prefetch(e.alpha, kAlpha), prefetch(e.bias, kBias), prefetch(e.c, kC);
}

// A place's elements of one of the epilogue's operands, present or not. Nothing here waits for them.
template <class Real, int kCount>
SPLITK_DEVICE Unconverted<Real, kCount> StartLoading(const Destination& to, const Epilogue& e, const Matrix& matrix,
                                                     Role role, uint32_t entry, const Place<kCount>& place) {
  Unconverted<Real, kCount> elements(DefaultOf(e, role));
  if (matrix.present) Address<kCount>(matrix, EntryOffset(to, role, entry), place).Load(place.valid, elements);
  return elements;
}

template <class Real, int kCount>
SPLITK_DEVICE Terms<Real, kCount> TermsOf(const Destination& to, const Epilogue& e, uint32_t entry,
                                          const Place<kCount>& place) {
  if (e.plain) return {};
  return FetchTerms<Real, kCount>(e, [&](const Matrix& matrix, Role role, Real(&loaded)[kCount]) {
    StartLoading<Real>(to, e, matrix, role, entry, place).Convert(loaded);
  });
}

// The activation, or kPlain where there is no epilogue at all.
constexpr int kPlain = -1;
SPLITK_DEVICE int ActivationCode(const Epilogue& e) { return e.plain ? kPlain : static_cast<int>(e.activation); }

// Applies the epilogue to a place's sums and stores them.
template <class Acc, int kCount>
class PlaceWriter {
  using Real = RealOf<Acc>;

 public:
  // By a whole warp. `offset` moves the output alone, in elements.
  SPLITK_DEVICE PlaceWriter(const Destination& to, const Epilogue& e, uint32_t entry, int64_t offset,
                            const Place<kCount>& place)
      : out_(e.out, offset + EntryOffset(to, kOut, entry), place),
        terms_(TermsOf<Real>(to, e, entry, place)),
        activation_(Keep(ActivationCode(e))) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) valid_ |= place.valid[i] << i;
    valid_ = Keep(valid_);
    out_.KeepInRegisters();
  }

  // Of a whole quad: stores only what lies in the fragment's first `count` columns.
  SPLITK_DEVICE void KeepColumns(int count) {
    const int left = count - Lane() % 4 * 2;
    valid_ &= left > 1 ? 0b1111 : left > 0 ? 0b0101 : 0;
  }

  SPLITK_DEVICE void operator()(const Acc (&sums)[kCount]) const {
    Real values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = sums[i];
    if constexpr (std::is_integral_v<Acc>) {
      if (out_.Holds(DType::kI32)) return Store(sums);
    }
    Finish(values);
    Store(values);
  }

  // The two halves of that, for a gate to come between.
  SPLITK_DEVICE void Finish(Real (&values)[kCount]) const {
    if (activation_ != kPlain) ApplyEpilogue(terms_, static_cast<Activation>(activation_), values);
  }

  template <class T>
  SPLITK_DEVICE void Store(const T (&values)[kCount]) const {
    bool valid[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) valid[i] = valid_ >> i & 1;
    out_.template WithStore<T>([&](auto store) { store(valid, values); });
  }

 private:
  Address<kCount> out_;
  Terms<Real, kCount> terms_;
  int activation_, valid_ = 0;
};

}  // namespace splitk
