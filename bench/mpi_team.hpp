// SPDX-License-Identifier: MIT
// The ranks of a benchmark under mpirun.
#pragma once

#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX 1
#endif
#include <mpi.h>

#include <atomic>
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

/// A word that the ranks of one host share, for `round_trip_ns`.
class SharedBall {
 public:
  std::atomic<unsigned>* word = nullptr;

  explicit SharedBall(const MpiTeam& team) {
    MPI_Aint bytes = team.rank == 0 ? 256 : 0;
    int unit = 1;
    MPI_Win_allocate_shared(bytes, unit, MPI_INFO_NULL, team.communicator, static_cast<void*>(&word),
                            &window_);
    MPI_Win_shared_query(window_, 0, &bytes, &unit, static_cast<void*>(&word));
  }
  SharedBall(const SharedBall&) = delete;
  SharedBall& operator=(const SharedBall&) = delete;
  ~SharedBall() { MPI_Win_free(&window_); }

 private:
  MPI_Win window_ = MPI_WIN_NULL;
};

}  // namespace bench
