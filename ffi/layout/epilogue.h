// The one epilogue: from a finished sum to a stored element. Every multiply-add is explicit, and the build turns
// contraction off, so the bits do not depend on the kernel that it is inlined into.
#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "ffi/layout/problem.h"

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

// The type that the epilogue computes in, for sums of type float, double or int32_t.
template <class Acc>
using RealOf = std::conditional_t<std::is_same_v<Acc, double>, double, float>;

template <class Real>
SPLITK_INLINE Real TimesSigmoid(Real x, Real logit) {
#ifdef __CUDA_ARCH__
  // The special function unit is good to a few units in the last place, and needs no branches.
  if constexpr (std::is_same_v<Real, float>) {
    return __fdividef(x, 1 + __expf(-logit));
  } else
#endif
  {
    return x / (1 + std::exp(-logit));
  }
}

// What the epilogue needs from memory for a few elements. A GPU gets this while it waits for their sums.
template <class Real, int kCount>
struct Terms {
  Real alpha[kCount], addend[kCount];
};

// What stands in for an operand that is absent. Adding -0 changes no number, not even the sign of a zero.
SPLITK_INLINE double DefaultOf(const Epilogue& e, Role role) {
  return role == kAlpha ? e.alpha_value : role == kBeta ? e.beta_value : -0.0;
}

// `load(matrix, role, values)` reads the matching elements of an operand that is present.
template <class Real, int kCount, class Load>
SPLITK_INLINE Terms<Real, kCount> FetchTerms(const Epilogue& e, Load load) {
  const auto fetch = [&](const Matrix& matrix, Role role, Real(&values)[kCount]) {
    for (Real& value : values) value = static_cast<Real>(DefaultOf(e, role));
    if (matrix.present) load(matrix, role, values);
  };
  Terms<Real, kCount> t;
  fetch(e.alpha, kAlpha, t.alpha);
  fetch(e.bias, kBias, t.addend);
  if (e.c.present) {
    Real beta[kCount], c[kCount];
    fetch(e.beta, kBeta, beta);
    fetch(e.c, kC, c);
    for (int i = 0; i < kCount; ++i) t.addend[i] = beta[i] == 0 ? t.addend[i] : std::fma(beta[i], c[i], t.addend[i]);
  }
  return t;
}

// Turns sums into results, a few at a time so that a GPU branches once for all of them.
template <class Real, int kCount>
SPLITK_INLINE void ApplyEpilogue(const Terms<Real, kCount>& terms, Activation activation, Real (&x)[kCount]) {
  for (int i = 0; i < kCount; ++i) x[i] = std::fma(terms.alpha[i], x[i], terms.addend[i]);
  if (activation == Activation::kNone) return;
  if (activation == Activation::kRelu) {
    for (Real& value : x) value = value < 0 ? Real{0} : value;
    return;
  }
  // The tanh form of gelu is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x^3)), and silu is x * sigmoid(x).
  constexpr Real kLinear = static_cast<Real>(1.5957691216057308);
  constexpr Real kCubic = static_cast<Real>(1.5957691216057308 * 0.044715);
  for (Real& value : x) {
    const Real logit = activation == Activation::kGelu ? value * std::fma(value * value, kCubic, kLinear) : value;
    value = TimesSigmoid(value, logit);
  }
}

// Stores the elements of one batch entry, one by one.
template <class Acc>
class Writer {
 public:
  // `offset` moves the output alone, to one slice of the partials.
  SPLITK_INLINE Writer(const Epilogue& epilogue, const Batch& batch, uint32_t entry, int64_t offset = 0)
      : e_(epilogue) {
    offsets_[kOut] = batch.Offset(kOut, entry) + offset;
    if (e_.plain) return;
    for (Role role : {kAlpha, kBeta, kC, kBias}) offsets_[role] = batch.Offset(role, entry);
  }

  SPLITK_INLINE void operator()(int64_t row, int64_t col, Acc sum) const {
    using Real = RealOf<Acc>;
    const auto index = [&](const Matrix& matrix, Role role) {
      return offsets_[role] + row * matrix.row_stride + col * matrix.col_stride;
    };
    if constexpr (std::is_integral_v<Acc>) {
      if (e_.out.dtype == DType::kI32) return StoreAs(e_.out.data, DType::kI32, index(e_.out, kOut), sum);
    }
    Real value[] = {static_cast<Real>(sum)};
    if (!e_.plain) {
      const auto load = [&](const Matrix& matrix, Role role, Real(&loaded)[1]) {
        loaded[0] = LoadAs<Real>(matrix.data, matrix.dtype, index(matrix, role));
      };
      ApplyEpilogue(FetchTerms<Real, 1>(e_, load), e_.activation, value);
    }
    StoreAs(e_.out.data, e_.out.dtype, index(e_.out, kOut), value[0]);
  }

 private:
  const Epilogue& e_;
  int64_t offsets_[kRoles] = {};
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
