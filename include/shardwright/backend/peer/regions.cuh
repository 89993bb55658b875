// SPDX-License-Identifier: MIT
// The parts of a rank's memory that peers can address: its heap, and what the caller has registered.
#pragma once

#include "shardwright/backend/peer/mapping.cuh"
#include "shardwright/kernels/cuda/control_block.hpp"

namespace shardwright::detail::peer {

class Regions {
 public:
  static constexpr int most = 1024;
  static constexpr Index table_bytes = most * sizeof(Addresses);

  /// On the device; see Handshake::regions.
  std::byte* table = nullptr;
  /// It changes whenever a region comes or goes.
  std::uint64_t version = 0;

  bool has_room() const {
    return regions_.size() < most || std::ranges::any_of(regions_, &Region::is_unused);
  }

  /// Returns its number. @pre has_room()
  int add(const void* data, Index bytes, Mapping&& mapping, cudaStream_t stream) {
    const auto number =
        static_cast<std::size_t>(std::ranges::find_if(regions_, &Region::is_unused) - regions_.begin());
    cuda::copy_now(stream, table + number * sizeof(Addresses), &mapping.seen_at, sizeof(Addresses),
                   cudaMemcpyHostToDevice);
    regions_.resize(static_cast<std::size_t>(greater(std::ssize(regions_), static_cast<Index>(number) + 1)));
    regions_[number] = {address_of(data), bytes, std::move(mapping)};
    ++version;
    return static_cast<int>(number);
  }
  /// These unmap the peers' parts. @pre No kernel of this rank's uses them.
  void remove(int number) {
    regions_[static_cast<std::size_t>(number)] = {};
    ++version;
  }
  void clear() { regions_.clear(); }

  /// The bytes as a handshake names them, or -1 unless they are in a region that all the `members` have
  /// mapped.
  Index find(const std::byte* data, Index bytes, unsigned members) const {
    for (const Region& region : regions_)
      if (const Index offset = address_of(data) - region.begin;
          offset >= 0 && bytes <= region.bytes - offset && (members & ~region.mapping.members) == 0)
        return (&region - regions_.data()) << cuda::region_shift | offset;
    return -1;
  }

 private:
  struct Region {
    Index begin = 0;
    Index bytes = 0;
    Mapping mapping;

    bool is_unused() const { return mapping.members == 0; }
  };

  std::vector<Region> regions_;
};

}  // namespace shardwright::detail::peer
