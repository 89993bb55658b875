// SPDX-License-Identifier: MIT
// The ranks that make calls together, a mesh or a sub-mesh, as one of them sees them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace shardwright::detail {

/// Back ends add their own ways to the peers. Its ranks count from 0, but messages name them by `member`.
struct Communicator {
  std::vector<int> members;  ///< as ranks of the whole mesh
  int rank = 0;
  std::uint64_t calls = 0;  ///< begun or skipped, so it is the latest call's number

  /// On a back end whose polls say so: the peer that held up the last one, and whether that peer has yet to
  /// begin the call.
  int awaited = 0;
  bool unheard = false;

  static Communicator whole(int rank, int size) {
    Communicator all{std::vector<int>(static_cast<std::size_t>(size)), rank};
    for (int peer = 0; peer < size; ++peer) all.members[static_cast<std::size_t>(peer)] = peer;
    return all;
  }

  /// Of `peers`, in that order. @pre This rank is among them.
  Communicator subset(std::span<const int> peers) const {
    Communicator part = whole(0, static_cast<int>(peers.size()));
    for (std::size_t i = 0; i < peers.size(); ++i) {
      if (peers[i] == rank) part.rank = static_cast<int>(i);
      part.members[i] = member(peers[i]);
    }
    return part;
  }

  int size() const { return static_cast<int>(members.size()); }
  int member(int peer) const { return members[static_cast<std::size_t>(peer)]; }

  /// Returns `ready`, and notes who is awaited if it is false.
  bool unless_waiting(bool ready, int peer, bool to_begin = false) {
    if (!ready) {
      awaited = peer;
      unheard = to_begin;
    }
    return ready;
  }
};

}  // namespace shardwright::detail
