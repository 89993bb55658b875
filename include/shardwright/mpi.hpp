// SPDX-License-Identifier: MIT
// Shardwright on many processes and many hosts: everything in shardwright.hpp, over MPI 3.0 or later.
#pragma once

#include "shardwright/backend/mpi/channels.hpp"
#include "shardwright/backend/processes/backend.hpp"
#include "shardwright/plan/hosts.hpp"
#include "shardwright/shardwright.hpp"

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

/// The processes back end, with MPI as its channel.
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

namespace shardwright::mpi {

template <class MeshType>
using DeviceMesh = shardwright::DeviceMesh<detail::mpi::Backend, MeshType>;

/// The mesh whose ranks are those of `communicator`. Collective.
///
/// It works on a duplicate, so the caller's communicator, its error handler and its messages are left alone,
/// and it may be freed at once. The mesh and its tensors may outlive MPI_Finalize.
template <std::int64_t... E>
DeviceMesh<Mesh<E...>> make_mesh(MPI_Comm communicator, const Mesh<E...>& grid, const Config& config = {},
                                 const Options& options = {}) {
  detail::check_options(options);
  DeviceMesh<Mesh<E...>> mesh(detail::mpi::make_backend(communicator, config, options.timeout), grid,
                              options);
  if (options.background_progress) mesh.backend().need_progress();
  return mesh;
}

}  // namespace shardwright::mpi
