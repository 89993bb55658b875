// SPDX-License-Identifier: MIT
// The peer back end: one node is the whole mesh.
#pragma once

#include <list>

#include "shardwright/backend/cuda/backend.cuh"
#include "shardwright/backend/peer/connection.cuh"
#include "shardwright/backend/peer/execution.cuh"

namespace shardwright::peer {

inline constexpr int max_ranks = detail::most_node_ranks;

struct Config {
  /// For calls that name no stream. It must outlive the mesh, and ranks that share a GPU need one each.
  cudaStream_t stream = nullptr;
  /// What the rank takes of its GPU for all its tensors and workspaces.
  std::int64_t heap_bytes = std::int64_t{1} << 30;
  /// Unless it is 0, no kernel of a call has more blocks, which leaves room for the caller's kernels.
  int blocks = 0;
};

}  // namespace shardwright::peer

namespace shardwright::detail::peer {

class Connection : public BasicConnection<Connection> {
 public:
  /// Collective, on the current device.
  template <class AllGather>
  Connection(int own_rank, int ranks, const AllGather& all_gather, const shardwright::peer::Config& config,
             const Options& options, std::uint64_t process)
      : BasicConnection(config.stream, options.timeout), groups_{Communicator::whole(own_rank, ranks)} {
    rank = own_rank;
    require(cudaGetDevice(&device), "cudaGetDevice");
    use_device();
    Members members(rank, ranks, device, process, all_gather);
    if (members.size() < ranks)
      fail<UsageError>({"peer::make_mesh: ", members.obstacle,
                        ". Use the NCCL back end, <shardwright/nccl.cuh>, for these GPUs."});
    join(std::move(members), whole(), {config.heap_bytes, options.staging_bytes, "Config::heap_bytes"},
         config.blocks, false, all_gather);
    processor.fault = node->fault();
  }

  Communicator& whole() { return groups_.front(); }

  /// Meshes with equal lists of members share one, and so one count of calls.
  Communicator& find(const Communicator& group) {
    const auto found =
        std::ranges::find_if(groups_, [&](const Communicator& own) { return own.is_same_group(group); });
    return found != groups_.end() ? *found : groups_.emplace_back(group);
  }

 private:
  std::list<Communicator> groups_;
};

inline void check_settings(int ranks, const shardwright::peer::Config& config, const Options& options) {
  check_options(options);
  if (ranks > most_node_ranks)
    fail<LimitError>({"the peer back end runs at most ", most_node_ranks, " ranks, not ", ranks,
                      ". Use the NCCL back end for more."});
  if (config.heap_bytes <= 0 || config.blocks < 0)
    fail<UsageError>({"peer::Config: heap_bytes must be above 0, and blocks 0 or more."});
}

class Backend : public cuda::BasicBackend<Connection, Communicator> {
 public:
  using Execution = peer::Execution<Backend>;
  using PairExecution = GroupedExecution<Backend>;

  /// Collective. Ranks with the same `process` use one another's addresses, and others CUDA IPC.
  template <class AllGather>
  Backend(int rank, int ranks, const AllGather& all_gather, const shardwright::peer::Config& config,
          const Options& options, std::uint64_t process) {
    check_settings(ranks, config, options);
    if (rank < 0 || rank >= ranks)
      fail<UsageError>({"peer::make_mesh: a mesh of ", ranks, " ranks has no rank ", rank, "."});
    connection_ = std::make_shared<Connection>(rank, ranks, all_gather, config, options, process);
    group_ = &connection_->whole();
  }

  static bool uses_peer_kernels() { return true; }

  Backend subset(std::span<const int> members, const Options&) const {
    Backend part = *this;
    part.group_ = &connection_->find(group_->subset(members));
    return part;
  }
  Backend pair(int sender, int receiver) const {
    Backend both = *this;
    both.group_ = &connection_->find(group_->pair(sender, receiver));
    return both;
  }
};

}  // namespace shardwright::detail::peer
