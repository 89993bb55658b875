// SPDX-License-Identifier: MIT
// The staged executor: pack, send, and unpack with the reduction fused, in pieces through bounded workspace.
//
// This is its form for engines that work through a stream: `start` enqueues the whole call. A step moves the
// next piece of every stream with one batch of packing, one exchange and one batch of unpacking.
#pragma once

#include <vector>

#include "shardwright/exec/staged/native.hpp"
#include "shardwright/exec/staged/pieces.hpp"

namespace shardwright::detail {

struct Message {
  int peer = 0;
  std::byte* data = nullptr;
  Index bytes = 0;  ///< never 0
};

template <class Transport>
concept HasCollectives = requires(const Transport& transport, std::span<const int> members) {
  transport.template has_collective<Arithmetic<char>>(NativeKind::all_gather, members);
};

/// A Transport is a Backend whose `launch` and the calls below take effect in order on a stream, perhaps
/// later; they copy what they are given.
///   agree(signature, traffic, options, stream)   `traffic` is per peer, over the whole call
///   exchange(sends, receives, options, stream)   messages that progress together
///   Completion(transport, options)               with begin(signature, options, stream), record(stream),
///                                                wait() and drop(unwinding)
///   stream_ordered                               true if `run` need not wait
/// If its engine has collectives of its own, it also has has_collective<A>(kind, members) and
/// collective<A>(native, members, send, receive, count, options, stream).
template <class Transport>
class StagedExecution : StagedPieces {
  using Stream = typename Transport::Stream;
  static constexpr bool has_collectives = HasCollectives<Transport>;

 public:
  StagedExecution(Transport transport, const Options& options, const Capacity& capacity)
      : StagedPieces(transport.size(), options, capacity),
        transport_(std::move(transport)),
        options_(options),
        completion_(transport_, options) {
    sends_.reserve(ranks());
    receives_.reserve(ranks());
  }

  void load(const Schedule& schedule) {
    schedule_ = &schedule;
    // In a step, two transfers of each stream may be cut, each into two stretches a loop.
    const Index cuts = Index{4} * 2 * schedule.dims() * (transport_.size() - 1);
    const Index transfers = Index{schedule.all_sends.size()} + schedule.all_receives.size() + cuts;
    jobs_ = JobList(transfers, 2 * transfers + schedule.all_sources.size(), schedule.runs.arena());
  }
  void unload() { jobs_ = {}; }
  void set_timeout(std::chrono::milliseconds limit) { options_.timeout = limit; }

  Index workspace_bytes() {
    Index staging = 0;
    if (const Index stream = longest_later_stream(); stream > 0) {
      const Index streams = Index{2} * transport_.size();
      staging =
          lesser(saturated_product(streams, round_up(stream, granule)), greater(budget(), streams * granule));
    }
    for (int round = 0; round < schedule_->rounds(); ++round) {
      staging = greater(staging, lay_out(round, nullptr));
      if (const Native* native = marked(round))
        staging = greater(staging, NativeShape(*schedule_, *native, budget()).staging_elements());
    }
    return saturated_product(staging_start() + staging, width());
  }

  template <class A>
  void start(const Signature& signature, const Arguments& arguments, Stream stream) {
    transport_.check();
    arguments_ = arguments;
    if constexpr (has_collectives) check_native_rounds<A>(signature);
    completion_.begin(signature, options_, stream);
    if (schedule_->local) {
      transport_.skip_call();
    } else {
      transport_.agree(signature, count_traffic(), options_, stream);
    }
    for (int round = 0; round < schedule_->rounds();) round += run_rounds<A>(round, stream);
    completion_.record(stream);
  }

  template <class A>
  void wait() {
    completion_.wait();
  }

  template <class A>
  void run(const Signature& signature, const Arguments& arguments, Stream stream) {
    start<A>(signature, arguments, stream);
    if constexpr (!Transport::stream_ordered) wait<A>();
  }

  template <class A>
  void drop(bool unwinding) noexcept {
    completion_.drop(unwinding);
  }

 private:
  Index piece_elements(int round) const {
    const Index streams = 2 * greater(schedule_->all_rounds[round].most_peers, 1);
    return greater(budget() / streams / granule, 1) * granule;
  }

