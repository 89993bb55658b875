// SPDX-License-Identifier: MIT
// The staged executor's pieces: what each holds, and the jobs that pack and unpack it.
//
// In a round, all that one rank sends another is one stream of elements. Both cut it into pieces at places
// that all ranks share, so messages match whatever the buffers' strides. A piece that is dense in its buffer
// need not be packed.
#pragma once

#include "shardwright/comm/arguments.hpp"
#include "shardwright/comm/signature.hpp"

namespace shardwright::detail {

/// A box within a job's loops, which is a stretch of its elements in row-major order.
struct Stretch {
  Job loops;
  Index start[max_loops] = {};
  Index first = 0;  ///< the number of its first element in the whole job

  /// The part of `whole` that it covers.
  Operand of(Operand whole) const {
    for (int loop = 0; loop < loops.depth; ++loop) whole.advance(loop, start[loop]);
    return whole;
  }
};

/// Visits the few boxes that make up elements [begin, end) of loops 0 to `loop` of `whole`.
void for_each_stretch(Stretch whole, int loop, Index begin, Index end, const auto& visit) {
  Index inner = 1;
  for (int i = 0; i < loop; ++i) inner *= whole.loops.extent[i];
  const auto trips = [&](Index first, Index count) {
    Stretch part = whole;
    part.start[loop] = first;
    part.loops.extent[loop] = count;
    part.first += first * inner;
    return part;
  };
  const Index first_whole = ceil_div(begin, inner);
  const Index end_whole = end / inner;
  if (begin % inner != 0)
    for_each_stretch(trips(begin / inner, 1), loop - 1, begin % inner,
                     lesser(inner, end - begin / inner * inner), visit);
  if (first_whole < end_whole) visit(trips(first_whole, end_whole - first_whole));
  if (first_whole <= end_whole && end % inner != 0)
    for_each_stretch(trips(end_whole, 1), loop - 1, 0, end % inner, visit);
}

void for_each_stretch(const Job& loops, Index begin, Index end, const auto& visit) {
  if (begin < end) for_each_stretch(Stretch{loops}, loops.depth - 1, begin, end, visit);
}

/// Whether `operand` already lies in memory as it would be packed.
inline bool is_packed(const Job& loops, const Operand& operand) {
  Index width = loops.width;
  for (int loop = 0; loop < loops.depth; ++loop) {
    if (loops.extent[loop] > 1 && operand.stride[loop] != width) return false;
    width *= loops.extent[loop];
  }
  return operand.table == nullptr;
}

/// The base of the executor's two drivers, StagedExecution and StagedPipeline, which decide when pieces move.
/// Functions that add jobs work on the round that was last measured, and call `make_room()` before each job.
class StagedPieces {
 public:
  /// Per peer, over the whole call.
  std::span<const Traffic> count_traffic() {
    for (Traffic& traffic : traffic_) traffic = {};
    for (int repeat = arguments_.repeats() - 1; repeat >= 0; --repeat) {
      turn_to(repeat);
      for (int round = 0; round < schedule_->rounds(); ++round) {
        measure(round, &arguments_);
        for (int peer = 0; peer < ranks(); ++peer) {
          traffic_[peer].sent += outgoing_[peer].total;
          traffic_[peer].received += incoming_[peer].total;
        }
      }
    }
    return traffic_.all();
  }

 protected:
  /// Places in the workspace are multiples of this many bytes, and long pieces of this many elements.
  static constexpr Index granule = 16;

  /// One stream, during one round.
  struct Lane {
    Index total = 0;
    Index slot = 0;                ///< its place in the staging area, in bytes
    Index passed = 0;              ///< elements of the transfers that this step has looked at
    std::byte* message = nullptr;  ///< where this step's piece is
    std::byte* payload = nullptr;  ///< its first piece, if that came with the header of the call
    bool pinned = false;           ///< the piece must be there, even if it is dense in its buffer
  };

  /// The elements of a transfer that lie in a step's piece; `begin` is negative if others precede it.
  struct Window {
    Index begin;
    Index end;
    Index count;

    Index first() const { return greater(begin, 0); }
    Index last() const { return lesser(end, count); }
    bool empty() const { return last() <= first(); }
    bool fills_piece() const { return begin >= 0 && end <= count; }
  };

