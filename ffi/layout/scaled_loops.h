// The formats of a scaled operand that have a main loop of their own. Each one adds to the build's time.
#pragma once

#include <cstdint>
#include <string>

#include "ffi/layout/tiles.h"

namespace splitk {

// The type of the scales. kOwn is the operand's.
enum class Scales : uint8_t { kOwn, kF32, kE8M0, kE4M3 };

struct ScaledLoop {
  DType codes;  // kI4 and kI8 stand for the unsigned types too, and may have zero points of the codes' type.
  Scales scales;
  int group;  // The tables are read once for so much of K. A block is a power of two that is no less, or a whole row.
  bool mn_major;

  constexpr bool integers() const { return codes == DType::kI4 || codes == DType::kI8; }

  constexpr DType scales_type(DType own) const {
    const DType types[] = {own, DType::kF32, DType::kE8M0, DType::kE4M3};
    return types[static_cast<int>(scales)];
  }

  // Four bits leave no time to take each element through f32. A batch-invariant sum cannot use such a loop.
  constexpr bool scales_sums() const { return BitsOf(codes) == 4 && scales == Scales::kF32; }

  // f16 does not hold every e8m0.
  constexpr bool in(const Tile& tile) const {
    return group <= tile.step_k() && (scales != Scales::kE8M0 || tile.math == Math::kBF16);
  }
};

// For tests.
inline std::string NameOf(const ScaledLoop& loop) {
  const char* const scales = loop.scales == Scales::kOwn ? "own" : NameOf(loop.scales_type(DType::kF16));
  return std::string(NameOf(loop.codes)) + " " + scales + " " + std::to_string(loop.group) +
         (loop.mn_major ? " T" : " N") + (loop.scales_sums() ? " sums" : "");
}

// The first that fits is taken.
// clang-format off
#define SPLITK_LOOPS(codes, scales, group) \
  {DType::codes, Scales::scales, group, false}, {DType::codes, Scales::scales, group, true}

constexpr ScaledLoop kScaledLoops[] = {
    SPLITK_LOOPS(kI4, kOwn, 64),    SPLITK_LOOPS(kI4, kOwn, 32),    SPLITK_LOOPS(kI4, kOwn, 16),
    SPLITK_LOOPS(kI4, kF32, 64),    SPLITK_LOOPS(kI4, kF32, 32),
    SPLITK_LOOPS(kE2M1, kE8M0, 32), SPLITK_LOOPS(kE2M1, kE4M3, 16),
    SPLITK_LOOPS(kI8, kOwn, 32),    SPLITK_LOOPS(kI8, kF32, 32),
    SPLITK_LOOPS(kE4M3, kF32, 32),
};
// clang-format on

#undef SPLITK_LOOPS

constexpr int kScaledLoopCount = sizeof(kScaledLoops) / sizeof(ScaledLoop);

}  // namespace splitk
