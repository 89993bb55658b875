// SPDX-License-Identifier: MIT
// The typed suites and the conformance runner, on threads.
#pragma once

#include <shardwright/shardwright.hpp>

namespace harness {

using Backend = shardwright::detail::threads::Backend;

/// Large sweeps run one case in this many.
inline constexpr int thinning = 1;
/// The deadline in tests that wait for one to pass.
inline constexpr int short_timeout_ms = 500;

inline shardwright::Options options() { return {}; }

template <class MeshType, class Body>
void launch(const MeshType& grid, const Body& body, const shardwright::Options& settings = options()) {
  shardwright::threads::launch(grid, body, settings);
}

}  // namespace harness
