// SPDX-License-Identifier: MIT
// The staged executor's driver for engines that the host polls: `poll` does what needs no waiting.
//
// A step is the next piece of every stream. Packing runs a few steps ahead of the peers' unpacking, so both
// overlap the transfer, and the rank's own part is copied a step's share at a time in between.
#pragma once

#include <bit>

#include "shardwright/exec/staged/pieces.hpp"
#include "shardwright/exec/staged/replay.hpp"

namespace shardwright::detail {

/// Links carry pieces to and from each peer in order, `depth` at a time. None of their calls waits.
template <class L>
concept PolledLinks = requires(L links, int peer, Index step, std::byte* data, Index bytes, Batch batch) {
  { links.size() } -> std::same_as<int>;
  { L::depth } -> std::convertible_to<Index>;
  { links.piece_bytes() } -> std::same_as<Index>;       // the same on every rank
  { links.is_one_ring() } -> std::same_as<bool>;        // a call has one stream, which goes through slots
  { links.inline_bytes(peer) } -> std::same_as<Index>;  // the room for a piece in the header of a call
  { L::prefetch_bytes } -> std::convertible_to<Index>;  // of such a piece, fetched while the rank copies
  links.template launch<Arithmetic<char>>(batch);
  links.template launch_packing<Arithmetic<char>>(batch);  // a link may know how best to fill its slots

  // Whether pieces with elements of so many bytes lie in the link's own slots, which are null until ready.
  { links.has_slots(peer, bytes) } -> std::same_as<bool>;
  { links.free_slot(peer) } -> std::same_as<std::byte*>;
  links.send_slot(peer);
  { links.full_slot(peer) } -> std::same_as<std::byte*>;
  links.release(peer);

  // If not, they lie in the workspace or the call's buffers.
  { links.may_send(peer, step) } -> std::same_as<bool>;
  links.send(peer, step, data, bytes);
  links.expect(peer, step, data, bytes);
  { links.has_come(peer, step) } -> std::same_as<bool>;
  { links.all_sent() } -> std::same_as<bool>;  // no memory that was sent from is still in use
};

/// Its calls follow a handshake with every rank that they exchange data with, which serves as their barrier.
template <PolledLinks Links>
class StagedPipeline : public StagedPieces {
  static constexpr Index depth = Links::depth;

 public:
  StagedPipeline(Links& links, const Options& options)
      : StagedPieces(links.size(), options),
        links_(links),
        most_jobs_(lesser(8 + Index{4} * links.size(), 64)),
        piece_bytes_(lesser(links.piece_bytes(), budget() / (2 * greater(links.size() - 1, 1)) / depth)) {
    jobs_ = JobList(most_jobs_, 2 * most_jobs_ + links.size() + 1, nullptr);
  }

  void load(const Schedule& schedule) {
    schedule_ = &schedule;
    first_round_ = schedule.begins_with_barrier() ? 1 : 0;
    if (!schedule.row_transfers.empty()) by_rank_.grow_to(ranks());
    if (replays_.has_room()) return;
    // A long stream is bound by memory, so there is no need to keep all its steps.
    const Index transfers = Index{schedule.all_sends.size()} + schedule.all_receives.size();
    const Index steps = lesser(Index{16} * schedule.rounds() + transfers / 8, 1 << 20);
    const Index jobs = transfers + 4 * steps + most_jobs_;
    replays_ = Replays(static_cast<int>(stages * steps), jobs, 2 * jobs + schedule.all_sources.size());
  }

  Index workspace_bytes(Index later_elements) {
    Index staging = 0;
    for (int number = first_round_; number < schedule_->rounds(); ++number) {
      const Index used = lay_out(number, nullptr);
      Index later = 0;
      for (int peer = 0; peer < ranks(); ++peer)
        if (peer != me() && !has_slots(peer)) later += 2 * lane_bytes(longest_later_stream(later_elements));
      staging = greater(staging, greater(used, later));
    }
    return workspace_with(staging);
  }

  /// Until they change, the arguments of the calls that follow.
  void bind(const Arguments& arguments) {
    set_arguments(arguments);
    replays_.clear();
    starts_ = 0;
  }

