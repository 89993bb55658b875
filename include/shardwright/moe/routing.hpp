// SPDX-License-Identifier: MIT
// The second half of a routing: from all ranks' counts to the row that each slot gets. These steps run where
// the back end's kernels do, so the counts need not leave a GPU. A rank's rows are ordered by expert, then
// sender, then slot.
#pragma once

#include "shardwright/moe/config.hpp"
#include "shardwright/moe/expert_counts.hpp"

namespace shardwright::detail::moe {

/// The slots of one expert.
struct Share {
  Index total;    ///< that were granted to all ranks
  Index earlier;  ///< to the ranks before this one
  Index granted;  ///< to this one
};

/// What the host is told of a routing. It is one block, with a Fault first.
struct Summary {
  Fault* fault = nullptr;
  Count* offsets = nullptr;  ///< of this rank's experts, and their end
  Count* counts = nullptr;   ///< likewise, without padding
  Count* rows = nullptr;     ///< by rank
  Count* tokens = nullptr;   ///< by rank
  Count* lengths = nullptr;  ///< see Links; they come last

  Index lay_out(BumpAllocator allocator, const Geometry& geometry, Index most_lengths) {
    fault = allocator.take<Fault>(1);
    offsets = allocator.take<Count>(geometry.local_experts() + 1);
    counts = allocator.take<Count>(geometry.local_experts());
    rows = allocator.take<Count>(geometry.ranks);
    tokens = allocator.take<Count>(geometry.ranks);
    lengths = allocator.take<Count>(most_lengths);
    return allocator.bytes();
  }
};

/// A routing, in the back end's memory.
struct Tables {
  int me;
  int ranks;
  int top_k;
  int multiple;
  Index capacity;
  bool fixed;
  bool drops;
  CountTable expert_counts = {};
  Summary summary = {};
  const Count* turns = nullptr;
  Progress* progress = nullptr;
  Replica* by_owner = nullptr;
  Count* owner_start = nullptr;
  Count* replica_start = nullptr;
  Share* shares = nullptr;      ///< by expert
  Place* first_rows = nullptr;  ///< by replica; nowhere if its rank has no room
  Place* places = nullptr;      ///< by slot
  Place* padding = nullptr;

  /// In the exact form the host raises faults, on every rank alike; in the fixed form the back end does.
  SHARDWRIGHT_HOST_DEVICE Fault* faults(Fault* of_backend) const {
    return fixed ? of_backend : summary.fault;
  }
};

/// For each expert: senders draw on its capacity in rank order.
struct GrantRows {
  Tables at;
  const char* overflow =
      "rank {} has {} slots for expert {}, but the fixed capacity is {}. Raise it, or say which slots to "
      "keep.";

  SHARDWRIGHT_HOST_DEVICE void operator()(Index expert, Fault* fault) const {
    if (expert == 0) {
      at.summary.fault->message = nullptr;
      at.summary.fault->claimed = 0;
    }
    Index total = 0;
    for (int rank = 0; rank < at.ranks; ++rank) {
      Index count =
          greater(at.expert_counts.line(rank)[expert], 0);  // an aborted exchange may leave anything
      const Index left = at.fixed ? at.capacity : at.capacity - total;
      if (count > left) {
        if (!at.drops) report(fault, overflow, rank, count, expert, at.capacity);
        count = left;
      }
      if (rank == at.me) at.shares[expert] = {0, total, count};
      total += count;
    }
    at.shares[expert].total = total;
  }
};

/// For each rank: its experts' rows, one after another. If they do not fit, it gets none.
struct StackRows {
  Tables at;
  const char* bad_id = CountTable::bad_id_message;
  const char* no_room =
      "{} rows are routed to rank {}, padding included, but its buffer or Config::max_rows has room for {}.";

  SHARDWRIGHT_HOST_DEVICE Index padded(Index rows) const {
    return at.multiple == 1 ? rows : ceil_div(rows, at.multiple) * at.multiple;
  }

  SHARDWRIGHT_HOST_DEVICE Index rows_of(Replica replica) const {
    const Count end = at.replica_start[replica.expert + 1];
    const Count replicas = end - at.replica_start[replica.expert];
    const Index total = at.shares[replica.expert].total;
    return replicas == 1 ? total : (total + end - 1 - replica.number) / replicas;
  }

  SHARDWRIGHT_HOST_DEVICE void operator()(Index rank, Fault* fault) const {
    at.expert_counts.report_bad_id(rank, at.faults(fault), bad_id);
    const Replica* const replicas = at.by_owner + at.owner_start[rank];
    const Count count = at.owner_start[rank + 1] - at.owner_start[rank];
    Index needed = 0;
    for (Count i = 0; i < count; ++i) needed += padded(rows_of(replicas[i]));
    const Count room = at.expert_counts.word(rank, CountTable::room);
    if (needed > room) report(at.faults(fault), no_room, needed, rank, room);

    Count row = 0;
    for (Count i = 0; i < count; ++i) {
      const Count total = needed > room ? 0 : static_cast<Count>(rows_of(replicas[i]));
      at.first_rows[replicas[i].number] = needed > room ? nowhere() : Place{static_cast<Count>(rank), row};
      if (rank == at.me) {
        at.summary.offsets[i] = row;
        at.summary.counts[i] = total;
      }
      row += static_cast<Count>(padded(total));
    }
    if (rank == at.me) at.summary.offsets[count] = row;
    at.summary.rows[rank] = row;
    at.summary.tokens[rank] = at.expert_counts.word(rank, CountTable::tokens);
  }
};

/// For each row that padding could take.
struct FindPadding {
  Tables at;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index item, Fault*) const {
    const Index local = item / (at.multiple - 1);
    const Index row = Index{at.summary.offsets[local]} + at.summary.counts[local] + item % (at.multiple - 1);
    at.padding[item] =
        row < at.summary.offsets[local + 1] ? Place{at.me, static_cast<Count>(row)} : nowhere();
  }
};

/// An expert's slots, in the order of sender and slot, go to its replicas in turn.
template <class Id>
struct PlaceSlots {
  const Id* ids;
  Tables at;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index slot, Fault*) const {
    const Count turn = at.turns[slot];
    Place place = nowhere();
    if (turn >= 0 && turn < at.shares[ids[slot]].granted) {
      const Count first = at.replica_start[ids[slot]];
      const Count replicas = at.replica_start[ids[slot] + 1] - first;
      const Index number = at.shares[ids[slot]].earlier + turn;
      const Index row = replicas == 1 ? number : number / replicas;
      place = at.first_rows[first + number - row * replicas];
      if (place.rank >= 0) place.row += static_cast<Count>(row);
    }
    at.places[slot] = place;
  }
};

/// One call's rows. `sources` are this rank's tokens or slots, and `rows` its experts' rows.
struct Transfer {
  ElementType type;
  Index columns;
  RowArray sources;
  Index slots;
  int group;  ///< the slots that share a source: top_k, or 1
  RowArray rows;
  Index row_count;                ///< in the fixed form, the most that there can be
  const void* weights = nullptr;  ///< of a sum, by slot; if null, all are 1
  RowArray added = {};            ///< if it is set, a sum begins with its token's row of this

  Index bytes() const { return columns * type.bytes; }
  Index source_count() const { return slots / group; }
};

}  // namespace shardwright::detail::moe
