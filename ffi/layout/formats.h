// How the mma kernel's warps read an operand from shared memory, and which pairs of ways have a main loop of their own.
#pragma once

#include <cstdint>
#include <span>

#include "ffi/layout/tiles.h"

namespace splitk {

// Shared memory takes about one load instruction in two cycles, however narrow, so an operand gets the widest loads
// that its layout allows. The names say which axis is contiguous.
enum class Reading : uint8_t {
  kMnMajorElements,
  kKMajorElements,
  kRowPairs,         // MN-major. Of each 16 rows a lane has 2g and 2g + 1, not g and g + 8.
  kDepthPairs,       // K-major.
  kMnMajorMatrices,  // ldmatrix. With 8-bit elements, a lane's rows are those of kRowPairs.
  kKMajorMatrices,
  kPermuted,  // K-major. A lane has k = 4t to 4t + 3, which is right because the other operand is read likewise.
};

struct Format {
  DType dtype = DType::kF32;
  Reading reading = Reading::kMnMajorElements;
};

struct Formats {
  Math math;
  Format a, b;
};

// The general loop branches on both formats in every step, which takes as long as a small tile's arithmetic. The common
// pairs skip that. Each one adds to the build's time.
// clang-format off
#define SPLITK_PAIR(math, a, a_reading, b, b_reading) \
  {Math::math, {DType::a, Reading::a_reading}, {DType::b, Reading::b_reading}}
#define SPLITK_SAME(math, type, a_reading, b_reading) SPLITK_PAIR(math, type, a_reading, type, b_reading)
#define SPLITK_HALVES(type)                                                                                 \
  SPLITK_SAME(type, type, kRowPairs, kRowPairs), SPLITK_SAME(type, type, kMnMajorElements, kMnMajorElements),   \
  SPLITK_SAME(type, type, kMnMajorMatrices, kKMajorElements)
#define SPLITK_ALIGNED(type)                                                                                        \
  SPLITK_SAME(type, type, kMnMajorMatrices, kKMajorMatrices), SPLITK_SAME(type, type, kKMajorMatrices, kKMajorMatrices), \
  SPLITK_SAME(type, type, kMnMajorMatrices, kMnMajorMatrices)
#define SPLITK_WEIGHTS(math, a, b) \
  SPLITK_PAIR(math, a, kMnMajorMatrices, b, kKMajorMatrices), SPLITK_PAIR(math, a, kPermuted, b, kPermuted)
#define SPLITK_BYTES(math, type) \
  SPLITK_SAME(math, type, kMnMajorMatrices, kDepthPairs), SPLITK_SAME(math, type, kPermuted, kPermuted)

constexpr Formats kCommonFormats[] = {
    SPLITK_HALVES(kF16),
    SPLITK_HALVES(kBF16),
    SPLITK_SAME(kTf32, kF32, kRowPairs, kRowPairs),
    SPLITK_SAME(kTf32, kF32, kRowPairs, kMnMajorElements),
    SPLITK_SAME(kTf32, kF32, kMnMajorElements, kMnMajorElements),
    SPLITK_SAME(kTf32, kF32, kRowPairs, kDepthPairs),
    SPLITK_SAME(kTf32, kF32, kDepthPairs, kDepthPairs),
    SPLITK_PAIR(kTf32, kBF16, kMnMajorMatrices, kF32, kMnMajorElements),
    SPLITK_PAIR(kTf32, kBF16, kMnMajorMatrices, kF32, kDepthPairs),
    SPLITK_PAIR(kTf32, kF32, kRowPairs, kBF16, kKMajorMatrices),
    SPLITK_SAME(kTf32x3, kF32, kRowPairs, kRowPairs),
    SPLITK_SAME(kF64, kF64, kMnMajorElements, kMnMajorElements),
    SPLITK_SAME(kF64, kF64, kKMajorElements, kKMajorElements),
    SPLITK_WEIGHTS(kByteF16, kI8, kF16),
    SPLITK_WEIGHTS(kByteBF16, kI8, kBF16),
    SPLITK_WEIGHTS(kByteBF16, kE4M3, kBF16),
    SPLITK_BYTES(kFp8, kE4M3),
    SPLITK_BYTES(kInt8, kI8),
};

// Ragged tiles have these instead. They take the aligned operands that a dense product gives to wgmma.
constexpr Formats kRaggedFormats[] = {
    SPLITK_ALIGNED(kF16),
    SPLITK_ALIGNED(kBF16),
    SPLITK_SAME(kTf32, kF32, kRowPairs, kRowPairs),
    SPLITK_SAME(kTf32, kF32, kMnMajorElements, kMnMajorElements),
    SPLITK_SAME(kTf32, kF32, kRowPairs, kDepthPairs),
    SPLITK_SAME(kTf32, kF32, kDepthPairs, kDepthPairs),
    SPLITK_SAME(kF64, kF64, kMnMajorElements, kMnMajorElements),
};
// clang-format on

#undef SPLITK_PAIR
#undef SPLITK_SAME
#undef SPLITK_HALVES
#undef SPLITK_ALIGNED
#undef SPLITK_WEIGHTS
#undef SPLITK_BYTES

constexpr int kCommonFormatCount = sizeof(kCommonFormats) / sizeof(Formats);
static_assert(sizeof(kRaggedFormats) <= sizeof(kCommonFormats));

constexpr std::span<const Formats> CommonFormats(bool ragged) {
  return ragged ? std::span<const Formats>(kRaggedFormats) : kCommonFormats;
}

// Stands for an index: the loop in which B is A.
constexpr int kReadOnce = kCommonFormatCount;

// Likewise the fused kernel's loops for operands that are stored and multiplied as the sums' type, or as bf16, with no
// weights on B.
constexpr int kUsualLoads = kReadOnce + 1, kUsualBF16Loads = kReadOnce + 2;

// In the tile's CommonFormats, or -1.
constexpr int CommonIndex(const Tile& tile, Format a, Format b) {
  const auto same = [](Format x, Format y) { return x.dtype == y.dtype && x.reading == y.reading; };
  for (int i = 0; i < std::ssize(CommonFormats(tile.ragged)); ++i) {
    const Formats& common = CommonFormats(tile.ragged)[i];
    if (common.math == tile.math && same(common.a, a) && same(common.b, b)) return i;
  }
  return -1;
}

}  // namespace splitk
