// SPDX-License-Identifier: MIT
// A device mesh's settings.
#pragma once

#include <chrono>

#include "shardwright/core/error.hpp"

namespace shardwright {

/// Calls take them when they are prepared.
struct Options {
  /// How long a rank waits for a peer before it throws TimeoutError.
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  /// The workspace through which a staged back end streams a large move. The same on every rank.
  std::int64_t staging_bytes = std::int64_t{64} << 20;
  /// If false, a prepared call allocates no workspace, and each call must bring `workspace_bytes()` of it.
  bool own_workspace = true;
  /// If false, a round that is a standard collective goes through sends and receives like any other, and not
  /// to the engine's own. The same on every rank.
  bool native_collectives = true;
  /// On a host, what a rank keeps for its one-shot calls: so many bytes of freed results, and as many of the
  /// workspaces of their plans. With 0 it keeps nothing.
  std::int64_t cache_bytes = std::int64_t{256} << 20;
  /// If false, a small tensor on one host moves as a large one does, and not with the call's handshake. The
  /// same on every rank.
  bool eager = true;
  /// On a host, a thread of the rank's advances started calls while the rank does other work. Ranks may
  /// differ in it.
  bool background_progress = false;

  friend bool operator==(const Options&, const Options&) = default;
};

namespace detail {

inline void check_options(const Options& options) {
  if (options.timeout.count() <= 0 || options.staging_bytes <= 0)
    fail<UsageError>({"Options: timeout and staging_bytes must be above 0."});
  if (options.cache_bytes < 0) fail<UsageError>({"Options: cache_bytes must be 0 or more."});
}

}  // namespace detail
}  // namespace shardwright
