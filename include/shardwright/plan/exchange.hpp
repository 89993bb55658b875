// SPDX-License-Identifier: MIT
// Schedules that are not redistributions: every rank exchanges something with every other.
#pragma once

#include "shardwright/core/extents.hpp"
#include "shardwright/core/schedule.hpp"

namespace shardwright::detail {

/// Every rank hears from every other: an all-gather of one element, in place in scratch.
constexpr Schedule barrier_schedule(int rank, int ranks) {
  Schedule schedule({rank, make_dims(0), make_dims(0), ranks, ranks == 1}, nullptr);
  const int tokens = schedule.add_scratch(0, make_dims(ranks));
  const Region mine = schedule.add_region(tokens, {1, {interval(rank, 1)}});
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer == rank) continue;
    const Region theirs = schedule.add_region(tokens, {1, {interval(peer, 1)}});
    schedule.all_sends.push_back({peer, 1, mine, mine});
    schedule.add_receive(1, theirs, Combine::copy);
    schedule.add_source(peer, theirs);
  }
  schedule.end_round(ranks - 1).native.kind = NativeKind::barrier;
  return schedule;
}

/// Where a row exchange looks, among a call's row ranges, for the rows to and from `peer`.
constexpr int range_sent_to(int peer) { return 2 * peer; }
constexpr int range_received_from(int peer) { return 2 * peer + 1; }

/// Rows, as many as each call says and at most `largest[0]` between two ranks. `indexed`: they are picked
/// from the input, and placed in the output, by that buffer's index array in calls that bring one.
constexpr Schedule row_exchange_schedule(const Dims& largest, bool indexed, int rank, int ranks) {
  Schedule schedule({rank, largest, largest}, nullptr);
  const Region all = schedule.add_region(input_buffer, Box::whole(largest));
  const auto rows = [&](int buffer, int range) { return Region{buffer, all.first_run, {range, indexed}}; };
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer != rank)
      schedule.all_sends.push_back({peer, largest.product(), rows(input_buffer, range_sent_to(peer)),
                                    rows(output_buffer, range_received_from(rank)), true});
    schedule.add_receive(largest.product(), rows(output_buffer, range_received_from(peer)), Combine::copy,
                         true);
    schedule.add_source(peer, rows(input_buffer, range_sent_to(rank)));
  }
  schedule.end_round(ranks - 1);
  return schedule;
}

}  // namespace shardwright::detail
