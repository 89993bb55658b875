// SPDX-License-Identifier: MIT
// The typed suites on sw::processes, and every kind of prepared call with a rank that is killed in it.
#include <sys/time.h>

#include "backend/processes/suites.cpp"
#include "support/forked.hpp"

namespace {

using namespace testing;

void kill_this_process_in(long microseconds) {
  std::signal(SIGALRM, [](int) { std::raise(SIGKILL); });
  const itimerval once{{}, {0, microseconds}};
  ::setitimer(ITIMER_REAL, &once, nullptr);
}

// Without shared memory, each failure would wait out a second for the dead rank's messages.
TEST_CASE("a rank that is killed at any moment of a prepared call is named" *
          doctest::skip(harness::memory_is("off"))) {
  std::mt19937 random(sweep_seed());
  for (const CallKind& kind : every_prepared_call()) {
    const auto delay = static_cast<long>(1 + random() % 5000);
    harness::on_processes(1, [&](const sw::processes::Rendezvous& job) {
      const Shared<std::atomic<bool>> over;
      const Texts said = forked(PreparedCall::ranks, [&](int rank) {
        const harness::Backend backend(
            harness::connect({job.name, rank, PreparedCall::ranks}, harness::config(), {}));
        const Line mesh(backend, sw::Mesh{PreparedCall::ranks}, harness::options());
        const Trial trial(mesh, kind);
        trial.run({});
        std::string error = error_of<sw::PeerError>([&] {
          sw::barrier(mesh);
          if (rank == 1) kill_this_process_in(delay);
          // Ranks 2 and 3 may have a call of their own, which needs no other.
          while (rank == 0 || !*over) trial.run({});
          sw::barrier(mesh);
        });
        if (rank == 0) *over = true;
        return error;
      });
      CAPTURE(kind.name);
      CAPTURE(delay);
      for (const std::size_t rank : {0U, 2U, 3U})
        check_mentions(said[rank], {"rank 1, whose process has ended"});
    });
  }
}

}  // namespace
