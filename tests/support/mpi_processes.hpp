// SPDX-License-Identifier: MIT
// The processes of a test under mpirun.
#pragma once

#include <filesystem>
#include <map>
#include <shardwright/mpi.hpp>

#include "support/process_board.hpp"

namespace testing {

class MpiProcesses : public ProcessBoard {
 public:
  /// Initialises MPI, and finalises it at exit.
  static MpiProcesses& get() {
    static MpiProcesses processes;
    return processes;
  }

  /// Of the first `ranks` processes, and null on the others. Collective the first time.
  MPI_Comm communicator(int ranks) {
    require(ranks);
    const auto [entry, is_new] = communicators_.try_emplace(ranks, MPI_COMM_NULL);
    if (is_new && rank_ < ranks) {
      MPI_Group all = MPI_GROUP_NULL;
      MPI_Group first = MPI_GROUP_NULL;
      int range[1][3] = {{0, ranks - 1, 1}};
      MPI_Comm_group(MPI_COMM_WORLD, &all);
      MPI_Group_range_incl(all, 1, range, &first);
      MPI_Comm_create_group(MPI_COMM_WORLD, first, ranks, &entry->second);
      MPI_Group_free(&first);
      MPI_Group_free(&all);
    }
    return entry->second;
  }

  std::vector<std::string_view> meet(std::string_view own = {}) {
    return ProcessBoard::meet(own, [] {
      int found = 0;  // MPI may still have something of this process's to send
      MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    });
  }

 private:
  MpiProcesses() {
#if defined(SHARDWRIGHT_TEST_MPI_THREADS)
    int level = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
#else
    MPI_Init(nullptr, nullptr);
#endif
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &count_);
    const std::size_t bytes = board_bytes();
    int owner[] = {::getpid(), rank_ == 0 ? ::memfd_create("board", 0) : -1};
    if (rank_ == 0 && ::ftruncate(owner[1], static_cast<off_t>(bytes)) != 0) MPI_Abort(MPI_COMM_WORLD, 1);
    MPI_Bcast(owner, 2, MPI_INT, 0, MPI_COMM_WORLD);
    const int file =
        ::open(shardwright::detail::text({"/proc/", owner[0], "/fd/", owner[1]}).c_str(), O_RDWR);
    void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) {
      std::perror("the tests' processes must be on one machine");
      MPI_Abort(MPI_COMM_WORLD, 1);
    }
    board_ = static_cast<Board*>(memory);
    int key = MPI_KEYVAL_INVALID;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, finalize_together, &key, this);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
    MPI_Comm_free_keyval(&key);
  }

  /// Over TCP, MPICH 4.0 hangs in MPI_Finalize if a process has stopped answering before another begins to
  /// disconnect from it, with or without this library. So after the library's own tidying up, every process
  /// gets a reason to wait for every other, and none answers until it has begun itself.
  static int finalize_together(MPI_Comm, int, void*, void* state) {
    auto& processes = *static_cast<MpiProcesses*>(state);
    std::vector<MPI_Request> requests(2 * static_cast<std::size_t>(processes.count_));
    for (int peer = 0; peer < processes.count_; ++peer) {
      MPI_Irecv(nullptr, 0, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests[2 * static_cast<std::size_t>(peer)]);
      MPI_Isend(nullptr, 0, MPI_BYTE, peer, 0, MPI_COMM_WORLD,
                &requests[2 * static_cast<std::size_t>(peer) + 1]);
    }
    for (int done = 0; done == 0; std::this_thread::yield())
      MPI_Testall(2 * processes.count_, requests.data(), &done, MPI_STATUSES_IGNORE);
    processes.meet();
    processes.ProcessBoard::meet({}, [] {});
    return MPI_SUCCESS;
  }

  ~MpiProcesses() {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized != 0) return;
    for (auto& [ranks, communicator] : communicators_)
      if (communicator != MPI_COMM_NULL) MPI_Comm_free(&communicator);
    MPI_Finalize();
  }

  std::map<int, MPI_Comm> communicators_;
};

}  // namespace testing
