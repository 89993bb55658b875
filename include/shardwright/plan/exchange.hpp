// SPDX-License-Identifier: MIT
// Rounds that are not redistributions: every rank exchanges something with every other.
#pragma once

#include "shardwright/core/extents.hpp"
#include "shardwright/core/schedule.hpp"

namespace shardwright::detail {

/// Every rank hears from every other: an all-gather of one byte, in place in scratch. Only a schedule's first
/// round may be one.
inline void add_barrier(Schedule& schedule, int ranks) {
  const int tokens = schedule.add_scratch(0, make_dims(ranks));
  const Region mine = schedule.add_region(tokens, {1, {interval(schedule.rank, 1)}});
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer == schedule.rank) continue;
    const Region theirs = schedule.add_region(tokens, {1, {interval(peer, 1)}});
    schedule.all_sends.push_back({peer, 1, mine, mine});
    schedule.add_receive(1, theirs, Combine::copy);
    schedule.add_source(peer, theirs);
  }
  schedule.end_round(ranks - 1).native.kind = NativeKind::barrier;
}

/// Where an exchange of rows looks, among a call's row ranges, for the rows to and from `peer`.
constexpr int range_sent_to(int peer) { return 2 * peer; }
constexpr int range_received_from(int peer) { return 2 * peer + 1; }

/// Rows of buffer `from` go to buffer `into` of `peer`, and the other way: as many as each call says, and at
/// most as many as the two capacities have.
inline void add_row_exchange(Schedule& schedule, int peer, int from, const Dims& most_sent, int into,
                             const Dims& most_received) {
  const auto rows = [&](int buffer, const Dims& capacity, int range) {
    Region region = schedule.add_region(buffer, Box::whole(capacity));
    region.range = range;
    return region;
  };
  if (peer != schedule.rank)
    schedule.all_sends.push_back({peer, most_sent.product(), rows(from, most_sent, range_sent_to(peer)),
                                  rows(into, most_sent, range_received_from(schedule.rank)), true});
  schedule.add_receive(most_received.product(), rows(into, most_received, range_received_from(peer)),
                       Combine::copy, true);
  schedule.add_source(peer, rows(from, most_received, range_sent_to(schedule.rank)));
}

}  // namespace shardwright::detail
