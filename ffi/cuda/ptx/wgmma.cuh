// Warpgroup-level tensor-core instructions, for sm_90a.
#pragma once

#include <bit>
#include <cstdint>

#include "ffi/cuda/ptx/sync.cuh"

namespace splitk::ptx {

// Describes a tile in shared memory whose lines are `line_bytes` long (16, 32, 64 or 128) and swizzled as TMA writes
// them. A tile that is MN-major and has more than 64 rows is a series of boxes, `box_bytes` apart.
SPLITK_DEVICE uint64_t MatrixDescriptor(uint32_t address, uint32_t line_bytes, uint32_t box_bytes) {
  const uint32_t swizzle = line_bytes == 128 ? 1 : line_bytes == 64 ? 2 : line_bytes == 32 ? 3 : 0;
  const uint32_t eight_lines = 8 * line_bytes;
  const uint32_t leading = line_bytes == 128 ? box_bytes : eight_lines;
  return (address & 0x3ffff) >> 4 | leading >> 4 << 16 | uint64_t{eight_lines >> 4 | swizzle << 30} << 32;
}

// Shows this thread's stores in shared memory to the wgmma instructions that follow a barrier.
SPLITK_DEVICE void FenceForWgmma() { SPLITK_HOPPER_ASM("fence.proxy.async.shared::cta;" :: : "memory"); }

SPLITK_DEVICE void WgmmaFence() { SPLITK_HOPPER_ASM("wgmma.fence.sync.aligned;" :: : "memory"); }
SPLITK_DEVICE void WgmmaCommit() { SPLITK_HOPPER_ASM("wgmma.commit_group.sync.aligned;" :: : "memory"); }

template <int kPending>
SPLITK_DEVICE void WgmmaWait() {
  SPLITK_HOPPER_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving uses of registers across the asynchronous instructions that own them.
template <int kFragments>
SPLITK_DEVICE void Pin(float (&d)[kFragments][4]) {
#pragma unroll
  for (int i = 0; i < kFragments * 4; ++i) asm volatile("" : "+f"(d[i / 4][i % 4])::"memory");
}

template <int kSteps>
SPLITK_DEVICE void Pin(uint32_t (&a)[kSteps][4]) {
#pragma unroll
  for (int i = 0; i < kSteps * 4; ++i) asm volatile("" : "+r"(a[i / 4][i % 4])::"memory");
}

enum class Input : uint8_t { kF16, kBF16, kTf32 };

// clang-format off
#define SPLITK_LIST_1 "%0, %1, %2, %3"
#define SPLITK_LIST_2 SPLITK_LIST_1 ", %4, %5, %6, %7"
#define SPLITK_LIST_4 SPLITK_LIST_2 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SPLITK_LIST_6 SPLITK_LIST_4 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SPLITK_LIST_8 SPLITK_LIST_6 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SPLITK_LIST_12 SPLITK_LIST_8 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define SPLITK_LIST_16 SPLITK_LIST_12 \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SPLITK_LIST_32 SPLITK_LIST_16 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SPLITK_BIND_1(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define SPLITK_BIND_2(i) SPLITK_BIND_1(i), SPLITK_BIND_1(i + 1)
#define SPLITK_BIND_4(i) SPLITK_BIND_2(i), SPLITK_BIND_2(i + 2)
#define SPLITK_BIND_8(i) SPLITK_BIND_4(i), SPLITK_BIND_4(i + 4)
#define SPLITK_BIND_6(i) SPLITK_BIND_4(i), SPLITK_BIND_2(i + 4)
#define SPLITK_BIND_12(i) SPLITK_BIND_8(i), SPLITK_BIND_4(i + 8)
#define SPLITK_BIND_16(i) SPLITK_BIND_8(i), SPLITK_BIND_8(i + 8)
#define SPLITK_BIND_32(i) SPLITK_BIND_16(i), SPLITK_BIND_16(i + 16)
#define SPLITK_WGMMA(input, k_and_types, fragments, n, operands, ...)                       \
  if constexpr (kInput == Input::input && kFragments == fragments) {                        \
    SPLITK_HOPPER_ASM("{ .reg .pred add; setp.eq.u32 add, 0, 0;"                            \
                      "  wgmma.mma_async.sync.aligned.m64n" #n k_and_types                  \
                      "  {" SPLITK_LIST_##fragments "}, " operands "; }"                    \
                      : SPLITK_BIND_##fragments(0) : __VA_ARGS__);                          \
  }
#define SPLITK_WGMMA_HALVES(...) \
  SPLITK_WGMMA(kF16, "k16.f32.f16.f16", __VA_ARGS__) SPLITK_WGMMA(kBF16, "k16.f32.bf16.bf16", __VA_ARGS__)
#define SPLITK_FROM_SHARED(fragments, n, descriptors, transposes)                           \
  SPLITK_WGMMA_HALVES(fragments, n, descriptors ", add, 1, 1, " transposes,                 \
                      "l"(a), "l"(b), "n"(int{kAMnMajor}), "n"(int{kBMnMajor}))
#define SPLITK_A_AND_B "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
#define SPLITK_FROM_REGISTERS(fragments, n, operands)                                       \
  SPLITK_WGMMA_HALVES(fragments, n, operands ", add, 1, 1, 0", SPLITK_A_AND_B)              \
  SPLITK_WGMMA(kTf32, "k8.f32.tf32.tf32", fragments, n, operands ", add, 1, 1", SPLITK_A_AND_B)

// d += a * b for 64 rows, 8 * kFragments columns and 16 along K. 
template <Input kInput, bool kAMnMajor, bool kBMnMajor, int kFragments>
SPLITK_DEVICE void Wgmma(float (&d)[kFragments][4], uint64_t a, uint64_t b) {
  static_assert(kInput != Input::kTf32);
  SPLITK_FROM_SHARED(1, 8, "%4, %5", "%6, %7")
  SPLITK_FROM_SHARED(2, 16, "%8, %9", "%10, %11")
  SPLITK_FROM_SHARED(4, 32, "%16, %17", "%18, %19")
  SPLITK_FROM_SHARED(8, 64, "%32, %33", "%34, %35")
  SPLITK_FROM_SHARED(16, 128, "%64, %65", "%66, %67")
  SPLITK_FROM_SHARED(32, 256, "%128, %129", "%130, %131")
}

// The same with each warp's rows of `a` in registers, as mma.sync takes them, and with a K-major `b`. tf32 is 8
// along K.
template <Input kInput, int kFragments>
SPLITK_DEVICE void WgmmaFromRegisters(float (&d)[kFragments][4], const uint32_t (&a)[4], uint64_t b) {
  static_assert(kFragments <= 16 && (std::has_single_bit(unsigned{kFragments}) || kFragments % 6 == 0));
  SPLITK_FROM_REGISTERS(1, 8, "{%4, %5, %6, %7}, %8")
  SPLITK_FROM_REGISTERS(2, 16, "{%8, %9, %10, %11}, %12")
  SPLITK_FROM_REGISTERS(4, 32, "{%16, %17, %18, %19}, %20")
  SPLITK_FROM_REGISTERS(6, 48, "{%24, %25, %26, %27}, %28")
  SPLITK_FROM_REGISTERS(8, 64, "{%32, %33, %34, %35}, %36")
  SPLITK_FROM_REGISTERS(12, 96, "{%48, %49, %50, %51}, %52")
  SPLITK_FROM_REGISTERS(16, 128, "{%64, %65, %66, %67}, %68")
}
// clang-format on

}  // namespace splitk::ptx
