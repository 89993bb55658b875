// SPDX-License-Identifier: MIT
// The typed suites and the conformance runner, on the deferred back end.
#pragma once

#include "support/deferred_backend.hpp"

#include "support/harness.hpp"

namespace harness {

using Backend = testing::deferred::Backend;

inline constexpr int thinning = 1;

inline constexpr bool on_host = false;
inline constexpr int short_timeout_ms = 500;

inline int most_ranks() { return shardwright::threads::max_ranks; }
inline bool in_one_process() { return true; }
inline bool shares_counters() { return true; }
using Counter = std::atomic<int>;
inline void share(ByRank&) {}

/// So little staging that even small moves go in several pieces.
inline shardwright::Options options() { return {.staging_bytes = 256}; }

template <class MeshType, class Body>
void launch(const MeshType& grid, const Body& body, const shardwright::Options& settings = options()) {
  testing::deferred::launch(grid, body, settings);
}

}  // namespace harness
