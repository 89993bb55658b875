// SPDX-License-Identifier: MIT
// The checkpoint demo with a process for each rank. Start it through mpirun, or tools/demo --mpi.
#include <shardwright/mpi.hpp>

#include "demo.hpp"

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const int status =
      checkpoint::run_demo(argc, argv, {1, ranks}, [](const checkpoint::Grid& grid, const auto& body) {
        body(shardwright::mpi::make_mesh(MPI_COMM_WORLD, grid, {}, checkpoint::patient));
      });
  // A rank that failed before it had a mesh cannot tell the others, so mpirun must.
  if (status != 0) MPI_Abort(MPI_COMM_WORLD, status);
  MPI_Finalize();
}
