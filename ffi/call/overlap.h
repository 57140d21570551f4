// Buffers that share memory. XLA's dynamic-slice fusion turns `b.at[rows].set(f(b[rows]))` into a call whose result
// lies over its operand, and input_output_aliases can do the same to any pair. A kernel stores one tile while other
// blocks still load, so such a result has to be written elsewhere first, and then copied.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "ffi/call/call.h"
#include "ffi/layout/plan.h"

namespace splitk {

// In these functions the call has passed Describe.

int64_t BytesOf(const Array& array);

// A result that is written at `written` first.
struct Detour {
  void *written, *out;
  int64_t bytes;
};

// Points each problem whose result overlaps another array at `room(bytes)`. `problems` are those of DescribeEach.
std::vector<Detour> Redirect(const Call& call, std::span<Problem> problems, const std::function<void*(int64_t)>& room);

// The workspace, or an empty one if it shares memory with any array of the call.
Workspace UsableWorkspace(const Call& call, Workspace workspace);

}  // namespace splitk
