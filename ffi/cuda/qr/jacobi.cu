// The SVD of a small square matrix by one-sided Jacobi, in one block and in double precision.
//
// Shared memory holds [A | I]. Pairs of rows are rotated until the rows of the left half are orthogonal, which leaves
// [S V^H | U^H]. Rows are rotated, not columns, because the R of a QR factorisation then needs fewer sweeps, and
// because each column's error stays small beside that column.
#include "ffi/cuda/qr/params.h"
#include "ffi/cuda/qr/scalar.cuh"

namespace splitk::qr {
namespace {

constexpr int kMaxRows = MaxSvdColumns(Scalar::kF64);
constexpr int kMaxSweeps = 100;
// The largest entry is scaled to 2^kScaled, and a row whose sum of squares is under 2^kNegligible is left alone. The
// product of two sums of squares is then in range.
constexpr int kScaled = 200, kNegligible = -400;

template <class W>
SPLITK_DEVICE W SumOverPair(W x) {
#pragma unroll
  for (int distance = kLanesPerPair / 2; distance > 0; distance /= 2) x = x + Swap(x, distance);
  return x;
}

// Makes two rows orthogonal, unless they are so already. All lanes of a warp call it; those with no pair give n = 0.
template <class W>
SPLITK_DEVICE bool Rotate(W* p, W* q, int n, double tolerance2) {
  const int lane = threadIdx.x % kLanesPerPair;
  double pp = 0, qq = 0;
  W pq{};
#pragma unroll 4
  for (int i = lane; i < n; i += kLanesPerPair) {
    pp += Abs2(p[i]);
    qq += Abs2(q[i]);
    pq = Fma(p[i], Conj(q[i]), pq);
  }
  pp = SumOverPair(pp), qq = SumOverPair(qq), pq = SumOverPair(pq);
  if (!(Abs2(pq) > tolerance2 * pp * qq) || min(pp, qq) < PowerOfTwo<double>(kNegligible)) return false;

  const double half_gap = (qq - pp) / 2, inverse = rsqrt(fma(half_gap, half_gap, Abs2(pq)));
  const double cosine2 = fma(fabs(half_gap) / 2, inverse, 0.5), secant = rsqrt(cosine2), cosine = cosine2 * secant;
  const W sine = pq * (copysign(inverse / 2, half_gap) * secant);
#pragma unroll 4
  for (int i = lane; i < 2 * n; i += kLanesPerPair) {
    const W x = p[i], y = q[i];
    p[i] = Fma(-sine, y, x * cosine);
    q[i] = Fma(Conj(sine), x, y * cosine);
  }
  return true;
}

// One sweep is a round-robin tournament of the rows. Returns whether they became orthogonal.
template <class W>
SPLITK_DEVICE bool Orthogonalise(W* rows, int n, double tolerance2) {
  const int pitch = SvdPitch(n), pair = threadIdx.x / kLanesPerPair, rounds = (n - 1) | 1;
  for (int sweep = 0; sweep < kMaxSweeps; ++sweep) {
    bool rotated = false;
    for (int round = 0; round < rounds; ++round) {
      const int p = round + pair - (round + pair >= rounds ? rounds : 0);
      const int q = pair == 0 ? rounds : round - pair + (round < pair ? rounds : 0);
      const bool plays = 2 * pair < n && q < n;
      rotated |= Rotate(rows + p * pitch, rows + q * pitch, plays ? n : 0, tolerance2);
      __syncthreads();
    }
    if (!__syncthreads_or(rotated)) return true;
  }
  return false;
}

template <class T>
__global__ void __launch_bounds__(kMaxRows / 2 * kLanesPerPair) Svd(const SvdParams p) {
  using R = RealOf<T>;
  using W = std::conditional_t<Real<T>, double, Complex<double>>;
  extern __shared__ Complex<double> shared[];
  __shared__ int largest, places[kMaxRows];
  __shared__ double values[kMaxRows], left_scales[kMaxRows], right_scales[kMaxRows];
  W* const rows = reinterpret_cast<W*>(shared);
  const int n = p.n, pitch = SvdPitch(n), thread = threadIdx.x, threads = blockDim.x;
  const int64_t entry = blockIdx.x;
  const T* const a = static_cast<const T*>(p.a) + entry * n * n;

  if (thread == 0) largest = 0;
  __syncthreads();
  int own_largest = 0;
  for (int i = thread; i < n * n; i += threads) own_largest = max(own_largest, Magnitude(Cast<W>(a[i])));
  atomicMax(&largest, own_largest);
  __syncthreads();
  const int shift = ShiftTo<double>(kScaled, largest);
  for (int i = thread; i < n * n; i += threads) {
    const int row = i / n, col = i % n;
    rows[row * pitch + col] = Cast<W>(a[i]) * PowerOfTwo<double>(shift);
    rows[row * pitch + n + col] = Cast<W>(row == col ? 1.0 : 0.0);
  }
  __syncthreads();

  const bool finite = ExponentOf<double>(largest) <= kBias<double>;
  const bool solved = finite && Orthogonalise(rows, n, sizeof(R) == 4 ? 0x1p-54 : n * 0x1p-104);

  for (int row = thread; row < n; row += threads) {
    double left = 0, right = 0;
    for (int i = 0; i < n; ++i) left += Abs2(rows[row * pitch + i]), right += Abs2(rows[row * pitch + n + i]);
    // Rounding in the rotations stretches both halves of a row alike, so the right half's length cancels it.
    right_scales[row] = solved ? 1 / sqrt(right) : NAN;
    left_scales[row] = !solved ? NAN : left < 0x1p-1000 ? 0 : 1 / sqrt(left);
    values[row] = sqrt(left) * right_scales[row];
  }
  __syncthreads();
  for (int row = thread; row < n; row += threads) {
    int place = 0;
    for (int i = 0; i < n; ++i) place += i < row ? !(values[i] < values[row]) : values[i] > values[row];
    places[row] = place;
    static_cast<R*>(p.s)[entry * n + place] = static_cast<R>(values[row] * PowerOfTwo<double>(-shift));
  }
  __syncthreads();
  for (int i = thread; i < n * n; i += threads) {
    const int row = i / n, col = i % n;
    const W* const from = rows + row * pitch + col;
    static_cast<T*>(p.vh)[(entry * n + places[row]) * n + col] = Cast<T>(from[0] * left_scales[row]);
    static_cast<T*>(p.u)[(entry * n + col) * n + places[row]] = Cast<T>(Conj(from[n]) * right_scales[row]);
  }
}

}  // namespace

const void* SvdKernel(Scalar scalar) {
  void (*const kernels[])(SvdParams) = {Svd<float>, Svd<double>, Svd<Complex<float>>, Svd<Complex<double>>};
  return reinterpret_cast<const void*>(kernels[static_cast<int>(scalar)]);
}

}  // namespace splitk::qr
