// SPDX-License-Identifier: MIT
// How every back end waits: it polls, idles between polls, and gives up at a deadline.
#pragma once

#include <chrono>
#include <thread>

#include "shardwright/core/error.hpp"

namespace shardwright::detail {

using Timeout = std::chrono::milliseconds;

/// How long a rank has waited with nothing happening.
class WaitTimer {
 public:
  static constexpr std::chrono::microseconds yield_for{2000};

  explicit WaitTimer(int phase = 0) : phase_(phase) {}

  /// Whether the wait is still too short to read the clock. A new `phase` starts it again. `crowded`: ranks
  /// outnumber processors, so spinning only keeps a peer from running.
  bool spins(int phase, bool crowded) {
    if (phase != phase_) *this = WaitTimer(phase);
    return ++polls_ < (crowded ? 2 : 256);
  }

  /// Reads the clock, and returns the time since it first did.
  std::chrono::microseconds measure() {
    const Clock::time_point now = Clock::now();
    if (since_ == Clock::time_point{}) since_ = now;
    return waited_ = std::chrono::duration_cast<std::chrono::microseconds>(now - since_);
  }

  /// As last measured. It compares milliseconds, so that the longest timeout does not overflow.
  bool is_past(Timeout timeout) const { return std::chrono::duration_cast<Timeout>(waited_) >= timeout; }

  /// For a rank that nothing will wake: it yields at first, and then sleeps for a part of its wait so far.
  void rest(Index longest_microseconds = 1000) const {
    if (waited_ < yield_for) return std::this_thread::yield();
    std::this_thread::sleep_for(
        std::chrono::microseconds(lesser(waited_.count() / 32, longest_microseconds)));
  }

  /// Rests, unless the deadline has passed.
  bool rests_within(Timeout timeout, Index longest_microseconds = 1000) {
    measure();
    if (!is_past(timeout)) rest(longest_microseconds);
    return !is_past(timeout);
  }

 private:
  using Clock = std::chrono::steady_clock;

  int phase_;
  std::int64_t polls_ = 0;
  Clock::time_point since_ = {};
  std::chrono::microseconds waited_{};
};

/// Whether `done()` came true in time.
template <class Done>
bool poll_for(Timeout timeout, const Done& done, Index longest_rest_microseconds = 1000) {
  for (WaitTimer timer; !done();)
    if (!timer.rests_within(timeout, longest_rest_microseconds)) return false;
  return true;
}

/// `what` did not happen.
[[gnu::cold, gnu::noinline]] inline std::string timeout_text(const std::string& what, Timeout timeout) {
  return text({what, " in ", timeout.count(), " ms. If a rank is only slow, raise Options::timeout."});
}

}  // namespace shardwright::detail
