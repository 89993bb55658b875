// SPDX-License-Identifier: MIT
// The process's channels. Each outlives its meshes until every peer has left too, or until MPI_Finalize.
#pragma once

#include <exception>
#include <mutex>

#include "shardwright/backend/mpi/channel.hpp"
#include "shardwright/backend/processes/segment.hpp"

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
    if (borrowed != MPI_COMM_SELF) check_world_size(borrowed);

    // A child of fork() that destroys its copy of a mesh must not speak for its parent.
    const auto leave = [process = processes::Segment::this_process(),
                        exceptions = std::uncaught_exceptions()](Channel* own) {
      if (process == processes::Segment::this_process())
        get().close(*own, std::uncaught_exceptions() > exceptions);
    };
    std::shared_ptr<Channel> channel(&get().add(borrowed, timeout), leave);
    const auto has_answer = [&] {
      const std::lock_guard lock(get().mutex_);
      // MPI_Test reports a failed duplicate to the handler of MPI_COMM_WORLD.
      const ReturnedErrors returned[] = {borrowed, MPI_COMM_WORLD};
      return channel->try_to_open() || channel->trouble();
    };
    if (poll_for(timeout, has_answer) && !channel->trouble()) return channel;
    const std::string absent = text(
        {"mpi::make_mesh, rank ", channel->rank(), " of ", channel->size(), ": not every rank has come"});
    const Cause cause =
        channel->trouble().value_or(Cause{Failure::timeout, timeout_text(absent, timeout) + pending});
    channel->stop(&cause);
    cause.raise();
  }

 private:
  static constexpr const char* pending =
      " MPI cannot cancel the MPI_Comm_idup that this call began. It stays pending until every rank has "
      "called make_mesh as often as this one, and until then making any other communicator may hang.";

  /// Under torchrun every process is an MPI world of one, and would take its own part for the whole.
  static void check_world_size(MPI_Comm borrowed) {
    constexpr const char* advice =
        ". Under a launcher such as torchrun, each process is an MPI job of its own. Start the job with "
        "mpirun, or "
        "use <shardwright/processes.hpp>. If WORLD_SIZE is left over from another job, unset it.";
    const char* const stated = std::getenv("WORLD_SIZE");
    const long wanted = stated != nullptr ? std::strtol(stated, nullptr, 10) : 0;
    int world = 0;
    int own = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &world);
    MPI_Comm_size(borrowed, &own);
    if (wanted > 0 && wanted != world && wanted != own)
      fail<UsageError>(
          {"mpi::make_mesh: WORLD_SIZE is ", wanted, ", but MPI_COMM_WORLD has a size of ", world, advice});
  }

  /// While it lives, errors on a communicator of the caller's are returned, and do not end the job. Hold the
  /// mutex, or two threads could restore the handlers in the wrong order.
  class ReturnedErrors : Pinned {
   public:
    ReturnedErrors(MPI_Comm borrowed) : borrowed_(borrowed) {
      MPI_Comm_get_errhandler(borrowed, &handler_);
      MPI_Comm_set_errhandler(borrowed, MPI_ERRORS_RETURN);
    }
    ~ReturnedErrors() {
      MPI_Comm_set_errhandler(borrowed_, handler_);
      MPI_Errhandler_free(&handler_);
    }

   private:
    MPI_Comm borrowed_;
    MPI_Errhandler handler_ = MPI_ERRHANDLER_NULL;
  };

  Channel& add(MPI_Comm borrowed, Timeout timeout) {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(watching_, true)) watch_for_finalize();
    sweep();
    const ReturnedErrors returned(borrowed);
    return channels_.emplace_back(borrowed, timeout);
  }

  /// It does not wait for peers.
  void close(Channel& channel, bool threw) {
    const std::lock_guard lock(mutex_);
    channel.stop(nullptr, threw);
    channel.is_orphan = true;
    sweep();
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
  static void watch_for_finalize() {
    int key = MPI_KEYVAL_INVALID;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, finalize, &key, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
    MPI_Comm_free_keyval(&key);
  }

  static int finalize(MPI_Comm, int, void*, void*) {
    Channels& all = get();
    // Freeing what the channels kept closes them, so it outlives the lock.
    Owners kept;
    const std::lock_guard lock(all.mutex_);
    for (Channel& channel : all.channels_) channel.stop(nullptr);
    for (WaitTimer timer;;) {
      Timeout longest{};
      for (Channel& channel : all.channels_) {
        const Timeout wait = channel.has_failed() ? processes::grace(channel.timeout) : channel.timeout;
        if (!channel.drain() && wait > longest) longest = wait;
      }
      if (longest == Timeout{} || !timer.rests_within(longest)) break;
    }
    for (Channel& channel : all.channels_) channel.finalize(kept);
    all.sweep();
    return MPI_SUCCESS;
  }

  std::mutex mutex_;
  std::list<Channel> channels_;
  bool watching_ = false;
};

}  // namespace shardwright::detail::mpi
