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

inline Region add_rows(Schedule& schedule, int buffer, const Dims& capacity, int range) {
  Region region = schedule.add_region(buffer, Box::whole(capacity));
  region.range = range;
  return region;
}

// Rows go from buffer `from` to buffer `into`: as many as each call says, and at most as many as `most` has.

inline void add_row_send(Schedule& schedule, int peer, int from, int into, const Dims& most) {
  if (peer != schedule.rank)
    schedule.all_sends.push_back({peer, most.product(), add_rows(schedule, from, most, range_sent_to(peer)),
                                  add_rows(schedule, into, most, range_received_from(schedule.rank)), true});
}
inline void add_row_receive(Schedule& schedule, int peer, int from, int into, const Dims& most) {
  schedule.add_receive(most.product(), add_rows(schedule, into, most, range_received_from(peer)),
                       Combine::copy, true);
  schedule.add_source(peer, add_rows(schedule, from, most, range_sent_to(schedule.rank)));
}
inline void add_row_exchange(Schedule& schedule, int peer, int from, const Dims& most_sent, int into,
                             const Dims& most_received) {
  add_row_send(schedule, peer, from, into, most_sent);
  add_row_receive(schedule, peer, from, into, most_received);
}

}  // namespace shardwright::detail
