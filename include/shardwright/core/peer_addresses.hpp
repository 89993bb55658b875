// SPDX-License-Identifier: MIT
// How a GPU kernel names other ranks' memory. The host does not know where that is, so a block looks it up in
// a table that its handshake has filled; see kernels/cuda/handshake.cuh.
#pragma once

#include "shardwright/core/config.hpp"

namespace shardwright::detail {

/// The ranks that can address one another. One warp talks to them all.
inline constexpr int most_node_ranks = 32;
/// A handshake tells of so many buffers: an input, an output and a workspace.
inline constexpr int posted_buffers = 3;

/// In a job, an address with this bit is an entry of the table, and in its low bits an offset from there.
inline constexpr Index peer_bit = Index{1} << 62;
inline constexpr int peer_offset_bits = 40;
inline constexpr Index most_peer_entries = peer_bit >> peer_offset_bits;

inline std::byte* peer_entry(Index entry) {
  return reinterpret_cast<std::byte*>(peer_bit |
                                      entry << peer_offset_bits);  // NOLINT(performance-no-int-to-ptr)
}

#if defined(__CUDACC__)

struct PeerAddresses {
  /// By rank, and then by buffer. They are 0 if the handshake has failed.
  Index posted[most_node_ranks * posted_buffers];
  /// If it is not 0, a call with more buffers has its table there, in global memory.
  Index directory;

  __device__ __forceinline__ Index of(int rank, int buffer) const {
    return posted[rank * posted_buffers + buffer];
  }
};

/// This block's.
__device__ __forceinline__ PeerAddresses& peer_addresses() {
  __shared__ PeerAddresses table;
  return table;
}

#endif

}  // namespace shardwright::detail
