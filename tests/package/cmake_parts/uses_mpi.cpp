// SPDX-License-Identifier: MIT
#include <shardwright/mpi.hpp>

int main() {
  MPI_Init(nullptr, nullptr);
  const int size = shardwright::mpi::make_mesh(MPI_COMM_SELF, shardwright::Mesh{1}).size();
  MPI_Finalize();
  return size == 1 ? 0 : 1;
}
