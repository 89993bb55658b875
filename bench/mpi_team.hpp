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
  int rank = 0;
  int size = 0;

  /// After MPI_Init.
  MpiTeam() {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
  }

  void barrier() const { MPI_Barrier(MPI_COMM_WORLD); }
  void max(double* values, int count) const {
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  }
  void require(int ranks, const std::string& workload) const {
    if (ranks == size) return;
    std::fprintf(stderr, "%s needs %d ranks\n", workload.c_str(), ranks);
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
};

}  // namespace bench