  StagedPieces(int ranks, const Options& options) : budget_(options.staging_bytes) {
    outgoing_.grow_to(ranks);
    incoming_.grow_to(ranks);
    traffic_.grow_to(ranks);
  }

  int ranks() const { return traffic_.size(); }
  int me() const { return schedule_->rank; }
  const Round& round() const { return schedule_->all_rounds[round_]; }
  Index width() const { return round().message_type.bytes; }
  Index budget() const { return budget_; }
  std::byte* staging(Index slot) const { return arguments_.workspace + staging_start() + slot; }
  Lane& out(int peer) { return outgoing_[peer]; }
  Lane& in(int peer) { return incoming_[peer]; }

  /// The elements of a piece that may take `bytes`; one at least.
  Index piece_within(Index bytes) const {
    const Index elements = (bytes < granule ? bytes : bytes / granule * granule) / width();
    return elements < granule ? greater(elements, 1) : elements / granule * granule;
  }
  Index room_for(Index elements) const { return round_up(elements * width(), granule); }
  Index workspace_with(Index staging_bytes) const {
    if (schedule_->scratch_bytes > max_elements) return INT64_MAX;
    return staging_bytes == 0 ? schedule_->scratch_bytes : staging_start() + staging_bytes;
  }

  /// No stream of a schedule for a tensor of up to `later_elements` is longer.
  Index longest_later_stream(Index later_elements) const {
    return later_elements == 0 || schedule_->local
               ? 0
               : greater(later_elements, schedule_->scratch_bytes / width());
  }

  void set_arguments(const Arguments& arguments) {
    arguments_ = arguments;
    first_ranges_ = arguments.ranges;
  }
  void turn_to(int repeat) {
    if (arguments_.rows != nullptr)
      arguments_.ranges = first_ranges_ + Index{repeat} * arguments_.rows->range_count;
  }

  /// Sets the lanes' totals, and `kept_`. Without arguments, per-call rows count at their capacity.
  void measure(int round, const Arguments* arguments) {
    round_ = round;
    for (int peer = 0; peer < ranks(); ++peer) outgoing_[peer] = incoming_[peer] = {};
    kept_ = 0;
    for (const Send& send : schedule_->sends(round))
      out(send.peer).total += elements(send.from, send.elements, arguments);
    for (const Receive& receive : schedule_->receives(round)) {
      const Index count = elements(receive.into, receive.elements, arguments);
      if (first_remote(receive) == nullptr) kept_ += count;
      for (const Source& source : schedule_->sources(receive))
        if (source.peer != me()) in(source.peer).total += count;
    }
  }

  static Index longest(const List<Lane>& lanes) {
    Index most = 0;
    for (const Lane& lane : lanes) most = greater(most, lane.total);
    return most;
  }

  /// Gives each stream a slot of `bytes_of(peer, total)` bytes, and returns the bytes of them all.
  Index give_slots(const auto& bytes_of) {
    Index used = 0;
    for (int peer = 0; peer < ranks(); ++peer)
      for (Lane* lane : {&out(peer), &in(peer)})
        lane->slot = std::exchange(used, used + bytes_of(peer, lane->total));
    return used;
  }

  /// Elements [begin, end) of what needs no peer, counted like a stream.
  void add_own_jobs(Index begin, Index end, const auto& make_room) {
    Lane own{kept_};
    for (const Receive& receive : schedule_->receives(round_)) {
      if (first_remote(receive) != nullptr) continue;
      const Window part = window(own, elements(receive.into, receive.elements, &arguments_), begin, end);
      own.passed += part.count;
      if (!part.empty()) add_receive_jobs(receive, part, make_room);
    }
  }

  /// Elements [begin, end) of every outgoing stream, to its lane's message, which it may move.
  void pack(Index begin, Index end, const auto& make_room) {
    for (Lane& lane : outgoing_) lane.passed = 0;
    for (const Send& send : schedule_->sends(round_)) {
      Lane& lane = out(send.peer);
      const Window part = window(lane, elements(send.from, send.elements, &arguments_), begin, end);
      lane.passed += part.count;
      if (part.empty() || travels_in_place(lane, send.from, part)) continue;
      const Operand from = operand(send.from);
      const Job loops = job_between(box(send.from), schedule_->type_of(send.from), round().message_type);
      for_each_stretch(loops, part.first(), part.last(), [&](const Stretch& stretch) {
        make_room();
        jobs_.add(stretch.loops, stretch.of(from), packed(lane, part, stretch));
      });
    }
  }

