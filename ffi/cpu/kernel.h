// The CPU's kernel. tile.cc includes this once for each instruction set, in a namespace that defines the vectors
// Floats and Doubles and their MultiplyAdd, so it has no include guard, and includes only its own other half.
//
// One chain at a time, both operands are staged as floats or doubles, and blocks of sums are built in registers: an
// element of `a` is broadcast and multiplied by vectors that run across `b`'s columns. Lanes never mix, so whatever
// the lanes beyond the last column hold reaches no wanted sum.

// Short enough to keep rounding errors small, and for a chain of int8 products to be exact in a float.
constexpr int kChain = 128;
constexpr int kCacheLine = 64;

#include "ffi/cpu/reader.h"

// An odd number of cache lines, so that a column spreads over all of the cache's sets.
template <class Real>
constexpr int PitchFor(int width) {
  constexpr int kLineElements = kCacheLine / sizeof(Real);
  return (CeilDiv(width, kLineElements) | 1) * kLineElements;
}

// Uninitialised, and aligned to a cache line.
template <class Real>
class Buffer {
 public:
  explicit Buffer(int size)
      : lines_(size > 0 ? new Line[CeilDiv(size * static_cast<int>(sizeof(Real)), kCacheLine)] : nullptr) {}

  Real* get() const { return reinterpret_cast<Real*>(lines_.get()); }

 private:
  struct alignas(kCacheLine) Line {
    Real elements[kCacheLine / sizeof(Real)];
  };
  std::unique_ptr<Line[]> lines_;
};

// Stages one block of a tile's operand, a chain at a time.
template <class Real>
class Stager {
 public:
  static constexpr int kLanes = sizeof(Floats) / sizeof(Real);

  // Element (row, k) of the chain is at data[row * row_stride + k * k_stride].
  struct Panel {
    const Real* data;
    int row_stride, k_stride;
  };

  Stager(const Matrix& matrix, const ScaledPart& scaled, int rows, int64_t k)
      : matrix_(matrix),
        read_(matrix, scaled),
        rows_(rows),
        k_(k),
        pitch_(PitchFor<Real>(rows)),
        buffer_(std::max(kChain * pitch_, rows * kChainPitch) + kLanes) {}

  int rows() const { return rows_; }

  // In whichever orientation the operand has.
  Panel Stage(int64_t first, int count) {
    if (matrix_.row_stride <= 1) return StageAcross(first, count);
    read_.Rows(0, rows_, first, count, buffer(), kChainPitch);
    return {buffer(), kChainPitch, 1};
  }

  // With a row stride of 1, and whole vectors readable at every k.
  Panel StageAcross(int64_t first, int count) {
    // Narrow rows that lie end to end keep that layout: a vector then overlaps the next k.
    if (matrix_.row_stride <= 1 && matrix_.col_stride == rows_ && rows_ <= 2 * kLineElements && !read_.scales()) {
      const bool followed = (k_ - first - count) * rows_ >= kLanes;
      if (followed && SizeOf(matrix_.dtype) == sizeof(Real)) {
        return {static_cast<const Real*>(matrix_.data) + first * rows_, 1, rows_};
      }
      read_.Flat(first * rows_, count * rows_, buffer());
      std::fill_n(buffer() + count * rows_, kLanes, 0);
      return {buffer(), 1, rows_};
    }
    if (first == 0 && rows_ % kLanes != 0) {
      for (int k = 0; k < count; ++k) std::fill_n(buffer() + k * pitch_ + rows_ / kLanes * kLanes, kLanes, 0);
    }
    if (matrix_.row_stride <= 1) {
      read_.Columns(rows_, first, count, buffer(), pitch_);
    } else {
      Transpose(first, count);
    }
    return {buffer(), 1, pitch_};
  }

 private:
  static constexpr int kLineElements = kCacheLine / sizeof(Real);
  static constexpr int kChainPitch = PitchFor<Real>(kChain);

  Real* buffer() const { return buffer_.get(); }

  // A vector's worth of rows at a time. With both sides' strides fixed, a compiler interleaves them with shuffles.
  void Transpose(int64_t first, int count) {
    alignas(kCacheLine) Real lines[kLanes][kChain], vectors[kChain][kLanes];
    for (int row = 0; row < rows_; row += kLanes) {
      const int height = std::min(kLanes, rows_ - row);
      read_.Rows(row, height, first, count, lines[0], kChain);
      for (int i = height; i < kLanes; ++i) std::fill_n(lines[i], count, 0);
      for (int k = 0; k < count; ++k) {
        for (int i = 0; i < kLanes; ++i) vectors[k][i] = lines[i][k];
      }
      Real* const to = buffer() + row;
      for (int k = 0, pitch = pitch_; k < count; ++k) std::memcpy(to + k * pitch, vectors[k], sizeof(vectors[k]));
    }
  }

