// A small kernel that is correct until a fault is planted in it, to show that the emulator finds each kind.
#include "ffi/cuda/pipeline/block.cuh"
#include "ffi/cuda/ptx/copy.cuh"

namespace splitk {
namespace {

// tests/kernels/test_emulator.py has the same list.
enum class Fault {
  kNone,
  kLoadPastEnd,
  kStorePastEnd,
  kMisalignedLoad,
  kMisalignedCopy,
  kPastSharedMemory,
  kReadBeforeBarrier,
  kUninitialised,
  kMissingArrival,
  kMissingWaitForPrimary
};

struct FaultParams {
  Fault fault;
  const float* from;
  float* to;
};

constexpr int kData = 16, kSharedBytes = kData + 2 * 32 * sizeof(float4);

// The first warp copies 128 floats into shared memory, and the second adds them to the originals.
__global__ void Double(const __grid_constant__ FaultParams p) {
  const auto planted = [&](Fault fault) { return p.fault == fault; };
  const uint32_t barrier = ptx::SharedAddress(shared_memory);
  if (threadIdx.x == 0) ptx::InitBarrier(barrier, 32 + planted(Fault::kMissingArrival));
  __syncthreads();
  const int mine = 4 * Lane(), slot = kData + mine * sizeof(float);
  if (Warp() == 0) {
    ptx::CopyChunkIf(true, barrier + slot, p.from + mine + (Lane() == 0 && planted(Fault::kMisalignedCopy)), 0);
    return ptx::ArriveAfterCopies(barrier);
  }
  if (!planted(Fault::kReadBeforeBarrier)) ptx::Wait(barrier, 0);
  const float4 x = Read<float4>(slot + 512 * planted(Fault::kUninitialised) + 528 * planted(Fault::kPastSharedMemory));
  const int shift = 4 * planted(Fault::kLoadPastEnd) + (Lane() == 0 && planted(Fault::kMisalignedLoad));
  const float4 y = *reinterpret_cast<const float4*>(p.from + mine + shift);
  *reinterpret_cast<float4*>(p.to + mine + 4 * planted(Fault::kStorePastEnd)) = {x.x + y.x, x.y + y.y, x.z + y.z,
                                                                                 x.w + y.w};
  ptx::Wait(barrier, 0);
}

// A dependent launch, which doubles the result again.
__global__ void DoubleAgain(const __grid_constant__ FaultParams p) {
  if (p.fault != Fault::kMissingWaitForPrimary) ptx::WaitForPrimaryGrid();
  p.to[threadIdx.x] *= 2;
}

}  // namespace

void LaunchDoubling(int fault, const float* from, float* to) {
  FaultParams params{static_cast<Fault>(fault), from, to};
  void* arguments[] = {&params};
  cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization, {}};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t first{1, 64, kSharedBytes, nullptr, nullptr, 0}, second{1, 128, 0, nullptr, &dependent, 1};
  cudaLaunchKernelExC(&first, reinterpret_cast<const void*>(Double), arguments);
  cudaLaunchKernelExC(&second, reinterpret_cast<const void*>(DoubleAgain), arguments);
}

}  // namespace splitk
