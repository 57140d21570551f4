// What the readers share. They turn a stage into the registers that mma.sync takes, in any layout and at any alignment.
//
// The unit is a strip: 8 rows by 16 of K, of which lane 4g + t holds k = 2t, 2t + 1, 2t + 8 and 2t + 9 of row g. A
// fragment of A is two strips and one of B is one, and a load takes kDepth of them along K. Every reading but the
// permuted one puts the same k in the same place, so none changes a bit.
//
// A load takes the operand's format as an argument: a Format, on which it branches, or a Fixed one, on which the
// compiler does.
#pragma once

#include <cstdint>

#include "ffi/cuda/pipeline/staging.cuh"
#include "ffi/cuda/ptx/mma.cuh"

namespace splitk {

template <DType kDType, Reading kReading>
struct Fixed {
  static constexpr DType dtype = kDType;
  static constexpr Reading reading = kReading;
};

// A lane's place in one operand.
class Cursor {
 protected:
  SPLITK_DEVICE Cursor(const StagedParams& p, Role role, const Block& block) : layout_(p.sources[role].layout) {
    const Role part = block.diagonal ? kA : role;
    origin_ = block.diagonal ? p.sources[kA].layout.offset : layout_.offset;
    pitch_ = Keep(block.diagonal ? p.sources[kA].layout.pitch : layout_.pitch);
    if (!layout_.aligned) {
      const int row = role == kA ? block.row : block.col;
      origin_ += layout_.Shift(RowAddress(p.sources[role], p.to.batch, p.to.batch.stride[part], block.entry, row) +
                               block.share.k.begin * p.sources[role].k_bytes);
    }
  }

  SPLITK_DEVICE Reading reading() const { return layout_.format.reading; }

  SPLITK_DEVICE void Place(int row, int k) {
    const int size = layout_.element_bytes;
    k_bytes_ = Keep(layout_.mn_major ? pitch_ : size);
    offset_ = Keep(origin_ + row * (layout_.mn_major ? size : pitch_) + k * k_bytes_);
  }

  // For readings by elements and by pairs.
  SPLITK_DEVICE void PlaceAtElement(int row) {
    Place(row + (Lane() / 4 << (reading() == Reading::kRowPairs)), Lane() % 4 * 2);
  }

  SPLITK_DEVICE int At(int stage, int k) const { return stage + offset_ + k * k_bytes_; }

  // Elements (s, k) and (s + 1, k) of interleaved strips, as one value of type Pair. A last odd strip is not
  // interleaved.
  template <class T, class Pair, int kStrips>
  SPLITK_DEVICE Pair ReadRowPair(int at, int s, int k) const {
    const int first = at + k * pitch_ + s * 8 * static_cast<int>(sizeof(T));
    if (s + 1 < kStrips) return Read<Pair>(first);
    return Pair{Read<T>(first - Lane() / 4 * static_cast<int>(sizeof(T)))};
  }

  // Calls `load` with a function from (strip, k) to an element. One of its strides is a constant, so most of the
  // addressing becomes immediate offsets.
  template <class T, class Load>
  SPLITK_DEVICE void WithElements(Reading reading, int at, Load load) const {
    constexpr int kSize = sizeof(T);
    if (reading == Reading::kMnMajorElements) {
      load([&](int strip, int k) { return Read<T>(at + k * pitch_ + strip * 8 * kSize); });
    } else {
      load([&](int strip, int k) { return Read<T>(at + strip * 8 * pitch_ + k * kSize); });
    }
  }

  const StagedOperand& layout_;
  int origin_, offset_, pitch_, k_bytes_;
};

// After products with row pairs of B, a lane has columns 4t to 4t + 3 of each 16. This deals them out as usual.
// Interleaved rows need no such step: they stay in their fragment, and the stores follow them.
template <int kRows, int kCols, class Acc>
SPLITK_DEVICE void OrderColumns(Acc (&sums)[kRows * kCols][4]) {
  const int from = (Lane() & ~3) + Lane() % 4 / 2;
#pragma unroll
  for (int n = 0; n < kRows * (kCols / 2) * 2; ++n) {
    const int f = n / 2 / (kCols / 2) * kCols + n / 2 % (kCols / 2) * 2, e = n % 2 * 2;
    const Acc mine[] = {sums[f][e], sums[f + 1][e], sums[f][e + 1], sums[f + 1][e + 1]};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Acc low = __shfl_sync(~0u, mine[i % 2], from + i / 2 * 2);
      const Acc high = __shfl_sync(~0u, mine[2 + i % 2], from + i / 2 * 2);
      sums[f + i / 2][e + i % 2] = Lane() % 2 ? high : low;
    }
  }
}

}  // namespace splitk
