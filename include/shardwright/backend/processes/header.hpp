// SPDX-License-Identifier: MIT
// What a rank tells each of its peers at the start of a call.
#pragma once

#include "shardwright/comm/request.hpp"

namespace shardwright::detail::processes {

/// Where a rank that lets its peers address its buffers keeps their descriptors, in its own address space.
struct Descriptors {
  const Buffer* buffers = nullptr;
  const RowRange* ranges = nullptr;
  std::byte* workspace = nullptr;
  const std::byte* segment = nullptr;
};

/// A peer that knows the version reads only the front.
struct Header {
  struct Front {
    std::uint64_t call = 0;
    std::uint64_t version = 0;
    unsigned access = 0;       ///< the set of PeerAccess that the rank offers
    bool has_payload = false;  ///< the first piece of the rank's stream comes with it
  } front;

  std::byte gap[apart] = {};      ///< from the line that the peer polls
  std::uint64_t written_for = 0;  ///< the version of all that follows, which need not be written again
  Descriptors descriptors;
  CallHeader details;
};

}  // namespace shardwright::detail::processes
