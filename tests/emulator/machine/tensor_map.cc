// TMA's tiled copies, and the rules for a tensor map.
#include <algorithm>
#include <cstring>

#include "tests/emulator/machine/state.h"

namespace emulator {
namespace {

constexpr uint32_t kEncoded = 0x70616d74;

struct TensorMap {
  const char* data;
  uint32_t mark;
  int axes, swizzle_bytes;
  uint64_t sizes[5], strides[5];  // The first stride is an element's size.
  uint32_t box[5];
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

void Require(bool holds, const char* rule, uint64_t value) {
  if (!holds) Fail("a tensor map's %s, and is %lu", rule, value);
}

// One line of a box, with zeros for whatever lies outside the tensor.
void ReadLine(const TensorMap& map, const int* corner, size_t line, char* to) {
  const char* from = map.data;
  for (int axis = 1; axis < map.axes; line /= map.box[axis++]) {
    const uint64_t at = corner[axis] + static_cast<int64_t>(line % map.box[axis]);
    if (at >= map.sizes[axis]) return;
    from += at * map.strides[axis];
  }
  const int64_t size = map.strides[0], begin = std::max(corner[0], 0);
  const int64_t bytes = (std::min<int64_t>(int64_t{corner[0]} + map.box[0], map.sizes[0]) - begin) * size;
  if (bytes <= 0) return;
  CheckGlobal("cp.async.bulk.tensor", from + begin * size, bytes, 1, false);
  std::memcpy(to + (begin - corner[0]) * size, from + begin * size, bytes);
}

}  // namespace

void CopyBox(uint32_t to, const void* encoded, int axes, const int* coordinates, uint32_t barrier, uint32_t blocks) {
  const size_t offset = static_cast<const char*>(encoded) - launch.parameters;
  if (offset > kMaxParameterBytes - sizeof(CUtensorMap) || offset % 64 != 0) {
    Fail("a tensor map must lie in the launch's parameters, at a multiple of 64 bytes");
  }
  const TensorMap& map = *static_cast<const TensorMap*>(encoded);
  if (map.mark != kEncoded) Fail("a copy uses a tensor map that was never encoded");
  if (map.axes != axes) Fail("a copy has %d coordinates, and its tensor map %d axes", axes, map.axes);
  if (coordinates[0] * map.strides[0] % 16 != 0) {
    Fail("a box is misaligned: it starts at element %d, which is not at a multiple of 16 bytes", coordinates[0]);
  }
  const size_t line_bytes = map.box[0] * map.strides[0];
  size_t lines = 1;
  for (int axis = 1; axis < axes; ++axis) lines *= map.box[axis];
  Shared("cp.async.bulk.tensor", *current->block, to, lines * line_bytes, 128);
  std::vector<char> dense(lines * line_bytes), swizzled(dense.size());
  for (size_t line = 0; line < lines; ++line) ReadLine(map, coordinates, line, &dense[line * line_bytes]);
  // Bits 7 and up of a chunk's shared address are XORed into bits 4 and up.
  for (size_t at = 0; at < dense.size(); at += 16) {
    std::memcpy(&swizzled[at ^ ((to + at) >> 3 & (map.swizzle_bytes - 16))], &dense[at], 16);
  }
  for (uint32_t rank = 0; blocks >> rank != 0; ++rank) {
    if (blocks >> rank & 1) Send("cp.async.bulk.tensor", BlockOfRank(rank), to, swizzled, barrier);
  }
}

}  // namespace emulator

CUresult cuTensorMapEncodeTiled(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t axes, void* data,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  using namespace emulator;
  const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  Require(address(encoded) % 64 == 0, "own address must be a multiple of 64", address(encoded));
  Require(address(data) % 16 == 0, "global address must be a multiple of 16", address(data));
  Require(axes >= 1 && axes <= 5, "rank must be from 1 to 5", axes);
  TensorMap map{static_cast<const char*>(data), kEncoded, static_cast<int>(axes), 16 << swizzle, {}, {}, {}};
  for (uint32_t i = 0; i < axes; ++i) {
    map.sizes[i] = sizes[i], map.strides[i] = i == 0 ? 1 << type : strides[i - 1], map.box[i] = box[i];
    Require(sizes[i] >= 1 && sizes[i] <= 1ull << 32, "size must be from 1 to 2^32", sizes[i]);
    Require(i == 0 || map.strides[i] % 16 == 0, "stride must be a multiple of 16", map.strides[i]);
    Require(map.strides[i] < 1ull << 40, "stride must be under 2^40", map.strides[i]);
    Require(box[i] >= 1 && box[i] <= 256, "box must be from 1 to 256 along each axis", box[i]);
    Require(steps[i] == 1, "element stride must be 1 to be emulated", steps[i]);
  }
  const int line_bytes = box[0] << type;
  Require(line_bytes % 16 == 0, "line must be a multiple of 16 bytes", line_bytes);
  Require(!swizzle || line_bytes == map.swizzle_bytes, "line must be as long as its swizzle", line_bytes);
  std::memcpy(encoded, &map, sizeof(map));
  return CUDA_SUCCESS;
}
