// SPDX-License-Identifier: MIT
// The typed suites and the conformance runner, on threads.
#pragma once

#include <shardwright/shardwright.hpp>

#include "support/harness.hpp"

namespace harness {

using Backend = shardwright::detail::threads::Backend;

inline constexpr int thinning = 1;

inline constexpr bool on_host = true;
inline constexpr int short_timeout_ms = 500;

inline int most_ranks() { return shardwright::threads::max_ranks; }
inline bool in_one_process() { return true; }
inline bool shares_counters() { return true; }
using Counter = std::atomic<int>;
inline void share(ByRank&) {}

inline shardwright::Options options() { return {.eager = eager()}; }

template <class MeshType, class Body>
void launch(const MeshType& grid, const Body& body, const shardwright::Options& settings = options()) {
  // Kernels run at the widest vectors that the processor has, unless the environment names narrower ones.
  if (const char* bytes = std::getenv("SHARDWRIGHT_TEST_VECTOR_BYTES")) {
    if (std::atoi(bytes) > shardwright::detail::host::widest_vector_bytes()) std::_Exit(77);  // skipped
    shardwright::detail::host::chosen_vector_bytes = std::atoi(bytes);
  }
  shardwright::threads::launch(grid, body, settings);
}

}  // namespace harness
