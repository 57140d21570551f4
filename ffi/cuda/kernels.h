// Finds compiled kernels. Each function returns what cudaLaunchKernelExC takes, or null if there is no such kernel.
#pragma once

#include <utility>

#include "ffi/layout/tiles.h"

namespace splitk {

const void* WgmmaKernel(const Tile& tile);
const void* StagedWgmmaKernel(const Tile& tile);
const void* MmaKernel16Bit(const Tile& tile);
const void* MmaKernel8Bit(const Tile& tile);
const void* MmaKernelWide(const Tile& tile);
const void* MmaKernelRagged(const Tile& tile);
const void* FusedMmaKernel(const Tile& tile);
const void* ScaledMmaKernel(const Tile& tile);
const void* TmaMmaKernel(const Tile& tile);
const void* ScaledWgmmaKernel(const Tile& tile);
const void* FmaKernel(DType operands);
const void* GemvKernel(DType operands);
const void* ReduceWorkspaceKernel(DType accumulator, bool tree);
const void* ReduceGroupsKernel(DType accumulator);
const void* ReduceRowsKernel(DType partials);
const void* ReducePartialsKernel(DType partials);

// Its block size limit is kHopperMark if the code that the driver loaded has Hopper's instructions.
const void* MarkerKernel();
constexpr int kHopperMark = 64;

// Calls `instantiate` with the index of each entry of kTiles, as a type, and returns the result for `tile`.
template <class Instantiate, int... kIndex>
const void* FindTile(const Tile& tile, Instantiate instantiate, std::integer_sequence<int, kIndex...>) {
  const void* const kernels[] = {instantiate(std::integral_constant<int, kIndex>{})...};
  for (int i = 0; i < kTileCount; ++i) {
    if (kTiles[i] == tile) return kernels[i];
  }
  return nullptr;
}

template <class Instantiate>
const void* FindTile(const Tile& tile, Instantiate instantiate) {
  return FindTile(tile, instantiate, std::make_integer_sequence<int, kTileCount>{});
}

}  // namespace splitk
