// Puts tall QR and small SVD on a stream. Both throw std::invalid_argument for a problem that they cannot take.
#pragma once

#include <cuda_runtime.h>

#include "ffi/cuda/qr/params.h"
#include "ffi/layout/plan.h"

namespace splitk::qr {

// The factors of [a | b]. Level has the shapes. `b` and `q` may be null.
struct QrProblem {
  Scalar scalar;
  int64_t batch, rows, cols, a_cols;
  const void *a, *b;
  void *q, *r;
};

void LaunchQr(const QrProblem& problem, int multiprocessors, Workspace workspace, cudaStream_t stream);
void LaunchSvd(Scalar scalar, int64_t batch, const SvdParams& params, cudaStream_t stream);

}  // namespace splitk::qr
