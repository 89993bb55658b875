// SPDX-License-Identifier: MIT
// The policy that keeps each expert's highest weights. Every rank sorts its slots by expert and falling
// weight, sees the others' sorted keys, and drops the slots that too many others come before.
#pragma once

#include "shardwright/moe/config.hpp"
#include "shardwright/moe/expert_counts.hpp"

namespace shardwright::detail::moe {

using WeightKey = std::uint64_t;
inline constexpr WeightKey no_key = UINT64_MAX;

template <class Id, class Weight>
struct MakeWeightKeys {
  const Id* ids;
  const Weight* weights;
  Index slots;
  Count experts;
  WeightKey* keys;
  WeightKey* sorted;
  Index* kept_ids;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index slot, Fault*) const {
    if (slot >= slots) {
      sorted[slot] = no_key;
      return;
    }
    const Index id = kept_ids[slot] = ids[slot];
    keys[slot] = id < 0 || id >= experts
                     ? no_key
                     : static_cast<WeightKey>(id) << 32 | falling(static_cast<float>(weights[slot]));
  }

  /// The two zeros are equal, and NaN is the lightest.
  SHARDWRIGHT_HOST_DEVICE static std::uint32_t falling(float weight) {
    const auto bits = bits_as<std::uint32_t>(weight);
    const std::uint32_t size = bits & 0x7fffffffU;
    if (size > 0x7f800000U) return UINT32_MAX;
    return bits == size ? 0x7fffffffU - size : 0x7fffffffU + size;
  }
};

struct DropLightSlots {
  const WeightKey* lines;
  Index line;
  int own;
  int count;
  const Count* order;
  Index capacity;
  Index* kept_ids;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index position, Fault*) const {
    const WeightKey key = lines[own * line + position];
    if (key == no_key) return;
    Index ahead = 0;
    for (int rank = 0; rank < count; ++rank)
      ahead +=
          (rank == own ? position : below(rank, key + (rank < own ? 1 : 0))) - below(rank, key >> 32 << 32);
    if (ahead >= capacity) kept_ids[order[position]] = -1;
  }

  SHARDWRIGHT_HOST_DEVICE Index below(int rank, WeightKey key) const {
    return count_below(lines + rank * line, line, key);
  }
};

template <class Device>
class HeaviestSlots {
 public:
  /// In the fixed form the capacity is each rank's own, so nothing is shared.
  HeaviestSlots(const Device& mesh, const Geometry& geometry)
      : experts_(geometry.experts),
        drop_{nullptr,
              geometry.max_slots,
              geometry.fixed ? 0 : geometry.me,
              geometry.fixed ? 1 : geometry.ranks,
              nullptr,
              geometry.capacity,
              nullptr} {
    if (drop_.count > 1)
      gather_ = LineGather<WeightKey, Device>(mesh, "moe route by weight (" + geometry.description() + ")",
                                              drop_.line);
  }

  void lay_out(BumpAllocator& workspace) {
    drop_.lines = lines_ = workspace.take<WeightKey>(drop_.line * drop_.count);
    keys_ = workspace.take<WeightKey>(drop_.line);
    drop_.order = order_ = workspace.take<Count>(drop_.line);
    drop_.kept_ids = workspace.take<Index>(drop_.line);
  }

  /// The ids, with -1 for the slots that are dropped. Bad ids stay, for the expert counts to report.
  /// Collective.
  template <class Id, class Weight>
  const Index* prune(const Worker<typename Device::Backend>& worker, const Id* ids, const Weight* weights,
                     Index slots, const TaskScratch& scratch) {
    WeightKey* const sorted = lines_ + drop_.own * drop_.line;
    const MakeWeightKeys<Id, Weight> make{ids, weights, slots, experts_, keys_, sorted, drop_.kept_ids};
    worker.each(drop_.line, make);
    const SortSlots<WeightKey> sort{keys_, slots, sorted, order_, scratch};
    worker.perform(sort);
    gather_(lines_, worker.resources());
    worker.each(slots, drop_);
    return drop_.kept_ids;
  }

 private:
  Count experts_;
  DropLightSlots drop_;
  WeightKey* lines_ = nullptr;
  WeightKey* keys_ = nullptr;
  Count* order_ = nullptr;
  LineGather<WeightKey, Device> gather_;
};

}  // namespace shardwright::detail::moe
