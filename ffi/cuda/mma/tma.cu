// The streamed kernel's tiles for few columns, on mma.sync. Making the elements is then most of the work, and a warp
// alone leaves its scheduler idle two thirds of the time, so a block has up to sixteen.
#include "ffi/cuda/mma/code_math.cuh"
#include "ffi/cuda/mma/streamed.cuh"

namespace splitk {

template <Math kMath, int kCols>
struct TmaMath : CodeMath<kMath, kCols, kUnit / 16, true> {
  using CodeMath<kMath, kCols, kUnit / 16, true>::CodeMath;
};

const void* TmaMmaKernel(const Tile& tile) { return FindStreamedKernel<Kernel::kTmaMma, TmaMath>(tile); }

}  // namespace splitk
