// SPDX-License-Identifier: MIT
// The runner of every test program, with the allocation counter that tests read.
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include <cstdlib>
#include <new>

#include "support/allocations.hpp"

extern "C" const char __executable_start;  // NOLINT(bugprone-reserved-identifier): the linker's name
extern "C" const char etext;

static void count_allocation(const void* return_address) {
  const auto* caller = static_cast<const char*>(return_address);
  if (!testing::count_only_this_program || (caller >= &__executable_start && caller < &etext))
    ++testing::allocations;
}

// The host back ends' memory comes from here.
extern "C" [[gnu::noinline]] void* aligned_alloc(std::size_t alignment, std::size_t bytes) noexcept {
  count_allocation(__builtin_return_address(0));
  void* memory = nullptr;
  return posix_memalign(&memory, alignment < sizeof(void*) ? sizeof(void*) : alignment, bytes) == 0 ? memory
                                                                                                    : nullptr;
}

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  count_allocation(__builtin_return_address(0));
  void* memory = std::malloc(bytes == 0 ? 1 : bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }
void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept {
  if (!testing::count_only_this_program) ++testing::allocations;
  return std::malloc(bytes == 0 ? 1 : bytes);
}
