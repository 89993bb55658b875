// SPDX-License-Identifier: MIT
// Watches the library's calls through MPI's profiling interface, and its memory through /proc. For one
// translation unit of a program.
#pragma once

#include <fstream>

#include "support/harness_mpi.hpp"

namespace testing {

struct Seen {
  long sends = 0;
  long largest_piece = 0;  ///< of the sends that are shorter than a header
  long broadcasts = 0;
};
inline Seen seen;
inline long open_communicators = 0;
inline bool sends_fail = false;
inline bool requests_stall = false;  ///< as if each needed help from a peer that is away
inline long blocking_receives = 0;

/// A line of /proc/self/status, in bytes.
inline std::int64_t status_bytes(const std::string& name) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);)
    if (line.starts_with(name + ":")) return std::stol(line.substr(name.size() + 1)) << 10;
  throw std::runtime_error("/proc/self/status has no " + name);
}

/// The pages of this process's own segments.
inline std::int64_t segment_bytes() {
  std::int64_t bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code gone;
    struct stat status{};
    if (std::filesystem::read_symlink(file, gone).string().starts_with("/memfd:shardwright") &&
        ::stat(file.path().c_str(), &status) == 0)
      bytes += status.st_blocks * 512;
  }
  return bytes;
}

inline int mapped_segments() {
  int count = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);)
    count += line.find("memfd:shardwright") != std::string::npos ? 1 : 0;
  return count;
}

}  // namespace testing

// NOLINTBEGIN(misc-definitions-in-headers)
extern "C" {

int MPI_Isend(const void* data, int count, MPI_Datatype type, int to, int tag, MPI_Comm communicator,
              MPI_Request* request) {
  if (testing::sends_fail) return MPI_ERR_INTERN;
  ++testing::seen.sends;
  if (count < static_cast<int>(sizeof(shardwright::detail::processes::Header)))
    testing::seen.largest_piece = std::max<long>(testing::seen.largest_piece, count);
  return PMPI_Isend(data, count, type, to, tag, communicator, request);
}

int MPI_Recv(void* data, int count, MPI_Datatype type, int from, int tag, MPI_Comm communicator,
             MPI_Status* status) {
  ++testing::blocking_receives;
  return PMPI_Recv(data, count, type, from, tag, communicator, status);
}

int MPI_Test(MPI_Request* request, int* done, MPI_Status* status) {
  *done = 0;
  return testing::requests_stall ? MPI_SUCCESS : PMPI_Test(request, done, status);
}

int MPI_Ibcast(void* data, int count, MPI_Datatype type, int root, MPI_Comm communicator,
               MPI_Request* request) {
  ++testing::seen.broadcasts;
  return PMPI_Ibcast(data, count, type, root, communicator, request);
}

int MPI_Comm_idup(MPI_Comm communicator, MPI_Comm* copy, MPI_Request* request) {
  ++testing::open_communicators;
  return PMPI_Comm_idup(communicator, copy, request);
}

int MPI_Comm_free(MPI_Comm* communicator) {
  --testing::open_communicators;
  return PMPI_Comm_free(communicator);
}
}
// NOLINTEND(misc-definitions-in-headers)
