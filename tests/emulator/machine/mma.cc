// mma.sync.m16n8, for every type and depth.
//
// Layout. Let a register hold p elements, and the lane be 4g + t. Element e of A's register r is at row g + 8 (r % 2)
// and k = 4p (r / 2) + pt + e. That of B's is at column g and k = 4pr + pt + e. Sum i is at row g + 8 (i / 2) and
// column 2t + i % 2. A register of f64 has 64 bits.
//
// Floats are added in f64 and then truncated. A tensor core truncates too, but sooner, so inexact sums differ from its.
#include <bit>
#include <cmath>
#include <cstring>

#include "tests/emulator/machine/state.h"

namespace emulator {
namespace {

int PerRegister(Input type) {
  constexpr int kCounts[] = {2, 2, 1, 4, 4, 4, 4, 8, 8, 1};
  return kCounts[static_cast<int>(type)];
}

float Element(Input type, const void* registers, int i) {
  const auto* const bytes = static_cast<const uint8_t*>(registers);
  switch (type) {
    case Input::kF16:
      return Decode(kF16, static_cast<const uint16_t*>(registers)[i]);
    case Input::kBF16:
      return std::bit_cast<float>(uint32_t{static_cast<const uint16_t*>(registers)[i]} << 16);
    case Input::kTf32:
      return std::bit_cast<float>(static_cast<const uint32_t*>(registers)[i] & ~0x1fffu);
    case Input::kE4M3:
      return DecodeE4M3(bytes[i]);
    case Input::kE5M2:
      return Decode(kE5M2, bytes[i]);
    case Input::kI8:
      return static_cast<int8_t>(bytes[i]);
    case Input::kU8:
      return bytes[i];
    default:
      const int nibble = bytes[i / 2] >> i % 2 * 4 & 15;
      return type == Input::kI4 ? (nibble ^ 8) - 8 : nibble;
  }
}

// A lane's part of rows g and g + 8, and of column g. Element j of each is at the same k.
template <class Real, int kCount>
struct Part {
  Real a[2][kCount], b[kCount];
};

template <class Real, int kCount>
void Multiply(Input a_type, Input b_type, const void* a, const void* b, double (&sums)[4]) {
  const auto element = [](Input type, const void* registers, int i) -> Real {
    return sizeof(Real) == 8 ? static_cast<const double*>(registers)[i] : Element(type, registers, i);
  };
  const int p = PerRegister(a_type), g = current->lane / 4, t = current->lane % 4;
  Part<Real, kCount> mine;
  for (int j = 0; j < kCount; ++j) {
    for (int half = 0; half < 2; ++half) mine.a[half][j] = element(a_type, a, (j / p * 2 + half) * p + j % p);
    mine.b[j] = element(b_type, b, j);
  }
  const auto* const parts = MeetWholeWarp("mma.sync", mine);
  for (int j = 0; j < kCount; ++j) {
    for (int owner = 0; owner < 4; ++owner) {
      for (int i = 0; i < 4; ++i) {
        const double x = parts[4 * g + owner].a[i / 2][j], y = parts[4 * (2 * t + i % 2) + owner].b[j];
        sums[i] = sizeof(Real) == 8 ? std::fma(x, y, sums[i]) : sums[i] + x * y;
      }
    }
  }
}

template <class Real>
void Multiply(Input a_type, Input b_type, int depth, const void* a, const void* b, double (&sums)[4]) {
  if (depth == 4) return Multiply<Real, 1>(a_type, b_type, a, b, sums);
  if (depth == 8) return Multiply<Real, 2>(a_type, b_type, a, b, sums);
  if (depth == 16) return Multiply<Real, 4>(a_type, b_type, a, b, sums);
  if (depth == 32) return Multiply<Real, 8>(a_type, b_type, a, b, sums);
  Multiply<Real, 16>(a_type, b_type, a, b, sums);
}

float Truncate(double x) {
  const float nearest = x;
  return std::isfinite(nearest) && std::abs(nearest) > std::abs(x) ? std::nextafter(nearest, 0.f) : nearest;
}

}  // namespace

void Mma(Input a_type, Input b_type, int depth, void* d, const void* a, const void* b) {
  const int p = PerRegister(a_type);
  if (p != PerRegister(b_type) || (depth != 4 * p && depth != 8 * p && !(a_type == Input::kF64 && depth == 16))) {
    Fail("there is no mma.sync of these types that is %d along K", depth);
  }
  if (a_type == Input::kF64) return Multiply<double>(a_type, b_type, depth, a, b, *static_cast<double (*)[4]>(d));
  double sums[4] = {};
  Multiply<float>(a_type, b_type, depth, a, b, sums);
  for (int i = 0; i < 4; ++i) {
    if (a_type >= Input::kI8) {
      static_cast<uint32_t*>(d)[i] += static_cast<int32_t>(sums[i]);
    } else {
      static_cast<float*>(d)[i] = Truncate(static_cast<float*>(d)[i] + sums[i]);
    }
  }
}

}  // namespace emulator
