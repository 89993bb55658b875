// SPDX-License-Identifier: MIT
// What the threads of one group share.
#pragma once

#include <condition_variable>
#include <mutex>

#include "shardwright/backend/threads/control_block.hpp"

namespace shardwright::threads {

/// In most calls every rank reads every other's flags, so a larger group belongs on another back end.
inline constexpr int max_ranks = 1024;

}  // namespace shardwright::threads

namespace shardwright::detail::threads {

struct Rank {
  // Read by peers, and seldom written.
  alignas(apart) std::atomic<bool> asleep{false};
  std::atomic<bool> joined{false};
  std::atomic<bool> left{false};
  std::atomic<int> awaited{-1};  ///< the rank that it has long been waiting for, if any
  std::mutex bell_mutex;
  std::condition_variable bell;

  // Read by peers only after a failure.
  alignas(apart) std::atomic<bool> busy{false};  ///< it may be touching a peer's memory

  // The rank's own.
  RequestList requests;
  std::uint64_t versions = 0;
  int failures_raised = 0;
  std::unique_ptr<ProgressThread> progress;  ///< last, since it uses the rest

  void wake() {
    if (!asleep.load() || !asleep.exchange(false)) return;
    const std::lock_guard lock(bell_mutex);
    bell.notify_one();
  }
};

class World {
 public:
  [[gnu::cold]] explicit World(int size) : size_(size) {
    constexpr int most = shardwright::threads::max_ranks;
    if (size > most)
      detail::fail<LimitError>({"the threads back end runs at most ", most, " ranks, not ", size, "."});
    ranks_.reset(new Rank[static_cast<std::size_t>(size)]);
  }

  int size() const { return size_; }
  bool crowded() const { return crowded_; }
  Rank& rank(int rank) { return ranks_[static_cast<std::size_t>(rank)]; }
  std::atomic<int>& sleepers() { return sleepers_; }

  /// One for each member. Meshes with equal lists of members share them, and so one order of calls.
  [[gnu::cold]] ControlBlock* control_blocks_of(const Communicator& group) {
    const std::lock_guard lock(mutex_);
    for (const auto& blocks : control_blocks_)
      if (blocks[0].communicator.is_same_group(group)) return blocks.get();
    std::unique_ptr<ControlBlock[]> blocks(new ControlBlock[static_cast<std::size_t>(group.size())]);
    for (int peer = 0; peer < group.size(); ++peer) blocks.get()[peer].set_up(group, peer);
    return control_blocks_.push_back(std::move(blocks)).get();
  }

  bool has_failed() const { return failure_.is_set(); }
  /// The rank that reported the failure. @pre has_failed()
  int reporter() const { return reporter_; }

  /// Keeps the first cause. From here on no rank begins to touch a peer's memory.
  [[gnu::cold, gnu::noinline]] void fail(int reporter, Failure kind, std::string cause) {
    {
      const std::lock_guard lock(mutex_);
      if (!has_failed()) reporter_ = reporter;
      if (!failure_.set({kind, std::move(cause)})) return;
    }
    wake_all();
  }

  [[gnu::cold, gnu::noinline]] void leave(int who) {
    rank(who).left.store(true);
    wake_all();
  }

  /// After a failure: forgets the rank's calls, and waits until no peer is still copying.
  void revoke(int who) {
    rank(who).busy.store(false);
    rank(who).requests = {};
    for (int peer = 0; peer < size_; ++peer)
      while (rank(peer).busy.load()) std::this_thread::yield();
  }

  /// @pre has_failed()
  [[noreturn]] void raise_failure() const { failure_.cause().raise(); }

 private:
  [[gnu::noinline]] void wake_all() {
    for (int peer = 0; peer < size_; ++peer) rank(peer).wake();
  }

  int size_;
  bool crowded_ = static_cast<unsigned>(size_) > std::thread::hardware_concurrency();
  std::unique_ptr<Rank[]> ranks_;
  std::atomic<int> sleepers_{0};
  FailureLatch failure_;

  alignas(apart) std::mutex mutex_;
  List<std::unique_ptr<ControlBlock[]>> control_blocks_;
  int reporter_ = 0;
};

}  // namespace shardwright::detail::threads
