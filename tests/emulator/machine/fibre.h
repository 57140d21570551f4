// A stack and a place in the code. A switch is a dozen instructions, where swapcontext makes a system call.
#pragma once

#include <cstddef>

namespace emulator {

struct Fibre {
  static constexpr size_t kStackBytes = 128 * 1024;

  char* stack = nullptr;  // Its lowest address.
  void* saved = nullptr;

  // Takes stack number `slot`, from whichever fibre had it. `body` must not return.
  void Start(size_t slot, void (*body)());

  bool Holds(const void* address) const {
    return reinterpret_cast<size_t>(address) - reinterpret_cast<size_t>(stack) < kStackBytes;
  }

  // The innermost frame of a fibre that is not running.
  const void* frame() const { return static_cast<void**>(saved) + 5; }
};

extern "C" void SwitchFibre(void** save, void* resume);

}  // namespace emulator