  /// Measures the round's streams and gives each a slot; returns the elements that the slots take.
  Index lay_out(int round, const Arguments* arguments) {
    measure(round, arguments);
    Index used = 0;
    for (std::vector<Lane>* lanes : {&outgoing_, &incoming_}) {
      for (Lane& lane : *lanes) {
        lane.slot = used;
        used += round_up(lesser(lane.total, piece_elements(round)), granule);
      }
    }
    return used;
  }

  template <class A>
  void flush(Stream stream) {
    if (jobs_.size() > 0) transport_.template launch<A>(jobs_.batch(0, jobs_.size()), stream);
    jobs_.clear();
  }

  /// The round's mark, if the engine may be asked to take it.
  const Native* marked(int round) const {
    const Native& native = schedule_->all_rounds[round].native;
    const bool wanted = has_collectives && options_.native_collectives && native.member_count > 0;
    return wanted && NativeShape(*schedule_, native, budget()).is_worthwhile() ? &native : nullptr;
  }
  std::span<const int> members(const Native& native) const {
    return schedule_->members.part(native.first_member, native.member_count);
  }

  template <class A>
  const Native* taken(int round) const {
    const Native* native = marked(round);
    return native != nullptr && transport_.template has_collective<A>(native->kind, members(*native))
               ? native
               : nullptr;
  }

  NativeRound native_round(const Native& native) const {
    return {*schedule_, native, arguments_, width(), budget(), staging(0)};
  }

  /// Peers cannot know this rank's strides, so it cannot ask them for pieces; it refuses before anything is
  /// enqueued.
  template <class A>
  void check_native_rounds(const Signature& signature) const {
    for (int round = 0; round < schedule_->rounds(); ++round) {
      const Native* native = taken<A>(round);
      if (native == nullptr || native_round(*native).fits()) continue;
      transport_.skip_call();
      fail<UsageError>(
          {to_text(signature), ", rank ", me(),
           ": this is one collective of the engine's, and with views that are not row-major it needs ",
           native_round(*native).staging_needed() * width(),
           " bytes of staging. Set Options::native_collectives to false for it, or raise "
           "Options::staging_bytes, on every rank."});
    }
  }

  /// Runs one round, or the rounds of one collective, and returns how many.
  template <class A>
  int run_rounds(int round, Stream stream) {
    jobs_.clear();
    if constexpr (has_collectives) {
      if (const Native* native = taken<A>(round)) {
        const auto collective = [&](const std::byte* send, std::byte* receive, Index count) {
          transport_.template collective<A>(*native, members(*native), send, receive, count, options_,
                                            stream);
        };
        native_round(*native).run(jobs_, schedule_->all_rounds[round].divisor, collective,
                                  [&] { flush<A>(stream); });
        return native->rounds;
      }
    }
    run_round<A>(round, stream);
    return 1;
  }

  template <class A>
  void run_round(int round, Stream stream) {
    lay_out(round, &arguments_);
    const Index piece = piece_elements(round);
    const auto has_room = [] {};  // since `load`
    add_own_jobs(round, 0, kept_, has_room);
    for (Index begin = 0; open_step(begin); begin += piece) {
      pack(round, begin, begin + piece, has_room);
      flush<A>(stream);
      unpack(round, begin, begin + piece, has_room);  // first, since it decides where messages land
      list_messages(outgoing_, begin, piece, sends_);
      list_messages(incoming_, begin, piece, receives_);
      transport_.exchange(std::span<const Message>(sends_), std::span<const Message>(receives_), options_,
                          stream);
      flush<A>(stream);
    }
    flush<A>(stream);
  }

  /// False if no stream reaches `begin`.
  bool open_step(Index begin) {
    bool any = false;
    for (std::vector<Lane>* lanes : {&outgoing_, &incoming_}) {
      for (Lane& lane : *lanes) {
        lane.message = lane.total > begin ? staging(lane.slot) : nullptr;
        any = any || lane.total > begin;
      }
    }
    return any;
  }

  void list_messages(const std::vector<Lane>& lanes, Index begin, Index piece,
                     std::vector<Message>& messages) const {
    messages.clear();
    for (std::size_t peer = 0; peer < lanes.size(); ++peer)
      if (lanes[peer].total > begin)
        messages.push_back({static_cast<int>(peer), lanes[peer].message,
                            lesser(piece, lanes[peer].total - begin) * width()});
  }

  Transport transport_;
  Options options_;
  typename Transport::Completion completion_;
  std::vector<Message> sends_;
  std::vector<Message> receives_;
};

}  // namespace shardwright::detail
