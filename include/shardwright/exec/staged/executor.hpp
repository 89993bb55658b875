// SPDX-License-Identifier: MIT
// The staged executor: pack, send, and unpack with the reduction fused, in pieces through bounded workspace.
//
// This is its driver for engines that work through a stream: `start` enqueues the whole call. A step moves
// the next piece of every stream with one batch of packing, one exchange and one batch of unpacking. If there
// are several steps, the exchanges have a stream of their own, and pieces take turns in two sets of slots.
#pragma once

#include "shardwright/exec/staged/native.hpp"

namespace shardwright::detail {

struct Message {
  int peer = 0;
  std::byte* data = nullptr;
  Index bytes = 0;  ///< never 0
};

/// A Backend whose launches, tasks and the calls below take effect in order on a stream, perhaps later. They
/// copy what they are given.
template <class B>
concept StreamChannel = requires(
    const B backend, typename B::Stream stream, typename B::Completion completion, const Signature signature,
    std::span<const Traffic> traffic, std::span<const Message> messages, const Options options) {
  backend.agree(signature, traffic, options, stream);     // `traffic` is per peer, over the whole call
  backend.exchange(messages, messages, options, stream);  // sends and receives that progress together

  { B::has_collectives } -> std::convertible_to<bool>;  // true if it has NativeCollectives

  requires std::constructible_from<typename B::Completion, B, Options>;
  completion.begin(signature, options, stream);
  { completion.fork(stream) } -> std::same_as<typename B::Stream>;  // a second one, after the work so far
  completion.join(stream);                                          // after the second one's work so far
  completion.record(stream);
  completion.wait();
  { completion.test() } -> std::same_as<bool>;
  completion.order(stream);
  { completion.drop(true) } noexcept;
};

/// The engine's own collectives, among some of the ranks.
template <class B>
concept NativeCollectives = requires(const B backend, typename B::Stream stream, const Native native,
                                     std::span<const int> members, std::byte* data, const Options options) {
  { backend.template has_collective<Arithmetic<char>>(native.kind, members) } -> std::same_as<bool>;
  backend.template collective<Arithmetic<char>>(native, members, data, data, Index(), options, stream);
};

template <class Transport>
class StagedExecution : StagedPieces {
  using Stream = typename Transport::Stream;
  static constexpr bool has_collectives = Transport::has_collectives;

 public:
  StagedExecution(Transport transport, const Options& options)
      : StagedPieces(transport.size(), options),
        transport_(std::move(transport)),
        options_(options),
        completion_(transport_, options) {
    static_assert(StreamChannel<Transport> && NativeCollectives<Transport> == has_collectives);
    sends_.reserve(ranks());
    receives_.reserve(ranks());
  }

  void load(const Schedule& schedule) {
    schedule_ = &schedule;
    // In a step, two transfers of each stream may be cut, each into two stretches a loop.
    Index dims = 1;
    for (const BufferSpec& buffer : schedule.buffers) dims = greater(dims, buffer.extents.count);
    const Index cuts = 4 * 2 * dims * (transport_.size() - 1);
    const Index transfers = Index{schedule.all_sends.size()} + schedule.all_receives.size() + cuts;
    jobs_ = JobList(transfers, 2 * transfers + schedule.all_sources.size(), schedule.runs.arena());
  }
  void unload() { jobs_ = {}; }
  void set_timeout(std::chrono::milliseconds limit) { options_.timeout = limit; }

  Index workspace_bytes(Index later_elements) {
    Index staging = 0;
    for (int number = 0; number < schedule_->rounds(); ++number) {
      staging = greater(staging, lay_out(number, nullptr));
      if (const Native* native = marked(number))
        staging = greater(staging, shape_of(*native).staging_elements() * width());
      if (const Index stream = longest_later_stream(later_elements); stream > 0) {
        const Index streams = Index{2} * transport_.size();
        staging = greater(staging, lesser(saturated_product(streams, room_for(stream) + granule),
                                          greater(budget(), 2 * streams * room_for(1))));
      }
    }
    return workspace_with(staging);
  }

  template <class A>
  void start(const Signature& signature, const Arguments& arguments, Stream stream) {
    transport_.check();
    set_arguments(arguments);
    if constexpr (has_collectives) check_native_rounds<A>(signature);
    completion_.begin(signature, options_, stream);
    if (schedule_->local) {
      transport_.skip_call();
    } else {
      transport_.agree(signature, count_traffic(), options_, stream);
    }
    for (int repeat = 0; repeat < arguments.repeats(); ++repeat) {
      turn_to(repeat);
      for (int number = 0; number < schedule_->rounds();) number += run_rounds<A>(number, stream);
    }
    completion_.record(stream);
  }

  template <class A>
  void wait() {
    completion_.wait();
  }
  template <class A>
  bool test() {
    return completion_.test();
  }
  template <class A>
  void order(Stream stream) {
    completion_.order(stream);
  }

  template <class A>
  void drop(bool unwinding) noexcept {
    completion_.drop(unwinding);
  }

 private:
  Index piece_elements() const { return piece_within(budget() / (4 * greater(round().most_peers, 1))); }

  /// Measures the round's streams and gives each a slot or two; returns the bytes that the slots take.
  Index lay_out(int number, const Arguments* arguments) {
    measure(number, arguments);
    const Index piece = piece_elements();
    return give_slots([&](int, Index total) {
      return room_for(lesser(total, piece)) + room_for(lesser(greater(total - piece, 0), piece));
    });
  }

