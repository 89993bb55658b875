// SPDX-License-Identifier: MIT
// The library's limits, and the few macros that it needs.
#pragma once

#if __cplusplus < 202002L
#error "Shardwright needs C++20. Compile with -std=c++20, or wrap it as examples/cxx17 does."
#endif

#include <cstddef>
#include <cstdint>

#if defined(__CUDACC__)
#define SHARDWRIGHT_HOST_DEVICE __host__ __device__
#else
#define SHARDWRIGHT_HOST_DEVICE
#endif

// After a member function whose result points into its object: clang warns if that outlives a temporary.
#if defined(__clang__) && !defined(__NVCC__)
#define SHARDWRIGHT_LIFETIME_BOUND [[clang::lifetimebound]]
#else
#define SHARDWRIGHT_LIFETIME_BOUND
#endif

namespace shardwright {

/// Stands for an extent or a size that is given at run time.
inline constexpr std::int64_t dyn = INT64_MIN;

inline constexpr int max_dims = 8;                                   ///< dimensions of a tensor
inline constexpr int max_axes = 8;                                   ///< axes of a mesh
inline constexpr int max_ranks = 1 << 20;                            ///< ranks of a mesh
inline constexpr std::int64_t max_elements = std::int64_t{1} << 62;  ///< elements, and bytes, of a tensor

namespace detail {

using Index = std::int64_t;

/// A base for what must not be copied or moved.
struct Pinned {
  Pinned() = default;
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;
};

SHARDWRIGHT_HOST_DEVICE constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
SHARDWRIGHT_HOST_DEVICE constexpr Index greater(Index a, Index b) { return a < b ? b : a; }
SHARDWRIGHT_HOST_DEVICE constexpr Index magnitude(Index a) { return a < 0 ? -a : a; }
SHARDWRIGHT_HOST_DEVICE constexpr Index ceil_div(Index a, Index b) { return a / b + (a % b != 0 ? 1 : 0); }
constexpr Index round_up(Index a, Index multiple) { return ceil_div(a, multiple) * multiple; }

constexpr Index gcd(Index a, Index b) { return b == 0 ? a : gcd(b, a % b); }

/// floor(value * part / whole) without overflow. @pre 0 <= part <= whole <= 2^31
constexpr Index fraction(Index value, Index part, Index whole) {
  return value / whole * part + value % whole * part / whole;
}

/// a * b, or INT64_MAX if that is larger. @pre a, b >= 0
constexpr Index saturated_product(Index a, Index b) {
  return (a | b) >> 31 != 0 && a != 0 && b > INT64_MAX / a ? INT64_MAX : a * b;
}

/// For a pointer's alignment, and its distance from any other.
inline Index address_of(const void* data) { return reinterpret_cast<std::intptr_t>(data); }

/// The first of [low, high) for which `is_past` holds, or `high`. @pre It holds for all that follow, too.
#if defined(__NVCC__)
#pragma nv_exec_check_disable  // `is_past` may be for the host alone
#endif
template <class IsPast>
SHARDWRIGHT_HOST_DEVICE constexpr Index bisect(Index low, Index high, const IsPast& is_past) {
  while (low < high) {
    const Index middle = low + (high - low) / 2;
    is_past(middle) ? high = middle : low = middle + 1;
  }
  return low;
}

}  // namespace detail
}  // namespace shardwright
