// SPDX-License-Identifier: MIT
// What host code needs of the processor at any width of vector: cache lines, prefetches and fences.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "shardwright/core/config.hpp"

// Before a short loop of constant length, which -O2 would otherwise keep, along with its array in memory.
#if defined(__NVCC__)
#define SHARDWRIGHT_LOOP(hint) _Pragma("nv_diag_suppress 1675") _Pragma(hint) _Pragma("nv_diag_default 1675")
#else
#define SHARDWRIGHT_LOOP(hint) _Pragma(hint)
#endif
#define SHARDWRIGHT_UNROLL SHARDWRIGHT_LOOP("GCC unroll 16")

namespace shardwright::detail::host {

inline constexpr Index line_bytes = 64;

// Sanitizers do not see non-temporal stores, so under them the same loops make ordinary ones.
#if defined(__SSE2__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define SHARDWRIGHT_STREAMING_STORES
#endif
#if defined(__clang__)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#undef SHARDWRIGHT_STREAMING_STORES
#endif
#endif

inline bool is_aligned(const void* address, Index bytes) { return address_of(address) % bytes == 0; }

template <class Lane, Index Size>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): `using` drops the attribute
  typedef Lane Type __attribute__((vector_size(Size)));
};

/// Fetches `Size` bytes that lie `distance` after `from` and need not exist. By default they will be read
/// once and soon, so they should evict nothing; `Keep` is for lines that would not all fit the first cache.
template <Index Size, bool Keep = false>
[[gnu::always_inline]] inline void prefetch(const std::byte* from, Index distance) {
  SHARDWRIGHT_UNROLL
  for (Index i = 0; i + line_bytes <= Size; i += line_bytes)
    __builtin_prefetch(reinterpret_cast<const void*>(address_of(from) + distance + i), 0, Keep ? 2 : 0);
}

/// Makes streamed stores visible before any later store.
inline void finish_streaming() {
#if defined(SHARDWRIGHT_STREAMING_STORES)
  asm volatile("sfence" ::: "memory");
#endif
}

/// Tells the processor that this thread is spinning.
inline void pause() {
#if defined(__SSE2__)
  asm volatile("pause");
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace shardwright::detail::host
