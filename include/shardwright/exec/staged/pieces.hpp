// SPDX-License-Identifier: MIT
// The staged executor's pieces: what each holds, and the jobs that pack and unpack it.
//
// In a round, all that one rank sends another is one stream of elements. Both cut it into pieces at places
// that all ranks share, so messages match whatever the buffers' strides. A piece that is dense in its buffer
// need not be packed.
#pragma once

#include <vector>

#include "shardwright/exec/staged/stretch.hpp"

namespace shardwright::detail {

/// The elements that a rank sends to one peer, and receives from it.
struct Traffic {
  Index sent = 0;
  Index received = 0;
};

/// The base of the executor's two forms, StagedExecution and StagedPipeline, which decide when pieces move.
/// Functions that add jobs call `make_room()` before each.
class StagedPieces {
 public:
  /// Per peer, over the whole call.
  std::span<const Traffic> count_traffic() {
    for (Traffic& traffic : traffic_) traffic = {};
    for (int round = 0; round < schedule_->rounds(); ++round) {
      measure(round, &arguments_);
      for (std::size_t peer = 0; peer < ranks(); ++peer) {
        traffic_[peer].sent += outgoing_[peer].total;
        traffic_[peer].received += incoming_[peer].total;
      }
    }
    return traffic_;
  }

 protected:
  /// Pieces and their places in the workspace are multiples of this many elements, which keeps them aligned.
  static constexpr Index granule = 16;

  /// One stream, during one round.
  struct Lane {
    Index total = 0;
    Index slot = 0;                ///< its place in the staging area, in elements
    Index passed = 0;              ///< elements of the transfers that this step has looked at
    std::byte* message = nullptr;  ///< where this step's piece is
    bool pinned = false;           ///< the piece must be there, even if it is dense in its buffer
  };

  StagedPieces(int ranks, const Options& options, const Capacity& capacity)
      : outgoing_(static_cast<std::size_t>(ranks)),
        incoming_(outgoing_.size()),
        traffic_(outgoing_.size()),
        capacity_(capacity),
        budget_(options.staging_bytes / capacity.width) {}

  std::size_t ranks() const { return traffic_.size(); }
  int me() const { return schedule_->rank; }
  Index width() const { return capacity_.width; }
  Index budget() const { return budget_; }
  Index staging_start() const { return round_up(schedule_->scratch_elements, granule); }
  std::byte* staging(Index slot) const { return arguments_.workspace + (staging_start() + slot) * width(); }
  Lane& out(int peer) { return outgoing_[static_cast<std::size_t>(peer)]; }
  Lane& in(int peer) { return incoming_[static_cast<std::size_t>(peer)]; }

  /// No stream of a schedule for another shape is longer; 0 if there will be none.
  Index longest_later_stream() const {
    return capacity_.later_elements == 0 || schedule_->local
               ? 0
               : greater(capacity_.later_elements, schedule_->scratch_elements);
  }

