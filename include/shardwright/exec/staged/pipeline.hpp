// SPDX-License-Identifier: MIT
// The staged executor's form for engines that the host drives: `poll` does what can be done without waiting.
//
// A step is the next piece of every stream. Packing runs a few steps ahead of the peers' unpacking, so both
// overlap the transfer, and the rank's own part is copied a step's share at a time in between.
#pragma once

#include "shardwright/exec/staged/pieces.hpp"
#include "shardwright/exec/staged/replay.hpp"

namespace shardwright::detail {

/// Links carry pieces to and from each peer in order, `Links::depth` at a time. None of their calls waits.
///   size(), piece_bytes()    the same on every rank
///   inline_bytes(peer)    the room for a piece in whatever opens a call
///   prefetch_bytes           how much of such a piece to fetch while the rank copies its own part
///   launch<A>(batch), launch_packing<A>(batch)
///   has_slots(peer, width)   whether pieces lie in the link's own memory
/// With slots:
///   free_slot(peer), send_slot(peer), full_slot(peer), release(peer)   a slot is null if there is none yet
/// Without, pieces lie in the workspace or the call's buffers:
///   may_send(peer, step), send(peer, step, data, bytes), expect(peer, step, data, bytes), has_come(peer,
///   step) all_sent()               no memory that was sent from is still in use
template <class Links>
class StagedPipeline : public StagedPieces {
  static constexpr Index depth = Links::depth;

 public:
  StagedPipeline(Links& links, const Options& options, const Capacity& capacity)
      : StagedPieces(links.size(), options, capacity),
        links_(links),
        inline_payloads_(ranks()),
        most_jobs_(lesser(8 + Index{4} * links.size(), 64)),
        replays_(2 * stages, most_jobs_, 3 * most_jobs_) {
    const Index streams = 2 * greater(links.size() - 1, 1);
    piece_ =
        whole_granules(lesser(links.piece_bytes() / width(), greater(budget() / streams / depth, granule)));
    jobs_ = JobList(most_jobs_, 2 * most_jobs_ + links.size() + 1, nullptr);
  }

  void load(const Schedule& schedule) { schedule_ = &schedule; }

  Index workspace_bytes() {
    Index staging = 0;
    for (int peer = 0; peer < links_.size(); ++peer)
      if (peer != me() && !has_slots(peer)) staging += 2 * room_for(longest_later_stream());
    for (int round = 0; round < schedule_->rounds(); ++round)
      staging = greater(staging, lay_out(round, nullptr));
    return saturated_product(staging == 0 ? schedule_->scratch_elements : staging_start() + staging, width());
  }

  /// Until they change, the arguments of the calls that follow.
  void bind(const Arguments& arguments) {
    arguments_ = arguments;
    replays_.clear();
    starts_ = 0;
  }

  /// Reads no buffer and sends nothing.
  void start() {
    for (std::byte*& inline_payload : inline_payloads_) inline_payload = nullptr;
    starts_ = lesser(starts_ + 1, 2);
    open_round(0);
  }

  /// Packs the call's first pieces, so that they can travel with whatever opens it. Those that fit go to
  /// `place(peer)`, and the first poll sends the others.
  template <class A, class Place>
  void enclose(const Place& place) {
    if (steps_out_ == 0) return;
    for (int peer = 0; peer < links_.size(); ++peer) {
      const bool fits = payload_bytes(peer) > 0;
      if (out(peer).total > 0) aim(out(peer), fits ? place(peer) : staged(out(peer), 0), fits);
    }
    run<A>(packing, [&](const auto& make_room) { pack(0, 0, piece_, make_room); });
    packed_ = 1;
    has_unsent_ = is_staging_;
  }
  Index payload_bytes(int peer) {
    const Index bytes = bytes_in(out(peer), 0);
    return bytes <= links_.inline_bytes(peer) ? bytes : 0;
  }
  /// What `peer` enclosed. It is released like any arrival.
  void accept(int peer, std::byte* inline_payload) {
    inline_payloads_[static_cast<std::size_t>(peer)] = inline_payload;
    const Index bytes = lesser(bytes_in(in(peer), 0), Links::prefetch_bytes);
    for (Index at = 0; at < bytes; at += 64) __builtin_prefetch(inline_payload + at);
  }

