// SPDX-License-Identifier: MIT
// Rows to columns between processes.
//   mpicxx -std=c++20 -O2 -Iinclude examples/mpi_program.cpp && mpirun -n 4 ./a.out
#include <shardwright/mpi.hpp>

namespace sw = shardwright;
using Rows = sw::Sharding<sw::Shard<0>>;
using Columns = sw::Sharding<sw::Shard<1>>;

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const auto mesh = sw::mpi::make_mesh(MPI_COMM_WORLD, sw::Mesh{ranks});

  auto x = sw::make_tensor<int, Rows>(mesh, sw::Shape{ranks, ranks});  // a row on each rank
  for (int column = 0; column < ranks; ++column) x.local()(0, column) = ranks * mesh.rank() + column;
  const auto y = sw::redistribute<Columns>(x);  // a column

  bool right = true;
  for (int row = 0; row < ranks; ++row) right = right && y.local()(row, 0) == ranks * row + mesh.rank();
  MPI_Finalize();
  return right ? 0 : 1;
}
