// SPDX-License-Identifier: MIT
// Counts the cache lines that each rank touches in a small all-reduce. watched_all_reduce.cpp is compiled
// with -fsanitize=thread, so it calls the functions below for every load and store.
#include <doctest/doctest.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <map>
#include <set>
#include <utility>

bool all_reduce_on(int ranks, void (*watch)(int));

namespace {

std::map<std::uintptr_t, std::set<int>> ranks_by_line;
int watched = -1;

void touch(const volatile void* address, std::size_t bytes) {
  if (watched < 0) return;
  const int rank = std::exchange(watched, -1);
  const auto first = reinterpret_cast<std::uintptr_t>(address);
  // All ranks have the one stack here, so it is left out.
  const bool on_stack = first - reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0)) < 1 << 20;
  for (std::uintptr_t line = first / 64; !on_stack && line * 64 < first + bytes; ++line)
    ranks_by_line[line].insert(rank);
  watched = rank;
}

/// The most of any rank.
struct Lines {
  int all = 0;
  int shared = 0;  ///< those that another rank touches too
};

Lines count_lines(int ranks) {
  ranks_by_line.clear();
  REQUIRE(all_reduce_on(ranks, [](int rank) { watched = rank; }));
  std::map<int, Lines> by_rank;
  Lines most;
  for (const auto& [line, users] : ranks_by_line) {
    for (const int rank : users) {
      most.all = std::max(most.all, ++by_rank[rank].all);
      most.shared = std::max(most.shared, by_rank[rank].shared += users.size() > 1 ? 1 : 0);
    }
  }
  std::printf("%d ranks: %d lines, of which %d are shared\n", ranks, most.all, most.shared);
  return most;
}

TEST_CASE("past a few ranks, the lines that a rank touches in a small all-reduce do not grow") {
  const Lines two = count_lines(2);
  const Lines eight = count_lines(8);
  CHECK(two.shared >= 4);  // a flag and a copy each way
  CHECK(two.shared <= 12);
  CHECK(eight.shared > two.shared);
  for (const int ranks : {64, 256}) {
    const Lines many = count_lines(ranks);
    CHECK(many.shared <= eight.shared + 10);
    CHECK(many.all <= eight.all + 10);
  }
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)
extern "C" {

void* __real_memcpy(void*, const void*, std::size_t);
void* __wrap_memcpy(void* to, const void* from, std::size_t bytes) {
  touch(to, bytes);
  touch(from, bytes);
  return __real_memcpy(to, from, bytes);
}

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_read_range(void* at, std::size_t bytes) { touch(at, bytes); }
void __tsan_write_range(void* at, std::size_t bytes) { touch(at, bytes); }

std::uint32_t __tsan_atomic32_fetch_sub(volatile std::uint32_t* at, std::uint32_t value, int) {
  return __atomic_fetch_sub(at, value, __ATOMIC_RELAXED);  // only when a rank wakes
}

#define PLAIN(BYTES)                                      \
  void __tsan_read##BYTES(void* at) { touch(at, BYTES); } \
  void __tsan_write##BYTES(void* at) { touch(at, BYTES); }
#define ATOMIC(BITS, T)                                                                         \
  T __tsan_atomic##BITS##_load(const volatile T* at, int) { return touch(at, sizeof(T)), *at; } \
  T __tsan_atomic##BITS##_exchange(volatile T* at, T value, int) {                              \
    touch(at, sizeof(T));                                                                       \
    return __atomic_exchange_n(at, value, __ATOMIC_RELAXED);                                    \
  }                                                                                             \
  void __tsan_atomic##BITS##_store(volatile T* at, T value, int) {                              \
    __tsan_atomic##BITS##_exchange(at, value, 0);                                               \
  }                                                                                             \
  T __tsan_atomic##BITS##_fetch_add(volatile T* at, T value, int) {                             \
    touch(at, sizeof(T));                                                                       \
    return __atomic_fetch_add(at, value, __ATOMIC_RELAXED);                                     \
  }

// clang-format off
PLAIN(1) PLAIN(2) PLAIN(4) PLAIN(8) PLAIN(16)
ATOMIC(8, std::uint8_t) ATOMIC(32, std::uint32_t) ATOMIC(64, std::uint64_t)
// clang-format on
}
// NOLINTEND(bugprone-macro-parentheses)
