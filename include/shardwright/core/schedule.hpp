// SPDX-License-Identifier: MIT
// The seam between planners and back ends: what one rank sends, receives and combines, round by round.
#pragma once

#include "shardwright/core/run.hpp"

namespace shardwright::detail {

/// Buffers are numbered: the call's input, its output, and then the schedule's scratch buffers.
inline constexpr int input_buffer = 0;
inline constexpr int output_buffer = 1;
inline constexpr int first_scratch_buffer = 2;

/// Rows along dimension 0 that are chosen anew in each call: the call's `RowRange` number `range`.
struct Rows {
  int range = -1;        ///< -1 if the region's own run holds; else that run gives the capacity
  bool indexed = false;  ///< the range is one of the buffer's index array, which names the rows

  friend constexpr bool operator==(const Rows&, const Rows&) = default;
};

struct RowRange {
  Index first = 0;
  Index count = 0;
};

/// Part of a buffer, in its own indices, so that strides can be chosen per call. The regions of one transfer
/// have runs of equal lengths and counts.
struct Region {
  int buffer = input_buffer;
  int first_run = 0;  ///< its runs, one per dimension, begin here in Schedule::runs
  Rows rows = {};

  friend constexpr bool operator==(const Region&, const Region&) = default;
};

/// How the sources of a receive become its value.
enum class Combine {
  copy,    ///< one source
  reduce,  ///< reduced in order, then divided by the round's divisor
  split,   ///< one source, divided by the round's divisor
  zero,    ///< no source
  one,     ///< no source
};

struct Source {
  int peer = 0;  ///< may be the rank itself; that is not traffic, and has no Send
  Region from;   ///< in the peer's buffer
};

struct Send {
  int peer = 0;
  Index elements = 0;
  Region from;
  Region into;          ///< in the peer's buffer
  bool pulled = false;  ///< the matching receive is `pulled`
  int relayed = -1;  ///< in a round that relays: the receive, in Schedule::all_receives, that this passes on
};

struct Receive {
  Index elements = 0;
  Region into;
  Combine combine = Combine::copy;
  int first_source = 0;
  int source_count = 0;
  bool pulled =
      false;  ///< only the receiver can carry it out: it is a reduction, is relayed, or has per-call rows
};

enum class NativeKind { none, all_gather, reduce_scatter, all_reduce, all_to_all, broadcast, barrier };

/// Says that `rounds` rounds, from this one on, have the result of a standard collective, on every rank.
struct Native {
  NativeKind kind = NativeKind::none;
  int rounds = 1;
  int first_member = 0;  ///< the ranks that take part with this one, in order, in Schedule::members
  int member_count = 0;
  int root = 0;  ///< of a broadcast, as a position among the members
  Region from = {};
  Region into = {};
  int split_dim = -1;  ///< `from` is cut along it into one equal part per member
  int join_dim = -1;   ///< likewise `into`
};

/// Receives of one round write apart from one another. Between two ranks, sends and sources match in order,
/// and all the sources of one receive have as many elements before them in the round.
struct Round {
  int send_end = 0;
  int receive_end = 0;
  int divisor = 1;
  int most_peers = 0;   ///< no rank sends to more, or receives from more; the same on every rank
  bool relays = false;  ///< it only passes on what the round before received; the same on every rank
  Native native = {};
};

/// A row-major buffer in the workspace. Ranks that exchange through it agree on both fields.
struct Scratch {
  Index offset = 0;  ///< in elements
  Dims extents;
};

struct ScheduleHeader {
  int rank = 0;
  Dims input;                  ///< the local shape that the call must be given
  Dims output;                 ///< likewise
  Index scratch_elements = 0;  ///< covers the schedules that a prepared call makes for smaller shapes
  bool local = false;          ///< no rank sends anything, whatever the shape
  bool only_relays_scratch =
      false;  ///< scratch only holds what the next round passes on; the same on every rank
};

/// One rank's part in a call. Every rank has the same number of rounds.
struct Schedule : ScheduleHeader {
  List<Round> all_rounds;
  List<Send> all_sends;
  List<Receive> all_receives;
  List<Source> all_sources;
  Runs runs;
  List<Scratch> scratch;
  List<int> members;

  constexpr Schedule() = default;
  constexpr Schedule(const ScheduleHeader& header, Arena* arena)
      : ScheduleHeader(header),
        all_rounds(arena),
        all_sends(arena),
        all_receives(arena),
        all_sources(arena),
        runs(arena),
        scratch(arena),
        members(arena) {}

  // Reading.

  constexpr int dims() const { return output.count; }
  constexpr int rounds() const { return all_rounds.size(); }
  constexpr int first_receive(int round) const { return round == 0 ? 0 : all_rounds[round - 1].receive_end; }
  constexpr std::span<const Send> sends(int round) const {
    const int first = round == 0 ? 0 : all_rounds[round - 1].send_end;
    return all_sends.part(first, all_rounds[round].send_end - first);
  }
  constexpr std::span<const Receive> receives(int round) const {
    return all_receives.part(first_receive(round), all_rounds[round].receive_end - first_receive(round));
  }
  constexpr std::span<const Source> sources(const Receive& receive) const {
    return all_sources.part(receive.first_source, receive.source_count);
  }
  constexpr Box box(const Region& region) const {
    Box box{dims()};
    for (int dim = 0; dim < box.dims; ++dim) box.at[dim] = runs[region.first_run + dim];
    return box;
  }

  constexpr Index elements_sent() const {
    Index total = 0;
    for (const Send& send : all_sends) total = add_traffic(total, send.elements);
    return total;
  }
  constexpr Index elements_received() const {
    Index total = 0;
    for (const Receive& receive : all_receives)
      for (const Source& source : sources(receive))
        if (source.peer != rank) total = add_traffic(total, receive.elements);
    return total;
  }

  // Building: add regions, sends and receives, and then end the round.

  [[gnu::noinline]] constexpr Region add_region(int buffer, const Box& box, Rows rows = {}) {
    const int first = runs.size();
    for (int dim = 0; dim < box.dims; ++dim) runs.push_back(box.at[dim]);
    return {buffer, first, rows};
  }
  constexpr int add_scratch(Index offset, const Dims& extents) {
    scratch.push_back({offset, extents});
    return first_scratch_buffer + scratch.size() - 1;
  }
  /// One more buffer after the others, for `box.packed()`.
  constexpr int add_scratch_for(const Box& box) {
    Dims extents{box.dims};
    for (int dim = 0; dim < box.dims; ++dim) extents[dim] = box.at[dim].size();
    scratch_elements += box.size();
    return add_scratch(scratch_elements - box.size(), extents);
  }
  /// Its sources are those that `add_source` adds next.
  [[gnu::noinline]] constexpr void add_receive(Index elements, const Region& into, Combine combine,
                                               bool pulled = false) {
    all_receives.push_back(
        {elements, into, combine, all_sources.size(), 0, pulled || combine == Combine::reduce});
  }
  [[gnu::noinline]] constexpr void add_source(int peer, const Region& from) {
    all_sources.push_back({peer, from});
    ++all_receives.back().source_count;
  }
  constexpr Round& end_round(int most_peers) {
    return all_rounds.push_back({all_sends.size(), all_receives.size(), 1, most_peers});
  }

 private:
  static constexpr Index add_traffic(Index total, Index more) {
    if (more > INT64_MAX - total)
      fail<LimitError>({"a rank's traffic in this plan does not fit in 64 bits."});
    return total + more;
  }
};

}  // namespace shardwright::detail
