// Reads a stage into the registers that mma.sync takes, in any layout and at any alignment. Shared memory takes about
// one load instruction in two cycles, however narrow, so each reader uses the widest loads that its layout allows.
//
// The unit is a strip: 8 rows by 16 of K, of which lane 4g + t holds k = 2t, 2t + 1, 2t + 8 and 2t + 9 of row g. A
// fragment of A is two strips and one of B is one, and a load takes kDepth of them along K. Every layout puts the same
// k in the same place, so none changes a bit.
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
    origin_ = block.diagonal ? p.sources[kA].offset : source_.offset;
    pitch_ = Keep(block.diagonal ? p.sources[kA].pitch : source_.pitch);
    if (!source_.aligned) {
      const char* first = RowAddress(source_, p.to.batch, part, block.entry, role == kA ? block.row : block.col);
      origin_ += reinterpret_cast<uintptr_t>(first) % 16;
    }
  }

  SPLITK_DEVICE bool k_outer() const { return source_.k_outer; }

  // One load takes two neighbouring rows, so of each 16 a lane has rows 2g and 2g + 1 as its two strips.
  SPLITK_DEVICE bool interleaved() const { return source_.interleaved; }

  // Elements (s, k) and (s + 1, k) of interleaved strips, as one value of type Pair. A last odd strip is not
  // interleaved.
  template <class T, class Pair, int kStrips>
  SPLITK_DEVICE Pair ReadInterleaved(int at, int s, int k) const {
    const int first = at + k * pitch_ + s * 8 * static_cast<int>(sizeof(T));
    if (s + 1 < kStrips) return Read<Pair>(first);
    return Pair{Read<T>(first - Lane() / 4 * static_cast<int>(sizeof(T)))};
  }

  SPLITK_DEVICE void Place(int row, int k) {
    const int size = SizeOf(source_.dtype);
    k_bytes_ = Keep(k_outer() ? pitch_ : size);
    offset_ = Keep(origin_ + row * (k_outer() ? size : pitch_) + k * k_bytes_);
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
  int origin_, offset_, pitch_, k_bytes_;
};

