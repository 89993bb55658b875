// SPDX-License-Identifier: MIT
// How pieces are stored into rings. Between cores that share a cache, ordinary stores are twice as fast as
// those that go past it; between cores that do not, half as fast. A virtual machine's cores move from one
// case to the other as it runs, so the choice follows the clock.
#pragma once

#include <chrono>

#include "shardwright/kernels/host/kernels.hpp"

namespace shardwright::detail::processes {

class SlotFiller {
 public:
  template <class A>
  void run(Batch batch) {
    Index bytes = 0;
    for (const Job& job : batch.jobs) bytes += job.elements() * job.width;
    if (bytes < least_timed_bytes) return host::Kernels<A>::run(batch);

    // Streaming must win clearly, since it also sends the reader to memory.
    const bool is_better = streamed_ > 0 && cached_ > 1.5 * streamed_;
    const bool streams = is_better != (++batches_ % try_other_every == 0);
    batch.whole_bytes = streams ? INT64_MAX : 0;
    const auto start = std::chrono::steady_clock::now();
    host::Kernels<A>::run(batch);
    const double cost = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
                        static_cast<double>(bytes);
    double& known = streams ? streamed_ : cached_;
    // A page fault or an interrupt only ever adds time.
    known = known == 0 || cost < known ? cost : known + (cost < 2 * known ? cost - known : known) / 4;
  }

 private:
  static constexpr Index least_timed_bytes = 32 << 10;
  static constexpr unsigned try_other_every = 17;

  double cached_ = 0;  // seconds a byte
  double streamed_ = 0;
  unsigned batches_ = 0;
};

}  // namespace shardwright::detail::processes
