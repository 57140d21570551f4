// How one problem runs on one device.
#pragma once

#include <cstdint>

#include "ffi/layout/problem.h"

namespace splitk {

struct Device {
  bool gpu = false;
  int multiprocessors = 0;
  int shared_bytes = 0;     // The most that one block may ask for.
  bool hopper = false;      // The sm_90a code is what runs: wgmma, bulk copies, clusters and dependent launch.
  int memory_rate = 0;      // GB/s at its peak, to the nearest 100.
  int largest_cluster = 1;  // The most blocks that one cluster can have. A MIG slice has room for fewer.

  bool operator==(const Device&) const = default;
};

// Scratch memory for one call. It arrives uninitialised.
struct Workspace {
  void* data = nullptr;
  int64_t bytes = 0;
};

enum class Kernel : uint8_t {
  kCpu,
  kWgmma,
  kStagedWgmma,
  kMma,
  kFusedMma,
  kScaledMma,
  kTmaMma,
  kScaledWgmma,
  kFma,
  kGemv
};

constexpr const char* NameOf(Kernel kernel) {
  constexpr const char* kNames[] = {"cpu",        "wgmma",   "staged_wgmma", "mma", "fused_mma",
                                    "scaled_mma", "tma_mma", "scaled_wgmma", "fma", "gemv"};
  return kNames[static_cast<int>(kernel)];
}

// Whether TMA alone brings the kernel's codes and B, and a block holds the tables of its whole slice.
constexpr bool StreamsCodes(Kernel kernel) { return kernel == Kernel::kTmaMma || kernel == Kernel::kScaledWgmma; }

// Whether its rows are codes, with scales or without.
constexpr bool ReadsCodes(Kernel kernel) { return kernel == Kernel::kScaledMma || StreamsCodes(kernel); }

// Whether the compiled tile is one warp's.
constexpr bool TiledByWarp(Kernel kernel) {
  return kernel == Kernel::kMma || kernel == Kernel::kFusedMma || ReadsCodes(kernel);
}

// On a CPU, a tile's sums and one block of each operand stay in a core's L2 cache up to this many rows and columns.
constexpr int kMaxCpuTile = 144;

// The planner always asks for the best instruction set that the machine has. Tests ask for the baseline too.
enum CpuVariant : int { kBestInstructions = 0, kBaselineInstructions = 1 };

// Rows and columns are the kernel's: with `swap`, it runs Swapped(problem), and its rows are the caller's N.
struct Plan {
  Kernel kernel = Kernel::kCpu;
  bool swap = false;
  int tile_rows = 0, tile_cols = 0;  // One block's share of the output.
  bool mirror = false;               // Only the upper triangle is computed, and each sum is stored twice.
  Swizzle swizzle = Swizzle::kIdentity;

  int slices = 1;
  int runs = 1;            // Per slice.
  int cluster = 1;         // Consecutive slices that are added in shared memory. It divides `slices`.
  bool workspace = false;  // The slices / cluster sums go through the workspace to the reduce kernel.
  int64_t workspace_bytes = 0;

  int variant = 0;  // Of the CPU's kernel.

  // The rest is for GPUs.
  bool apart = false;                // The problems of this stack run in turn, each with a plan of its own.
  int warp_rows = 0, warp_cols = 0;  // The compiled tile.
  int k_warps = 1;                   // Warps that share a part of the tile and take turns along K.
  int stage_k = 0, stages = 0;       // The ring in shared memory.
  bool multicast = false;            // Two blocks, one above the other, each load half of B into both.
  bool tma = false;                  // TMA fills the ring wherever it can, and cp.async the rest.
  double microseconds = 0;           // The cost model's estimate.
};

}  // namespace splitk
