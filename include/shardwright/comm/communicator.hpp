// SPDX-License-Identifier: MIT
// The ranks that make calls together, a mesh or a sub-mesh, as one of them sees them.
#pragma once

#include "shardwright/core/list.hpp"

namespace shardwright::detail {

/// Back ends add their own ways to the peers. Its ranks count from 0, but messages name them by `member`.
struct Communicator {
  List<int> members;  ///< as ranks of the whole mesh
  int rank = 0;
  std::uint64_t calls = 0;  ///< begun or skipped, so it is the latest call's number

  /// On a back end whose polls say so: the peer that held up the last one, and whether that peer has yet to
  /// begin the call.
  int awaited = 0;
  bool unheard = false;

  /// It is of a sender and a receiver, in that order, and all of a rank's meshes share it.
  bool is_pair = false;

  [[gnu::cold]] static Communicator whole(int rank, int size) {
    Communicator all{{}, rank};
    for (int peer = 0; peer < size; ++peer) all.members.push_back(peer);
    return all;
  }

  /// Of `peers`, in that order. @pre This rank is among them.
  Communicator subset(std::span<const int> peers) const {
    Communicator part;
    for (const int peer : peers) {
      if (peer == rank) part.rank = part.size();
      part.members.push_back(member(peer));
    }
    return part;
  }

  /// @pre This rank is one of the two.
  Communicator pair(int sender, int receiver) const {
    const int peers[] = {sender, receiver};
    Communicator both = subset(peers);
    both.is_pair = true;
    return both;
  }
  bool is_same_group(const Communicator& other) const {
    return is_pair == other.is_pair && members == other.members;
  }

  int size() const { return members.size(); }
  int member(int peer) const { return members[peer]; }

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
