#include "tests/emulator/machine/fibre.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <vector>

// A saved stack holds, from its top: five registers, the frame pointer, and where to go on.
asm(R"(
  .text
  .globl SwitchFibre
  .hidden SwitchFibre
SwitchFibre:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace emulator {

void Fibre::Start(size_t slot, void (*body)()) {
  constexpr size_t kGuardBytes = 4096;
  static std::vector<char*> stacks;
  while (stacks.size() <= slot) {
    void* const pages = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED || mprotect(pages, kGuardBytes, PROT_NONE) != 0) throw std::bad_alloc();
    stacks.push_back(static_cast<char*>(pages) + kGuardBytes);
  }
  stack = stacks[slot];
  // Stacks that all started at one offset in a page would compete for the same sets of the cache.
  void** const top = reinterpret_cast<void**>(stack + kStackBytes - slot % 32 * 128) - 8;
  std::fill_n(top, 8, nullptr);
  top[6] = reinterpret_cast<void*>(body);
  saved = top;
}

}  // namespace emulator