  /// True once the call is complete. It adds to `steps` whenever something has moved.
  template <class A>
  bool poll(int& steps) {
    for (int peer = 0; has_unsent_ && peer < links_.size(); ++peer)
      if (out(peer).total > 0 && !out(peer).pinned)
        links_.send(peer, 0, out(peer).message, bytes_in(out(peer), 0));
    has_unsent_ = false;
    while (round_ < schedule_->rounds()) {
      while (is_staging_ && expected_ < lesser(steps_in_, unpacked_ + depth)) expect(expected_++);
      bool moved = packed_ < steps_out_ && try_to_send<A>();
      moved = try_own_share<A>() || moved;
      moved = (unpacked_ < steps_in_ && try_to_receive<A>()) || moved;
      if (moved) {
        ++steps;
      } else if (packed_ < steps_out_ || unpacked_ < steps_in_ || !links_.all_sent()) {
        return false;
      } else if (++round_ < schedule_->rounds()) {
        open_round(round_);
      }
    }
    return true;
  }

 private:
  enum Stage { packing, keeping, unpacking, stages };

  static Index whole_granules(Index elements) {
    return elements < granule ? greater(elements, 1) : elements / granule * granule;
  }

  bool has_slots(int peer) const { return links_.has_slots(peer, width()); }

  Index begin_of(Index step) const { return step * piece_; }
  Index steps_of(Index total) const { return total <= piece_ ? lesser(total, 1) : ceil_div(total, piece_); }
  Index bytes_in(const Lane& lane, Index step) const {
    return greater(lesser(lane.total, begin_of(step + 1)) - begin_of(step), 0) * width();
  }

  /// A short stream is staged whole, and a long one goes round `depth` places.
  Index room_for(Index total) const { return round_up(lesser(total, depth * piece_), granule); }
  std::byte* staged(const Lane& lane, Index step) const { return staging(lane.slot + step % depth * piece_); }

  /// Returns the elements of staging that the round takes.
  Index lay_out(int round, const Arguments* arguments) {
    measure(round, arguments);
    Index used = 0;
    for (int peer = 0; peer < links_.size(); ++peer) {
      if (has_slots(peer)) continue;
      for (Lane* lane : {&out(peer), &in(peer)}) {
        lane->slot = used;
        used += room_for(lane->total);
      }
    }
    return used;
  }

  void open_round(int round) {
    round_ = round;
    is_staging_ = lay_out(round, &arguments_) > 0;
    Index longest_out = 0;
    Index longest_in = 0;
    for (const Lane& lane : outgoing_) longest_out = greater(longest_out, lane.total);
    for (const Lane& lane : incoming_) longest_in = greater(longest_in, lane.total);
    steps_out_ = steps_of(longest_out);
    steps_in_ = steps_of(longest_in);
    const Index steps = greater(steps_out_, steps_in_);
    share_ = steps <= 1 ? kept_ : round_up(ceil_div(kept_, steps), granule);
    written_bytes_ = kept_ * width();
    for (const Lane& lane : incoming_) written_bytes_ += lane.total * width();
    packed_ = expected_ = unpacked_ = shares_ = 0;
  }

  static void aim(Lane& lane, std::byte* message, bool pinned) {
    lane.message = message;
    lane.pinned = pinned;
  }
  std::byte* inline_payload(int peer, Index step) const {
    return round_ == 0 && step == 0 ? inline_payloads_[static_cast<std::size_t>(peer)] : nullptr;
  }

  /// Runs the jobs that `add(make_room)` adds, or the same from an earlier call. What is packed is read again
  /// at once, so only what is written to the output counts as part of a larger whole.
  template <class A, class Add>
  void run(Stage stage, const Add& add) {
    const std::vector<Lane>& lanes = stage == packing ? outgoing_ : incoming_;
    const int number = round_ * stages + stage;
    const auto launch = [&](Batch batch) {
      if (stage == packing) return links_.template launch_packing<A>(batch);
      batch.whole_bytes = written_bytes_;
      links_.template launch<A>(batch);
    };
    if (replays_.has(number))
      return launch(
          replays_.batch(number, [&](int peer) { return lanes[static_cast<std::size_t>(peer)].message; }));

    bool keeps = starts_ > 1 && steps_out_ <= 1 && steps_in_ <= 1 && !is_staging_;
    const auto flush = [&] {
      launch(jobs_.batch(0, jobs_.size()));
      jobs_.clear();
    };
    add([&] {
      if (jobs_.size() < most_jobs_ && jobs_.operands() <= 2 * most_jobs_) return;
      keeps = false;
      flush();
    });
    if (keeps)
      replays_.keep(number, jobs_, [&](const std::byte* data) {
        return stage == keeping ? Anchor{} : anchor_in(lanes, data);
      });
    if (jobs_.size() > 0) flush();
  }