  const Matrix matrix_;
  const Reader<Real> read_;
  const int rows_;
  const int64_t k_;
  const int pitch_;
  Buffer<Real> buffer_;
};

// Makes one operand of a tile from its load, a chain at a time. A plain operand is only staged. The work is in two
// steps, so that the operands of a diagonal tile can share the first.
template <class Real>
class Loader {
 public:
  using Panel = typename Stager<Real>::Panel;

  Loader(const OperandLoad& load, const ScaledPart& scaled, int rows, int64_t k)
      : rows_(rows),
        pitch_(PitchFor<Real>(rows + kLanes)),
        weights_(load.weights.matrix),
        type_(load.type),
        joins_(load.blocks.size() > 1 || load.shift.matrix.present),
        rounds_(Rounds(load)),
        shift_(joins_ ? rows + kLanes : 0),
        joined_(joins_ ? kChain * pitch_ : 0),
        finished_(finishes() ? kChain * pitch_ : 0) {
    stagers_.reserve(load.blocks.size());
    for (const LoadPart& block : load.blocks)
      stagers_.emplace_back(block.matrix, scaled, static_cast<int>(block.rows), k);
    for (int i = 0; joins_ && i < kChain; ++i) std::fill_n(joined_.get() + i * pitch_ + rows, kLanes, 0);
    const Matrix& shift = load.shift.matrix;
    for (int i = 0; shift.present && i < rows; ++i)
      shift_[i] = static_cast<const Real*>(shift.data)[i * shift.row_stride];
  }

  // The whole operand, in whichever orientation is cheapest.
  Panel Stage(int64_t first, int count) {
    return joins_ || finishes() ? Finish(Join(first, count), first, count) : stagers_[0].Stage(first, count);
  }

  // The blocks side by side, less the shift, as Stager::StageAcross lays them out. A block's last vector runs into the
  // next block's rows, which are written afterwards.
  Panel Join(int64_t first, int count) {
    if (!joins_) return stagers_[0].StageAcross(first, count);
    int row = 0;
    for (Stager<Real>& stager : stagers_) {
      const Panel from = stager.StageAcross(first, count);
      for (const int end = row + stager.rows(), begin = row; row < end; row = std::min(row + kLanes, end)) {
        const Vector shift = Read(shift_.data() + row);
        Real* const to = joined_.get() + row;
        for (int k = 0, pitch = pitch_; k < count; ++k) {
          Write(to + k * pitch, Read(from.data + k * from.k_stride + (row - begin)) - shift);
        }
      }
    }
    return {joined_.get(), 1, pitch_};
  }

  // Weighs and rounds what Join gave.
  Panel Finish(const Panel& joined, int64_t first, int count) {
    if (!finishes()) return joined;
    Weigh(joined, first, count);
    if constexpr (std::is_same_v<Real, float>) {
      if (rounds_) type_ == DType::kBF16 ? Round<ToBF16, FromBF16>(count) : Round<ToF16, FromF16>(count);
    }
    return {finished_.get(), 1, pitch_};
  }

 private:
  using Vector = std::conditional_t<std::is_same_v<Real, double>, Doubles, Floats>;
  static constexpr int kLanes = Stager<Real>::kLanes;

  // Whether an element may be a number that the operand's type lacks.
  static bool Rounds(const OperandLoad& load) {
    if (BitsOf(load.type) != 16) return false;
    const auto too_fine = [&](const LoadPart& x) { return x.matrix.dtype != load.type && BitsOf(x.matrix.dtype) > 8; };
    return load.shift.matrix.present || load.weights.matrix.present || std::ranges::any_of(load.blocks, too_fine);
  }

  static Vector Read(const Real* from) {
    Vector x;
    std::memcpy(&x, from, sizeof(x));
    return x;
  }

  static void Write(Real* to, Vector x) { std::memcpy(to, &x, sizeof(x)); }

  bool finishes() const { return rounds_ || weights_.present; }

