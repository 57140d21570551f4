// The half of kernel.h that turns an operand's stored elements into floats or doubles, and applies its scales.

// Converts `lines` runs of `width` neighbouring elements, the first of which starts at element `first`.
template <DType kType, class Real>
void ConvertLines(const void* from, int64_t first, int64_t from_pitch, Real* __restrict to, int to_pitch, int lines,
                  int width) {
  for (int line = 0; line < lines; ++line, first += from_pitch, to += to_pitch) {
    int i = 0;
    if constexpr (BitsOf(kType) == 4) {
      if (first % 2 != 0) to[i++] = Element<kType, Real>(from, first);
      const uint8_t* const bytes = static_cast<const uint8_t*>(from) + (first + i) / 2;
      const int pairs = (width - i) / 2;
      for (int j = 0; j < pairs; ++j) {
        to[i + 2 * j] = FromNibble<kType>(bytes[j] & 15);
        to[i + 2 * j + 1] = FromNibble<kType>(bytes[j] >> 4);
      }
      i += 2 * pairs;
    }
    for (; i < width; ++i) to[i] = Element<kType, Real>(from, first + i);
  }
}

// Reads one array of any type.
template <class Real>
class Converter {
 public:
  explicit Converter(const Matrix& matrix) : matrix_(matrix) {
#define SPLITK_CONVERTER(type, bits, numpy, xla) ConvertLines<DType::type, Real>,
    constexpr decltype(convert_) kConverters[] = {SPLITK_TYPES(SPLITK_CONVERTER)};
#undef SPLITK_CONVERTER
    convert_ = kConverters[static_cast<int>(matrix.dtype)];
  }

  const Matrix& matrix() const { return matrix_; }

  void operator()(int64_t first, int64_t from_pitch, Real* to, int to_pitch, int lines, int width) const {
    convert_(matrix_.data, first + matrix_.odd, from_pitch, to, to_pitch, lines, width);
  }

 private:
  Matrix matrix_;
  void (*convert_)(const void*, int64_t, int64_t, Real*, int, int, int);
};

// Reads pieces of one block of a tile's operand: at most kMaxCpuTile rows by kChain of K.
template <class Real>
class Reader {
 public:
  Reader(const Matrix& matrix, const ScaledPart& scaled)
      : codes_(matrix), scales_(scaled.scaling.scales.matrix), zeros_(scaled.scaling.zeros.matrix), scaled_(scaled) {}

  bool scales() const { return scaled_.scaling.present(); }

  // Neighbouring elements of an operand without scales.
  void Flat(int64_t first, int count, Real* to) const { codes_(first, 0, to, 0, 1, count); }

  // A line of `to` for each row, if K is contiguous.
  void Rows(int row, int rows, int64_t k, int count, Real* to, int pitch) const {
    const Matrix& x = codes_.matrix();
    codes_(row * x.row_stride + k * x.col_stride, x.row_stride, to, pitch, rows, count);
    if (scales()) Scale(RowSpan(row, rows), KSpan(k, count), to, pitch);
  }

  // A line of `to` for each k, if the rows are contiguous.
  void Columns(int rows, int64_t k, int count, Real* to, int pitch) const {
    const Matrix& x = codes_.matrix();
    codes_(k * x.col_stride, x.col_stride, to, pitch, count, rows);
    if (scales()) Scale(KSpan(k, count), RowSpan(0, rows), to, pitch);
  }

 private:
  static constexpr int kLongestLine = std::max(kMaxCpuTile, kChain);

  // A range along one axis of the whole operand.
  struct Span {
    int64_t first;
    int size;
    int64_t block, Matrix::*stride;
  };

  Span RowSpan(int row, int rows) const {
    return {scaled_.row + row, rows, scaled_.scaling.block_rows, &Matrix::row_stride};
  }
  Span KSpan(int64_t k, int count) const {
    return {scaled_.k + k, count, scaled_.scaling.block_k, &Matrix::col_stride};
  }

  // A table's entry for each element of a line.
  static void Spread(const Converter<Real>& table, const Span& across, int64_t block, const Span& along, Real* to) {
    const int64_t first = along.first / along.block, stride = table.matrix().*along.stride;
    const int count = static_cast<int>((along.first + along.size - 1) / along.block - first + 1);
    const int64_t index = block * table.matrix().*across.stride + first * stride;
    Real entries[kLongestLine];
    Real* const read = along.block == 1 ? to : entries;
    stride == 1 ? table(index, 0, read, 0, 1, count) : table(index, stride, read, 1, count, 1);
    if (along.block == 1) return;
    int64_t end = (first + 1) * along.block - along.first;
    for (int entry = 0, i = 0; entry < count; ++entry, end += along.block) {
      for (const int stop = static_cast<int>(std::min<int64_t>(end, along.size)); i < stop; ++i) to[i] = entries[entry];
    }
  }

  void Scale(const Span& across, const Span& along, Real* to, int pitch) const {
    Real scales[kLongestLine], zeros[kLongestLine];
    std::fill_n(zeros, along.size, 0);
    int64_t block = across.first / across.block, end = (block + 1) * across.block - across.first;
    for (int line = 0; line < across.size; ++block, end += across.block) {
      Spread(scales_, across, block, along, scales);
      if (zeros_.matrix().present) Spread(zeros_, across, block, along, zeros);
      for (; line < std::min<int64_t>(end, across.size); ++line) Apply(scales, zeros, to + line * pitch, along.size);
    }
  }

  void Apply(const Real* __restrict scales, const Real* __restrict zeros, Real* __restrict x, int count) const {
    const DType type = scaled_.scaling.type;
    if (type == DType::kBF16) {
      for (int i = 0; i < count; ++i) x[i] = FromBF16(ToBF16((x[i] - zeros[i]) * scales[i]));
    } else if (type == DType::kF16) {
      for (int i = 0; i < count; ++i) x[i] = FromF16(ToF16((x[i] - zeros[i]) * scales[i]));
    } else {
      for (int i = 0; i < count; ++i) x[i] = (x[i] - zeros[i]) * scales[i];
    }
  }

  const Converter<Real> codes_, scales_, zeros_;
  const ScaledPart scaled_;
};