  /// Reads no buffer and sends nothing.
  void start() {
    for (Index& count : steps_run_) count = 0;
    starts_ = lesser(starts_ + 1, 2);
    turn_to(repeat_ = 0);
    open_round(first_round_);
  }

  /// Packs the call's first pieces, so that they can travel with its headers. Those that fit go to
  /// `place(peer)`, and the first poll sends the others.
  template <class A, class Place>
  void pack_inline(const Place& place) {
    if (steps_out_ == 0 || has_before_) return;
    for (int peer = 0; peer < ranks(); ++peer) {
      const bool fits = bytes_in(out(peer), 0) <= links_.inline_bytes(peer);
      if (out(peer).total > 0) aim(out(peer), fits ? place(peer) : staged(out(peer), 0), fits);
    }
    run<A, packing>(0);
    packed_ = 1;
    has_unsent_ = is_staging_;
  }
  Index payload_bytes(int peer) { return packed_ > 0 && out(peer).pinned ? bytes_in(out(peer), 0) : 0; }
  /// What came with the header of `peer`. It is released like any arrival.
  void accept(int peer, std::byte* payload) {
    in(peer).payload = payload;
    const Index bytes = lesser(bytes_in(in(peer), 0), Links::prefetch_bytes);
    for (Index at = 0; at < bytes; at += 64) __builtin_prefetch(payload + at);
  }

  /// True once the call is complete. It adds to `steps` whenever something has moved.
  template <class A, class Perform>
  bool poll(int& steps, const Perform& perform) {
    for (int peer = 0; has_unsent_ && peer < ranks(); ++peer)
      if (out(peer).total > 0 && !out(peer).pinned)
        links_.send(peer, 0, out(peer).message, bytes_in(out(peer), 0));
    has_unsent_ = false;
    while (round_ < schedule_->rounds()) {
      if (steps_out_ != 1 || is_staging_) run_rows<A>(has_before_, round().before, nullptr, perform);
      while (is_staging_ && expected_ < lesser(steps_in_, unpacked_ + depth)) expect(expected_++);
      bool moved = packed_ < steps_out_ && try_to_send<A>(perform);
      moved = try_own_share<A>() || moved;
      moved = (unpacked_ < steps_in_ && try_to_receive<A>(perform)) || moved;
      if (moved) {
        ++steps;
        continue;
      }
      if (packed_ < steps_out_ || unpacked_ < steps_in_ || !links_.all_sent()) return false;
      run_rows<A>(has_after_, round().after, nullptr, perform);
      const bool repeats = round_ + 1 == schedule_->rounds() && ++repeat_ < arguments_.repeats();
      if (repeats) turn_to(repeat_);
      open_round(repeats ? first_round_ : round_ + 1);
    }
    return links_.all_sent();
  }

 private:
  enum Stage { packing, keeping, unpacking, stages };

  bool has_slots(int peer) const { return links_.has_slots(peer, width()); }

  Index begin_of(Index step) const { return step * piece_; }
  Index steps_of(Index total) const { return total <= piece_ ? lesser(total, 1) : ceil_div(total, piece_); }
  Index bytes_in(const Lane& lane, Index step) const {
    const Index elements = lesser(lane.total, begin_of(step + 1)) - begin_of(step);
    return elements > 0 ? elements * width() : 0;
  }

  /// A short stream is staged whole, and a long one goes round `depth` places.
  Index lane_bytes(Index total) const { return room_for(lesser(total, depth * piece_)); }
  std::byte* staged(const Lane& lane, Index step) const {
    return staging(lane.slot + step % depth * piece_ * width());
  }

  /// A lone stream's two copies overlap only if it is cut, but each piece has a cost. The best length is near
  /// the geometric mean of the stream's and 16 KiB.
  Index lone_piece_bytes() const {
    const Index bytes = greater(greater(longest(outgoing_), longest(incoming_)) * width(), 64 << 10);
    return lesser(piece_bytes_, Index{1} << (std::bit_width(static_cast<std::uint64_t>(bytes)) + 13) / 2);
  }

