// SPDX-License-Identifier: MIT
// The memory of tensors and workspaces: shared if there is room, and otherwise private.
#pragma once

#include "shardwright/backend/processes/connection.hpp"
#include "shardwright/kernels/host/memory.hpp"

namespace shardwright::detail::processes {

template <Channel C>
class Memory {
 public:
  Memory() = default;
  Memory(std::shared_ptr<Connection<C>> connection, Index bytes, Index alignment, bool zeroed, bool shared)
      : data_(nullptr, Owner{std::move(connection), bytes, {}, {}}) {
    if (bytes == 0) return;
    Owner& owner = data_.get_deleter();
    // After a failure, a peer that stalled in mid-copy could still write to a block that was freed.
    if (shared && !owner.connection->has_failed())
      owner.block = owner.connection->host.heap.take(bytes, alignment);
    if (owner.block.data == nullptr) owner.unshared = host::Memory(bytes, alignment, zeroed);
    data_.reset(owner.block.data != nullptr ? owner.block.data : owner.unshared.data());
    if (owner.block.in_slab && zeroed) std::memset(data(), 0, static_cast<std::size_t>(bytes));
  }

  std::byte* data() const { return data_.get(); }
  /// Whether it is shared, if the rank has any shared memory.
  bool is_first_choice() const {
    const Owner& owner = data_.get_deleter();
    return owner.unshared.data() == nullptr || !owner.connection->host.heap.exists();
  }

 private:
  struct Owner {
    std::shared_ptr<Connection<C>> connection;
    Index bytes;
    Heap::Block block;
    host::Memory unshared;

    void operator()(std::byte* data) {
      const ProgressLock lock(connection->progress());
      if (connection->has_failed() && connection->channel().holds(data, bytes)) {
        // The channel could not cancel a transfer, so the memory and its mapping stay.
        connection->channel().keep(
            std::make_shared<Owner>(Owner{connection, bytes, block, std::move(unshared)}));
      } else if (block.data != nullptr) {
        connection->host.heap.give(block);
      }
    }
  };
  std::unique_ptr<std::byte, Owner> data_;
};

}  // namespace shardwright::detail::processes
