// A computing warp's way through the ring, where the warps along K take steps in turn. A stage holds a whole number of
// turns, and a run may end anywhere in one.
#pragma once

#include "ffi/cuda/pipeline/block.cuh"

namespace splitk {

class Turns {
 public:
  // By one whole warp.
  SPLITK_DEVICE Turns(const TiledParams& p, Range slice, int k_warp, int step_k)
      : p_(p), stride_(Keep(p.reducer.k_warps * step_k)), k_(slice.begin + k_warp * step_k), begin_(slice.begin) {}

  // Of the warp's next step.
  SPLITK_DEVICE int k() const { return k_; }
  SPLITK_DEVICE int stride() const { return stride_; }
  SPLITK_DEVICE int stage_begin() const { return begin_; }

  // Takes the steps that start before `until`, as `step(stage's offset, k in the stage)`, or only passes their stages
  // if they are not `wanted`.
  template <class Step>
  SPLITK_DEVICE void Take(Ring& ring, int until, bool wanted, Step step) {
#pragma unroll 1
    while (k_ < until) {
      const int stage = ring.offset(), stage_end = begin_ + p_.stage_k, end = min(stage_end, until);
      ring.WaitUntilFull();
      if (wanted) {
#pragma unroll 1
        do step(stage, k_ - begin_);
        while ((k_ += stride_) < end);
      } else {
        k_ = end;
      }
      if (k_ >= stage_end) {
        ring.Release();
        ring.Advance();
        begin_ = stage_end;
      }
    }
  }

 private:
  const TiledParams& p_;
  const int stride_;
  int k_, begin_;
};

}  // namespace splitk
