// Reads a stage into the registers that mma.sync takes, in any layout and at any alignment.
//
// The unit is a strip: 8 rows by 16 of K, of which lane 4g + t holds four values of row g. A fragment of A is two
// strips and one of B is one, and a load takes kDepth of them along K. Every layout gives the same lane the same values, so the layout never changes a bit.
#pragma once

#include <cstdint>

#include "ffi/cuda/ptx/mma.cuh"
#include "ffi/cuda/staging.cuh"

namespace splitk {

template <class T>
SPLITK_DEVICE T Read(int offset) {
  return *reinterpret_cast<const T*>(shared_memory + offset);
}

// A lane's place in one operand.
class Cursor {
 protected:
  SPLITK_DEVICE Cursor(const StagedParams& p, Role role, const Block& block) : source_(p.sources[role]) {
    const Role part = block.diagonal ? kA : role;
    offset_ = block.diagonal ? p.sources[kA].offset : source_.offset;
    pitch_ = Keep(block.diagonal ? p.sources[kA].pitch : source_.pitch);
    if (!source_.aligned) {
      const char* first = RowAddress(source_, p.to.batch, part, block.entry, role == kA ? block.row : block.col);
      offset_ += reinterpret_cast<uintptr_t>(first) % 16;
    }
  }

  SPLITK_DEVICE bool k_outer() const { return source_.k_outer; }

  SPLITK_DEVICE void Place(int row, int k) {
    const int size = SizeOf(source_.dtype);
    k_bytes_ = Keep(k_outer() ? pitch_ : size);
    offset_ = Keep(offset_ + row * (k_outer() ? size : pitch_) + k * k_bytes_);
  }

  SPLITK_DEVICE int At(int stage, int k) const { return stage + offset_ + k * k_bytes_; }

  // Calls `load` with a function from (strip, k) to an element. One of its strides is a constant, so most of the
  // addressing becomes immediate offsets.
  template <class T, class Load>
  SPLITK_DEVICE void WithElements(int at, Load load) const {
    constexpr int kSize = sizeof(T);
    if (k_outer()) {
      load([&](int strip, int k) { return Read<T>(at + k * pitch_ + strip * 8 * kSize); });
    } else {
      load([&](int strip, int k) { return Read<T>(at + strip * 8 * pitch_ + k * kSize); });
    }
  }

  const StagedSource& source_;
  int offset_, pitch_, k_bytes_;
};

// f16 or bf16. A lane holds k = 2t, 2t + 1 in one register and 2t + 8, 2t + 9 in the next.
template <Role kRole>
class HalfReader : Cursor {
 public:
  SPLITK_DEVICE HalfReader(const StagedParams& p, const Block& block, int row) : Cursor(p, kRole, block) {
    if (!source_.aligned) {
      Place(row + Lane() / 4, Lane() % 4 * 2);
      return;
    }
    // The four matrices come in the order in which the instruction wants its registers.
    const int line = Lane() % 8, fast = Lane() & 8, slow = Lane() / 16 * 8;
    const int strip = kRole == kA ? fast : slow, k = kRole == kA ? slow : fast;
    k_outer() ? Place(row + strip, k + line) : Place(row + strip + line, k);
  }

  template <int kDepth, int kStrips>
  SPLITK_DEVICE void Load(uint32_t (&r)[kDepth][kStrips][2], int stage, int k) const {
    const int at = At(stage, k);
    if (source_.aligned && k_outer()) {
#pragma unroll
      for (int d = 0; d < kDepth; ++d) LoadAligned<true>(r[d], at + 16 * d * pitch_);
    } else if (source_.aligned) {
#pragma unroll
      for (int d = 0; d < kDepth; ++d) LoadAligned<false>(r[d], at + 32 * d);
    } else {
      WithElements<uint16_t>(at, [&](auto element) {
#pragma unroll
        for (int i = 0; i < kDepth * kStrips * 2; ++i) {
          const int d = i / 2 / kStrips, s = i / 2 % kStrips, first = 16 * d + i % 2 * 8;
          r[d][s][i % 2] = __byte_perm(element(s, first), element(s, first + 1), 0x5410);
        }
      });
    }
  }

 private:
  template <bool kOuter, int kStrips>
  SPLITK_DEVICE void LoadAligned(uint32_t (&r)[kStrips][2], int at) const {
#pragma unroll
    for (int s = 0; s < kStrips; s += 2) {
      const uint32_t from = ptx::SharedAddress(shared_memory) + at + s * 8 * (kOuter ? 2 : pitch_);
      if (s + 1 == kStrips) {
        ptx::LoadMatrices<kOuter>(from, r[s][0], r[s][1]);
      } else if (kRole == kA) {
        ptx::LoadMatrices<kOuter>(from, r[s][0], r[s + 1][0], r[s][1], r[s + 1][1]);
      } else {
        ptx::LoadMatrices<kOuter>(from, r[s][0], r[s][1], r[s + 1][0], r[s + 1][1]);
      }
    }
  }
};

// int8 or fp8. A lane holds k = 2t, 2t + 1, 2t + 8, 2t + 9 in the bytes of one register.
template <Role kRole>
class ByteReader : Cursor {
 public:
  SPLITK_DEVICE ByteReader(const StagedParams& p, const Block& block, int row) : Cursor(p, kRole, block) {
    interleaved() ? Place(row + Lane() / 16 * 16, Lane() % 16) : Place(row + Lane() / 4, Lane() % 4 * 2);
  }

