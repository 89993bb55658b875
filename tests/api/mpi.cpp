// SPDX-License-Identifier: MIT
// The documented names of <shardwright/mpi.hpp>.
#include <shardwright/mpi.hpp>

namespace api {

namespace sw = shardwright;

void mpi_meshes() {
  const sw::mpi::DeviceMesh<sw::DynMesh<1>> line = sw::mpi::make_mesh(MPI_COMM_WORLD, sw::Mesh{2});
  const sw::mpi::Config config{.shared_bytes = 0, .message_bytes = 1 << 16};
  sw::barrier(line);
  sw::barrier(sw::mpi::make_mesh(MPI_COMM_WORLD, sw::Mesh<1, 2>{}, config, sw::Options{}).submesh<1>());
}

}  // namespace api
