// SPDX-License-Identifier: MIT
// The typed suites and the conformance runner on sw::processes. The program forks as it starts, into
// SHARDWRIGHT_TEST_PROCESSES processes or 8, and fails if any of them does.
#pragma once

#include <shardwright/processes.hpp>

#include "support/process_board.hpp"

namespace harness {

class Processes : public testing::ProcessBoard {
 public:
  static Processes& get() {
    static Processes processes;
    return processes;
  }

  /// Of the first `ranks` processes.
  shardwright::processes::Rendezvous communicator(int ranks) const {
    require(ranks);
    return {shardwright::detail::text({"test ", first_, " of ", ranks}), rank_, ranks};
  }

  std::vector<std::string_view> meet(std::string_view own = {}) {
    return ProcessBoard::meet(own, [] {});
  }

 private:
  Processes() {
    const char* const wanted = std::getenv("SHARDWRIGHT_TEST_PROCESSES");
    count_ = wanted != nullptr ? std::atoi(wanted) : 8;
    void* const memory =
        ::mmap(nullptr, board_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) std::abort();
    board_ = static_cast<Board*>(memory);
    for (int rank = 1; rank < count_ && rank_ == 0; ++rank) {
      const pid_t child = ::fork();
      if (child < 0) std::abort();
      if (child == 0) rank_ = rank;
    }
    if (rank_ > 0) ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  }

  ~Processes() {
    constexpr int skipped = 77;
    std::fflush(nullptr);
    for (int status = 0; rank_ == 0 && ::wait(&status) > 0;)
      if (!WIFEXITED(status) || (WEXITSTATUS(status) != 0 && WEXITSTATUS(status) != skipped)) failed_ = true;
    if (failed_) std::_Exit(1);
  }

  const pid_t first_ = ::getpid();
  bool failed_ = false;
};

inline const Processes& forked_at_start = Processes::get();

using Config = shardwright::processes::Config;
using RealBackend = shardwright::detail::processes::LocalBackend;

inline RealBackend connect(const shardwright::processes::Rendezvous& rendezvous, const Config& config,
                           const shardwright::Options& options) {
  return shardwright::detail::processes::make_backend(rendezvous, config, options);
}

}  // namespace harness

#include "support/harness_on_processes.hpp"
