// SPDX-License-Identifier: MIT
// The policy that keeps each expert's highest weights. Every rank makes a key of each slot's expert and
// weight, sees the others' keys, and drops the slots that too many others come before.
#pragma once

#include "shardwright/moe/config.hpp"
#include "shardwright/moe/expert_counts.hpp"

namespace shardwright::detail::moe {

template <class Id, class Weight>
struct MakeWeightKeys {
  const Id* ids;
  const Weight* weights;
  Index slots;
  Count experts;
  WeightKey* keys;
  Index* kept_ids;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index slot, Fault*) const {
    const Index id = slot < slots ? kept_ids[slot] = ids[slot] : -1;
    keys[slot] = id < 0 || id >= experts
                     ? no_key
                     : static_cast<WeightKey>(id) << 32 | falling(static_cast<float>(weights[slot]));
  }

  /// The two zeros are equal, and NaN is the lightest.
  SHARDWRIGHT_HOST_DEVICE static std::uint32_t falling(float weight) {
    const auto bits = opaque(bits_as<std::uint32_t>(weight));
    const std::uint32_t size = bits & 0x7fffffffU;
    if (size > 0x7f800000U) return UINT32_MAX;
    return bits == size ? 0x7fffffffU - size : 0x7fffffffU + size;
  }
};

template <class Device>
class HeaviestSlots {
 public:
  /// In the fixed form the capacity is each rank's own, so nothing is shared.
  HeaviestSlots(const Device& mesh, const Geometry& geometry) {
    keys_.line = geometry.max_slots;
    keys_.experts = geometry.experts;
    keys_.capacity = geometry.capacity;
    if (geometry.fixed || geometry.ranks == 1) return;
    keys_.own = geometry.me;
    keys_.ranks = geometry.ranks;
    gather_ = LineGather<WeightKey, Device>(mesh, geometry.signature("moe route by weight"), keys_.line);
  }

  const DropLightSlots& sizes() const { return keys_; }

  void lay_out(BumpAllocator& workspace) {
    keys_.lines = workspace.take<WeightKey>(keys_.line * keys_.ranks);
    keys_.kept_ids = workspace.take<Index>(keys_.line);
    keys_.weights = workspace.take<std::uint32_t>(keys_.line * keys_.ranks);
    keys_.per_expert = workspace.take<Index>(Index{2} * keys_.experts);
  }

  /// Returns the task that is left to do. Its `kept_ids` are then the ids, with -1 for the slots that are
  /// dropped. Bad ids stay, to be reported later. Collective.
  template <class Id, class Weight>
  const DropLightSlots& share(const Worker<typename Device::Backend>& worker, const Id* ids,
                              const Weight* weights, Index slots, std::byte* scratch) {
    keys_.slots = slots;
    keys_.scratch = scratch;
    const MakeWeightKeys<Id, Weight> make{
        ids, weights, slots, keys_.experts, keys_.line_of(keys_.own), keys_.kept_ids};
    worker.each(keys_.line, make);
    gather_(keys_.lines, worker.resources());
    return keys_;
  }

 private:
  DropLightSlots keys_;
  LineGather<WeightKey, Device> gather_;
};

}  // namespace shardwright::detail::moe
