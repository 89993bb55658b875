// SPDX-License-Identifier: MIT
// The seam between planners and back ends: what one rank sends, receives and combines, round by round.
#pragma once

#include "shardwright/core/conversion.hpp"
#include "shardwright/core/run.hpp"

namespace shardwright::detail {

enum class BufferRole { input, output, scratch };

/// A schedule numbers its buffers. The call's arguments come first, and have the same numbers on every rank.
struct BufferSpec {
  BufferRole role = BufferRole::input;
  Dims extents;
  ElementType type = {};
  Index offset = 0;  ///< of scratch, which is row-major, in the workspace; in elements
};

/// The numbers in a schedule that has one input and one output.
inline constexpr int input_buffer = 0;
inline constexpr int output_buffer = 1;
inline constexpr int first_scratch_buffer = 2;

struct RowRange {
  Index first = 0;
  Index count = 0;
};

/// Part of a buffer, in its own indices, so that strides can be chosen per call. The regions of one transfer
/// have runs of equal lengths and counts.
struct Region {
  int buffer = input_buffer;
  int first_run = 0;  ///< its runs, one per dimension, begin here in Schedule::runs
  int dims = 0;
  int range = -1;  ///< if not -1, that RowRange of each call picks the rows, and run 0 is only their capacity

  friend constexpr bool operator==(const Region&, const Region&) = default;
};

/// How the sources of a receive become its value.
enum class Combine {
  copy,           ///< one source
  reduce,         ///< combined in order, divided by the round's divisor, and converted to the target's type
  split,          ///< one source, divided by the round's divisor
  zero,           ///< no source; all bits are 0
  one,            ///< no source; the identity of a product
  negative_zero,  ///< no source; the identity of a sum
  convert,        ///< what executors make of a copy between two element types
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
  int relayed = -1;     ///< in a round that relays: which receive of the round before this passes on
};

struct Receive {
  Index elements = 0;
  Region into;
  Combine combine = Combine::copy;
  int first_source = 0;
  int source_count = 0;
  bool pulled = false;  ///< only the receiver can carry it out: it reduces, is relayed, or has per-call rows
};

/// Where the items of a RowTransfer have their rows.
struct IndexedRows {
  static constexpr int none = -1;
  static constexpr int at_peers = -2;

  int buffer = input_buffer;
  int table = none;   ///< the call's table of each item's rank and row; without one, rows are in order
  int others = none;  ///< the scratch that stands for other ranks; or their own `buffer`, `at_peers`
};

/// Rows that the call's tables pick, for the items in its RowRange number `range`. They are copied, or with
/// `Combine::reduce` each group of them is summed with the call's weights.
struct RowTransfer {
  Combine combine = Combine::copy;
  int range = 0;
  IndexedRows from;
  IndexedRows into;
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

/// How a round depends on those before it.
enum class Dependence {
  waits,   ///< it may read or overwrite anything that they touched
  relays,  ///< it only passes on what the last one received
  none,
};

/// Receives of one round write apart from one another. Between two ranks, sends and sources match in order,
/// and all the sources of one receive have as many elements before them in the round. The fields from
/// `dependence` to `most_peers` are the same on every rank.
struct Round {
  int send_end = 0;
  int receive_end = 0;
  Dependence dependence = Dependence::waits;
  int kernel = 0;                 ///< its number in the call's KernelSet
  ElementType message_type = {};  ///< in which its elements travel
  int divisor = 1;
  int most_peers = 0;  ///< no rank sends to more, or receives from more
  Native native = {};

  // Numbers in Schedule::row_transfers, or -1.
  int before = -1;  ///< fills the scratch that the round sends
  int after = -1;   ///< empties the scratch that it has received
  int fused = -1;   ///< has the result of all three, for ranks that can address one another's buffers

  Conversion conversion = {};  ///< of its reductions, if its kernel converts; without the formats
};

/// What an executor may assume of a schedule beyond its rounds. It is the same on every rank.
enum class Form {
  any,
  move,        ///< one round, from the inputs to the outputs, which are parts of a tensor of `shape`
  all_reduce,  ///< every output is the reduction of all inputs, in the order of the ranks
  broadcast,   ///< a move in which one rank has everything, and all want it
  scatter,     ///< any other move in which one rank has everything
};

struct ScheduleHeader {
  int rank = 0;
  Index scratch_bytes = 0;           ///< covers the schedules that a prepared call makes for smaller shapes
  bool local = false;                ///< no rank sends anything, whatever the shape
  bool only_relays_scratch = false;  ///< scratch only holds messages, so the direct executor needs none
  Form form = Form::any;
  Dims shape = {};
};

/// One rank's part in a call. Every rank has the same number of rounds. Planners count in elements, which
/// have one byte until they are given a type.
struct Schedule : ScheduleHeader {
  List<BufferSpec> buffers;
  List<Round> all_rounds{buffers.arena()};
  List<Send> all_sends{buffers.arena()};
  List<Receive> all_receives{buffers.arena()};
  List<Source> all_sources{buffers.arena()};
  Runs runs{buffers.arena()};
  List<int> members{buffers.arena()};
  List<RowTransfer> row_transfers;

