// What every split-K block has: its place in the problem, a ring of stages, and a sum of runs.
#pragma once

#include <cstdint>

#include "ffi/cuda/params.h"
#include "ffi/cuda/ptx/sync.cuh"
#include "ffi/layout/epilogue.h"

namespace splitk {

extern __shared__ __align__(1024) char shared_memory[];

template <class T>
SPLITK_DEVICE T Read(int offset) {
  return *reinterpret_cast<const T*>(shared_memory + offset);
}

template <class T>
SPLITK_DEVICE void Write(int offset, const T& value) {
  *reinterpret_cast<T*>(shared_memory + offset) = value;
}

SPLITK_DEVICE int Lane() { return threadIdx.x % 32; }

// Tells the compiler that the whole warp shares the value.
SPLITK_DEVICE int Uniform(int value) { return __shfl_sync(~0u, value, 0); }

// By a whole warp. Makes the compiler work the value out here and keep it in a register. Left alone it would do so
// where the value is used: inside the main loop or after a wait, where the latency is exposed.
SPLITK_DEVICE int Keep(int value) { return __shfl_sync(~0u, value, Lane()); }

// For a pointer to global memory.
template <class T>
SPLITK_DEVICE T* Keep(T* pointer) {
  return static_cast<T*>(__cvta_global_to_generic(__shfl_sync(~0u, __cvta_generic_to_global(pointer), Lane())));
}

// 0, which the compiler cannot know.
SPLITK_DEVICE uint32_t HiddenZero() { return gridDim.z - 1; }

SPLITK_DEVICE int Warp() { return Uniform(threadIdx.x / 32); }

// What a block of a ragged call has in place of the problem's own bounds. groups.cuh finds it. In any other block it is
// zero, but for the slot.
struct Share {
  Range k;     // Its units count from the start of this.
  Range cols;  // Those of its slot.
  int runs;
  uint32_t slot;  // Its entry of the workspace.
  bool alone;     // It has its group's whole sum, which needs no workspace.
};

struct Block {
  uint32_t entry;
  int row, col;
  Range units;
  bool diagonal;
  bool ragged = false;  // The compiler always knows this.
  Share share = {};
  const StackParams* stack = nullptr;  // The compiler always knows whether there is one.
  int matrix = 0;                      // Of the stack. `row` is one of its own.
  bool gated = false;

  SPLITK_DEVICE explicit Block(const Schedule& schedule) {
    const TileIndex tile = schedule.order(blockIdx.x >> schedule.multicast);
    entry = share.slot = tile.entry;
    row = ((tile.row << schedule.multicast) + (blockIdx.x & schedule.multicast)) * schedule.tile_rows;
    col = tile.col * schedule.tile_cols;
    units = schedule.partition.Slice(blockIdx.y);
    diagonal = schedule.share_diagonal && row == col;
  }

  SPLITK_DEVICE void FindMatrix(const Schedule& schedule, const StackParams& among) {
    stack = &among;
    int start = 0;
#pragma unroll
    for (int i = 0; i < kMaxStack - 1; ++i) {
      if (row >= schedule.starts[i]) matrix = i + 1, start = schedule.starts[i];
    }
    row -= start;
    gated = schedule.gated;
    if (gated) matrix = blockIdx.x % 2, row = blockIdx.x / 2 * schedule.tile_rows;
  }

  SPLITK_DEVICE int rows(const Destination& to) const { return stack ? stack->rows[matrix] : to.m; }
  SPLITK_DEVICE const Epilogue& epilogue(const Destination& to) const {
    return stack ? stack->epilogues[matrix] : to.epilogue;
  }
  SPLITK_DEVICE const CUtensorMap* map_of_a(const CUtensorMap& first) const {
    return matrix == 0 ? &first : &stack->later_maps[matrix - 1];
  }

  // A fragment's first row or, if that is past the end of its matrix, one at which no place is valid.
  SPLITK_DEVICE int RowOrEnd(const Destination& to, int first) const {
    return stack && first >= rows(to) ? to.m : first;
  }

