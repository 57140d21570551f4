// The formats of a scaled operand that have a main loop of their own. Each one adds to the build's time.
#pragma once

#include <cstdint>
#include <sstream>
#include <string>

#include "ffi/layout/tiles.h"

namespace splitk {

// The type of the scales. kOwn is the operand's. kOfSums is either that or f32, and multiplies a group's sum.
// kNone is for plain 8-bit weights.
enum class Scales : uint8_t { kOwn, kF32, kE8M0, kE4M3, kOfSums, kNone };

// kPermuted is K-major, and a lane takes 16 neighbours of each 64 along K. It reads B likewise.
enum class CodeOrder : uint8_t { kKMajor, kMnMajor, kPermuted };

constexpr int kOnWgmma = 1, kOnTma = 2;

struct ScaledLoop {
  DType codes;  // kI4 and kI8 stand for the unsigned types too.
  Scales scales;
  bool zeros;  // There may be zero points, of the codes' type.
  // Along K, a block is a power of two that is no less, or a whole row. If it is 1, a warp's rows lie in one block.
  int group;
  CodeOrder order;
  // A bit for each width of the scaled_mma tiles that have it. kOnWgmma and kOnTma stand for all of those kernels'
  // tiles.
  int widths;

  constexpr bool integers() const { return codes == DType::kI4 || codes == DType::kI8; }
  constexpr bool permuted() const { return order == CodeOrder::kPermuted; }
  constexpr bool mn_major() const { return order == CodeOrder::kMnMajor; }
  constexpr bool through_f32() const { return scales == Scales::kF32; }
  constexpr bool scales_sums() const { return scales == Scales::kOfSums; }

  // Whether the bits are those of widening first.
  constexpr bool invariant() const { return !permuted() && !scales_sums(); }

  // Whether the four lanes of a row have different groups. Each row must then be a block of its own.
  constexpr bool lanes_differ() const { return permuted() && group < 64; }

  // How much of K is unrolled, and how much of it takes one reading of the tables.
  constexpr int depth() const { return permuted() || group == 64 ? 64 : 32; }
  constexpr int depth_of_entries() const { return permuted() || group == 1 ? depth() : group; }

  constexpr DType scales_type(DType own) const {
    const DType types[] = {own, DType::kF32, DType::kE8M0, DType::kE4M3, DType::kF32, own};
    return types[static_cast<int>(scales)];
  }

