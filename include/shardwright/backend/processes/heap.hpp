// SPDX-License-Identifier: MIT
// Hands out a rank's own segment, without the help of its peers.
#pragma once

#include "shardwright/backend/processes/segment.hpp"
#include "shardwright/comm/request.hpp"
#include "shardwright/core/gaps.hpp"

namespace shardwright::detail::processes {

/// A large block has pages of its own, which go back to the system when it is freed. Small ones share a few
/// slabs, which stay, so that they cost no system call.
class Heap {
 public:
  struct Block {
    std::byte* data = nullptr;  ///< null if there was no room
    Index bytes = 0;
    bool in_slab = false;  ///< if not, it is all 0
  };

  Heap() = default;
  explicit Heap(const Segment& segment) : segment_(&segment) { pages_.give(0, segment.name().bytes); }

  bool exists() const { return segment_ != nullptr; }
  bool holds(const void* address) const {
    return segment_ != nullptr && offset_of(address) >= 0 && offset_of(address) < segment_->name().bytes;
  }
  Index offset_of(const void* address) const { return address_of(address) - address_of(segment_->data()); }

  Block take(Index bytes, Index alignment) {
    if (segment_ == nullptr || alignment > page_) return {};
    if (bytes > largest_in_slab) return take_pages(bytes);
    bytes = round_up(bytes, apart);
    Index offset = slabs_.take(bytes, alignment);
    const Block slab = offset < 0 && slab_count_ < most_slabs ? take_pages(slab_bytes) : Block{};
    if (slab.data != nullptr) {
      ++slab_count_;
      slabs_.give(offset_of(slab.data), slab.bytes);
      offset = slabs_.take(bytes, alignment);
    }
    return offset < 0 ? take_pages(bytes) : Block{segment_->data() + offset, bytes, true};
  }

  Block take_pages(Index bytes) {
    if (segment_ == nullptr) return {};
    bytes = round_up(bytes, page_);
    const Index offset = pages_.take(bytes, page_);
    if (offset < 0) return {};
    if (segment_->reserve(offset, bytes)) return {segment_->data() + offset, bytes};
    pages_.give(offset, bytes);
    return {};
  }

  void give(const Block& block) {
    if (!block.in_slab) segment_->release(offset_of(block.data), block.bytes);
    (block.in_slab ? slabs_ : pages_).give(offset_of(block.data), block.bytes);
  }

 private:
  static constexpr Index largest_in_slab = 64 << 10;
  static constexpr Index slab_bytes = 256 << 10;
  static constexpr int most_slabs = 16;

  const Segment* segment_ = nullptr;
  Index page_ = Segment::page_bytes();
  Gaps pages_;
  Gaps slabs_;
  int slab_count_ = 0;
};

}  // namespace shardwright::detail::processes
