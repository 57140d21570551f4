// The emulated GPU, as the stand-ins in ../include see it. Shared addresses are 32-bit ones, in the running block.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(default)

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace splitk {
// The running block's dynamic shared memory.
extern thread_local char (*emulated_shared_memory)[];
}  // namespace splitk

namespace emulator {

// arch.cc. An H100, or else an A100.
extern const bool kHopper;

// Ends the launch, which throws this message with the running thread's place and its calls.
[[noreturn]] void Fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Sets the order of threads and the time at which copies land, for the launches that follow.
void Seed(uint64_t seed);

// memory.cc. Global memory is what lies between a Map and its Unmap.
void Map(void* data, size_t bytes);
void Unmap(void* data);
uint32_t SharedAddress(const void* pointer);
char* SharedPointer(uint32_t address);
void CheckGlobal(const char* access, const void* address, size_t bytes, size_t alignment, bool store);
void WaitForPrimaryGrid();

// warp.cc. Gather waits for the lanes of `mask` that still run, and returns them. `all` gets each lane's `bytes`, or
// poison for a lane that is not there. They must all name the same instruction.
uint32_t Gather(const char* instruction, uint32_t mask, const void* mine, size_t bytes, void* all);
uint64_t Shuffle(uint32_t mask, uint64_t value, int from_lane);
uint32_t Ballot(const char* instruction, uint32_t mask, bool predicate);
void LoadMatrices(uint32_t from, int count, bool transpose, uint32_t* registers);
void StoreMatrices(uint32_t to, int count, const uint32_t* registers);

// mma.cc. d += a * b on a 16 x 8 fragment that is `depth` along K, with the lane's registers in PTX's order.
enum class Input { kF16, kBF16, kTf32, kE4M3, kE5M2, kI8, kU8, kI4, kU4, kF64 };
void Mma(Input a_type, Input b_type, int depth, void* d, const void* a, const void* b);

// numbers.cc, for a binary format with infinities.
struct Format {
  int exponent_bits, mantissa_bits;
};
constexpr Format kF16{5, 10}, kBF16{8, 7}, kTf32{8, 10}, kE5M2{5, 2};
enum class Rounding { kNearestEven, kNearestAway, kTowardZero };
float Decode(Format format, uint32_t bits);
float DecodeE4M3(uint8_t bits);
uint32_t Encode(Format format, double value, Rounding rounding = Rounding::kNearestEven);
uint32_t Fma(Format format, uint32_t x, uint32_t y, uint32_t z);

// barriers.cc. `threads` is 0 for the whole block.
void NamedBarrier(int id, int threads, bool wait);
void ClusterArrive();
void ClusterWait();
uint32_t ClusterRank();
void InitBarrier(uint32_t barrier, int arrivals);
void Arrive(uint32_t barrier, uint32_t rank);
void ExpectBytes(uint32_t barrier, int bytes);
void Wait(uint32_t barrier, int parity);

// copies.cc. CopyAsync is cp.async: it reads `from_bytes`, and fills the rest of `bytes` with zeros.
void CopyAsync(uint32_t to, const void* from, int bytes, int from_bytes);
void ArriveAfterCopies(uint32_t barrier);
void CommitCopies();
void WaitForCopies(int groups_left);
void CopyBulk(uint32_t to, const void* from, int bytes, uint32_t barrier);
void StoreAsync(uint32_t to, const void* value, int bytes, uint32_t barrier, uint32_t rank);

// tensor_map.cc. Copies to each block of the cluster whose bit is set in `blocks`.
void CopyBox(uint32_t to, const void* map, int axes, const int* coordinates, uint32_t barrier, uint32_t blocks);

// tiles.cc. See ../include/ffi/cuda/kernels.h.
using TileFinder = const void* (*)(const void* instantiate);
void SetBuild(const char* command, const char* folder);
bool RegisterTile(const char* key, int index, TileFinder finder);
TileFinder LoadTile(const char* source, const char* key, int index);

}  // namespace emulator

#pragma GCC visibility pop