  /// Returns the bytes of staging that the round takes.
  Index lay_out(int round, const Arguments* arguments) {
    measure(round, arguments);
    const Index room = links_.is_one_ring() ? lone_piece_bytes() : piece_bytes_;
    if (width() != piece_width_ || room != piece_room_) piece_ = piece_within(room);
    piece_room_ = room;
    piece_width_ = width();
    return give_slots([&](int peer, Index total) { return has_slots(peer) ? 0 : lane_bytes(total); });
  }

  void open_round(int number) {
    round_ = number;
    packed_ = expected_ = unpacked_ = shares_ = steps_out_ = 0;
    if (number == schedule_->rounds()) return;
    is_staging_ = lay_out(number, &arguments_) > 0;
    has_before_ = round().before >= 0;
    has_after_ = round().after >= 0;
    steps_out_ = steps_of(longest(outgoing_));
    steps_in_ = steps_of(longest(incoming_));
    const Index steps = greater(steps_out_, steps_in_);
    share_ = steps <= 1 ? kept_ : round_up(ceil_div(kept_, steps), granule);
    written_bytes_ = kept_ * width();
    for (const Lane& lane : incoming_) written_bytes_ += lane.total * width();
    if (has_after_) written_bytes_ = 0;  // it is read again at once
  }

  static void aim(Lane& lane, std::byte* message, bool pinned) {
    lane.message = message;
    lane.pinned = pinned;
  }
  std::byte* payload(int peer, Index step) { return step == 0 ? in(peer).payload : nullptr; }

  /// Runs a row transfer if it is still `pending`, and says whether it was. Given `lanes` that each hold a
  /// whole stream, it works on their messages in place of the scratch, which saves a copy.
  template <class A, class Perform>
  bool run_rows(bool& pending, int transfer, const List<Lane>* lanes, const Perform& perform) {
    if constexpr (A::has_row_transfers) {
      if (!std::exchange(pending, false)) return false;
      const auto place = [&](int peer, const Region& region) {
        const Index bytes = arguments_.rows->row_bytes;
        const Index before = arguments_.ranges[region.range].first * bytes;
        by_rank_[peer] = {reinterpret_cast<std::byte*>(address_of((*lanes)[peer].message) - before), bytes};
      };
      if (lanes == &outgoing_)
        for (const Send& send : schedule_->sends(round_)) place(send.peer, send.from);
      if (lanes == &incoming_)
        for (const Receive& receive : schedule_->receives(round_))
          place(schedule_->sources(receive)[0].peer, receive.into);
      by_rank_[me()] =
          rows_in(*schedule_, remote_side(schedule_->row_transfers[transfer]).buffer, arguments_);
      run_row_transfer<A>(*schedule_, transfer, arguments_, lanes != nullptr ? by_rank_.begin() : nullptr,
                          perform);
      return true;
    }
    return false;
  }

  /// Runs a step's jobs, or the same from an earlier call. What is packed is read again at once, so only what
  /// is written to the output counts as part of a larger whole.
  template <class A, Stage Which>
  void run(Index step) {
    const List<Lane>& lanes = Which == packing ? outgoing_ : incoming_;
    const Index number = steps_run_[Which]++ * stages + Which;
    const auto launch = [&](Batch batch) {
      batch.whole_bytes = Which == packing ? 0 : written_bytes_;
      A::with_kernel(round().kernel, [&]<class Kernel>(Kernel) {
        Which == packing ? links_.template launch_packing<Kernel>(batch)
                         : links_.template launch<Kernel>(batch);
      });
    };
    if (replays_.has(number))
      return launch(replays_.batch(number, [&](int peer) { return lanes[peer].message; }));

    has_moved_lane_ = false;
    bool keeps = starts_ > 1 && replays_.open(number);
    const auto flush = [&] {
      keeps = keeps && !has_moved_lane_ && replays_.add(jobs_, [&](const std::byte* data) {
        return Which == keeping ? Anchor{} : anchor_in(lanes, step, data);
      });
      if (jobs_.size() > 0) launch(jobs_.batch(0, jobs_.size()));
      jobs_.clear();
    };
    const auto make_room = [&] {
      if (jobs_.size() >= most_jobs_ || jobs_.operands() > 2 * most_jobs_) flush();
    };
    if constexpr (Which == packing) pack(begin_of(step), begin_of(step + 1), make_room);
    if constexpr (Which == keeping) add_own_jobs(step * share_, (step + 1) * share_, make_room);
    if constexpr (Which == unpacking) unpack(begin_of(step), begin_of(step + 1), make_room);
    flush();
    if (keeps) replays_.close();
  }

