// Runs a grid, one cluster at a time and in a drawn order.
//
// The schedule is unfair on purpose. Warps have a drawn rank, and the first that can run does, so that one side of a
// protocol gets as far ahead as its barriers allow. Its lanes run one by one, each until it waits. In most clusters a
// copy lands only when no thread can run, and in the others at any time.
#include <algorithm>
#include <cfenv>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <stdexcept>
#include <utility>

#include "tests/emulator/machine/state.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
thread_local char (*splitk::emulated_shared_memory)[];

namespace emulator {

Launch launch;
Cluster* cluster;
Thread* current;

namespace {

std::mt19937_64 draw;
void* scheduler;
std::string failure;

uint3 Unflatten(uint64_t i, dim3 size) {
  return {unsigned(i % size.x), unsigned(i / size.x % size.y), unsigned(i / size.x / size.y)};
}

void RunThread() {
  // __global__ selects this convention, in which a struct goes by its address whatever its size.
  using Kernel = void(__attribute__((ms_abi))*)(const void*);
  reinterpret_cast<Kernel>(launch.kernel)(launch.parameters);
  // Otherwise the grid could end, and the stream move on, while the primary one still runs.
  if (launch.dependent && current->block->live == 1 && !current->block->follows_primary) {
    Fail("a block of a dependent launch ends without griddepcontrol.wait");
  }
  current->warp->live &= ~(1u << current->lane);
  --current->block->live;
  LeaveMeetings(*current);
  LeaveBarriers(*current);
  Suspend(nullptr);
}

void StartBlock(Block& block, uint32_t rank, uint3 corner) {
  // Blocks lie far apart, so that an overrun is not taken for another's memory.
  alignas(1024) static char shared[16][1 << 20];
  const uint3 at = Unflatten(rank, launch.cluster);
  const dim3& size = launch.cluster;
  block.index = {corner.x * size.x + at.x, corner.y * size.y + at.y, corner.z * size.z + at.z};
  block.rank = rank;
  block.shared = shared[rank];
  std::memset(block.shared, kPoison, launch.shared_bytes);
  block.live = blockDim.x * blockDim.y * blockDim.z;
  block.threads.resize(block.live);
  block.warps.resize((block.live + 31) / 32);
  for (int i = 0; i < block.live; ++i) {
    Thread& thread = block.threads[i];
    thread.fibre.Start(rank * block.live + i, RunThread);
    thread.index = Unflatten(i, blockDim);
    thread.lane = i % 32;
    thread.warp = &block.warps[i / 32];
    thread.block = &block;
    if (thread.lane == 0) thread.warp->lanes = &thread;
    thread.warp->live |= 1u << thread.lane;
    Wake(thread);
  }
}

void RunLanes(Warp& warp) {
  blockIdx = warp.lanes->block->index;
  splitk::emulated_shared_memory = reinterpret_cast<char (*)[]>(warp.lanes->block->shared);
  const uint32_t ready = warp.ready, first = draw() % 32, step = draw() % 32 | 1;
  for (uint32_t i = 0; i < 32; ++i) {
    const uint32_t lane = (first + i * step) % 32;
    if (!(ready >> lane & 1)) continue;
    warp.ready &= ~(1u << lane);
    current = warp.lanes + lane;
    threadIdx = current->index;
    SwitchFibre(&scheduler, current->fibre.saved);
    current = nullptr;
    if (!failure.empty()) throw std::runtime_error(std::exchange(failure, ""));
  }
}

void LandOne() {
  auto& in_flight = cluster->in_flight;
  std::swap(in_flight[draw() % in_flight.size()], in_flight.back());
  const std::function<void()> land = std::move(in_flight.back());
  in_flight.pop_back();
  land();
}

void RunCluster(uint3 corner) {
  Cluster state;
  cluster = &state;
  state.blocks.resize(launch.cluster.x * launch.cluster.y * launch.cluster.z);
  std::vector<Warp*> order;
  for (uint32_t rank = 0; rank < state.blocks.size(); ++rank) {
    StartBlock(state.blocks[rank], rank, corner);
    for (Warp& warp : state.blocks[rank].warps) order.push_back(&warp);
  }
  std::ranges::shuffle(order, draw);
  const bool early = draw() % 4 == 0;
  const uint64_t turns_per_swap = uint64_t{4} << draw() % 10;
  while (true) {
    if (draw() % turns_per_swap == 0) std::swap(order[draw() % order.size()], order[draw() % order.size()]);
    const auto next = std::ranges::find_if(order, [](const Warp* warp) { return warp->ready != 0; });
    if (next != order.end()) RunLanes(**next);
    if (state.in_flight.empty()) {
      if (next == order.end()) break;
    } else if (next == order.end() || (early && draw() % 2 == 0)) {
      LandOne();
    }
  }
  if (std::ranges::any_of(state.blocks, &Block::live)) throw std::runtime_error(DescribeDeadlock());
}

// XLA's threads flush subnormal numbers to zero, and a GPU does not.
struct DefaultArithmetic {
  std::fenv_t saved;
  DefaultArithmetic() { std::fegetenv(&saved), std::fesetenv(FE_DFL_ENV); }
  ~DefaultArithmetic() { std::fesetenv(&saved); }
};

}  // namespace

void Seed(uint64_t seed) { draw.seed(seed); }

void RunGrid() {
  const DefaultArithmetic arithmetic;
  gridDim = launch.grid, blockDim = launch.block;
  const dim3 clusters(gridDim.x / launch.cluster.x, gridDim.y / launch.cluster.y, gridDim.z / launch.cluster.z);
  std::vector<uint64_t> order(uint64_t{clusters.x} * clusters.y * clusters.z);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, draw);
  for (uint64_t index : order) RunCluster(Unflatten(index, clusters));
}

void Suspend(const char* waits_for) {
  current->waits_for = waits_for;
  SwitchFibre(&current->fibre.saved, scheduler);
}

void Yield() {
  Wake(*current);
  Suspend(nullptr);
}

void Fail(const char* format, ...) {
  char message[512];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof(message), format, arguments);
  va_end(arguments);
  if (!current) throw std::runtime_error(message);
  // An exception cannot leave a fibre, so the scheduler throws it.
  failure = std::string(message) + "\n" + Describe(*current, __builtin_frame_address(0));
  Suspend(nullptr);
  __builtin_unreachable();
}

}  // namespace emulator
