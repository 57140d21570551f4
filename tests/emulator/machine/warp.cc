// Instructions that the lanes of a warp run together.
#include <array>
#include <cstring>

#include "tests/emulator/machine/state.h"

namespace emulator {
namespace {

bool Complete(Warp& warp, uint32_t mask, Meeting& meeting) {
  if (meeting.arrived == 0 || (mask & warp.live & ~meeting.arrived) != 0) return false;
  warp.ready |= meeting.arrived;
  meeting.present[meeting.side] = meeting.arrived;
  meeting.arrived = 0;
  meeting.side ^= 1;
  return true;
}

}  // namespace

const char* Meet(const char* instruction, uint32_t mask, const void* mine, size_t bytes, uint32_t& present) {
  const int lane = current->lane;
  if (!(mask >> lane & 1)) Fail("lane %d runs %s with the mask %#x, which leaves it out", lane, instruction, mask);
  if (bytes > Meeting::kSlotBytes) Fail("%s passes more than %d bytes", instruction, Meeting::kSlotBytes);
  Meeting& meeting = current->warp->meetings[mask];
  if (meeting.arrived != 0 && meeting.instruction != instruction && std::strcmp(meeting.instruction, instruction)) {
    Fail("a warp has diverged: lanes %#x are at %s, and this one at %s", meeting.arrived, meeting.instruction,
         instruction);
  }
  const int side = meeting.side;
  meeting.instruction = instruction;
  meeting.arrived |= 1u << lane;
  std::memcpy(meeting.slots[side] + lane * bytes, mine, bytes);
  Complete(*current->warp, mask, meeting);
  Suspend(instruction);
  present = meeting.present[side];
  return meeting.slots[side];
}

void LeaveMeetings(Thread& thread) {
  for (auto& [mask, meeting] : thread.warp->meetings) Complete(*thread.warp, mask, meeting);
}

uint32_t Gather(const char* instruction, uint32_t mask, const void* mine, size_t bytes, void* all) {
  uint32_t present;
  std::memcpy(all, Meet(instruction, mask, mine, bytes, present), 32 * bytes);
  for (int lane = 0; lane < 32; ++lane) {
    if (!(present >> lane & 1)) std::memset(static_cast<char*>(all) + lane * bytes, kPoison, bytes);
  }
  return present;
}

uint64_t Shuffle(uint32_t mask, uint64_t value, int from_lane) {
  uint32_t present;
  const auto* values = reinterpret_cast<const uint64_t*>(Meet("shfl.sync", mask, &value, sizeof(value), present));
  return present >> from_lane & 1 ? values[from_lane] : ~uint64_t{0};
}

uint32_t Ballot(const char* instruction, uint32_t mask, bool predicate) {
  uint32_t present, votes = 0;
  const char* const predicates = Meet(instruction, mask, &predicate, 1, present);
  for (int lane = 0; lane < 32; ++lane) votes |= uint32_t{predicates[lane] != 0} << lane;
  return votes & present;
}

// Lane l gives line l % 8 of matrix l / 8. Lane 4g + t gets elements 2t and 2t + 1 of line g or, transposed, element g
// of lines 2t and 2t + 1.
void LoadMatrices(uint32_t from, int count, bool transpose, uint32_t* registers) {
  const int lane = current->lane, g = lane / 4, t = lane % 4;
  std::array<uint16_t, 8> line = {};
  if (lane < 8 * count) std::memcpy(&line, Shared("ldmatrix", *current->block, from, 16, 16), 16);
  const auto* lines = MeetWholeWarp(transpose ? "ldmatrix.trans" : "ldmatrix", line);
  for (int i = 0; i < count; ++i, lines += 8) {
    registers[i] = transpose ? lines[2 * t][g] | uint32_t{lines[2 * t + 1][g]} << 16
                             : lines[g][2 * t] | uint32_t{lines[g][2 * t + 1]} << 16;
  }
}

void StoreMatrices(uint32_t to, int count, const uint32_t* registers) {
  const int lane = current->lane;
  std::array<uint32_t, 4> mine = {};
  std::memcpy(&mine, registers, 4 * count);
  const auto* all = MeetWholeWarp("stmatrix", mine);
  if (lane >= 8 * count) return;
  char* const line = Shared("stmatrix", *current->block, to, 16, 16);
  for (int t = 0; t < 4; ++t) std::memcpy(line + 4 * t, &all[lane % 8 * 4 + t][lane / 8], 4);
}

}  // namespace emulator