  Anchor anchor_in(const std::vector<Lane>& lanes, const std::byte* data) const {
    for (std::size_t peer = 0; peer < lanes.size(); ++peer) {
      const std::uintptr_t offset =
          reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(lanes[peer].message);
      if (offset < static_cast<std::uintptr_t>(lanes[peer].total * width()))
        return {static_cast<int>(peer), static_cast<Index>(offset)};
    }
    return {};
  }

  template <class A>
  bool try_to_send() {
    const Index step = packed_;
    for (int peer = 0; peer < links_.size(); ++peer) {
      Lane& lane = out(peer);
      if (lane.total <= begin_of(step)) continue;
      const bool slots = has_slots(peer);
      aim(lane, slots ? links_.free_slot(peer) : staged(lane, step), slots);
      if (slots ? lane.message == nullptr : !links_.may_send(peer, step)) return false;
    }
    run<A>(packing,
           [&](const auto& make_room) { pack(round_, begin_of(step), begin_of(step + 1), make_room); });
    for (int peer = 0; peer < links_.size(); ++peer) {
      const Lane& lane = out(peer);
      if (lane.total <= begin_of(step)) continue;
      lane.pinned ? links_.send_slot(peer) : links_.send(peer, step, lane.message, bytes_in(lane, step));
    }
    ++packed_;
    return true;
  }

  /// It follows the packing, which has often just read the same rows.
  template <class A>
  bool try_own_share() {
    if (shares_ * share_ >= kept_ || (shares_ >= packed_ && packed_ < steps_out_)) return false;
    run<A>(keeping, [&](const auto& make_room) {
      add_own_jobs(round_, shares_ * share_, (shares_ + 1) * share_, make_room);
    });
    ++shares_;
    return true;
  }

  bool is_expected(int peer, Index step) {
    return in(peer).total > begin_of(step) && !has_slots(peer) && inline_payload(peer, step) == nullptr;
  }

  void expect(Index step) {
    for (int peer = 0; peer < links_.size(); ++peer) {
      const bool expected = is_expected(peer, step);
      aim(in(peer), expected ? staged(in(peer), step) : nullptr, !expected);
    }
    place_incoming(round_, begin_of(step), begin_of(step + 1));
    for (int peer = 0; peer < links_.size(); ++peer)
      if (!in(peer).pinned) links_.expect(peer, step, in(peer).message, bytes_in(in(peer), step));
  }

  template <class A>
  bool try_to_receive() {
    const Index step = unpacked_;
    for (int peer = 0; peer < links_.size(); ++peer) {
      Lane& lane = in(peer);
      if (lane.total <= begin_of(step)) continue;
      if (is_expected(peer, step)) {
        if (!links_.has_come(peer, step)) return false;
        aim(lane, staged(lane, step), false);
      } else {
        aim(lane, inline_payload(peer, step) != nullptr ? inline_payload(peer, step) : links_.full_slot(peer),
            true);
        if (lane.message == nullptr) return false;
      }
    }
    run<A>(unpacking,
           [&](const auto& make_room) { unpack(round_, begin_of(step), begin_of(step + 1), make_room); });
    for (int peer = 0; peer < links_.size(); ++peer)
      if (in(peer).total > begin_of(step) && in(peer).pinned) links_.release(peer);
    ++unpacked_;
    return true;
  }

  Links& links_;
  std::vector<std::byte*> inline_payloads_;
  Index most_jobs_;
  Replays replays_;   // of the first two rounds, if they are one step through slots
  Index starts_ = 0;  // since the last binding, up to 2
  Index piece_;       // in elements

  int round_ = 0;
  bool is_staging_ = false;  // some stream goes through the workspace
  bool has_unsent_ = false;  // first pieces that did not fit their inline_payloads
  Index share_ = 0;          // elements of the rank's own part, a step
  Index written_bytes_ = 0;
  Index steps_out_ = 0;
  Index steps_in_ = 0;
  Index packed_ = 0;  // steps, as are the counts below
  Index expected_ = 0;
  Index unpacked_ = 0;
  Index shares_ = 0;
};

}  // namespace shardwright::detail
