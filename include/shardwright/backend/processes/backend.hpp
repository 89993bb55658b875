// SPDX-License-Identifier: MIT
// The MPI back end: a process a rank, through shared memory within a host and through MPI between hosts.
#pragma once

#include <list>

#include "shardwright/backend/processes/execution.hpp"
#include "shardwright/backend/processes/memory.hpp"

namespace shardwright::detail::mpi {

class Backend {
 public:
  using Stream = mpi::Stream;
  using Memory = mpi::Memory;
  using Execution = mpi::Execution;

  /// Collective over `borrowed`.
  Backend(MPI_Comm borrowed, const Config& config, std::chrono::milliseconds timeout)
      : world_(std::make_shared<World>(borrowed, checked(config), timeout)),
        communicator_(&world_->communicators.emplace_back(world_->connection, world_->connection.open(),
                                                          "mpi::make_mesh", timeout)) {}

  Communicator& communicator() const { return *communicator_; }

  int rank() const { return communicator_->rank; }
  int size() const { return communicator_->size(); }

  /// Meshes with the same members in the same order share one Communicator, and so one order of calls.
  Backend subset(std::span<const int> members, const Options& options) const {
    Party party;
    for (const int member : members) {
      if (member == rank()) party.rank = party.size();
      party.members.push_back(communicator_->member(member));
    }
    Backend part = *this;
    const auto known = std::ranges::find(world_->communicators, party.members, &Communicator::members);
    part.communicator_ = known != world_->communicators.end()
                             ? &*known
                             : &world_->communicators.emplace_back(world_->connection, std::move(party),
                                                                   "submesh", options.timeout);
    return part;
  }

  void check() const { world_->connection.check(); }
  void skip_call() const noexcept { ++communicator_->calls; }

  Memory allocate(Index bytes, Index alignment, bool zeroed, bool shared = true) const {
    return {{world_, &world_->connection}, bytes, alignment, zeroed, shared};
  }
  void upload(std::byte* to, const std::byte* from, Index bytes) const {
    std::memcpy(to, from, static_cast<std::size_t>(bytes));
  }
  void download(std::byte* to, const std::byte* from, Index bytes) const { upload(to, from, bytes); }
  Stream default_stream() const { return {}; }

  template <class A>
  void launch(const Batch& batch, Stream) const {
    Communicator::launch<A>(batch);
  }
  template <class Task>
  void perform(const Task& task, Stream) const {
    host::perform_now(task, rank());
  }

  Index piece_bytes(const Options& options) const {
    return lesser(options.staging_bytes, communicator_->is_shared() ? Tuning::exchange_within_host_bytes
                                                                    : Tuning::exchange_between_hosts_bytes);
  }

  /// For each rank, a number that those who share memory have in common.
  std::vector<int> hosts() const {
    std::vector<int> found = communicator_->members;
    for (int& member : found) member = world_->connection.host.host_of(member);
    return found;
  }

 private:
  struct World {
    World(MPI_Comm borrowed, const Config& config, std::chrono::milliseconds timeout)
        : connection(borrowed, config, timeout) {}

    Connection connection;
    std::list<Communicator> communicators;
  };

  static Config checked(const Config& config) {
    if (config.shared_bytes < 0 || config.message_bytes < 1 || config.message_bytes > 1 << 30)
      fail<UsageError>({"mpi::Config: shared_bytes is ", config.shared_bytes, " and message_bytes is ",
                        config.message_bytes,
                        ". The first must not be negative, and the second must be from 1 to 2^30."});
    return config;
  }

  std::shared_ptr<World> world_;
  Communicator* communicator_;
};

}  // namespace shardwright::detail::mpi
