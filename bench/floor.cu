// A custom call that reads its operands once and does nothing else. No product of them can take less time.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;

constexpr int kBlockSize = 512;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kDepth = 4;  // Loads that a thread issues before it waits for one.

// Two arrays, seen as one sequence of 16-byte words.
struct Words {
  const uint4 *first, *second;
  int64_t in_first, total;

  __device__ uint4 operator[](int64_t index) const {
    if (index >= total) return {};
    return __ldcs(index < in_first ? first + index : second + (index - in_first));
  }
};

__global__ void __launch_bounds__(kBlockSize) Read(Words words, uint32_t* result) {
  const int64_t threads = int64_t{gridDim.x} * kBlockSize, thread = int64_t{blockIdx.x} * kBlockSize + threadIdx.x;
  uint32_t parity = 0;
  for (int64_t base = thread; base < words.total; base += kDepth * threads) {
    uint4 loaded[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) loaded[i] = words[base + i * threads];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) parity ^= loaded[i].x ^ loaded[i].y ^ loaded[i].z ^ loaded[i].w;
  }
  // Any thread might store, so the compiler can drop no load, yet almost none does.
  if (thread == 0 || parity == 0x5eed1234u) *result = parity;
}

ffi::Error Handle(cudaStream_t stream, ffi::RemainingArgs operands, ffi::ResultBuffer<ffi::U32> result) {
  if (operands.size() != 1 && operands.size() != 2) return ffi::Error::InvalidArgument("expected 1 or 2 operands");
  const ffi::AnyBuffer first = *operands.get<ffi::AnyBuffer>(0);
  const ffi::AnyBuffer last = *operands.get<ffi::AnyBuffer>(operands.size() - 1);
  Words words;
  words.first = static_cast<const uint4*>(first.untyped_data());
  words.second = static_cast<const uint4*>(last.untyped_data());
  words.in_first = first.size_bytes() / sizeof(uint4);
  words.total = words.in_first + (operands.size() == 2 ? last.size_bytes() / sizeof(uint4) : 0);

  int device = 0, multiprocessors = 0;
  cudaError_t status = cudaGetDevice(&device);
  if (status == cudaSuccess) status = cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
  if (status == cudaSuccess) {
    // A small read is quickest with about two words for each thread.
    const int64_t wanted = words.total / (2 * kBlockSize) + 1;
    const int blocks = static_cast<int>(std::min<int64_t>(wanted, kBlocksPerMultiprocessor * multiprocessors));
    Read<<<blocks, kBlockSize, 0, stream>>>(words, result->typed_data());
    status = cudaGetLastError();
  }
  return status == cudaSuccess ? ffi::Error::Success() : ffi::Error::Internal(cudaGetErrorString(status));
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    ReadOperands, Handle,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().RemainingArgs().Ret<ffi::Buffer<ffi::U32>>(),
    {ffi::Traits::kCmdBufferCompatible});
