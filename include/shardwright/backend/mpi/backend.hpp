// SPDX-License-Identifier: MIT
// The MPI back end: the processes back end, with MPI as its channel.
#pragma once

#include "shardwright/backend/mpi/channels.hpp"
#include "shardwright/backend/processes/backend.hpp"

namespace shardwright::mpi {

/// Ranks may differ in it.
struct Config {
  /// The most shared memory that this rank takes, for its tensors and its rings. Past it, tensors are private
  /// and messages go through MPI. With 0, all of them do.
  std::int64_t shared_bytes = INT64_MAX;
  /// Moves are cut into pieces of at most this, or of one element. The lowest of any rank holds.
  std::int64_t message_bytes = detail::processes::Tuning::message_bytes;
};

}  // namespace shardwright::mpi

namespace shardwright::detail::mpi {

using Backend = processes::Backend<Channel>;
static_assert(detail::Backend<Backend>);

/// Collective over `borrowed`.
inline Backend make_backend(MPI_Comm borrowed, const shardwright::mpi::Config& config, Timeout timeout) {
  if (config.shared_bytes < 0 || config.message_bytes < 1 || config.message_bytes > 1 << 30)
    fail<UsageError>({"mpi::Config: shared_bytes is ", config.shared_bytes, " and message_bytes is ",
                      config.message_bytes,
                      ". The first must not be negative, and the second must be from 1 to 2^30."});
  return {Channels::open(borrowed, timeout), config.shared_bytes, config.message_bytes};
}

}  // namespace shardwright::detail::mpi
