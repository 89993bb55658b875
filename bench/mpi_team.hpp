// SPDX-License-Identifier: MIT
// The ranks of a benchmark under mpirun.
#pragma once

#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX 1
#endif
#include <mpi.h>

#include <cstdio>
#include <string>

namespace bench {

struct MpiTeam {
  MPI_Comm communicator;
  int rank = 0;
  int size = 0;

  /// After MPI_Init.
  explicit MpiTeam(MPI_Comm among = MPI_COMM_WORLD) : communicator(among) {
    MPI_Comm_rank(among, &rank);
    MPI_Comm_size(among, &size);
  }

  void barrier() const { MPI_Barrier(communicator); }
  void max(double* values, int count) const {
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_DOUBLE, MPI_MAX, communicator);
  }
  void require(int ranks, const std::string& workload) const {
    if (ranks == size) return;
    std::fprintf(stderr, "%s needs %d ranks\n", workload.c_str(), ranks);
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
};

}  // namespace bench
