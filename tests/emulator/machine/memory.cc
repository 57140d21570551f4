// Checks every access. Device code is compiled with GCC's sanitizers but linked without their libraries, so it calls
// the functions at the end of this file.
#include <link.h>

#include <algorithm>

#include "tests/emulator/machine/state.h"

namespace emulator {
namespace {

struct Span {
  uintptr_t begin = 0, bytes = 0;

  bool Holds(uintptr_t address, size_t size) const {
    return address - begin < bytes && address - begin + size <= bytes;
  }
};

struct Allocation : Span {
  uint64_t last_writer = 0;  // A launch's number.
};

std::map<uintptr_t, Allocation> allocations;

// Constants, and variables that are declared __shared__ with a size.
bool IsStatic(uintptr_t address, size_t bytes) {
  static std::vector<Span> known;
  const auto holds = [&](const Span& span) { return span.Holds(address, bytes); };
  if (std::ranges::any_of(known, holds)) return true;
  std::vector<Span> segments;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* list) {
        for (const auto* s = library->dlpi_phdr; s != library->dlpi_phdr + library->dlpi_phnum; ++s) {
          auto& spans = *static_cast<std::vector<Span>*>(list);
          if (s->p_type == PT_LOAD && !(s->p_flags & PF_W))
            spans.push_back({library->dlpi_addr + s->p_vaddr, s->p_memsz});
          if (s->p_type == PT_TLS && library->dlpi_tls_data)
            spans.push_back({reinterpret_cast<uintptr_t>(library->dlpi_tls_data), s->p_memsz});
        }
        return 0;
      },
      &segments);
  const auto found = std::ranges::find_if(segments, holds);
  if (found != segments.end()) known.push_back(*found);
  return found != segments.end();
}

// The one that holds the address, or else the nearest.
Allocation* AllocationNear(uintptr_t address) {
  const auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return allocations.empty() ? nullptr : &after->second;
  Allocation& before = std::prev(after)->second;
  const uintptr_t end = before.begin + before.bytes;
  return address <= end || after == allocations.end() || address - end < after->first - address ? &before
                                                                                                : &after->second;
}

void CheckBeyondStack(uintptr_t address, size_t bytes, bool store) {
  const char* const access = store ? "a store" : "a load";
  if (!store && Span{reinterpret_cast<uintptr_t>(launch.parameters), kMaxParameterBytes}.Holds(address, bytes)) return;
  const intptr_t offset = address - reinterpret_cast<uintptr_t>(current->block->shared);
  if (std::abs(offset) < 1 << 19) return void(Shared(access, *current->block, kSharedBase + offset, bytes, 1));
  const Allocation* const near = AllocationNear(address);
  if (!(near && near->Holds(address, 1)) && IsStatic(address, bytes)) return;
  CheckGlobal(access, reinterpret_cast<const void*>(address), bytes, 1, store);
}

inline void CheckAccess(uintptr_t address, size_t bytes, bool store) {
  if (current && !current->fibre.Holds(reinterpret_cast<const void*>(address))) CheckBeyondStack(address, bytes, store);
}

}  // namespace

void Map(void* data, size_t bytes) {
  Allocation& allocation = allocations[reinterpret_cast<uintptr_t>(data)];
  allocation.begin = reinterpret_cast<uintptr_t>(data);
  allocation.bytes = std::max(allocation.bytes, bytes);
}

void Unmap(void* data) { allocations.erase(reinterpret_cast<uintptr_t>(data)); }

void CheckGlobal(const char* access, const void* pointer, size_t bytes, size_t alignment, bool store) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  Allocation* const near = AllocationNear(address);
  if (!near || !near->Holds(address, bytes)) {
    Fail("%s of %zu bytes at %p is outside global memory: at byte %td of the nearest buffer, which has %zu", access,
         bytes, pointer, near ? address - near->begin : 0, near ? near->bytes : 0);
  }
  if (address % alignment != 0) Fail("%s at %p is misaligned: it needs a multiple of %zu", access, pointer, alignment);
  if (launch.dependent && !current->follows_primary && near->last_writer + 1 == launch.number) {
    Fail("%s comes before griddepcontrol.wait, in a buffer that the primary grid writes", access);
  }
  if (store && !launch.dependent) near->last_writer = launch.number;
}

void WaitForPrimaryGrid() { current->follows_primary = current->block->follows_primary = true; }

char* Shared(const char* access, Block& block, uint32_t address, size_t bytes, size_t alignment) {
  const int offset = address - kSharedBase;
  if (!Span{kSharedBase, launch.shared_bytes}.Holds(address, bytes)) {
    Fail("%s of %zu bytes at byte %d is outside shared memory, which has %zu", access, bytes, offset,
         launch.shared_bytes);
  }
  if (address % alignment != 0) {
    Fail("%s at byte %d of shared memory is misaligned: it needs a multiple of %zu", access, offset, alignment);
  }
  if (block.live == 0) Fail("%s reaches the shared memory of rank %u, which has ended", access, block.rank);
  return block.shared + offset;
}

uint32_t SharedAddress(const void* pointer) {
  return kSharedBase + (static_cast<const char*>(pointer) - current->block->shared);
}

char* SharedPointer(uint32_t address) { return current->block->shared + static_cast<int>(address - kSharedBase); }

#pragma GCC visibility push(default)
extern "C" {

#define EMULATOR_ACCESSES(bytes)                                                     \
  void __asan_load##bytes##_noabort(uintptr_t at) { CheckAccess(at, bytes, false); } \
  void __asan_store##bytes##_noabort(uintptr_t at) { CheckAccess(at, bytes, true); }
EMULATOR_ACCESSES(1)
EMULATOR_ACCESSES(2)
EMULATOR_ACCESSES(4)
EMULATOR_ACCESSES(8)
EMULATOR_ACCESSES(16)
void __asan_loadN_noabort(uintptr_t at, size_t bytes) { CheckAccess(at, bytes, false); }
void __asan_storeN_noabort(uintptr_t at, size_t bytes) { CheckAccess(at, bytes, true); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}

struct TypeMismatch {
  const char* file;
  uint32_t line, column;
  const void* type;
  uint8_t log2_alignment;
};

void __ubsan_handle_type_mismatch_v1(const TypeMismatch* site, const void* at) {
  Fail("an access at %p is misaligned: its type needs a multiple of %d", at, 1 << site->log2_alignment);
}

void __ubsan_handle_out_of_bounds(const void*, intptr_t index) { Fail("index %td is outside its array", index); }
void __ubsan_handle_divrem_overflow() { Fail("an integer is divided by zero"); }
}
#pragma GCC visibility pop

}  // namespace emulator
