// Named barriers, the cluster's barrier, and mbarriers. A thread gives way after it arrives, so that whoever it
// releases may overtake it.
#include <cstring>

#include "tests/emulator/machine/state.h"

namespace emulator {
namespace {

constexpr int kMaxCount = (1 << 20) - 1;
constexpr char kMbarrierMark[8] = {-1, -1, -1, -1, -2, -1, -1, -1};  // In its bytes, to show when they are overwritten.

void WakeAll(std::vector<Thread*>& waiting) {
  for (Thread* thread : waiting) Wake(*thread);
  waiting.clear();
}

void Complete(CountingBarrier& barrier, int live) {
  if (barrier.arrived == 0 || barrier.arrived < (barrier.expected ? barrier.expected : live)) return;
  barrier.arrived = 0;
  ++barrier.phase;
  WakeAll(barrier.waiting);
}

void WaitForPhase(CountingBarrier& barrier, int phase, const char* name) {
  if (barrier.phase > phase) return Yield();
  barrier.waiting.push_back(current);
  Suspend(name);
}

int LiveInCluster() {
  int live = 0;
  for (const Block& block : cluster->blocks) live += block.live;
  return live;
}

}  // namespace

void NamedBarrier(int id, int threads, bool wait) {
  if (id < 0 || id > 15 || threads % 32 != 0) Fail("there is no named barrier %d for %d threads", id, threads);
  CountingBarrier& barrier = current->block->named[id];
  if (barrier.arrived > 0 && barrier.expected != threads) {
    Fail("named barrier %d is used for %d threads and for %d at once", id, barrier.expected, threads);
  }
  const int phase = barrier.phase;
  barrier.expected = threads;
  ++barrier.arrived;
  Complete(barrier, current->block->live);
  wait ? WaitForPhase(barrier, phase, "a block's barrier") : Yield();
}

void ClusterArrive() {
  if (current->cluster_arrivals++ != current->cluster_waits) Fail("a thread arrives twice at the cluster's barrier");
  ++cluster->barrier.arrived;
  Complete(cluster->barrier, LiveInCluster());
  Yield();
}

void ClusterWait() {
  if (current->cluster_arrivals == current->cluster_waits) Fail("a thread waits for the cluster without arriving");
  WaitForPhase(cluster->barrier, current->cluster_waits++, "the cluster's barrier");
}

void LeaveBarriers(Thread& thread) {
  for (CountingBarrier& barrier : thread.block->named) Complete(barrier, thread.block->live);
  if (thread.cluster_arrivals > cluster->barrier.phase) --cluster->barrier.arrived;
  Complete(cluster->barrier, LiveInCluster());
}

uint32_t ClusterRank() { return current->block->rank; }

Block& BlockOfRank(uint32_t rank) {
  if (rank >= cluster->blocks.size()) Fail("a cluster of %zu has no rank %u", cluster->blocks.size(), rank);
  return cluster->blocks[rank];
}

void InitBarrier(uint32_t barrier, int arrivals) {
  Block& block = *current->block;
  if (arrivals < 1 || arrivals > kMaxCount) Fail("an mbarrier cannot count %d arrivals", arrivals);
  std::memcpy(Shared("mbarrier.init", block, barrier, 8, 8), kMbarrierMark, 8);
  if (!block.mbarriers.emplace(barrier, Mbarrier{arrivals, arrivals}).second) {
    Fail("the mbarrier at byte %u is initialised twice", barrier - kSharedBase);
  }
}

Mbarrier& MbarrierAt(Block& block, uint32_t address) {
  const char* const bytes = Shared("an mbarrier", block, address, 8, 8);
  const auto found = block.mbarriers.find(address);
  if (found == block.mbarriers.end() || std::memcmp(bytes, kMbarrierMark, 8) != 0) {
    Fail("rank %u's mbarrier at byte %u is %s", block.rank, address - kSharedBase,
         found == block.mbarriers.end() ? "not initialised" : "overwritten");
  }
  return found->second;
}

void UpdateMbarrier(Block& block, uint32_t address, int arrivals, int bytes) {
  Mbarrier& barrier = MbarrierAt(block, address);
  barrier.pending -= arrivals;
  barrier.bytes += bytes;
  if (barrier.pending < 0) Fail("the mbarrier at byte %u gets too many arrivals in a phase", address - kSharedBase);
  if (std::abs(barrier.bytes) > kMaxCount) Fail("an mbarrier cannot count %d bytes", barrier.bytes);
  if (barrier.pending > 0 || barrier.bytes != 0) return;
  barrier.pending = barrier.arrivals;
  ++barrier.phase;
  WakeAll(barrier.waiting);
}

void Arrive(uint32_t barrier, uint32_t rank) {
  UpdateMbarrier(BlockOfRank(rank), barrier, 1, 0);
  Yield();
}

void ExpectBytes(uint32_t barrier, int bytes) { UpdateMbarrier(*current->block, barrier, 0, bytes); }

// A thread looks again when it next runs, so it can miss a phase, as a real one can.
void Wait(uint32_t address, int parity) {
  if (parity != 0 && parity != 1) Fail("an mbarrier has no parity %d", parity);
  for (Mbarrier& barrier = MbarrierAt(*current->block, address); barrier.phase % 2 == parity;) {
    barrier.waiting.push_back(current);
    Suspend("an mbarrier");
  }
}

}  // namespace emulator