  constexpr Schedule() = default;
  [[gnu::noinline]] constexpr Schedule(const ScheduleHeader& header, Arena* arena)
      : ScheduleHeader(header), buffers(arena) {}
  /// With one input and one output.
  [[gnu::noinline]] constexpr Schedule(int own_rank, const Dims& input, const Dims& output, Arena* arena)
      : Schedule({own_rank}, arena) {
    buffers.reserve(2);
    add_buffer({BufferRole::input, input});
    add_buffer({BufferRole::output, output});
  }
  [[gnu::noinline]] constexpr Schedule(const Schedule&) = default;
  [[gnu::noinline]] constexpr Schedule(Schedule&&) = default;
  [[gnu::noinline]] constexpr Schedule& operator=(const Schedule&) = default;
  [[gnu::noinline]] constexpr Schedule& operator=(Schedule&&) = default;
  [[gnu::noinline]] constexpr ~Schedule() = default;

  // Reading.

  constexpr int rounds() const { return all_rounds.size(); }
  constexpr std::span<const Send> sends(int round) const {
    const int first = round == 0 ? 0 : all_rounds[round - 1].send_end;
    return all_sends.part(first, all_rounds[round].send_end - first);
  }
  constexpr std::span<const Receive> receives(int round) const {
    const int first = round == 0 ? 0 : all_rounds[round - 1].receive_end;
    return all_receives.part(first, all_rounds[round].receive_end - first);
  }
  constexpr std::span<const Source> sources(const Receive& receive) const {
    return all_sources.part(receive.first_source, receive.source_count);
  }
  [[gnu::noinline]] constexpr Box box(const Region& region) const {
    Box box{region.dims};
    for (int dim = 0; dim < box.dims; ++dim) box.at[dim] = runs[region.first_run + dim];
    return box;
  }
  constexpr const ElementType& type_of(const Region& region) const { return buffers[region.buffer].type; }
  constexpr bool begins_with_barrier() const { return all_rounds[0].native.kind == NativeKind::barrier; }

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

  // Building: add buffers, regions, sends and receives, and then end the round.

  [[gnu::noinline]] constexpr int add_buffer(const BufferSpec& buffer) {
    buffers.push_back(buffer);
    if (buffer.role == BufferRole::scratch)
      scratch_bytes = greater(scratch_bytes,
                              saturated_product(buffer.offset + buffer.extents.product(), buffer.type.bytes));
    return buffers.size() - 1;
  }
  constexpr int add_scratch(Index offset, const Dims& extents, const ElementType& type = {}) {
    return add_buffer({BufferRole::scratch, extents, type, offset});
  }
  [[gnu::noinline]] constexpr Region add_region(int buffer, const Box& box) {
    const int first = runs.size();
    for (int dim = 0; dim < box.dims; ++dim) runs.push_back(box.at[dim]);
    return {buffer, first, box.dims};
  }
  /// A scratch buffer that holds `box` and nothing else.
  constexpr Region add_packed(Index offset, const Box& box, const ElementType& type = {}) {
    Dims extents{box.dims};
    for (int dim = 0; dim < box.dims; ++dim) extents[dim] = box.at[dim].size();
    return add_region(add_scratch(offset, extents, type), box.packed());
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
  [[gnu::noinline]] constexpr Round& end_round(int most_peers) {
    Round& round = all_rounds.push_back({all_sends.size(), all_receives.size()});
    round.most_peers = most_peers;
    return round;
  }

  /// Gives all buffers and messages one type. @pre They have none yet.
  constexpr void set_type(const ElementType& type) {
    for (BufferSpec& buffer : buffers) buffer.type = type;
    for (Round& round : all_rounds) round.message_type = type;
    scratch_bytes = saturated_product(scratch_bytes, type.bytes);
  }

 private:
  static constexpr Index add_traffic(Index total, Index more) {
    if (more > INT64_MAX - total)
      fail<LimitError>({"a rank's traffic in this plan does not fit in 64 bits."});
    return total + more;
  }
};

}  // namespace shardwright::detail