  /// The same for the incoming streams.
  void unpack(Index begin, Index end, const auto& make_room) {
    place_incoming(begin, end, [&](const Receive& receive, const Window& part) {
      add_receive_jobs(receive, part, make_room);
    });
  }

  /// Moves the incoming lanes' messages, and calls `staged` for each part that cannot land in its buffer.
  void place_incoming(Index begin, Index end, const auto& staged) {
    for (Lane& lane : incoming_) lane.passed = 0;
    for (const Receive& receive : schedule_->receives(round_)) {
      const Source* remote = first_remote(receive);
      if (remote == nullptr) continue;
      Lane& lane = in(remote->peer);
      const Window part = window(lane, elements(receive.into, receive.elements, &arguments_), begin, end);
      for (const Source& source : schedule_->sources(receive)) in(source.peer).passed += part.count;
      if (!part.empty() && (receive.combine != Combine::copy || !travels_in_place(lane, receive.into, part)))
        staged(receive, part);
    }
  }

  const Schedule* schedule_ = nullptr;
  Arguments arguments_;
  JobList jobs_;
  List<Lane> outgoing_;
  List<Lane> incoming_;
  int round_ = 0;
  Index kept_ = 0;               ///< elements of the round that need no peer
  bool has_moved_lane_ = false;  ///< a lane's message has been moved into a buffer

 private:
  static Window window(const Lane& lane, Index count, Index begin, Index end) {
    return {begin - lane.passed, lesser(end, lane.total) - lane.passed, count};
  }

  Index staging_start() const { return round_up(schedule_->scratch_bytes, granule); }
  Box box(const Region& region) const { return box_in(*schedule_, region, arguments_); }
  Operand operand(const Region& region) const { return operand_in(*schedule_, region, arguments_); }
  Operand packed(const Lane& lane, const Window& part, const Stretch& stretch) const {
    return packed_operand(stretch.loops, lane.message + (stretch.first - part.begin) * width(), width());
  }

  Index elements(const Region& region, Index capacity, const Arguments* arguments) const {
    if (region.range < 0 || arguments == nullptr) return capacity;
    return arguments->rows != nullptr ? arguments->ranges[region.range].count * arguments->rows->row_bytes
                                      : box_in(*schedule_, region, *arguments).size();
  }

  const Source* first_remote(const Receive& receive) const {
    for (const Source& source : schedule_->sources(receive))
      if (source.peer != me()) return &source;
    return nullptr;
  }

  /// Whether the piece lies in its buffer just as it travels. If so, that is now the lane's message.
  bool travels_in_place(Lane& lane, const Region& region, const Window& part) {
    if (lane.pinned || !part.fills_piece() || schedule_->type_of(region) != round().message_type)
      return false;
    const Operand place = operand(region);
    if (!is_packed(job_of(box(region), width(), Combine::copy), place)) return false;
    lane.message = place.data + part.begin * width();
    return has_moved_lane_ = true;
  }

  void add_receive_jobs(const Receive& receive, const Window& part, const auto& make_room) {
    const std::span<const Source> sources = schedule_->sources(receive);
    const bool own = !sources.empty() && sources[0].peer == me();
    const Job loops =
        job_between(box(receive.into), own ? schedule_->type_of(sources[0].from) : round().message_type,
                    schedule_->type_of(receive.into), receive.combine, &round());
    const Operand into = operand(receive.into);
    for_each_stretch(loops, part.first(), part.last(), [&](const Stretch& stretch) {
      make_room();
      jobs_.open(stretch.loops);
      for (const Source& source : sources)
        jobs_.add_source(source.peer == me() ? stretch.of(operand(source.from))
                                             : packed(in(source.peer), part, stretch));
      jobs_.add_target(stretch.of(into));
      jobs_.close();
    });
  }

  List<Traffic> traffic_;
  const RowRange* first_ranges_ = nullptr;
  Index budget_;
};

}  // namespace shardwright::detail
