// SPDX-License-Identifier: MIT
// The block tables of a call's paged views: their checks, and the copies that its jobs are made from.
#pragma once

#include "shardwright/ops/reshard/view.hpp"

namespace shardwright::detail::reshard {

/// What a paged view says, for a part of `extents`.
struct Paging {
  Buffer pool;
  int dim;
  std::span<const std::int32_t> blocks;  ///< those that the part takes

  Paging(const ArgumentChecks& call, const char* name, const DynView& view, const Dims& extents)
      : pool(Inside::of(view).buffer), dim(Inside::of(view).paged_dim) {
    if (part(dim < extents.count ? extents[dim] : 0).extents != extents)
      call.refuse<ShapeError>({"the pool of the ", name, " has shape ", pool.extents,
                               ", with its blocks along ", "dimension ", dim,
                               ", but this rank's part has shape ", extents, "."});
    const Index needed = length() == 0 ? INT64_MAX : ceil_div(extents[dim], length());
    if (Inside::of(view).table_size < needed)
      call.refuse<ShapeError>({"the block table of the ", name, " has ", Inside::of(view).table_size,
                               " blocks of ", length(), ", but the part has ", extents[dim], " indices."});
    blocks = {Inside::of(view).table, static_cast<std::size_t>(needed)};
  }

  Index length() const { return pool.extents[dim + 1]; }

  /// With `extent` indices, as if its first block went on for ever.
  Buffer part(Index extent) const {
    Buffer merged{pool.data, {pool.extents.count - 1}, {pool.extents.count - 1}};
    for (int own = 0; own < merged.extents.count; ++own) {
      merged.extents[own] = own == dim ? extent : pool.extents[own + (own > dim ? 1 : 0)];
      merged.strides[own] = own == dim && length() == 1 ? 0 : pool.strides[own + (own >= dim ? 1 : 0)];
    }
    return merged;
  }
};

/// They are in memory that peers on a host can read. It grows when a call has more blocks than any before.
template <class BackendType>
class BlockTables {
  static constexpr bool is_on_host = std::derived_from<BackendType, HostBackend>;

 public:
  void clear() {
    tables_.clear();
    sorted_.clear();
    bytes_ = 0;
  }

  /// Checks the blocks, and returns the table's number.
  int add(const ArgumentChecks& call, const char* name, const Paging& paging, bool is_written) {
    const Index first = std::ssize(sorted_);
    for (const std::int32_t& block : paging.blocks) {
      if (block < 0 || block >= paging.pool.extents[paging.dim])
        call.refuse<UsageError>({"entry ", &block - paging.blocks.data(), " of the block table of the ", name,
                                 " is ", block, ", but the pool has ", paging.pool.extents[paging.dim],
                                 " blocks."});
      sorted_.push_back(block);
    }
    std::sort(sorted_.begin() + first, sorted_.end());
    const auto repeated = std::adjacent_find(sorted_.begin() + first, sorted_.end());
    if (is_written && repeated != sorted_.end())
      call.refuse<UsageError>({"the block table of the ", name, " names block ", *repeated, " twice."});
    tables_.push_back({paging, first, bytes_});
    bytes_ += Index{sizeof(BlockTable)} + round_up(static_cast<Index>(paging.blocks.size_bytes()), 8);
    return static_cast<int>(tables_.size()) - 1;
  }

  /// Whether they are of one pool, and take different blocks of it.
  bool are_apart(int one, int other) const {
    const Table& a = table(one);
    const Table& b = table(other);
    const auto first = sorted_.begin() + b.first;
    const auto is_shared = [&](std::int32_t block) {
      return std::binary_search(first, first + std::ssize(b.paging.blocks), block);
    };
    return a.paging.pool == b.paging.pool && a.paging.dim == b.paging.dim &&
           std::ranges::none_of(a.paging.blocks, is_shared);
  }

  /// After all have been added.
  void make_room([[maybe_unused]] const BackendType& backend) {
    if (bytes_ <= capacity_) return;
    if constexpr (is_on_host) {
      memory_ = backend.allocate(2 * bytes_, alignof(BlockTable), false);
    } else {
      memory_.resize(static_cast<std::size_t>(2 * bytes_));
    }
    capacity_ = 2 * bytes_;
  }
  const BlockTable* copy(int number, Index element_bytes) {
    const auto& [paging, first, offset] = table(number);
    const Buffer& pool = paging.pool;
    auto* const kept = ::new (memory_.data() + offset)
        BlockTable{paging.dim, Index{2} * (pool.extents.count - 2 - paging.dim), paging.length(),
                   pool.extents[paging.dim] > 1 ? pool.strides[paging.dim] * element_bytes : 0};
    std::memcpy(static_cast<void*>(kept + 1), paging.blocks.data(), paging.blocks.size_bytes());
    return kept;
  }

  /// Whether the caller's tables are still as they were copied. @pre They are still where they were.
  bool are_unchanged() const {
    return std::ranges::all_of(tables_, [this](const Table& own) {
      return std::memcmp(memory_.data() + own.offset + sizeof(BlockTable), own.paging.blocks.data(),
                         own.paging.blocks.size_bytes()) == 0;
    });
  }

 private:
  struct Table {
    Paging paging;
    Index first;   // in `sorted_`
    Index offset;  // of its copy
  };

  const Table& table(int number) const { return tables_[static_cast<std::size_t>(number)]; }

  std::vector<Table> tables_;
  std::vector<std::int32_t> sorted_;
  Index bytes_ = 0;
  Index capacity_ = 0;
  std::conditional_t<is_on_host, typename BackendType::Memory, std::vector<std::byte>> memory_;
};

}  // namespace shardwright::detail::reshard
