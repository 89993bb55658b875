// SPDX-License-Identifier: MIT
// The steps that turn a routing into positions in messages, for ranks that cannot reach one another.
//
// Between two ranks there is a message of tokens, each once, and a message of slots, ordered by expert and
// then slot. The token's owner keeps its end of all those in its near box, and the expert's owner in its far
// box.
#pragma once

#include "shardwright/moe/routing.hpp"

namespace shardwright::detail::moe {

/// The four lines of `Summary::traffic`, each with a number of rows for every peer.
enum Flow { tokens_out, tokens_in, slots_out, slots_in, flows };

struct Links {
  Count* starts = nullptr;           ///< of the messages in their boxes, laid out as the traffic is
  Count* block_rows = nullptr;       ///< the first row of each own expert's rows from each sender
  Count* block_positions = nullptr;  ///< and their position in that sender's message of slots
  Place* token_targets = nullptr;    ///< by slot: its own row, its token's place in the near box, or nowhere
  Place* slot_ends = nullptr;        ///< by slot: its own row, or its place in the near box
  Place* row_tokens = nullptr;       ///< by row: its token in the far box
  Place* row_slots = nullptr;        ///< by row: its place in the far box

  // In the workspace, while routing.
  Count* carriers = nullptr;  ///< by slot: the peer that it takes its token to, or -1
  Count* token_turns = nullptr;
  Count* near_numbers =
      nullptr;  ///< in the order of the slots' message: each one's token in the tokens' message
  Count* far_numbers = nullptr;
};

/// The first slot of a token that goes to the same rank as `slot`.
SHARDWRIGHT_HOST_DEVICE inline Index carrier_of(const Tables& at, Index slot) {
  Index first = slot - slot % at.top_k;
  while (at.places[first].rank != at.places[slot].rank) ++first;
  return first;
}

struct FindCarriers {
  Tables at;
  Links links;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index slot, Fault*) const {
    const Count rank = at.places[slot].rank;
    links.carriers[slot] = rank != at.me && carrier_of(at, slot) == slot ? rank : -1;
  }
};

/// For each peer.
struct MeasureMessages {
  Tables at;
  Links links;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index peer, Fault*) const {
    Count position = 0;
    for (Count local = 0; local < at.local_experts(); ++local) {
      links.block_positions[Index{local} * at.ranks + peer] = position;
      position += at.expert_counts.line(peer)[at.own_expert(local)];
    }
    if (at.fixed) return;
    Count sent = 0;
    for (Count i = at.owner_start[peer]; i < at.owner_start[peer + 1]; ++i)
      sent += at.shares[at.by_owner[i]].granted;
    at.summary.traffic[Index{slots_out} * at.ranks + peer] = peer == at.me ? 0 : sent;
    at.summary.traffic[Index{slots_in} * at.ranks + peer] = peer == at.me ? 0 : position;
  }
};

/// For each flow, and then each own expert: a running sum over the ranks.
struct FindStarts {
  Tables at;
  Links links;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index item, Fault*) const {
    const Index local = item - flows;
    Count* const starts = local < 0 ? links.starts + item * at.ranks : links.block_rows + local * at.ranks;
    Count next = local < 0 ? 0 : at.summary.offsets[local];
    for (int rank = 0; rank < at.ranks; ++rank) {
      starts[rank] = next;
      next += local < 0 ? at.summary.traffic[item * at.ranks + rank]
                        : at.expert_counts.line(rank)[at.own_expert(local)];
    }
  }
};

template <class Id>
struct LinkSlots {
  Tables at;
  Links links;
  const Id* ids;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index slot, Fault*) const {
    const Place place = at.places[slot];
    links.token_targets[slot] = links.slot_ends[slot] = place;
    if (place.rank < 0 || place.rank == at.me) return;
    const Count number = links.token_turns[carrier_of(at, slot)];
    const Count position = links.starts[slots_out * at.ranks + place.rank] +
                           at.shares[ids[slot]].first_position + at.turns[slot];
    links.token_targets[slot] =
        links.carriers[slot] < 0
            ? nowhere()
            : Place{place.rank, links.starts[tokens_out * at.ranks + place.rank] + number};
    links.slot_ends[slot].row = position;
    links.near_numbers[position] = number;
  }
};

struct LinkRows {
  Tables at;
  Links links;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index row, Fault*) const {
    links.row_tokens[row] = links.row_slots[row] = nowhere();
    const Index block =
        count_below(links.block_rows, Index{at.local_experts()} * at.ranks, static_cast<Count>(row + 1)) - 1;
    const auto sender = static_cast<Count>(block % at.ranks);
    const Count turn = static_cast<Count>(row) - links.block_rows[block];
    if (sender == at.me || turn >= at.expert_counts.line(sender)[at.own_expert(block / at.ranks)]) return;
    const Count position = links.starts[slots_in * at.ranks + sender] + links.block_positions[block] + turn;
    links.row_slots[row] = {sender, position};
    links.row_tokens[row] = {sender,
                             links.starts[tokens_in * at.ranks + sender] + links.far_numbers[position]};
  }
};

}  // namespace shardwright::detail::moe
