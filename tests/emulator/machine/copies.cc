// Asynchronous copies. The destination is poisoned when a copy starts, and the data lands later. So a reader gets
// poison both if it does not wait for the copy, and if the copy did not wait for it.
#include <algorithm>
#include <cstring>

#include "tests/emulator/machine/state.h"

namespace emulator {
namespace {

// Carries out the first `count` entries of a thread's queue. Commits have no effect, and go with them.
void Drain(Thread& thread, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const Queued& entry = thread.queue[i];
    if (entry.kind == Queued::kArrival) UpdateMbarrier(*thread.block, entry.to, 1, 0);
    if (entry.kind != Queued::kCopy) continue;
    char* const to = Shared("cp.async", *thread.block, entry.to, entry.bytes, entry.bytes);
    std::memset(to, 0, entry.bytes);
    std::copy_n(static_cast<const char*>(entry.from), entry.from_bytes, to);
  }
  thread.queue.erase(thread.queue.begin(), thread.queue.begin() + count);
}

}  // namespace

void CopyAsync(uint32_t to, const void* from, int bytes, int from_bytes) {
  if ((bytes != 4 && bytes != 8 && bytes != 16) || from_bytes < 0 || from_bytes > bytes) {
    Fail("cp.async cannot copy %d bytes of %d", from_bytes, bytes);
  }
  if (from_bytes > 0) CheckGlobal("cp.async", from, from_bytes, bytes, false);
  std::memset(Shared("cp.async", *current->block, to, bytes, bytes), kPoison, bytes);
  current->queue.push_back({Queued::kCopy, to, from, bytes, from_bytes});
}

void ArriveAfterCopies(uint32_t barrier) {
  MbarrierAt(*current->block, barrier);
  current->queue.push_back({Queued::kArrival, barrier});
  cluster->in_flight.push_back([&thread = *current] {
    const auto arrival = std::ranges::find(thread.queue, Queued::kArrival, &Queued::kind);
    if (arrival != thread.queue.end()) Drain(thread, arrival - thread.queue.begin() + 1);
  });
}

void CommitCopies() { current->queue.push_back({Queued::kCommit}); }

void WaitForCopies(int groups_left) {
  size_t count = current->queue.size();
  while (count > 0 && (current->queue[count - 1].kind != Queued::kCommit || groups_left-- > 0)) --count;
  Drain(*current, count);
}

void Send(const char* access, Block& block, uint32_t to, std::vector<char> data, uint32_t barrier) {
  if (!kHopper) Fail("%s needs Hopper", access);
  MbarrierAt(block, barrier);
  std::memset(Shared(access, block, to, data.size(), 16), kPoison, data.size());
  cluster->in_flight.push_back([=, &block, data = std::move(data)] {
    std::ranges::copy(data, Shared(access, block, to, data.size(), 16));
    UpdateMbarrier(block, barrier, 0, -static_cast<int>(data.size()));
  });
}

void CopyBulk(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  if (bytes <= 0 || bytes % 16 != 0) Fail("cp.async.bulk needs a positive multiple of 16 bytes, and got %d", bytes);
  CheckGlobal("cp.async.bulk", from, bytes, 16, false);
  const char* const first = static_cast<const char*>(from);
  Send("cp.async.bulk", *current->block, to, {first, first + bytes}, barrier);
}

void StoreAsync(uint32_t to, const void* value, int bytes, uint32_t barrier, uint32_t rank) {
  const char* const first = static_cast<const char*>(value);
  Send("st.async", BlockOfRank(rank), to, {first, first + bytes}, barrier);
}

}  // namespace emulator
