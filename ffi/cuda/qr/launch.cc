#include "ffi/cuda/qr/launch.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "ffi/cuda/host/runtime.h"
#include "ffi/layout/arithmetic.h"
#include "ffi/layout/reject.h"

namespace splitk::qr {
namespace {

struct Tree {
  std::vector<Level> levels;
  int64_t workspace_bytes;
};

// Each level factors the stacked triangles of the one before, in place. Only the addresses depend on the batch.
Tree PlanTree(const QrProblem& p, int tile_rows, int64_t most_slices, void* workspace) {
  Tree tree{};
  const auto take = [&](int64_t elements) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(workspace) + tree.workspace_bytes;
    tree.workspace_bytes += p.batch * elements * BytesOf(p.scalar);
    return reinterpret_cast<void*>(start);
  };
  const int n = static_cast<int>(p.cols);
  Level level{};
  level.a = p.a, level.b = p.b, level.q = p.q;
  level.rows = p.rows, level.cols = n, level.a_cols = static_cast<int>(p.a_cols);
  level.slice_rows = RoundUp(std::max<int64_t>(CeilDiv(p.rows, most_slices), 3 * n), tile_rows);
  while (true) {
    // A second tile takes no longer than a second level.
    if (level.rows <= 2 * tile_rows) level.slice_rows = level.rows;
    level.slices = static_cast<int>(CeilDiv(level.rows, level.slice_rows));
    level.tiles = static_cast<int>(CeilDiv(std::min(level.slice_rows, level.rows), tile_rows));
    level.coefficients = p.q ? take(int64_t{level.slices} * level.tiles * n * 2) : nullptr;
    level.triangles = level.slices == 1 ? p.r : take(int64_t{level.slices} * n * n);
    tree.levels.push_back(level);
    if (level.slices == 1) break;
    level.a = level.triangles, level.b = nullptr, level.q = p.q ? level.triangles : nullptr;
    level.rows = int64_t{level.slices} * n, level.a_cols = n;
    // Whole triangles, which keeps each one's part of Q triangular.
    level.slice_rows = RoundUp(3 * n, tile_rows) / n * n;
  }
  return tree;
}

// Always the same for one kernel, since other threads may be launching it.
void AllowSharedBytes(const void* kernel, int bytes) {
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "reserving shared memory");
}

template <class Params>
void Launch(const void* kernel, int64_t blocks, int threads, int shared_bytes, cudaStream_t stream, Params params) {
  if (blocks > std::numeric_limits<int>::max()) Reject("the batch is too large: it needs ", blocks, " blocks");
  void* arguments[] = {&params};
  Check(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(threads), arguments, shared_bytes, stream),
        "launching a kernel");
}

}  // namespace

void LaunchQr(const QrProblem& p, int multiprocessors, Workspace workspace, cudaStream_t stream) {
  if (p.cols > MaxQrColumns(p.scalar) || p.rows < p.cols) {
    Reject("QR takes at most ", MaxQrColumns(p.scalar), " columns of this type, and at least as many rows, got ",
           p.rows, " x ", p.cols);
  }
  if (p.batch == 0 || p.cols == 0) return;
  const Shape* shape = std::ranges::find_if(kShapes, [&](Shape s) { return s.Takes(p.scalar) && s.cols() >= p.cols; });
  const int tile_rows = shape->Rows(BytesOf(p.scalar)), threads = shape->threads();
  int64_t most_slices = multiprocessors * (kMaxThreads / threads);
  Tree tree = PlanTree(p, tile_rows, most_slices, workspace.data);
  while (tree.workspace_bytes > workspace.bytes) {
    if (most_slices == 1) Reject("QR needs a workspace of ", tree.workspace_bytes, " bytes, got ", workspace.bytes);
    tree = PlanTree(p, tile_rows, most_slices /= 2, workspace.data);
  }

  const QrKernels kernels = (IsComplex(p.scalar) ? ComplexKernels : RealKernels)(p.scalar, shape - kShapes);
  const auto launch_each = [&](const void* kernel, const auto& levels) {
    AllowSharedBytes(kernel, kernels.shared_bytes);
    for (const Level& level : levels)
      Launch(kernel, p.batch * level.slices, threads, kernels.shared_bytes, stream, level);
  };
  launch_each(kernels.factor, tree.levels);
  std::ranges::reverse(tree.levels);
  if (p.q) launch_each(kernels.expand, tree.levels);
}

void LaunchSvd(Scalar scalar, int64_t batch, const SvdParams& params, cudaStream_t stream) {
  const int most = MaxSvdColumns(scalar);
  if (params.n > most) Reject("SVD takes at most ", most, " columns of this type, got ", params.n);
  if (batch == 0 || params.n == 0) return;
  const void* const kernel = SvdKernel(scalar);
  AllowSharedBytes(kernel, SvdSharedBytes(scalar, most));
  Launch(kernel, batch, RoundUp(CeilDiv(params.n, 2) * kLanesPerPair, 32), SvdSharedBytes(scalar, params.n), stream,
         params);
}

}  // namespace splitk::qr
