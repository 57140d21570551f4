// Compiles the kernel once for each instruction set, and picks one at run time.
//
// Only the code inside a target region uses that target. Compiler flags would also apply to the inline functions of
// every header, and the linker could then hand those copies to a machine that cannot run them.
#include "ffi/cpu/tile.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <type_traits>
#include <vector>

#include "ffi/cpu/elements.h"
#include "ffi/layout/epilogue.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace splitk::cpu {
namespace {

namespace baseline {

using Floats = float __attribute__((vector_size(16)));
using Doubles = double __attribute__((vector_size(16)));

#if defined(__aarch64__)
inline Floats MultiplyAdd(Floats x, Floats y, Floats sum) { return vfmaq_f32(sum, x, y); }
inline Doubles MultiplyAdd(Doubles x, Doubles y, Doubles sum) { return vfmaq_f64(sum, x, y); }
#else
inline Floats MultiplyAdd(Floats x, Floats y, Floats sum) { return x * y + sum; }
inline Doubles MultiplyAdd(Doubles x, Doubles y, Doubles sum) { return x * y + sum; }
#endif

#include "ffi/cpu/kernel.h"

}  // namespace baseline

#if defined(__x86_64__)
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma")
#endif
namespace avx2 {

using Floats = float __attribute__((vector_size(32)));
using Doubles = double __attribute__((vector_size(32)));

inline Floats MultiplyAdd(Floats x, Floats y, Floats sum) { return _mm256_fmadd_ps(x, y, sum); }
inline Doubles MultiplyAdd(Doubles x, Doubles y, Doubles sum) { return _mm256_fmadd_pd(x, y, sum); }

#include "ffi/cpu/kernel.h"

}  // namespace avx2
#if defined(__clang__)
#pragma clang attribute pop
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vl,fma"))), apply_to = function)
#else
#pragma GCC pop_options
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx512vl,fma")
#endif
namespace avx512 {

using Floats = float __attribute__((vector_size(64)));
using Doubles = double __attribute__((vector_size(64)));

inline Floats MultiplyAdd(Floats x, Floats y, Floats sum) { return _mm512_fmadd_ps(x, y, sum); }
inline Doubles MultiplyAdd(Doubles x, Doubles y, Doubles sum) { return _mm512_fmadd_pd(x, y, sum); }

#include "ffi/cpu/kernel.h"

}  // namespace avx512
#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
#endif

}  // namespace

template <class Acc>
void Accumulate(const Tile& tile, Acc* sums) {
#if defined(__x86_64__)
  if (tile.variant == kBestInstructions && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    // Both give the same bits. A narrow tile would leave the longer vectors mostly empty.
    const bool wide = tile.cols * sizeof(Acc) >= 4 * 64;
    const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    return wide && has_avx512 ? avx512::Kernel<Acc>::Run(tile, sums) : avx2::Kernel<Acc>::Run(tile, sums);
  }
#endif
  baseline::Kernel<Acc>::Run(tile, sums);
}

template void Accumulate(const Tile&, float*);
template void Accumulate(const Tile&, double*);
template void Accumulate(const Tile&, int32_t*);

}  // namespace splitk::cpu
