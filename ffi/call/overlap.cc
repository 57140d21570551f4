#include "ffi/call/overlap.h"

#include <algorithm>

#include "ffi/call/stack.h"

namespace splitk {
namespace {

bool Overlaps(const Array& array, const void* data, int64_t bytes) {
  const uintptr_t x = reinterpret_cast<uintptr_t>(array.data), y = reinterpret_cast<uintptr_t>(data);
  return std::max(x, y) < std::min<uintptr_t>(x + BytesOf(array), y + bytes);
}

}  // namespace

int64_t BytesOf(const Array& array) {
  if (std::count(array.shape.begin(), array.shape.end(), 0) > 0) return 0;
  int64_t elements = 1;
  for (int64_t size : array.shape) elements *= size;
  const int bits = BitsOf(array.dtype);
  return bits < 8 ? CeilDiv(elements, 2) : elements * (bits / 8);
}

std::vector<Detour> Redirect(const Call& call, std::span<Problem> problems, const std::function<void*(int64_t)>& room) {
  std::vector<Detour> detours;
  auto problem = problems.begin();
  for (const Call* product : ProductsOf(call)) {
    const Array& out = *product->arrays[kOut];
    const int64_t bytes = BytesOf(out);
    if (call.AnyArray([&](const Array& array) { return &array != &out && Overlaps(array, out.data, bytes); })) {
      detours.push_back({problem->epilogue.out.data = room(bytes), out.data, bytes});
    }
    ++problem;
  }
  return detours;
}

Workspace UsableWorkspace(const Call& call, Workspace workspace) {
  const auto overlaps = [&](const Array& array) { return Overlaps(array, workspace.data, workspace.bytes); };
  return call.AnyArray(overlaps) ? Workspace{} : workspace;
}

}  // namespace splitk
