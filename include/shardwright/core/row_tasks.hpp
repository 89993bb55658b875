// SPDX-License-Identifier: MIT
// Tasks on rows that lie wherever a table says: copy them, or sum them with weights.
#pragma once

#include "shardwright/core/peer_addresses.hpp"
#include "shardwright/core/reduction.hpp"
#include "shardwright/core/task.hpp"

namespace shardwright::moe {

/// A row of some rank's buffer. Both are -1 for a slot that was dropped.
struct alignas(8) Place {
  std::int32_t rank;
  std::int32_t row;

  friend constexpr bool operator==(const Place&, const Place&) = default;
};

}  // namespace shardwright::moe

namespace shardwright::detail {

using shardwright::moe::Place;

SHARDWRIGHT_HOST_DEVICE constexpr Place nowhere() { return {-1, -1}; }

struct RowArray {
  std::byte* data = nullptr;
  Index pitch = 0;  ///< in bytes

  SHARDWRIGHT_HOST_DEVICE std::byte* row(Index number) const { return data + number * pitch; }
};

/// Finds the row of each of a task's items, of which there are fewer than 2^31.
struct RowFinder {
  RowArray own = {};
  const Place* places = nullptr;  ///< if null, item i is row `i / group` of `own`
  int group = 1;                  ///< at most so many neighbouring items have one row
  int me = 0;                     ///< places of this rank are in `own`
  RowArray other = {};            ///< and those of the rest in this, if it is set
  bool staged = false;            ///< the rows of other ranks are messages, which are read again at once
  const RowArray* all = nullptr;  ///< on the host: each rank's rows, in place of `own` and `other`
  int peer_buffer = -1;  ///< on a GPU: other ranks' rows are in this of their buffers, at `other.pitch`

  /// Null if the item has none.
  SHARDWRIGHT_HOST_DEVICE std::byte* operator()(Index item) const {
    if (places == nullptr)
      return own.data == nullptr ? nullptr
                                 : own.row(static_cast<unsigned>(item) / static_cast<unsigned>(group));
    const Place place = places[item];
    if (place.rank < 0) return nullptr;
#if !defined(__CUDA_ARCH__)
    if (all != nullptr) return all[place.rank].row(place.row);
#endif
    if (place.rank == me) return own.row(place.row);
#if defined(__CUDA_ARCH__)
    if (peer_buffer >= 0)
      return reinterpret_cast<std::byte*>(peer_addresses().of(place.rank, peer_buffer)) +
             place.row * other.pitch;
#endif
    return other.data == nullptr ? nullptr : other.row(place.row);
  }
};

/// Rows of this rank's that are to be zeroed. A place may be `nowhere`.
struct PaddingRows {
  const Place* places = nullptr;
  Index count = 0;
};

/// Copies the items that have a row on both sides, and zeroes the `padding` of `to.own`.
struct MoveRows {
  Index items = 0;
  Index bytes = 0;  ///< of a row
  RowFinder from;
  RowFinder to;
  Index call_bytes = 0;  ///< what the whole call writes to these targets, for the choice of stores
  PaddingRows padding = {};
};

/// Row t of `to` becomes 0 plus, in order, row t of `added` if that is set, and `weights[i]` times the row of
/// item i, for those of items [t * terms, (t + 1) * terms) that have one. Each product and each sum is
/// rounded, and the total converted once, so the bits are the same on every processor.
template <class T>
struct SumRows {
  static constexpr int most_terms = 256;

  Index rows = 0;
  int terms = 0;
  Index columns = 0;
  RowFinder from;
  const Accumulator<T>* weights = nullptr;  ///< if null, all are 1
  RowArray to;
  Index call_bytes = 0;
  RowArray added = {};  ///< it may be `to`
};

}  // namespace shardwright::detail
