// The real header, with a FindTile that compiles only the tiles that are launched.
//
// A .cu file is compiled once with no tile, and again for each tile that it is asked for, with EMULATED_TILE as its
// index. Loading that library registers, for each use of FindTile in the file, a function that gives the kernel.
#pragma once

#define FindTile FindAmongAllTiles
#include_next "ffi/cuda/kernels.h"
#undef FindTile

#include <typeinfo>

#include "tests/emulator/machine/machine.h"

namespace splitk {

#ifdef EMULATED_TILE
template <class Instantiate>
const bool kTileRegistered = emulator::RegisterTile(typeid(Instantiate).name(), EMULATED_TILE, [](const void* f) {
  return static_cast<const void*>((*static_cast<const Instantiate*>(f))(std::integral_constant<int, EMULATED_TILE>{}));
});
#endif

template <class Instantiate>
const void* FindTile(const Tile& tile, Instantiate instantiate) {
#ifdef EMULATED_TILE
  return &kTileRegistered<Instantiate>;
#else
  const void* const entry = FindAmongAllTiles(tile, [](int index) -> const void* { return kTiles + index; });
  if (!entry) return nullptr;
  const int index = static_cast<const Tile*>(entry) - kTiles;
  return emulator::LoadTile(__BASE_FILE__, typeid(Instantiate).name(), index)(&instantiate);
#endif
}

}  // namespace splitk
