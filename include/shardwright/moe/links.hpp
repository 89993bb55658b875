// SPDX-License-Identifier: MIT
// The steps that turn a routing into positions in messages, for ranks that cannot address one another's rows.
//
// Rows travel a chunk of tokens at a time. For each chunk, two ranks have a message of tokens, each once, and
// a message of slots, both in slot order. All of a chunk's messages lie end to end in scratch: the near
// scratch on the token's rank, and the far scratch on the expert's.
#pragma once

#include "shardwright/moe/routing.hpp"

namespace shardwright::detail::moe {

enum Direction { outward, inward };
enum MessageKind { of_tokens, of_slots };

/// What the expert's rank is told of a slot.
struct SlotEntry {
  Count row;    ///< -1 in the unused end of a message of fixed size
  Count token;  ///< its position in the chunk's message of tokens
};

struct Links {
  int ranks = 0;
  Index chunks = 1;
  Index chunk_slots = 1;
  Count* lengths = nullptr;       ///< of the messages, by `message`
  Count* starts = nullptr;        ///< likewise, in their chunk's scratch
  Count* entry_starts = nullptr;  ///< of the entries of each message of slots, by direction, peer and chunk
  Count* chunk_starts = nullptr;  ///< of each chunk's items in the far tables

  // By slot: its own row, or its place in the near scratch.
  Place* near_tokens = nullptr;  ///< only a token's first slot for a peer has such a place
  Place* near_slots = nullptr;
  // By arriving slot, chunk after chunk.
  Place* far_rows = nullptr;
  Place* far_tokens = nullptr;
  Place* far_slots = nullptr;

  // In the workspace, while routing.
  Count* keys = nullptr;  ///< for each slot and MessageKind: its outward `message`, or -1
  Count* turns = nullptr;
  SlotEntry* entries[2] = {};

  SHARDWRIGHT_HOST_DEVICE Index blocks() const { return ranks * chunks; }
  SHARDWRIGHT_HOST_DEVICE Index message(int direction, Index peer, Index chunk, int kind) const {
    return 2 * (direction * blocks() + peer * chunks + chunk) + kind;
  }
};

/// The first slot of a token that goes to the same rank as `slot`.
SHARDWRIGHT_HOST_DEVICE inline Index carrier_of(const Tables& at, Index slot) {
  Index first = slot - static_cast<unsigned>(slot) % static_cast<unsigned>(at.top_k);
  while (at.places[first].rank != at.places[slot].rank) ++first;
  return first;
}

/// For each slot, and each entry of a message of fixed size.
struct FindMessages {
  Tables at;
  Links links;
  Index slots;
  Index fixed_entries;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index slot, Fault*) const {
    if (slot < fixed_entries) links.entries[outward][slot] = {-1, 0};
    if (slot >= slots) return;
    const Count rank = at.places[slot].rank;
    const bool travels = rank >= 0 && rank != at.me;
    const auto key = static_cast<Count>(links.message(
        outward, rank, static_cast<unsigned>(slot) / static_cast<unsigned>(links.chunk_slots), of_tokens));
    links.keys[2 * slot + of_tokens] = travels && carrier_of(at, slot) == slot ? key : -1;
    links.keys[2 * slot + of_slots] = travels ? key + of_slots : -1;
  }
};

/// For each direction.
struct FindStarts {
  Links links;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index item, Fault*) const {
    const auto direction = static_cast<int>(item);
    Count total = 0;
    for (Index block = direction * links.blocks(); block < (direction + 1) * links.blocks(); ++block) {
      links.entry_starts[block] = total;
      total += links.lengths[2 * block + of_slots];
    }
    total = 0;
    for (Index chunk = 0; chunk < links.chunks; ++chunk) {
      if (direction == inward) links.chunk_starts[chunk] = total;
      Count next[2] = {};
      for (int i = 0; i < 2 * links.ranks; ++i) {
        const Index message = links.message(direction, i / 2, chunk, i % 2);
        links.starts[message] = next[i % 2];
        next[i % 2] += links.lengths[message];
      }
      total += next[of_slots];
    }
  }
};

struct LinkSlots {
  Tables at;
  Links links;

  SHARDWRIGHT_HOST_DEVICE void operator()(Index slot, Fault*) const {
    const Place place = at.places[slot];
    links.near_tokens[slot] = links.near_slots[slot] = place;
    const Count message = links.keys[2 * slot + of_slots];
    if (message < 0) return;
    const Index carrier = carrier_of(at, slot);
    const Count token = links.turns[2 * carrier + of_tokens];
    const Count turn = links.turns[2 * slot + of_slots];
    links.near_tokens[slot] =
        carrier == slot ? Place{place.rank, links.starts[message - of_slots] + token} : nowhere();
    links.near_slots[slot].row = links.starts[message] + turn;
    links.entries[outward][links.entry_starts[message / 2] + turn] = {place.row, token};
  }
};

/// For each entry that has arrived. On a GPU it also runs after an exchange that was aborted, so it trusts
/// none.
struct LinkRows {
  Links links;
  int me;
  Index rows;  ///< that there is room for

  SHARDWRIGHT_HOST_DEVICE void operator()(Index position, Fault*) const {
    const Count* const firsts = links.entry_starts + links.blocks();
    const auto block =
        static_cast<unsigned>(count_below(firsts, links.blocks(), static_cast<Count>(position + 1)) - 1);
    const auto sender = static_cast<Count>(block / static_cast<unsigned>(links.chunks));
    const Index chunk = block - sender * links.chunks;
    const Index message = links.message(inward, sender, chunk, of_tokens);
    const Count* const starts = links.starts + message;
    const Count place = starts[of_slots] + static_cast<Count>(position) - firsts[block];
    const SlotEntry entry = links.entries[inward][position];
    const Index item = links.chunk_starts[chunk] + place;
    const bool is_used =
        entry.row >= 0 && entry.row < rows && entry.token >= 0 && entry.token < links.lengths[message];
    links.far_rows[item] = is_used ? Place{me, entry.row} : nowhere();
    links.far_tokens[item] = is_used ? Place{sender, starts[of_tokens] + entry.token} : nowhere();
    links.far_slots[item] = {sender, place};
  }
};

}  // namespace shardwright::detail::moe
