// SPDX-License-Identifier: MIT
// A GPU connection that may have a node. Its memory then comes from the node's heap, which peers can address.
#pragma once

#include "shardwright/backend/cuda/connection.cuh"
#include "shardwright/backend/peer/node.cuh"
#include "shardwright/core/gaps.hpp"

namespace shardwright::detail::peer {

template <class Engine>
class BasicConnection : public cuda::Connection<Engine> {
 public:
  std::unique_ptr<Node> node;

  using cuda::Connection<Engine>::Connection;

  bool is_within_node(const Communicator& group) const {
    return node != nullptr && std::ranges::all_of(group.members, [&](int member) {
             return node->members.number_of(member) >= 0;
           });
  }

  /// It waits for the rank's work only if there is no room without the memory that was freed.
  /// @pre There is a node, and the device is current.
  std::byte* allocate(Index bytes) {
    const Index size = round_up(bytes, alignment);
    const bool may_reuse = !retired_.empty() && !cuda::is_capturing(this->default_stream);
    if (may_reuse) free_retired();
    Index offset = gaps_.take(size, alignment);
    if (offset < 0 && may_reuse) {
      this->ensure(this->settle());
      reuse_retired();
      offset = gaps_.take(size, alignment);
    }
    if (offset < 0)
      fail<LimitError>({"rank ", this->rank, ": there is no room for ", bytes, " more bytes in a heap of ",
                        node->heap.size(), ", of which ", used_, " are in use. Raise ", heap_setting_, "."});
    used_ += size;
    return node->heap.data() + offset;
  }
  /// Kernels may still use it.
  void free(std::byte* data, Index bytes) {
    retired_.push_back({data - node->heap.data(), round_up(bytes, alignment)});
  }

  /// After a failure a late peer may still write, so nothing is reused.
  void free_retired() {
    if (!retired_.empty() && this->is_settled() && this->is_healthy()) reuse_retired();
  }

  // As the Engine of a Watchdog.

  void look_for_failure() {
    if (node != nullptr && node->has_failed()) this->record(node->cause());
  }
  bool hurry(Timeout deadline) {
    if (node != nullptr) node->hurry(deadline);
    return node != nullptr;
  }
  void stop(const Cause&) {
    if (node != nullptr) node->stop(FailureCode::failed);
  }

 protected:
  /// Collective. `blocks` caps a grid, unless it is 0. @pre The device is current, and in use.
  template <class AllGather>
  void join(Members&& members, const Communicator& whole, const NodeSizes& sizes, int blocks, bool holds,
            const AllGather& all_gather) {
    cuda::Processor& on = this->processor;
    // Each block pays for a handshake, and every kernel's blocks on a multiprocessor divide this.
    on.most_blocks = blocks > 0 ? blocks : 12 * on.multiprocessors;
    if (const int sharers = members.on_own_gpu(); sharers > 1)
      on.waiting_blocks = greater(on.multiprocessors / sharers, 1);
    node = std::make_unique<Node>(std::move(members), whole, sizes, cuda::Processor{this->side_stream},
                                  this->timeout, holds, all_gather);
    heap_setting_ = sizes.heap_setting;
    gaps_.give(0, std::ssize(node->heap));
  }

 private:
  static constexpr Index alignment = 256;

  void reuse_retired() {
    for (const auto& [offset, size] : std::exchange(retired_, {})) {
      gaps_.give(offset, size);
      used_ -= size;
    }
  }

  Gaps gaps_;
  std::vector<std::pair<Index, Index>> retired_;  // offsets and sizes
  Index used_ = 0;
  const char* heap_setting_ = "";
};

}  // namespace shardwright::detail::peer