  /// Sets the lanes' totals, and `kept_`. Without arguments, per-call rows count at their capacity.
  void measure(int round, const Arguments* arguments) {
    for (std::size_t peer = 0; peer < ranks(); ++peer) outgoing_[peer] = incoming_[peer] = {};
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

  /// Elements [begin, end) of what needs no peer, counted like a stream.
  template <class MakeRoom>
  void add_own_jobs(int round, Index begin, Index end, const MakeRoom& make_room) {
    Lane own{kept_};
    for (const Receive& receive : schedule_->receives(round)) {
      if (first_remote(receive) != nullptr) continue;
      const Window part = window(own, elements(receive.into, receive.elements, &arguments_), begin, end);
      own.passed += part.count;
      if (!part.empty())
        add_receive_jobs(receive, job(round, receive), operand(receive.into), part, make_room);
    }
  }

  /// Elements [begin, end) of every outgoing stream, to its lane's message, which it may move.
  template <class MakeRoom>
  void pack(int round, Index begin, Index end, const MakeRoom& make_room) {
    for (Lane& lane : outgoing_) lane.passed = 0;
    for (const Send& send : schedule_->sends(round)) {
      Lane& lane = out(send.peer);
      const Window part = window(lane, elements(send.from, send.elements, &arguments_), begin, end);
      lane.passed += part.count;
      if (part.empty()) continue;
      const Job loops = job_of(box_in(*schedule_, send.from, arguments_), Combine::copy);
      const Operand from = operand(send.from);
      if (!lane.pinned && part.fills_piece() && is_packed(loops, from, width())) {
        lane.message = from.data + part.begin * width();
        continue;
      }
      for_each_stretch(loops, part.first(), part.last(), [&](const Stretch& stretch) {
        make_room();
        jobs_.open(stretch.loops);
        jobs_.add_source(stretch.of(from));
        jobs_.add_target(packed(lane, part, stretch));
        jobs_.close();
      });
    }
  }

  /// The same for the incoming streams.
  template <class MakeRoom>
  void unpack(int round, Index begin, Index end, const MakeRoom& make_room) {
    place_incoming(round, begin, end,
                   [&](const Receive& receive, const Job& loops, const Operand& into, const Window& part) {
                     add_receive_jobs(receive, loops, into, part, make_room);
                   });
  }

  /// Only moves the incoming lanes' messages, as `unpack` will.
  void place_incoming(int round, Index begin, Index end) {
    place_incoming(round, begin, end, [](const Receive&, const Job&, const Operand&, const Window&) {});
  }

  const Schedule* schedule_ = nullptr;
  Arguments arguments_;
  JobList jobs_;
  std::vector<Lane> outgoing_;
  std::vector<Lane> incoming_;
  Index kept_ = 0;  ///< elements of the round that need no peer

 private:
  /// The elements of a transfer that lie in a step's piece; `begin` is negative if others come before it
  /// there.
  struct Window {
    Index begin;
    Index end;
    Index count;

    Index first() const { return greater(begin, 0); }
    Index last() const { return lesser(end, count); }
    bool empty() const { return last() <= first(); }
    bool fills_piece() const { return begin >= 0 && end <= count; }
  };
  static Window window(const Lane& lane, Index count, Index begin, Index end) {
    return {begin - lane.passed, lesser(end, lane.total) - lane.passed, count};
  }

  Operand operand(const Region& region) const { return operand_in(*schedule_, region, arguments_, width()); }
  Operand packed(const Lane& lane, const Window& part, const Stretch& stretch) const {
    return stretch.packed_at(lane.message + (stretch.first - part.begin) * width(), width());
  }
  Job job(int round, const Receive& receive) const {
    return job_of(box_in(*schedule_, receive.into, arguments_), receive.combine,
                  schedule_->all_rounds[round].divisor);
  }

  Index elements(const Region& region, Index capacity, const Arguments* arguments) const {
    return region.rows.range < 0 || arguments == nullptr ? capacity
                                                         : box_in(*schedule_, region, *arguments).size();
  }

  const Source* first_remote(const Receive& receive) const {
    for (const Source& source : schedule_->sources(receive))
      if (source.peer != me()) return &source;
    return nullptr;
  }

  /// Calls `staged` for each part of a receive that cannot land in its buffer.
  template <class Staged>
  void place_incoming(int round, Index begin, Index end, const Staged& staged) {
    for (Lane& lane : incoming_) lane.passed = 0;
    for (const Receive& receive : schedule_->receives(round)) {
      const Source* remote = first_remote(receive);
      if (remote == nullptr) continue;
      Lane& lane = in(remote->peer);
      const Window part = window(lane, elements(receive.into, receive.elements, &arguments_), begin, end);
      for (const Source& source : schedule_->sources(receive)) in(source.peer).passed += part.count;
      if (part.empty()) continue;
      const Job loops = job(round, receive);
      const Operand into = operand(receive.into);
      if (!lane.pinned && receive.combine == Combine::copy && part.fills_piece() &&
          is_packed(loops, into, width())) {
        lane.message = into.data + part.begin * width();
      } else {
        staged(receive, loops, into, part);
      }
    }
  }

  template <class MakeRoom>
  void add_receive_jobs(const Receive& receive, const Job& loops, const Operand& into, const Window& part,
                        const MakeRoom& make_room) {
    for_each_stretch(loops, part.first(), part.last(), [&](const Stretch& stretch) {
      make_room();
      jobs_.open(stretch.loops);
      for (const Source& source : schedule_->sources(receive))
        jobs_.add_source(source.peer == me() ? stretch.of(operand(source.from))
                                             : packed(in(source.peer), part, stretch));
      jobs_.add_target(stretch.of(into));
      jobs_.close();
    });
  }

  std::vector<Traffic> traffic_;
  Capacity capacity_;
  Index budget_;
};

}  // namespace shardwright::detail