// f16 or bf16, two to a register.
template <Role kRole>
class HalfReader : protected Cursor {
 public:
  SPLITK_DEVICE HalfReader(const StagedParams& p, const Block& block, int row) : Cursor(p, kRole, block) {
    if (!source_.aligned) {
      Place(row + (Lane() / 4 << interleaved()), Lane() % 4 * 2);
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
    } else if (interleaved()) {
#pragma unroll
      for (int i = 0; i < kDepth * CeilDiv(kStrips, 2) * 2; ++i) {
        const int d = i / 2 / CeilDiv(kStrips, 2), s = i / 2 % CeilDiv(kStrips, 2) * 2, first = 16 * d + i % 2 * 8;
        const uint32_t x = ReadInterleaved<uint16_t, uint32_t, kStrips>(at, s, first);
        const uint32_t y = ReadInterleaved<uint16_t, uint32_t, kStrips>(at, s, first + 1);
        r[d][s][i % 2] = __byte_perm(x, y, 0x5410);
        if (s + 1 < kStrips) r[d][s + 1][i % 2] = __byte_perm(x, y, 0x7632);
      }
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

// int8 or fp8, four to a register.
template <Role kRole, bool kMayPermute>
class ByteReader : Cursor {
 public:
  SPLITK_DEVICE ByteReader(const StagedParams& p, const Block& block, int row) : Cursor(p, kRole, block) {
    // A swizzled operand is a series of boxes with lines of 128 bytes. Chunk c of line l lies at c ^ (l % 8).
    const int twist = source_.swizzled ? Lane() % 8 * 16 : 0;
    if (source_.permuted) {
      Place(row + Lane() % 16, 0);
      twist_ = Keep(twist);
      step_ = Keep(source_.swizzled ? source_.box_step : kSwizzledLine);
    } else if (interleaved()) {
      const int first = row + Lane() / 16 * 16;
      const auto place = [&](int r) {
        return source_.swizzled ? r / kSwizzledLine * source_.box_step + (r % kSwizzledLine ^ twist) : r;
      };
      Place(place(first), Lane() % 16);
      step_ = Keep(place(first + 32) - place(first));
    } else {
      Place(row + Lane() / 4, Lane() % 4 * 2);
    }
  }

  template <int kDepth, int kStrips>
  SPLITK_DEVICE void Load(uint32_t (&r)[kDepth][kStrips], int stage, int k) const {
    const int at = At(stage, k);
    if constexpr (kMayPermute) {
      if (source_.permuted) return LoadPermuted(r, At(stage, 0), k);
    }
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
  // Gives a lane k = 4t to 4t + 3 instead, which is right if the other operand is read in the same way.
  template <int kDepth, int kStrips>
  SPLITK_DEVICE void LoadPermuted(uint32_t (&r)[kDepth][kStrips], int at, int k) const {
#pragma unroll
    for (int i = 0; i < CeilDiv(kDepth, 2) * CeilDiv(kStrips, 2); ++i) {
      const int d = i / CeilDiv(kStrips, 2) * 2, s = i % CeilDiv(kStrips, 2) * 2;
      // Where there is no second strip or step, its lanes point at the first one's lines.
      const uint32_t first = k + d * 16 + (kDepth == 1 ? 0 : Lane() & 16);
      const int line = at + (s * 8 - (kStrips == 1 ? Lane() & 8 : 0)) * pitch_;
      const int chunk = first / kSwizzledLine * step_ + (first % kSwizzledLine ^ twist_);
      uint32_t m[4];
      ptx::LoadMatrices<false>(ptx::SharedAddress(shared_memory) + line + chunk, m[0], m[1], m[2], m[3]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (d + j / 2 < kDepth && s + j % 2 < kStrips) r[d + j / 2][s + j % 2] = m[j];
      }
    }
  }

  // A transposing load of 16-bit elements gives a lane two neighbouring rows, which become its two strips.
  template <int kStrips>
  SPLITK_DEVICE void LoadInterleaved(uint32_t (&r)[kStrips], int at) const {
    static_assert(kStrips == 4 || kStrips == 8);
#pragma unroll
    for (int s = 0; s < kStrips; s += 4) {
      uint32_t m[4];
      ptx::LoadMatrices<true>(ptx::SharedAddress(shared_memory) + at + s / 4 * step_, m[0], m[1], m[2], m[3]);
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

  int twist_ = 0;
  int step_ = 0;  // Bytes to the next 128 of K when permuted, and to the next 32 rows when interleaved.
};

// f32, or bf16 widened to it.
template <Role kRole>
class FloatReader : HalfReader<kRole> {
  using Cursor::At, Cursor::interleaved, Cursor::k_outer, Cursor::pitch_, Cursor::Place, Cursor::source_;

 public:
  SPLITK_DEVICE FloatReader(const StagedParams& p, const Block& block, int row) : HalfReader<kRole>(p, block, row) {
    if (source_.dtype == DType::kF32) Place(row + (Lane() / 4 << interleaved()), Lane() % 4 * 2);
  }

  template <int kDepth, int kStrips>
  SPLITK_DEVICE void Load(float (&r)[kDepth][kStrips][4], int stage, int k) const {
    // Visits each pair of neighbours along K, with the first one's k.
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kDepth * kStrips * 2; ++i)
        visit(i / 2 / kStrips, i / 2 % kStrips, i % 2, i / 2 / kStrips * 16 + i % 2 * 8);
    };
    const auto set = [&](int d, int s, int pair, float x, float y) {
      r[d][s][2 * pair] = x, r[d][s][2 * pair + 1] = y;
    };
    const int at = At(stage, k);
    if (source_.dtype == DType::kBF16) {
      uint32_t bits[kDepth][kStrips][2];
      HalfReader<kRole>::Load(bits, stage, k);
      for_each([&](int d, int s, int pair, int) {
        set(d, s, pair, __uint_as_float(bits[d][s][pair] << 16), __uint_as_float(bits[d][s][pair] & 0xffff0000u));
      });
    } else if (interleaved()) {
      for_each([&](int d, int s, int pair, int dk) {
        if (s % 2 != 0) return;
        const float2 x = this->template ReadInterleaved<float, float2, kStrips>(at, s, dk);
        const float2 y = this->template ReadInterleaved<float, float2, kStrips>(at, s, dk + 1);
        set(d, s, pair, Move<kB>(x.x), Move<kB>(y.x));
        if (s + 1 < kStrips) set(d, s + 1, pair, Move<kB>(x.y), Move<kB>(y.y));
      });
    } else if (source_.aligned && !k_outer()) {
      for_each([&](int d, int s, int pair, int dk) {
        const float2 x = Read<float2>(at + s * 8 * pitch_ + dk * 4);
        set(d, s, pair, Move<kA>(x.x), Move<kA>(x.y));
      });
    } else {
      this->template WithElements<float>(at, [&](auto element) {
        for_each([&](int d, int s, int pair, int dk) { set(d, s, pair, element(s, dk), element(s, dk + 1)); });
      });
    }
  }

  template <int kDepth, int kStrips>
  SPLITK_DEVICE void Round(float (&r)[kDepth][kStrips][4]) const {
    if (source_.rounded) return;
#pragma unroll
    for (int i = 0; i < kDepth * kStrips * 4; ++i) {
      float& value = r[i / 4 / kStrips][i / 4 % kStrips][i % 4];
      value = ptx::RoundToTf32(value);
    }
  }

 private:
  // For operand kIn, the load's two registers are not neighbours in the instruction. A real operation keeps the move in
  // this layout's branch; the compiler would otherwise put it after the branches, where every layout pays for it.
  template <Role kIn>
  static SPLITK_DEVICE float Move(float value) {
    return kIn == kRole ? __uint_as_float(__float_as_uint(value) * gridDim.z) : value;
  }
};

// f64, whose instruction is 4 deep: a lane holds k = t, t + 4, and so on.
class DoubleReader : Cursor {
 public:
  SPLITK_DEVICE DoubleReader(const StagedParams& p, Role role, const Block& block, int row) : Cursor(p, role, block) {
    Place(row + Lane() / 4, Lane() % 4);
  }

  template <int kStrips, int kValues>
  SPLITK_DEVICE void Load(double (&r)[kStrips][kValues], int stage, int k) const {
    WithElements<double>(At(stage, k), [&](auto element) {
#pragma unroll
      for (int i = 0; i < kStrips * kValues; ++i) r[i % kStrips][i / kStrips] = element(i % kStrips, i / kStrips * 4);
    });
  }
};

// After products with interleaved strips of B, a lane has columns 4t to 4t + 3 of each 16. This deals them out as
// usual. Interleaved rows need no such step: they stay in their fragment, and the stores follow them.
template <int kRows, int kCols, class Acc>
SPLITK_DEVICE void OrderColumns(Acc (&sums)[kRows * kCols][4]) {
  const int from = (Lane() & ~3) + Lane() % 4 / 2;
#pragma unroll
  for (int n = 0; n < kRows * (kCols / 2) * 2; ++n) {
    const int f = n / 2 / (kCols / 2) * kCols + n / 2 % (kCols / 2) * 2, e = n % 2 * 2;
    const Acc mine[] = {sums[f][e], sums[f + 1][e], sums[f][e + 1], sums[f + 1][e + 1]};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Acc low = __shfl_sync(~0u, mine[i % 2], from + i / 2 * 2);
      const Acc high = __shfl_sync(~0u, mine[2 + i % 2], from + i / 2 * 2);
      sums[f + i / 2][e + i % 2] = Lane() % 2 ? high : low;
    }
  }
}

}  // namespace splitk
