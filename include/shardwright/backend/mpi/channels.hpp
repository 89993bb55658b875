// SPDX-License-Identifier: MIT
// The process's channels. One outlives its meshes until every peer has left too, and none outlives
// MPI_Finalize.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <thread>

#include "shardwright/backend/mpi/channel.hpp"

namespace shardwright::detail::mpi {

inline constexpr std::chrono::microseconds yield_for{2000};

/// Nothing wakes a rank that sleeps, so its naps are a small part of what it has waited.
inline void rest(std::chrono::microseconds waited) {
  if (waited < yield_for) return std::this_thread::yield();
  std::this_thread::sleep_for(std::min(waited / 32, std::chrono::microseconds(1000)));
}

/// Whether `done()` came true in time.
template <class Done>
bool poll_for(std::chrono::milliseconds timeout, const Done& done) {
  for (WaitTimer timer; !done();) {
    const std::chrono::microseconds waited = timer.waited();
    if (WaitTimer::is_past(waited, timeout)) return false;
    rest(waited);
  }
  return true;
}

/// How long a rank that has failed stays for its peers' sake.
inline std::chrono::milliseconds grace(std::chrono::milliseconds timeout) {
  return std::min(timeout / 4, std::chrono::milliseconds(1000));
}

class Channels {
 public:
  static std::shared_ptr<Channel> open(MPI_Comm borrowed, std::chrono::milliseconds timeout) {
    int initialized = 0;
    int finalized = 0;
    int between_groups = 0;
    MPI_Initialized(&initialized);
    MPI_Finalized(&finalized);
    if (initialized == 0 || finalized != 0)
      fail<UsageError>({"mpi::make_mesh: call it after MPI_Init and before MPI_Finalize."});
    if (borrowed == MPI_COMM_NULL) fail<UsageError>({"mpi::make_mesh: the communicator is MPI_COMM_NULL."});
    MPI_Comm_test_inter(borrowed, &between_groups);
    if (between_groups != 0)
      fail<UsageError>(
          {"mpi::make_mesh: this is an intercommunicator. Join its groups with MPI_Intercomm_merge."});

    Channels& all = get();
    const std::lock_guard lock(all.mutex_);
    all.watch_for_finalize();
    all.sweep();
    return all.channels_.emplace_back(std::make_shared<Channel>(borrowed, timeout));
  }

  /// It does not wait for peers.
  static void close(Channel& channel, bool threw) {
    Channels& all = get();
    const std::lock_guard lock(all.mutex_);
    channel.stop(nullptr, threw);
    channel.is_orphan = true;
    all.sweep();
  }

 private:
  /// Never destroyed: MPI_Finalize may be called at exit.
  static Channels& get() {
    static auto* const all = new Channels;
    return *all;
  }

  void sweep() {
    std::erase_if(channels_, [](const auto& channel) { return channel->is_orphan && channel->drain(); });
  }

  /// MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF, while all of MPI still works.
  void watch_for_finalize() {
    if (std::exchange(watching_, true)) return;
    int key = MPI_KEYVAL_INVALID;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, finalize, &key, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
    MPI_Comm_free_keyval(&key);
  }

  static int finalize(MPI_Comm, int, void*, void*) {
    Channels& all = get();
    std::vector<std::vector<std::shared_ptr<void>>>
        kept;  // freeing it closes channels, so it outlives the lock
    const std::lock_guard lock(all.mutex_);
    for (const auto& channel : all.channels_) channel->stop(nullptr);
    const auto is_freed = [](const auto& channel) { return channel->drain(); };
    WaitTimer timer;
    const auto is_pending = [&](const auto& channel) {
      return !is_freed(channel) &&
             !WaitTimer::is_past(timer.waited(),
                                 channel->has_failed() ? grace(channel->timeout) : channel->timeout);
    };
    while (std::ranges::count_if(all.channels_, is_pending) > 0) rest(timer.waited());
    kept.reserve(all.channels_.size());
    for (const auto& channel : all.channels_) kept.push_back(channel->finalize());
    std::erase_if(all.channels_, is_freed);
    return MPI_SUCCESS;
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<Channel>> channels_;
  bool watching_ = false;
};

}  // namespace shardwright::detail::mpi