  Anchor anchor_in(const List<Lane>& lanes, Index step, const std::byte* data) const {
    for (int peer = 0; peer < lanes.size(); ++peer) {
      const Index offset = address_of(data) - address_of(lanes[peer].message);
      if (offset >= 0 && offset < bytes_in(lanes[peer], step)) return {peer, offset};
    }
    return {};
  }

  template <class A, class Perform>
  bool try_to_send(const Perform& perform) {
    const Index step = packed_;
    for (int peer = 0; peer < ranks(); ++peer) {
      Lane& lane = out(peer);
      if (lane.total <= begin_of(step)) continue;
      const bool slots = has_slots(peer);
      aim(lane, slots ? links_.free_slot(peer) : staged(lane, step), slots);
      if (slots ? lane.message == nullptr : !links_.may_send(peer, step)) return false;
    }
    if (!run_rows<A>(has_before_, round().before, &outgoing_, perform)) run<A, packing>(step);
    for (int peer = 0; peer < ranks(); ++peer) {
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
    run<A, keeping>(shares_++);
    return true;
  }

  bool is_expected(int peer, Index step) {
    return in(peer).total > begin_of(step) && !has_slots(peer) && payload(peer, step) == nullptr;
  }

  void expect(Index step) {
    for (int peer = 0; peer < ranks(); ++peer) {
      const bool expected = is_expected(peer, step);
      aim(in(peer), expected ? staged(in(peer), step) : nullptr, !expected);
    }
    place_incoming(begin_of(step), begin_of(step + 1), [](const Receive&, const Window&) {});
    for (int peer = 0; peer < ranks(); ++peer)
      if (!in(peer).pinned) links_.expect(peer, step, in(peer).message, bytes_in(in(peer), step));
  }

  template <class A, class Perform>
  bool try_to_receive(const Perform& perform) {
    const Index step = unpacked_;
    for (int peer = 0; peer < ranks(); ++peer) {
      Lane& lane = in(peer);
      if (lane.total <= begin_of(step)) continue;
      if (is_expected(peer, step)) {
        if (!links_.has_come(peer, step)) return false;
        aim(lane, staged(lane, step), false);
      } else {
        aim(lane, payload(peer, step) != nullptr ? payload(peer, step) : links_.full_slot(peer), true);
        if (lane.message == nullptr) return false;
      }
    }
    if (steps_in_ > 1 || is_staging_ || !run_rows<A>(has_after_, round().after, &incoming_, perform))
      run<A, unpacking>(step);
    for (int peer = 0; peer < ranks(); ++peer)
      if (in(peer).total > begin_of(step) && in(peer).pinned) links_.release(peer);
    ++unpacked_;
    return true;
  }

  Links& links_;
  List<RowArray> by_rank_;
  Index most_jobs_;
  Index piece_bytes_;
  Index piece_ = 1;  // in elements of `piece_width_` bytes
  Index piece_width_ = 0;
  Index piece_room_ = 0;  // the bytes that it was made to fit
  Replays replays_;
  Index starts_ = 0;  // since the last binding, up to 2
  Index steps_run_[stages] = {};
  int first_round_ = 0;
  int repeat_ = 0;

  // The round at hand.
  bool is_staging_ = false;  // some stream goes through the workspace
  bool has_unsent_ = false;  // first pieces that did not fit in their headers
  bool has_before_ = false;  // row transfers that are still to run
  bool has_after_ = false;
  Index share_ = 0;  // elements of the rank's own part, a step
  Index written_bytes_ = 0;
  Index steps_out_ = 0;
  Index steps_in_ = 0;
  Index packed_ = 0;  // steps, as are the counts below
  Index expected_ = 0;
  Index unpacked_ = 0;
  Index shares_ = 0;
};

}  // namespace shardwright::detail
