// What the machine knows of the one cluster that is running. A launch without clusters has clusters of one block.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tests/emulator/machine/fibre.h"
#include "tests/emulator/machine/machine.h"

namespace emulator {

constexpr int kMaxParameterBytes = 4096;
constexpr uint32_t kSharedBase = 1024;  // The driver's bytes come first.
constexpr int kPoison = 0xff;           // NaN in every floating type.

struct Thread;
struct Block;

// Lanes of one warp that meet for an instruction. A lane can be one meeting ahead of another, so there are two sets of
// slots.
struct Meeting {
  static constexpr int kSlotBytes = 256;
  const char* instruction = nullptr;
  uint32_t arrived = 0, present[2] = {};
  int side = 0;
  alignas(16) char slots[2][32 * kSlotBytes];
};

struct Warp {
  Thread* lanes = nullptr;
  uint32_t ready = 0, live = 0;
  std::map<uint32_t, Meeting> meetings;  // By mask.
};

// One entry of a thread's queue of cp.async instructions, which take effect in order.
struct Queued {
  enum { kCopy, kArrival, kCommit } kind;
  uint32_t to = 0;
  const void* from = nullptr;
  int bytes = 0, from_bytes = 0;
};

struct Thread {
  Fibre fibre;
  uint3 index;
  int lane;
  Warp* warp;
  Block* block;
  std::vector<Queued> queue;
  int cluster_arrivals = 0, cluster_waits = 0;
  bool follows_primary = false;
  const char* waits_for = nullptr;
};

struct Mbarrier {
  int arrivals, pending, bytes = 0, phase = 0;
  std::vector<Thread*> waiting = {};
};

struct CountingBarrier {
  int expected = 0, arrived = 0, phase = 0;
  std::vector<Thread*> waiting;
};

struct Block {
  uint3 index;
  uint32_t rank;
  char* shared;
  int live;
  bool follows_primary = false;  // Whether any of its threads has waited for that grid.
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  CountingBarrier named[16];
  std::map<uint32_t, Mbarrier> mbarriers;
};

struct Cluster {
  std::vector<Block> blocks;
  CountingBarrier barrier;
  std::vector<std::function<void()>> in_flight;  // The scheduler lands these, in any order.
};

struct Launch {
  const void* kernel;
  const char* parameters;
  dim3 grid, block, cluster;
  size_t shared_bytes;
  bool dependent;
  uint64_t number;
};

extern Launch launch;
extern Cluster* cluster;
extern Thread* current;  // Null while the scheduler or the host runs.

// scheduler.cc.
void RunGrid();
void Suspend(const char* waits_for);
void Yield();
inline void Wake(Thread& thread) { thread.warp->ready |= 1u << thread.lane; }

// report.cc.
std::string Describe(const Thread& thread, const void* frame);
std::string DescribeDeadlock();
std::string OutputOf(const std::string& command, int* status = nullptr);

// The bytes at a shared address of any block, after a check of their bounds and their alignment.
char* Shared(const char* access, Block& block, uint32_t address, size_t bytes, size_t alignment);
Block& BlockOfRank(uint32_t rank);

// Gather without the copy. The slots are `bytes` apart, and last until this lane's next meeting.
const char* Meet(const char* instruction, uint32_t mask, const void* mine, size_t bytes, uint32_t& present);

template <class T>
const T* MeetWholeWarp(const char* instruction, const T& mine) {
  uint32_t present;
  const char* const slots = Meet(instruction, ~0u, &mine, sizeof(T), present);
  if (present != ~0u) Fail("%s needs a whole warp, and has lanes %#x", instruction, present);
  return reinterpret_cast<const T*>(slots);
}

// Nobody waits for a thread that has ended.
void LeaveMeetings(Thread& thread);
void LeaveBarriers(Thread& thread);

Mbarrier& MbarrierAt(Block& block, uint32_t address);
void UpdateMbarrier(Block& block, uint32_t address, int arrivals, int bytes);

// Poisons the destination now. Some time later the data lands there, and is counted on the barrier.
void Send(const char* access, Block& block, uint32_t to, std::vector<char> data, uint32_t barrier);

}  // namespace emulator
