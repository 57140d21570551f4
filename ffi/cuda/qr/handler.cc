#include "ffi/cuda/qr/handler.h"

#include <algorithm>
#include <vector>

#include "ffi/call/xla_call.h"
#include "ffi/cuda/host/runtime.h"
#include "ffi/cuda/qr/launch.h"
#include "ffi/layout/reject.h"

namespace splitk::qr {
namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;

Scalar ScalarOf(const Buffer& a) {
  if (a.dimensions().size() != 3) Reject("a must have 3 axes, got ", a.dimensions().size());
  const ffi::DataType types[] = {ffi::F32, ffi::F64, ffi::C64, ffi::C128};
  const auto* found = std::ranges::find(types, a.element_type());
  if (found == std::end(types)) Reject("a must be f32, f64, c64 or c128");
  return static_cast<Scalar>(found - types);
}

void Expect(const char* name, const Buffer& x, ffi::DataType type, const std::vector<int64_t>& shape) {
  if (x.element_type() != type || !std::ranges::equal(x.dimensions(), shape)) {
    Reject("the type or shape of ", name, " does not fit that of a");
  }
}

// The operands, then the results, which must share no memory with any of the others.
std::vector<Buffer> BuffersOf(XlaArgs args, XlaRets rets) {
  std::vector<Buffer> all;
  for (size_t i = 0; i < args.size(); ++i) all.push_back(args.get<Buffer>(i).value());
  for (size_t i = 0; i < rets.size(); ++i) {
    const Buffer result = *rets.get<Buffer>(i).value();
    const auto start = [](const Buffer& x) { return reinterpret_cast<uintptr_t>(x.untyped_data()); };
    const auto end = [&](const Buffer& x) { return start(x) + x.size_bytes(); };
    for (const Buffer& other : all) {
      if (std::max(start(result), start(other)) < std::min(end(result), end(other))) {
        Reject("a result shares memory with another array. Pass the results through lax.optimization_barrier");
      }
    }
    all.push_back(result);
  }
  return all;
}

ffi::Error Qr(cudaStream_t stream, XlaArgs args, XlaRets rets, XlaAttrs) {
  return Guarded([&] {
    if (args.size() < 1 || args.size() > 2 || rets.size() < 2 || rets.size() > 3) {
      Reject("QR takes 1 or 2 operands and has 2 or 3 results, got ", args.size(), " and ", rets.size());
    }
    const std::vector<Buffer> all = BuffersOf(args, rets);
    const Buffer &a = all[0], &r = all[args.size()], &workspace = all.back();
    QrProblem p{};
    p.scalar = ScalarOf(a);
    p.batch = a.dimensions()[0], p.rows = a.dimensions()[1], p.cols = p.a_cols = a.dimensions()[2];
    p.a = a.untyped_data(), p.r = r.untyped_data();
    if (args.size() == 2) {
      const Buffer& b = all[1];
      const int64_t b_cols = b.dimensions().size() == 3 ? b.dimensions()[2] : 0;
      Expect("b", b, a.element_type(), {p.batch, p.rows, b_cols});
      p.b = b.untyped_data(), p.cols += b_cols;
    }
    Expect("r", r, a.element_type(), {p.batch, p.cols, p.cols});
    if (rets.size() == 3) {
      const Buffer& q = all[args.size() + 1];
      Expect("q", q, a.element_type(), {p.batch, p.rows, p.cols});
      p.q = q.untyped_data();
    }
    if (workspace.element_type() != a.element_type()) Reject("the workspace must have the type of a");
    const Workspace room{workspace.untyped_data(), static_cast<int64_t>(workspace.size_bytes())};
    LaunchQr(p, CurrentDevice().multiprocessors, room, stream);
  });
}

ffi::Error Svd(cudaStream_t stream, XlaArgs args, XlaRets rets, XlaAttrs) {
  return Guarded([&] {
    if (args.size() != 1 || rets.size() != 3) {
      Reject("SVD takes 1 operand and has 3 results, got ", args.size(), " and ", rets.size());
    }
    const std::vector<Buffer> all = BuffersOf(args, rets);
    const Buffer &a = all[0], &u = all[1], &s = all[2], &vh = all[3];
    const Scalar scalar = ScalarOf(a);
    const int64_t batch = a.dimensions()[0], n = a.dimensions()[1];
    if (a.dimensions()[2] != n) Reject("a must be square, got ", n, " x ", a.dimensions()[2]);
    Expect("u", u, a.element_type(), {batch, n, n});
    Expect("s", s, scalar == Scalar::kF32 || scalar == Scalar::kC64 ? ffi::F32 : ffi::F64, {batch, n});
    Expect("vh", vh, a.element_type(), {batch, n, n});
    CurrentDevice();  // Says why, if the kernels cannot run on it.
    const SvdParams params{a.untyped_data(), u.untyped_data(), s.untyped_data(), vh.untyped_data(),
                           static_cast<int>(n)};
    LaunchSvd(scalar, batch, params, stream);
  });
}

template <auto kHandle>
XLA_FFI_Error* Entry(XLA_FFI_CallFrame* frame) {
  static const auto* handler = BindCall(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>())
                                   .To(kHandle, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  return handler->Call(frame);
}

}  // namespace

XLA_FFI_Error* QrHandler(XLA_FFI_CallFrame* frame) { return Entry<Qr>(frame); }
XLA_FFI_Error* SvdHandler(XLA_FFI_CallFrame* frame) { return Entry<Svd>(frame); }

}  // namespace splitk::qr
