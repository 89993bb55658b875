// SPDX-License-Identifier: MIT
// The ranks of a benchmark on threads. They meet without the library's help, so its speed is not in the
// method.
#pragma once

#include <atomic>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#endif

#include <algorithm>
#include <vector>

namespace bench {

struct Meeting {
  struct alignas(128) Place {
    std::atomic<unsigned> arrivals{0};
    alignas(128) double values[4] = {};
  };
  Place places[4];
};

class ThreadTeam {
 public:
  int rank;
  int size;

  /// Gives each rank a core of its own if there are enough, as `mpirun --bind-to core` does.
  ThreadTeam(Meeting& meeting, int own, int ranks) : rank(own), size(ranks), places_(meeting.places) {
#if defined(__linux__)
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof(allowed), &allowed);
    crowded_ = CPU_COUNT(&allowed) < size;
    for (int cpu = 0, seen = 0; !crowded_ && cpu < CPU_SETSIZE; ++cpu)
      if (CPU_ISSET(cpu, &allowed) && seen++ != rank) CPU_CLR(cpu, &allowed);
    sched_setaffinity(0, sizeof(allowed), &allowed);
#endif
  }

  void barrier() {
    places_[rank].arrivals.store(++barriers_);
    for (int peer = 0; peer < size; ++peer)
      while (places_[peer].arrivals.load() < barriers_)
        if (crowded_) std::this_thread::yield();
  }

  void max(double* values, int count) {
    std::copy_n(values, count, places_[rank].values);
    barrier();
    for (int peer = 0; peer < size; ++peer)
      for (int i = 0; i < count; ++i) values[i] = std::max(values[i], places_[peer].values[i]);
    barrier();
  }

 private:
  Meeting::Place* places_;
  unsigned barriers_ = 0;
  bool crowded_ = true;
};

}  // namespace bench