  void Weigh(Panel from, int64_t first, int count) {
    const Real one = 1;
    const Real* const weights = weights_.present ? static_cast<const Real*>(weights_.data) : &one;
    const int64_t stride = weights_.col_stride;
    Real* const to = finished_.get();
    for (int k = 0, rows = rows_, pitch = pitch_; k < count; ++k) {
      const Real weight = weights[(first + k) * stride];
      for (int row = 0; row < rows; row += kLanes)
        Write(to + k * pitch + row, Read(from.data + k * from.k_stride + row) * weight);
    }
  }

  template <uint16_t (*kNarrow)(float), float (*kWiden)(uint16_t)>
  void Round(int count) {
    const int width = RoundUp(rows_, kLanes);
    for (int k = 0; k < count; ++k) {
      Real* const line = finished_.get() + k * pitch_;
      for (int i = 0; i < width; ++i) line[i] = kWiden(kNarrow(line[i]));
    }
  }

  const int rows_, pitch_;
  const Matrix weights_;
  const DType type_;
  const bool joins_, rounds_;
  std::vector<Stager<Real>> stagers_;
  std::vector<Real> shift_;  // Zeros if there is none: subtracting them changes no number, not even the sign of a zero.
  const Buffer<Real> joined_, finished_;
};

template <class Acc>
class Kernel {
 public:
  static void Run(const Tile& tile, Acc* sums) {
    Loader<Real> a_loader(tile.a, tile.a_scaled, tile.rows, tile.k), b_loader(tile.b, tile.b_scaled, tile.cols, tile.k);
    const int pitch = SumsPitch(tile.cols);
    for (int64_t first = 0; first < tile.k; first += kChain) {
      const int count = static_cast<int>(std::min<int64_t>(kChain, tile.k - first));
      const Panel joined = b_loader.Join(first, count);
      const Panel b = b_loader.Finish(joined, first, count);
      const Panel a = tile.diagonal ? a_loader.Finish(joined, first, count) : a_loader.Stage(first, count);
      for (int col = 0; col < tile.cols; col += 2 * kLanes) {
        const int rows = tile.diagonal ? std::min(tile.rows, col + 2 * kLanes) : tile.rows;
        const bool wide = tile.cols - col > kLanes;
        const int blocks = CeilDiv(rows, wide ? kWideRows : kNarrowRows);
        for (int block = 0, row = 0; block < blocks; ++block) {
          const int height = (rows - row) / (blocks - block);
          const Block work = {a.data + row * a.row_stride, b.data + col, a.row_stride, a.k_stride, b.k_stride, count,
                              sums + row * pitch + col,    pitch};
          wide ? Multiply<kWideRows, 2>(work, height) : Multiply<kNarrowRows, 1>(work, height);
          row += height;
        }
      }
    }
  }

 private:
  using Real = RealOf<Acc>;
  using Vector = std::conditional_t<std::is_same_v<Real, double>, Doubles, Floats>;
  using Panel = typename Stager<Real>::Panel;
  static constexpr int kLanes = Stager<Real>::kLanes;
  // The most rows of a block that is two vectors wide, and one. Either fits 16 registers.
  static constexpr int kWideRows = 6, kNarrowRows = 8;

  struct Block {
    const Real *a, *b;
    int64_t a_row_stride, a_k_stride, b_k_stride;
    int count;
    Acc* sums;
    int pitch;
  };

  template <int kRows, int kVectors>
  static void Multiply(const Block& block, int rows) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return Multiply<kRows - 1, kVectors>(block, rows);
    }
    Vector chains[kRows][kVectors] = {};
    const Real *a = block.a, *b = block.b;
    for (int k = 0; k < block.count; ++k) {
      Vector columns[kVectors];
#pragma GCC unroll 2
      for (int j = 0; j < kVectors; ++j)
        std::memcpy(&columns[j], b + k * block.b_k_stride + j * kLanes, sizeof(Vector));
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        const Vector element = a[i * block.a_row_stride + k * block.a_k_stride] - Vector{};  // Broadcasts, even -0.
#pragma GCC unroll 2
        for (int j = 0; j < kVectors; ++j) chains[i][j] = MultiplyAdd(element, columns[j], chains[i][j]);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 2
      for (int j = 0; j < kVectors; ++j) AddChain(chains[i][j], block.sums + i * block.pitch + j * kLanes);
    }
  }

  static void AddChain(Vector chain, Acc* sums) {
    if constexpr (std::is_integral_v<Acc>) {
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] = Add(sums[lane], static_cast<Acc>(chain[lane]));
    } else {
      Vector sum;
      std::memcpy(&sum, sums, sizeof(sum));
      sum += chain;
      std::memcpy(sums, &sum, sizeof(sum));
    }
  }
};
