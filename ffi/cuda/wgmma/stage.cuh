// What the warpgroup classes share. Each multiplies 64 rows by 8 * kFragments columns for one kind of operand, and has
//   kDepth     how much of K a stage holds,
//   kArrivals  how many of its threads release a stage, and
//   Run        which adds that many stages to the sums.
#pragma once

#include <cstdint>

#include "ffi/cuda/pipeline/block.cuh"
#include "ffi/cuda/ptx/copy.cuh"
#include "ffi/cuda/ptx/mma.cuh"
#include "ffi/cuda/ptx/wgmma.cuh"

namespace splitk {

// 64 rows of 16-bit elements, in either layout.
constexpr int kHalfBoxBytes = 64 * kUnit * 2;

SPLITK_DEVICE uint64_t DescriptorAt(int offset, int line_bytes) {
  return ptx::MatrixDescriptor(ptx::SharedAddress(shared_memory) + offset, line_bytes, kHalfBoxBytes);
}

// Where TMA puts a byte of a line, from the start of the operand's part of a stage. All sizes are powers of two, so
// the result for `line ^ l` and `byte ^ b` is this one ^ the result for `l` and `b`.
SPLITK_DEVICE int Swizzled(int line, int byte, int line_bytes, int box_bytes) {
  const int start = line * line_bytes;
  return byte / kSwizzledLine * box_bytes + (start ^ (byte % kSwizzledLine) ^ (start >> 3 & (line_bytes - 16)));
}

SPLITK_DEVICE int Swizzled(int line, int byte, const WgmmaSource& source) {
  return Swizzled(line, byte, source.line_bytes, source.box_bytes);
}

// By a warpgroup that has finished reading a stage.
SPLITK_DEVICE void ReleaseOnce(uint32_t empty) {
  if (threadIdx.x % 128 == 0) ptx::Arrive(empty);
}

// The two buffers behind the ring, for a B that has to be rewritten. One is filled while the other is multiplied.
class Buffers {
 public:
  // A team of `threads` has a pair of its own. By default all computing warps are one team.
  SPLITK_DEVICE Buffers(const Schedule& schedule, int bytes_each, int team = 0, int threads = blockDim.x - kLoadThreads)
      : offset_(kBarrierBytes + schedule.stages * schedule.stage_bytes + 2 * team * bytes_each),
        both_(2 * offset_ + bytes_each),
        team_(team),
        threads_(threads) {}

  SPLITK_DEVICE int offset() const { return offset_; }
  SPLITK_DEVICE uint64_t descriptor() const { return DescriptorAt(offset_, kSwizzledLine); }
  SPLITK_DEVICE void Turn() { offset_ = both_ - offset_; }

  // By every warp of the team, when it has filled its share of this buffer and its wgmma has finished with the other.
  SPLITK_DEVICE void Meet() const { ptx::SyncTeam(team_, threads_); }

 private:
  int offset_;
  const int both_, team_, threads_;
};

}  // namespace splitk
