// SPDX-License-Identifier: MIT
// The memory through which the kernels of ranks that address one another meet; see handshake.cuh. Ranks are
// numbered within their node here.
#pragma once

#include "shardwright/core/peer_addresses.hpp"

namespace shardwright::detail::cuda {

/// Why a rank has stopped, in 15 bits, and which two ranks it concerns. It is never 0.
struct FailureCode {
  enum Kind : unsigned { timeout = 1, mismatch, left, failed };
  static constexpr unsigned mask = 0x7fff;

  unsigned bits;

  SHARDWRIGHT_HOST_DEVICE static constexpr FailureCode of(unsigned kind, unsigned reporter,
                                                          unsigned culprit) {
    return {(kind * most_node_ranks + reporter) * most_node_ranks + culprit};
  }
  SHARDWRIGHT_HOST_DEVICE constexpr unsigned kind() const { return bits / most_node_ranks / most_node_ranks; }
  SHARDWRIGHT_HOST_DEVICE constexpr unsigned reporter() const {
    return bits / most_node_ranks % most_node_ranks;
  }
  SHARDWRIGHT_HOST_DEVICE constexpr unsigned culprit() const { return bits % most_node_ranks; }
};

/// What two ranks compare of a call.
struct alignas(16) Terms {
  std::uint64_t hash = 0;   ///< of its signature and its group
  std::uint64_t skips = 0;  ///< the group's calls that the rank has refused, or made by itself
  Index sent = 0;           ///< rows, if each call states them
  Index expected = 0;
};

/// One peer writes it, and its owner polls it.
struct alignas(128) Inbox {
  /// A flag has the peer's FailureCode in its low bits, and counts its steps in the rest.
  static constexpr std::uint64_t unmapped = FailureCode::mask + 1;  ///< it no longer maps the owner's heap
  static constexpr std::uint64_t step = 2 * unmapped;

  Terms terms;
  Index buffers[posted_buffers];  ///< at the addresses that the owner sees them at
  std::uint64_t flag;
};

/// What a rank leaves of the call in which it failed.
struct Report {
  static constexpr int signature_words = 88;

  Terms own;
  Terms theirs;  ///< the culprit's, if it saw the mismatch itself
  Index timeout_ns;
  Index signature[signature_words];
};

/// In the host's memory.
struct HostWords {
  /// In `abort`: whoever waits gives up and names its peer. Any larger value is a FailureCode.
  static constexpr unsigned overdue = 1;

  unsigned abort;    ///< from the host
  unsigned failure;  ///< to the host
};

struct ControlBlock {
  Inbox inboxes[most_node_ranks];
  ControlBlock* peers[most_node_ranks];
  std::uint64_t passed[most_node_ranks];  ///< the steps that this rank has taken with each, in a flag's units
  HostWords* host;
  int ranks;
  /// A kernel that fails holds up its stream until the host has seen that, and has stopped what follows.
  int holds;
  unsigned entered;  ///< tickets
  unsigned finished;
  unsigned failure;
  Report report;
};

/// A buffer, as the number of a region of memory and an offset in it.
inline constexpr int region_shift = 48;

/// One launch's part in a call.
struct Handshake {
  ControlBlock* own = nullptr;  ///< null if the launch concerns no other rank
  Index regions = 0;            ///< a table: for each region, where each of the node's ranks sees it
  Index directory = 0;          ///< see PeerAddresses
  Index signature = 0;          ///< in the host's memory
  Index timeout_ns = 0;
  std::uint64_t hash = 0;
  std::uint64_t skips = 0;
  Index buffers[posted_buffers] = {};
  std::uint8_t members[most_node_ranks] = {};
  int size = 0;
  int rank = 0;
  bool opens = false;   ///< it is the call's first
  bool closes = false;  ///< it is a phase's last
};

/// Of an exchange whose calls state their rows, for one peer.
struct RowCounts {
  Index shift = 0;  ///< in bytes, of the input as the peer is to see it
  Index sent = 0;
  Index expected = 0;
};

}  // namespace shardwright::detail::cuda