  template <int kDepth, int kStrips>
  SPLITK_DEVICE void Load(uint32_t (&r)[kDepth][kStrips], int stage, int k) const {
    const int at = At(stage, k);
    if constexpr (kRole == kA) {
      if (interleaved()) {
#pragma unroll
        for (int d = 0; d < kDepth; ++d) LoadInterleaved(r[d], at + 16 * d * pitch_);
        return;
      }
    }
    const auto for_each = [&](auto word) {
#pragma unroll
      for (int i = 0; i < kDepth * kStrips; ++i) r[i / kStrips][i % kStrips] = word(i % kStrips, i / kStrips * 16);
    };
    if (source_.aligned && !k_outer()) {
      return for_each([&](int s, int dk) {
        const int first = at + s * 8 * pitch_ + dk;
        return __byte_perm(Read<uint16_t>(first), Read<uint16_t>(first + 8), 0x5410);
      });
    }
    WithElements<uint8_t>(at, [&](auto byte) {
      for_each([&](int s, int dk) {
        return byte(s, dk) | byte(s, dk + 1) << 8 | byte(s, dk + 8) << 16 | uint32_t{byte(s, dk + 9)} << 24;
      });
    });
  }

  // The same values as 16-bit floats, which hold every one of them exactly.
  template <bool kBF16, int kDepth, int kStrips>
  SPLITK_DEVICE void LoadWidened(uint32_t (&r)[kDepth][kStrips][2], int stage, int k) const {
    uint32_t bytes[kDepth][kStrips];
    Load(bytes, stage, k);
    const auto widen = [&](auto convert) {
#pragma unroll
      for (int i = 0; i < kDepth * kStrips * 2; ++i) {
        r[i / 2 / kStrips][i / 2 % kStrips][i % 2] = convert(bytes[i / 2 / kStrips][i / 2 % kStrips], i % 2);
      }
    };
    if (source_.dtype == DType::kI8) {
      widen([](uint32_t x, int pair) { return FromInt8<kBF16>(x, pair); });
    } else if (source_.dtype == DType::kE4M3) {
      widen([](uint32_t x, int pair) { return FromF16Pair<kBF16>(ptx::E4M3ToF16(x >> 16 * pair)); });
    } else {
      widen([](uint32_t x, int pair) { return FromF16Pair<kBF16>(__byte_perm(x, 0, pair ? 0x3424 : 0x1404)); });
    }
  }

 private:
  SPLITK_DEVICE bool interleaved() const { return kRole == kA && k_outer() && source_.aligned; }

  // A transposing load of 16-bit elements gives a lane two neighbouring rows, which become its two strips.
  template <int kStrips>
  SPLITK_DEVICE void LoadInterleaved(uint32_t (&r)[kStrips], int at) const {
    static_assert(kStrips % 4 == 0);
#pragma unroll
    for (int s = 0; s < kStrips; s += 4) {
      uint32_t m[4];
      ptx::LoadMatrices<true>(ptx::SharedAddress(shared_memory) + at + s * 8, m[0], m[1], m[2], m[3]);
#pragma unroll
      for (int i = 0; i < 4; ++i) r[s + i] = __byte_perm(m[i / 2 * 2], m[i / 2 * 2 + 1], i % 2 ? 0x7531 : 0x6420);
    }
  }

  // Bits ORed into the mantissa of a power of two add to it, and a subtraction takes the power away again.
  template <bool kBF16>
  static SPLITK_DEVICE uint32_t FromInt8(uint32_t x, int pair) {
    if constexpr (kBF16) {
      // bf16 has room for seven bits: (128 + low bits) - (128 or, for a negative number, 256).
      const uint32_t spread = __byte_perm(x, 0, pair ? 0x4342 : 0x4140);
      return ptx::FmaPairs<true>(ptx::MaskAndSet(spread, 0x00800080u, 0x43004300u), 0xbf80bf80u,
                                 ptx::MaskAndSet(spread, 0x007f007fu, 0x43004300u));
    } else {
      // (1024 + x + 128) - 1152.
      return ptx::FmaPairs<false>(__byte_perm(x ^ 0x80808080u, 0x64, pair ? 0x4342 : 0x4140), 0x3c003c00u, 0xe480e480u);
    }
  }

  template <bool kBF16>
  static SPLITK_DEVICE uint32_t FromF16Pair(uint32_t pair) {
    if constexpr (!kBF16) return pair;
    const float2 wide = __half22float2(BitCast<__half2>(pair));
    return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
  }
};

// f32 (or bf16, widened) and f64. A lane holds k = t, t + 4, and so on.
template <class T>
class WideReader : Cursor {
 public:
  SPLITK_DEVICE WideReader(const StagedParams& p, Role role, const Block& block, int row) : Cursor(p, role, block) {
    Place(row + Lane() / 4, Lane() % 4);
  }

  template <int kStrips, int kValues>
  SPLITK_DEVICE void Load(T (&r)[kStrips][kValues], int stage, int k) const {
    const auto load = [&](auto element) {
#pragma unroll
      for (int i = 0; i < kStrips * kValues; ++i) r[i % kStrips][i / kStrips] = element(i % kStrips, i / kStrips * 4);
    };
    if constexpr (std::is_same_v<T, float>) {
      if (source_.dtype == DType::kBF16) {
        return WithElements<uint16_t>(At(stage, k), [&](auto bits) {
          load([&](int strip, int dk) { return FromBF16(bits(strip, dk)); });
        });
      }
    }
    WithElements<T>(At(stage, k), load);
  }

  template <int kStrips, int kValues>
  SPLITK_DEVICE void Round(float (&r)[kStrips][kValues]) const {
    if (source_.rounded) return;
#pragma unroll
    for (int i = 0; i < kStrips * kValues; ++i) r[i / kValues][i % kValues] = ptx::RoundToTf32(r[i / kValues][i % kValues]);
  }
};

}  // namespace splitk
