// SPDX-License-Identifier: MIT
// The process's channels. One outlives its meshes until every peer has left too, and none outlives
// MPI_Finalize.
#pragma once

#include <exception>
#include <list>
#include <memory>
#include <mutex>

#include "shardwright/backend/mpi/channel.hpp"

namespace shardwright::detail::mpi {

class Channels {
 public:
  /// Collective. The channel closes when the last copy of the pointer is gone.
  static std::shared_ptr<Channel> open(MPI_Comm borrowed, Timeout timeout) {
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

    std::shared_ptr<Channel> channel(&add(borrowed, timeout),
                                     [exceptions = std::uncaught_exceptions()](Channel* own) {
                                       close(*own, std::uncaught_exceptions() > exceptions);
                                     });
    poll_for(timeout, [&] { return channel->try_to_open() || channel->trouble(); });
    if (channel->try_to_open() && !channel->trouble()) return channel;
    const Cause cause = channel->trouble().value_or(
        Cause{Failure::timeout, timeout_text(text({"mpi::make_mesh, rank ", channel->rank(), " of ",
                                                   channel->size(), ": not every rank has come"}),
                                             timeout)});
    channel->stop(&cause);
    cause.raise();
  }

 private:
  static Channel& add(MPI_Comm borrowed, Timeout timeout) {
    Channels& all = get();
    const std::lock_guard lock(all.mutex_);
    all.watch_for_finalize();
    all.sweep();
    return all.channels_.emplace_back(borrowed, timeout);
  }

  /// It does not wait for peers.
  static void close(Channel& channel, bool threw) {
    Channels& all = get();
    const std::lock_guard lock(all.mutex_);
    channel.stop(nullptr, threw);
    channel.is_orphan = true;
    all.sweep();
  }

  /// Never destroyed: MPI_Finalize may be called at exit.
  static Channels& get() {
    static auto* const all = new Channels;
    return *all;
  }

  void sweep() {
    channels_.remove_if([](Channel& channel) { return channel.is_orphan && channel.drain(); });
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
    // Freeing what the channels kept closes them, so it outlives the lock.
    std::vector<std::vector<std::shared_ptr<void>>> kept;
    const std::lock_guard lock(all.mutex_);
    Timeout longest{};
    for (Channel& channel : all.channels_) channel.stop(nullptr);
    poll_until(
        [&] {
          longest = {};
          for (Channel& channel : all.channels_)
            if (const Timeout wait =
                    channel.has_failed() ? processes::grace(channel.timeout) : channel.timeout;
                !channel.drain() && wait > longest)
              longest = wait;
          return longest == Timeout{};
        },
        [&](WaitTimer& timer) { return timer.rests_within(longest); });
    kept.reserve(all.channels_.size());
    for (Channel& channel : all.channels_) kept.push_back(channel.finalize());
    all.sweep();
    return MPI_SUCCESS;
  }

  std::mutex mutex_;
  std::list<Channel> channels_;
  bool watching_ = false;
};

}  // namespace shardwright::detail::mpi
