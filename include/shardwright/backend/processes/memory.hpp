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
      : connection_(std::move(connection)), bytes_(bytes) {
    if (bytes == 0) return;
    // After a failure, a peer that stalled in mid-copy could still write to a block that was freed.
    if (shared && !connection_->has_failed()) shared_ = connection_->host.heap.take(bytes, alignment);
    if (shared_.data == nullptr) private_ = host::Memory(bytes, alignment, zeroed);
    if (shared_.in_slab && zeroed) std::memset(shared_.data, 0, static_cast<std::size_t>(bytes));
  }
  Memory(Memory&& other) noexcept { swap(other); }
  Memory& operator=(Memory&& other) noexcept {
    Memory(std::move(other)).swap(*this);
    return *this;
  }

  ~Memory() {
    if (data() == nullptr) return;
    if (connection_->has_failed() && connection_->channel().holds(data(), bytes_)) {
      // The channel could not cancel a transfer, so the memory and its mapping stay.
      connection_->channel().keep(std::make_shared<std::pair<host::Memory, std::shared_ptr<Connection<C>>>>(
          std::move(private_), connection_));
    } else if (shared_.data != nullptr) {
      connection_->host.heap.give(shared_);
    }
  }

  std::byte* data() const { return shared_.data != nullptr ? shared_.data : private_.data(); }

 private:
  void swap(Memory& other) noexcept {
    std::swap(connection_, other.connection_);
    std::swap(bytes_, other.bytes_);
    std::swap(shared_, other.shared_);
    std::swap(private_, other.private_);
  }

  std::shared_ptr<Connection<C>> connection_;
  Index bytes_ = 0;
  Heap::Block shared_;
  host::Memory private_;
};

}  // namespace shardwright::detail::processes
