// SPDX-License-Identifier: MIT
// Shardwright on many processes and many hosts: everything in shardwright.hpp, over MPI 3.0 or later.
#pragma once

#include "shardwright/backend/mpi/backend.hpp"
#include "shardwright/shardwright.hpp"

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
  return {detail::mpi::make_backend(communicator, config, options.timeout), grid, options};
}

}  // namespace shardwright::mpi
