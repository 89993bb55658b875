// SPDX-License-Identifier: MIT
// Ranks that share an address space can be handed the same memory by mistake. This finds that.
#pragma once

#include "shardwright/comm/arguments.hpp"
#include "shardwright/core/sort.hpp"

namespace shardwright::detail {

/// Whether the second's workspace begins inside the first's.
inline bool workspaces_overlap(const Arguments& first, const Arguments& second) {
  const Index distance = address_of(second.workspace) - address_of(first.workspace);
  return distance >= 0 && distance < first.workspace_bytes;
}

/// Buffers are compared only if the call has one input and one output.
inline bool compares_buffers(const Schedule& schedule) { return !schedule.begins_with_barrier(); }

inline Footprint footprint_of(const Schedule& schedule, const Arguments& arguments, int buffer) {
  return {arguments.buffers[buffer], schedule.buffers[buffer].type.bytes};
}

/// Whether either rank would write to what the other uses.
[[gnu::noinline]] inline bool buffers_overlap(const Schedule& schedule, const Arguments& own,
                                              const Arguments& theirs) {
  if (!compares_buffers(schedule)) return false;
  const Footprint output = footprint_of(schedule, own, output_buffer);
  const Footprint their_output = footprint_of(schedule, theirs, output_buffer);
  return their_output.overlaps(output) || their_output.overlaps(footprint_of(schedule, own, input_buffer)) ||
         output.overlaps(footprint_of(schedule, theirs, input_buffer));
}

/// Two ranks with one output or workspace find that themselves, but by then a third may have pushed into it.
/// So each rank also compares those of its peers that follow one another in memory.
class OverlapSearch {
 public:
  void reserve(int ranks) { by_address_.reserve(ranks); }

  /// Two ranks whose memory overlaps, or -1 twice.
  [[gnu::noinline]] std::pair<int, int> find(const Schedule& schedule, const List<const Arguments*>& ranks) {
    for (const bool outputs : {false, true}) {
      if (ranks.size() <= 2 || (outputs && !compares_buffers(schedule))) break;
      by_address_.clear();
      for (int rank = 0; rank < ranks.size(); ++rank) {
        const Arguments& call = *ranks[rank];
        if ((outputs ? call.buffers[output_buffer].extents.product() : call.workspace_bytes) > 0)
          by_address_.push_back(
              {address_of(outputs ? call.buffers[output_buffer].data : call.workspace), rank});
      }
      shell_sort(by_address_.begin(), by_address_.size(), [](const Start& start) { return start.address; });
      for (int next = 1; next < by_address_.size(); ++next) {
        const int low = by_address_[next - 1].rank;
        const int high = by_address_[next].rank;
        if (outputs ? footprint_of(schedule, *ranks[low], output_buffer)
                          .overlaps(footprint_of(schedule, *ranks[high], output_buffer))
                    : workspaces_overlap(*ranks[low], *ranks[high]))
          return {low, high};
      }
    }
    return {-1, -1};
  }

 private:
  struct Start {
    Index address;
    int rank;
  };

  List<Start> by_address_;
};

}  // namespace shardwright::detail
