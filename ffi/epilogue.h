// The one epilogue: from a finished sum to a stored element. Every multiply-add is explicit, and the build turns
// contraction off, so the bits do not depend on the kernel that it is inlined into.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "ffi/problem.h"

namespace splitk {

template <class Real>
SPLITK_INLINE Real LoadAs(const void* data, DType type, int64_t index) {
  if constexpr (std::is_same_v<Real, float>) {
    if (type == DType::kBF16) return FromBF16(static_cast<const uint16_t*>(data)[index]);
    if (type == DType::kF16) return FromF16(static_cast<const uint16_t*>(data)[index]);
  }
  return static_cast<const Real*>(data)[index];
}

template <class Real>
SPLITK_INLINE void StoreAs(void* data, DType type, int64_t index, Real value) {
  if constexpr (std::is_same_v<Real, float>) {
    if (type != DType::kF32) {
      static_cast<uint16_t*>(data)[index] = type == DType::kBF16 ? ToBF16(value) : ToF16(value);
      return;
    }
  }
  static_cast<Real*>(data)[index] = value;
}

template <class Real>
SPLITK_INLINE Real Activate(Activation activation, Real x) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kRelu) return x < 0 ? Real{0} : x;
  // The tanh form of gelu is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x^3)).
  constexpr Real kLinear = static_cast<Real>(1.5957691216057308);
  constexpr Real kCubic = static_cast<Real>(1.5957691216057308 * 0.044715);
  const Real logit = activation == Activation::kGelu ? x * std::fma(x * x, kCubic, kLinear) : x;
  return x / (Real{1} + std::exp(-logit));
}

// Stores the elements of one batch entry. Acc is float, double or int32_t.
template <class Acc>
class Writer {
 public:
  using Real = std::conditional_t<std::is_same_v<Acc, double>, double, float>;

  // `offset` moves the output alone, to one slice of the partials.
  SPLITK_INLINE Writer(const Epilogue& epilogue, const Batch& batch, uint32_t entry, int64_t offset = 0)
      : e_(epilogue), out_(batch.Offset(kOut, entry) + offset) {
    if (e_.plain) return;
    alpha_ = batch.Offset(kAlpha, entry);
    beta_ = batch.Offset(kBeta, entry);
    c_ = batch.Offset(kC, entry);
    bias_ = batch.Offset(kBias, entry);
  }

  SPLITK_INLINE void operator()(int64_t row, int64_t col, Acc sum) const {
    Store(row, col, e_.plain ? sum : Apply(row, col, sum));
  }

  // The whole epilogue but the store. An integer sum comes back as the bits of a float, which Store expects.
  SPLITK_INLINE Acc Apply(int64_t row, int64_t col, Acc sum) const {
    const auto load = [&](const Matrix& matrix, int64_t offset, Real otherwise) {
      if (!matrix.present) return otherwise;
      return LoadAs<Real>(matrix.data, matrix.dtype, offset + row * matrix.row_stride + col * matrix.col_stride);
    };
    Real addend = load(e_.bias, bias_, -Real{0});
    if (e_.c.present) {
      const Real beta = load(e_.beta, beta_, static_cast<Real>(e_.beta_value));
      if (beta != 0) addend = std::fma(beta, load(e_.c, c_, 0), addend);
    }
    const Real alpha = load(e_.alpha, alpha_, static_cast<Real>(e_.alpha_value));
    return BitCast<Acc>(Activate(e_.activation, std::fma(alpha, static_cast<Real>(sum), addend)));
  }

  SPLITK_INLINE int64_t Index(int64_t row, int64_t col) const {
    return out_ + row * e_.out.row_stride + col * e_.out.col_stride;
  }

  SPLITK_INLINE void Store(int64_t row, int64_t col, Acc value) const {
    const int64_t index = Index(row, col);
    if constexpr (std::is_integral_v<Acc>) {
      if (e_.out.dtype == DType::kI32) return StoreAs(e_.out.data, DType::kI32, index, value);
      StoreAs(e_.out.data, e_.out.dtype, index, e_.plain ? static_cast<float>(value) : BitCast<float>(value));
    } else {
      StoreAs(e_.out.data, e_.out.dtype, index, value);
    }
  }

 private:
  const Epilogue& e_;
  int64_t out_, alpha_ = 0, beta_ = 0, c_ = 0, bias_ = 0;
};

// Integer sums wrap, as XLA's do.
template <class Acc>
SPLITK_INLINE Acc Add(Acc x, Acc y) {
  if constexpr (std::is_integral_v<Acc>) {
    return static_cast<Acc>(static_cast<uint32_t>(x) + static_cast<uint32_t>(y));
  } else {
    return x + y;
  }
}

}  // namespace splitk