  SPLITK_DEVICE int k_end(const Schedule& schedule) const { return ragged ? share.k.end : schedule.k; }
};

// One side's position in the ring. A stage's `full` barrier completes when its data has landed, and its `empty` barrier
// when every reader has released it. The loading side waits for `empty` from the second lap on.
class Ring {
 public:
  // By one whole warp.
  SPLITK_DEVICE explicit Ring(const Schedule& schedule, int stage = 0)
      : base_(Uniform(ptx::SharedAddress(shared_memory))),
        stages_(schedule.stages),
        bytes_(schedule.stage_bytes),
        stage_(stage) {}

  SPLITK_DEVICE uint32_t full(int stage) const { return base_ + 8 * stage; }
  SPLITK_DEVICE uint32_t empty(int stage) const { return full(kMaxStages + stage); }
  SPLITK_DEVICE uint32_t full() const { return full(stage_); }
  SPLITK_DEVICE uint32_t empty() const { return empty(stage_); }
  SPLITK_DEVICE uint32_t spare() const { return full(2 * kMaxStages + 1); }  // The reducer has the one before it.

  // Where the stage starts, from the start of shared memory and as an address.
  SPLITK_DEVICE int offset() const { return kBarrierBytes + stage_ * bytes_; }
  SPLITK_DEVICE uint32_t address() const { return base_ + offset(); }

  SPLITK_DEVICE void WaitUntilFull() const { ptx::Wait(full(), lap_ & 1); }

  SPLITK_DEVICE void WaitUntilEmpty() const {
    if (lap_ > 0) ptx::Wait(empty(), ~lap_ & 1);
  }

  SPLITK_DEVICE void Release() const { ptx::Arrive(empty()); }

  // By at most one lap.
  SPLITK_DEVICE void Advance(int stages = 1) {
    stage_ += stages;
    if (stage_ >= stages_) stage_ -= stages_, ++lap_;
  }

 private:
  uint32_t base_;
  int stages_, bytes_, stage_, lap_ = 0;
};

template <class Acc>
struct alignas(16) Quad {
  Acc v[4];

  SPLITK_DEVICE static Quad Of(const Acc (&x)[4]) { return {{x[0], x[1], x[2], x[3]}}; }

  friend SPLITK_DEVICE Quad Add(const Quad x, const Quad y) {
    return {{Add(x.v[0], y.v[0]), Add(x.v[1], y.v[1]), Add(x.v[2], y.v[2]), Add(x.v[3], y.v[3])}};
  }
};

// Adds `count` terms from left to right, with kAtOnce loads in flight. `load` reads one, and they lie `stride` apart.
template <int kAtOnce, class T, class Stride, class Load>
SPLITK_DEVICE auto AddInOrder(const T* first, Stride stride, int count, Load load) {
  using Term = decltype(load(first));
  Term sum = {};
#pragma unroll 1
  do {
    Term terms[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (i < count) terms[i] = load(first + i * stride);
    }
#pragma unroll
    for (const Term& term : terms) sum = Add(sum, term);
    first += kAtOnce * stride;
  } while ((count -= kAtOnce) > 0);
  return sum;
}

template <int kAtOnce, class Term, class Stride>
SPLITK_DEVICE Term AddInOrder(const Term* first, Stride stride, int count) {
  return AddInOrder<kAtOnce>(first, stride, count, [](const Term* term) { return *term; });
}

// Adds a slice's runs, left to right.
template <class Acc, int kFragments, bool kInRegisters>
class RunTotal {
 public:
  // Leaves zeros in `sums` for the next run, or the slice's total after the last.
  SPLITK_DEVICE void Close(Acc (&sums)[kFragments][4], int run, int runs) {
    // An unknown index keeps the array out of the main loop's registers.
    Quad<Acc>* const total = total_ + (kInRegisters ? 0 : HiddenZero());
    if (run > 0) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        const Quad<Acc> earlier = total[f];
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[f][i] = Add(earlier.v[i], sums[f][i]);
      }
    }
    if (run + 1 < runs) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        total[f] = Quad<Acc>::Of(sums[f]);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[f][i] = 0;
      }
    }
  }

 private:
  Quad<Acc> total_[kFragments + !kInRegisters];
};

}  // namespace splitk
