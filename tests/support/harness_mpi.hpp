// SPDX-License-Identifier: MIT
// The typed suites and the conformance runner under mpirun.
#pragma once

#include "support/mpi_processes.hpp"

namespace harness {

using Processes = testing::MpiProcesses;
using Config = shardwright::mpi::Config;
using RealBackend = shardwright::detail::mpi::Backend;

inline RealBackend connect(MPI_Comm communicator, const Config& config, const shardwright::Options& options) {
  return shardwright::detail::mpi::make_backend(communicator, config, options.timeout);
}

}  // namespace harness

#include "support/harness_on_processes.hpp"