  // f16 does not hold every e8m0.
  constexpr bool in(const Tile& tile) const {
    const int bit = tile.kernel == Kernel::kScaledWgmma ? kOnWgmma
                    : tile.kernel == Kernel::kTmaMma    ? kOnTma
                                                        : tile.cols;
    return (widths & bit) && (scales != Scales::kE8M0 || tile.math == Math::kBF16) &&
           (scales != Scales::kNone || !tile.ragged);
  }
};

// For tests.
inline std::string NameOf(const ScaledLoop& loop) {
  std::ostringstream name;
  const char* const scales = loop.scales == Scales::kOwn    ? "own"
                             : loop.scales == Scales::kNone ? "none"
                                                            : NameOf(loop.scales_type(DType::kF16));
  name << NameOf(loop.codes) << ' ' << scales << ' ' << loop.group << ' ' << loop.widths
       << (loop.mn_major() ? " T" : " N") << (loop.zeros ? " zeros" : "") << (loop.permuted() ? " permuted" : "")
       << (loop.scales_sums() ? " sums" : "");
  return name.str();
}

// The first that fits is taken. A permutation and a scaled sum each cost instructions for every column and save some
// for every code, so they pay in narrow tiles. The widest tile's step is too short for a group of 64. The tile of 16
// columns has a loop for every format, and stands in for its neighbours in the rarer ones.
// clang-format off
#define SPLITK_LOOP(codes, scales, zeros, group, order, widths) \
  {DType::codes, Scales::scales, zeros, group, CodeOrder::order, widths}
#define SPLITK_BOTH_ORDERS(codes, scales, zeros, group, widths) \
  SPLITK_LOOP(codes, scales, zeros, group, kKMajor, widths), SPLITK_LOOP(codes, scales, zeros, group, kMnMajor, widths)

constexpr ScaledLoop kScaledLoops[] = {
    SPLITK_LOOP(       kI4,   kOfSums, false, 64, kPermuted, kOnTma | 8 | 16),
    SPLITK_LOOP(       kI4,   kOfSums, true,  64, kPermuted, kOnTma | 8 | 16),
    SPLITK_LOOP(       kI4,   kOfSums, true,  64, kMnMajor,  kOnTma | 8 | 16 | 32),
    SPLITK_LOOP(       kI4,   kOwn,    false, 16, kPermuted, kOnTma | 8 | 16),
    SPLITK_LOOP(       kI4,   kOwn,    true,  16, kPermuted, kOnTma | 8 | 16),
    SPLITK_LOOP(       kI4,   kOwn,    false, 64, kKMajor,   kOnWgmma),
    SPLITK_LOOP(       kI4,   kOwn,    true,  64, kKMajor,   kOnWgmma | kOnTma | 16 | 32),
    SPLITK_LOOP(       kI4,   kOwn,    true,  64, kMnMajor,  kOnWgmma),
    SPLITK_LOOP(       kI4,   kOwn,    true,  32, kKMajor,   kOnWgmma | 16 | 32 | 64),
    SPLITK_LOOP(       kI4,   kOwn,    true,  32, kMnMajor,  kOnWgmma | kOnTma | 16 | 32 | 64),
    SPLITK_BOTH_ORDERS(kI4,   kOwn,    true,  16,            16),
    SPLITK_LOOP(       kI4,   kOfSums, true,  64, kKMajor,   32),
    SPLITK_BOTH_ORDERS(kI4,   kOfSums, true,  32,            kOnTma | 16),
    SPLITK_BOTH_ORDERS(kI4,   kF32,    true,  32,            kOnWgmma),
    SPLITK_LOOP(       kI4,   kOwn,    true,  1,  kMnMajor,  kOnWgmma | 16 | 64),
    SPLITK_LOOP(       kI4,   kF32,    true,  1,  kMnMajor,  kOnWgmma | 16 | 64),
    SPLITK_LOOP(       kE2M1, kE8M0,   false, 16, kPermuted, kOnTma | 8 | 16),
    SPLITK_LOOP(       kE2M1, kE4M3,   false, 16, kPermuted, kOnTma | 8 | 16),
    SPLITK_BOTH_ORDERS(kE2M1, kE8M0,   false, 32,            kOnWgmma | 16 | 32 | 64),
    SPLITK_BOTH_ORDERS(kE2M1, kE4M3,   false, 16,            kOnWgmma | 16 | 64),
    SPLITK_LOOP(       kI8,   kOfSums, true,  64, kPermuted, kOnTma),
    SPLITK_LOOP(       kI8,   kOwn,    true,  32, kKMajor,   kOnWgmma | kOnTma | 8 | 16 | 32 | 64),
    SPLITK_LOOP(       kI8,   kOwn,    true,  32, kMnMajor,  kOnWgmma | kOnTma | 16 | 32 | 64),
    SPLITK_BOTH_ORDERS(kI8,   kF32,    true,  32,            kOnWgmma | 16 | 64),
    SPLITK_LOOP(       kE4M3, kOfSums, false, 64, kPermuted, kOnTma),
    SPLITK_BOTH_ORDERS(kE4M3, kF32,    false, 32,            kOnWgmma | 16 | 32 | 64),
    SPLITK_LOOP(       kI8,   kNone,   false, 64, kPermuted, kOnTma),
    SPLITK_BOTH_ORDERS(kI8,   kNone,   false, 64,            kOnWgmma | kOnTma),
    SPLITK_LOOP(       kE4M3, kNone,   false, 64, kPermuted, kOnTma),
    SPLITK_BOTH_ORDERS(kE4M3, kNone,   false, 64,            kOnWgmma | kOnTma),
};
// clang-format on

#undef SPLITK_LOOP
#undef SPLITK_BOTH_ORDERS

constexpr int kScaledLoopCount = sizeof(kScaledLoops) / sizeof(ScaledLoop);

// A bit for each entry.
constexpr uint64_t LoopsWith(bool (ScaledLoop::*property)() const) {
  uint64_t loops = 0;
  for (int i = 0; i < kScaledLoopCount; ++i) loops |= uint64_t{(kScaledLoops[i].*property)()} << i;
  return loops;
}

}  // namespace splitk
