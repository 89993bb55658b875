// SPDX-License-Identifier: MIT
// The runner of every test program, with the allocation counter that tests read.
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include <cstdlib>
#include <new>

#include "support/allocations.hpp"

extern "C" const char __executable_start;  // NOLINT(bugprone-reserved-identifier): the linker's name
extern "C" const char etext;

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  const auto* caller = static_cast<const char*>(__builtin_return_address(0));
  if (!testing::count_only_this_program || (caller >= &__executable_start && caller < &etext))
    ++testing::allocations;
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
