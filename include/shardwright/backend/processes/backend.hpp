// SPDX-License-Identifier: MIT
// The processes back end: a process a rank, with shared memory within a host and a channel between hosts.
#pragma once

#include <list>

#include "shardwright/backend/processes/execution.hpp"

namespace shardwright::detail::processes {

template <Channel C>
class Backend : public HostBackend {
 public:
  static constexpr bool spans_hosts = true;

  using Memory = processes::Memory<C>;
  using Execution = processes::Execution<C>;
  using PairExecution = Execution;

  /// Collective. The rank takes at most `shared_bytes` of shared memory, and cuts its moves into messages of
  /// at most `message_bytes`.
  Backend(std::shared_ptr<C> channel, Index shared_bytes, Index message_bytes)
      : world_(new World{{std::move(channel), shared_bytes, message_bytes}, {}}) {
    Connection<C>& connection = world_->connection;
    communicator_ = &world_->communicators.emplace_back(connection, connection.everyone, connection.opening,
                                                        connection.channel().timeout);
  }

  Communicator<C>& communicator() const { return *communicator_; }
  std::shared_ptr<Connection<C>> connection() const { return {world_, &world_->connection}; }

  int rank() const { return communicator_->rank; }
  int size() const { return communicator_->size(); }
  int member(int rank) const { return communicator_->member(rank); }

  /// Meshes with the same members in the same order share one Communicator, and so one order of calls.
  Backend subset(std::span<const int> members, const Options& options) const {
    return in_group(communicator_->subset(members), "submesh", options.timeout);
  }
  Backend pair(int sender, int receiver) const {
    return in_group(communicator_->pair(sender, receiver), world_->communicators.front().message_bytes());
  }

  void check() const { world_->connection.check(); }
  bool has_failed() const { return world_->connection.has_failed(); }
  void skip_call() const noexcept { ++communicator_->calls; }

  ProgressThread* progress() const { return world_->connection.progress(); }
  void need_progress() const { world_->connection.need_progress(); }

  Memory allocate(Index bytes, Index alignment, bool zeroed, bool shared = true) const {
    return {connection(), bytes, alignment, zeroed, shared};
  }

  template <class A>
  void launch(const Batch& batch, Stream) const {
    host::Kernels<A>::run(batch);
  }
  template <class Task>
  void perform(const Task& task, Stream) const {
    host::perform_now(task, member(rank()));
  }

  bool has_peer_memory() const { return communicator_->is_shared; }

  /// For each rank, a number that those who share memory have in common.
  List<int> hosts() const {
    List<int> found;
    for (const int member : communicator_->members) found.push_back(world_->connection.host.host_of(member));
    return found;
  }

 protected:
  Communicator<C>* communicator_ = nullptr;

 private:
  struct World {
    Connection<C> connection;
    std::list<Communicator<C>> communicators;
  };

  /// The `rest` are for a new Communicator.
  Backend in_group(detail::Communicator group, const auto&... rest) const {
    const ProgressLock lock(progress());
    Backend part = *this;
    for (Communicator<C>& known : world_->communicators) {
      part.communicator_ = &known;
      if (known.is_same_group(group)) return part;
    }
    part.communicator_ = &world_->communicators.emplace_back(world_->connection, std::move(group), rest...);
    return part;
  }

  std::shared_ptr<World> world_;
};

}  // namespace shardwright::detail::processes
