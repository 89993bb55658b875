// SPDX-License-Identifier: MIT
// The tasks of MoE: count and order the slots of a gate, and weigh the rows of a backward pass.
#pragma once

#include "shardwright/core/row_tasks.hpp"

namespace shardwright::detail {

/// Routing tables count slots and rows, of which a rank has fewer than 2^31.
using Count = std::int32_t;
inline constexpr Count no_bad_slot = INT32_MAX;

/// A stable counting sort: `turns[s]` is how many earlier slots have the id of slot s, or -1 if that id is
/// not from 0 to `bins - 1`.
template <class Id>
struct CountSlots {
  const Id* ids = nullptr;
  Index slots = 0;
  Count bins = 0;
  Count* counts = nullptr;
  Count* turns = nullptr;
  Count* first_bad = nullptr;    ///< the first slot with such an id other than -1, or `no_bad_slot`
  std::byte* scratch = nullptr;  ///< of the back end's `scratch_bytes(task)`
};

/// An expert in the high half, and in the low half a number that falls as the slot's weight rises.
using WeightKey = std::uint64_t;
inline constexpr WeightKey no_key = UINT64_MAX;

/// Sets `kept_ids[s]` to -1 if `capacity` slots of the same expert come before this rank's slot s, in the
/// order of key, rank and slot. The keys of all ranks' slots are `ranks` lines of `line` keys each, with
/// `no_key` where there is no slot.
struct DropLightSlots {
  WeightKey* lines = nullptr;
  Index line = 0;
  int own = 0;
  int ranks = 1;
  Index slots = 0;  ///< in this rank's line
  Count experts = 0;
  Index capacity = 0;
  Index* kept_ids = nullptr;
  std::uint32_t* weights = nullptr;  ///< room for `ranks * line`
  Index* per_expert = nullptr;       ///< room for `2 * experts`
  std::byte* scratch = nullptr;      ///< of the back end's `scratch_bytes(task)`

  SHARDWRIGHT_HOST_DEVICE WeightKey* line_of(int rank) const { return lines + rank * line; }
};

/// For each row below `*used`: its dot product with the row of `values`, and then the row times its weight.
/// Column c is added to partial sum `c % partial_sums`, and their upper half to the lower until one is left.
template <class T>
struct WeighRows {
  static constexpr int partial_sums = 256;

  Index most_rows = 0;
  const std::int32_t* used = nullptr;
  Index columns = 0;
  RowArray gradients;
  RowArray values;
  const Accumulator<T>* weights = nullptr;
  Accumulator<T>* dots = nullptr;
};

/// How many of the ascending `values` are below `limit`.
template <class T>
SHARDWRIGHT_HOST_DEVICE Index count_below(const T* values, Index count, T limit) {
  return bisect(0, count, [&](Index i) { return values[i] >= limit; });
}

/// Cuts arrays from one block of memory. Without a block it only measures.
class BumpAllocator {
 public:
  explicit BumpAllocator(std::byte* block = nullptr) : block_(block) {}

  template <class T>
  T* take(Index count) {
    const Index size = saturated_product(count, sizeof(T));
    const Index first = round_up(bytes_, size < 256 ? 16 : 256);
    if (size > max_elements - first) fail<LimitError>({"the routing would need more than 2^62 bytes."});
    bytes_ = first + size;
    return block_ == nullptr ? nullptr : reinterpret_cast<T*>(block_ + first);
  }
  Index bytes() const { return bytes_; }

 private:
  std::byte* block_;
  Index bytes_ = 0;
};

}  // namespace shardwright::detail
