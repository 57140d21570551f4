// The way out of a wgmma block that has the whole of K: straight from its registers to the output.
#pragma once

#include <cstdint>

#include "ffi/cuda/output/store.cuh"

namespace splitk {

// Stores a row of fragments straight from a warp's registers, when there is no mirror. A short row is made ready
// before the main loop, which must not wait for its loads: they queue behind a whole ring of stages. So it takes no
// `c`. A long row has no registers to spare, and takes no epilogue at all.
template <int kFragments, bool kShort>
class RowWriter {
 public:
  SPLITK_DEVICE RowWriter() {}

  // By a whole warp.
  SPLITK_DEVICE RowWriter(const Destination& to, const Epilogue& e, uint32_t entry, int64_t offset, int row,
                          Range cols) {
    const int col = cols.begin;
    const Place<4> first(to, row, col, Lane());
    out_ = Address<4>(e.out, offset + EntryOffset(to, kOut, entry), first);
    for (int i = 0; i < 2; ++i) cols_left_[i] = first.valid[2 * i] ? cols.end - first.col : 0;
    if constexpr (kShort) {
      out_.KeepInRegisters();
      for (int& left : cols_left_) left = Keep(left);
      activation_ = Keep(ActivationCode(e));
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        const Place<4> place(to, row, col + f * kFragmentCols, Lane());
        alpha_[f] = StartLoading<float>(to, e, e.alpha, kAlpha, entry, place);
        bias_[f] = StartLoading<float>(to, e, e.bias, kBias, entry, place);
      }
    }
  }

  SPLITK_DEVICE void operator()(float (&sums)[kFragments][4]) {
    // Every other path starts from zero too, and so never gives -0.
#pragma unroll
    for (int i = 0; i < kFragments * 4; ++i) sums[i / 4][i % 4] += 0.f;
    if constexpr (kShort) {
      if (activation_ != kPlain) {
        Terms<float, 4 * kFragments> terms;
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          alpha_[f].Convert(terms.alpha + 4 * f);
          bias_[f].Convert(terms.addend + 4 * f);
        }
        ApplyEpilogue(terms, static_cast<Activation>(activation_), reinterpret_cast<float (&)[4 * kFragments]>(sums));
      }
    }
    out_.WithStore<float>([&](auto store) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        bool valid[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) valid[i] = f * kFragmentCols + i % 2 < cols_left_[i / 2];
        store(valid, sums[f]);
        out_.MoveRight(kFragmentCols);
      }
    });
  }

 private:
  Address<4> out_;
  int cols_left_[2];  // In each of the lane's rows.
  int activation_;
  Unconverted<float, 4> alpha_[kShort ? kFragments : 1], bias_[kShort ? kFragments : 1];
};

}  // namespace splitk