  /// While one piece travels, the one before is unpacked and the one after is packed.
  template <class A>
  void run_pieces(Index pieces, Stream stream, const auto& pack, const auto& send, const auto& unpack) {
    for (Index piece = 0; piece <= pieces; ++piece) {
      if (piece < pieces) pack(piece);
      flush<A>(stream);
      const Stream transfers = pieces > 1 && piece < pieces ? completion_.fork(stream) : stream;
      if (pieces > 1 && piece > 0) completion_.join(stream);
      if (piece < pieces) send(piece, transfers);
      if (piece > 0) unpack(piece - 1);
      flush<A>(stream);
    }
  }

  template <class A>
  void flush(Stream stream) {
    if (jobs_.size() > 0)
      A::with_kernel(round().kernel, [&]<class Kernel>(Kernel) {
        transport_.template launch<Kernel>(jobs_.batch(0, jobs_.size()), stream);
      });
    jobs_.clear();
  }

  NativeShape shape_of(const Native& native) const { return {*schedule_, native, budget()}; }
  std::span<const int> members(const Native& native) const {
    return schedule_->members.part(native.first_member, native.member_count);
  }
  NativeRound native_round(const Native& native) const { return {shape_of(native), arguments_, staging(0)}; }

  /// The round's mark, if the engine may be asked to take it.
  const Native* marked(int number) const {
    const Native& native = schedule_->all_rounds[number].native;
    const bool wanted = has_collectives && options_.native_collectives && native.member_count > 0;
    return wanted && shape_of(native).is_worthwhile() ? &native : nullptr;
  }

  template <class A>
  const Native* taken(int number) const {
    const Native* native = marked(number);
    if (native == nullptr) return nullptr;
    return transport_.template has_collective<A>(native->kind, members(*native)) ? native : nullptr;
  }

  /// Peers cannot know this rank's strides, so it cannot ask for pieces. It refuses before it enqueues.
  template <class A>
  void check_native_rounds(const Signature& signature) const {
    for (int number = 0; number < schedule_->rounds(); ++number) {
      const Native* native = taken<A>(number);
      if (native == nullptr || native_round(*native).fits()) continue;
      transport_.skip_call();
      fail<UsageError>(
          {to_text(signature), ", rank ", me(),
           ": this is one collective of the engine's, and with views that are not row-major it needs ",
           native_round(*native).staging_needed() * schedule_->type_of(native->from).bytes,
           " bytes of staging. Set Options::native_collectives to false for it, or raise "
           "Options::staging_bytes, on every rank."});
    }
  }

  /// Runs one round, or the rounds of one collective, and returns how many.
  template <class A>
  int run_rounds(int number, Stream stream) {
    jobs_.clear();
    round_ = number;
    if constexpr (has_collectives) {
      if (const Native* native = taken<A>(number)) {
        const NativeRound whole = native_round(*native);
        run_pieces<A>(
            whole.pieces(), stream, [&](Index piece) { whole.pack(jobs_, piece); },
            [&](Index piece, Stream on) {
              const NativeRound::Piece part = whole.piece(piece);
              transport_.template collective<A>(*native, members(*native), part.send, part.receive,
                                                part.count, options_, on);
            },
            [&](Index piece) { whole.unpack(jobs_, piece, round().divisor); });
        return native->rounds;
      }
    }
    run_rows<A>(round().before, stream);
    run_round<A>(stream);
    run_rows<A>(round().after, stream);
    return 1;
  }

  template <class A>
  void run_rows([[maybe_unused]] int transfer, [[maybe_unused]] Stream stream) {
    if constexpr (A::has_row_transfers) {
      if (transfer >= 0)
        run_row_transfer<A>(*schedule_, transfer, arguments_, nullptr,
                            [&](const auto& task) { transport_.perform(task, stream); });
    }
  }

  template <class A>
  void run_round(Stream stream) {
    lay_out(round_, &arguments_);
    const Index size = piece_elements();
    const Index pieces = ceil_div(greater(longest(outgoing_), longest(incoming_)), size);
    const auto has_room = [] {};  // since `load`
    const auto aim = [&](List<Lane>& lanes, Index piece) {
      for (Lane& lane : lanes)
        if (lane.total > piece * size) lane.message = staging(lane.slot + piece % 2 * room_for(size));
    };
    if (pieces <= 1) add_own_jobs(0, kept_, has_room);
    run_pieces<A>(
        pieces, stream,
        [&](Index piece) {
          if (piece == 1) add_own_jobs(0, kept_, has_room);  // while the first piece travels
          aim(outgoing_, piece);
          pack(piece * size, (piece + 1) * size, has_room);
        },
        [&](Index piece, Stream on) {
          aim(incoming_, piece);
          place_incoming(piece * size, (piece + 1) * size, [](const Receive&, const Window&) {});
          list_messages(outgoing_, piece * size, size, sends_);
          list_messages(incoming_, piece * size, size, receives_);
          transport_.exchange(sends_.all(), receives_.all(), options_, on);
        },
        [&](Index piece) {
          aim(incoming_, piece);
          unpack(piece * size, (piece + 1) * size, has_room);
        });
  }

  void list_messages(const List<Lane>& lanes, Index begin, Index piece, List<Message>& messages) const {
    messages.clear();
    for (int peer = 0; peer < lanes.size(); ++peer)
      if (lanes[peer].total > begin)
        messages.push_back({peer, lanes[peer].message, lesser(piece, lanes[peer].total - begin) * width()});
  }

  Transport transport_;
  Options options_;
  typename Transport::Completion completion_;
  List<Message> sends_;
  List<Message> receives_;
};

}  // namespace shardwright::detail
