// SPDX-License-Identifier: MIT
// The thread that advances a rank's requests while the rank computes; see Options::background_progress.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "shardwright/core/config.hpp"

namespace shardwright::detail {

/// It and the rank's own thread take turns, so a back end's state needs no other guard. It watches no
/// deadline: the rank does, when it waits or tests.
class ProgressThread : Pinned {
 public:
  enum class Outcome { none_left, waiting, advanced };

  /// `step(owner)` does what needs no waiting, and raises nothing.
  [[gnu::cold]] ProgressThread(Outcome (*step)(void*), void* owner)
      : thread_([this, step, owner] { run(step, owner); }) {}
  [[gnu::cold, gnu::noinline]] ~ProgressThread() {
    lock();
    is_stopping_ = true;
    wake();
    unlock();
    thread_.join();
  }

  // For the rank's own thread, and for a step. Locks may nest.

  [[gnu::noinline]] void lock() {
    if (is_in_step()) return;
    if (depth_++ > 0) return;
    is_wanted_.store(true);
    mutex_.lock();
    is_wanted_.store(false);
  }
  [[gnu::noinline]] void unlock() {
    if (!is_in_step() && --depth_ == 0) mutex_.unlock();
  }
  /// A request has been started. @pre It is locked.
  void wake() {
    has_work_ = true;
    bell_.notify_one();
  }

 private:
  // It sleeps between polls, since the rank may need its processor.
  static constexpr Index shortest_nap_microseconds = 20;
  static constexpr Index longest_nap_microseconds = 500;

  bool is_in_step() const { return std::this_thread::get_id() == thread_.get_id(); }

  [[gnu::cold]] void run(Outcome (*step)(void*), void* owner) {
    std::unique_lock turn(mutex_);
    for (Index nap = 0; !is_stopping_;) {
      const Outcome outcome = has_work_ ? step(owner) : Outcome::none_left;
      has_work_ = outcome != Outcome::none_left;
      nap =
          outcome == Outcome::waiting ? lesser(nap + shortest_nap_microseconds, longest_nap_microseconds) : 0;
      if (!has_work_) {
        bell_.wait(turn);
      } else if (nap > 0 || is_wanted_.load()) {
        bell_.wait_for(turn, std::chrono::microseconds(greater(nap, shortest_nap_microseconds)));
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable bell_;
  std::atomic<bool> is_wanted_{false};
  bool has_work_ = false;
  bool is_stopping_ = false;
  int depth_ = 0;
  std::thread thread_;  // last, since it runs at once
};

/// Keeps the rank's progress thread, if it has one, out of its state.
class ProgressLock : Pinned {
 public:
  explicit ProgressLock(ProgressThread* thread) : thread_(thread) {
    if (thread_ != nullptr) thread_->lock();
  }
  ~ProgressLock() {
    if (thread_ != nullptr) thread_->unlock();
  }

 private:
  ProgressThread* thread_;
};

}  // namespace shardwright::detail
