// SPDX-License-Identifier: MIT
// The package's one Channel. It chooses between one host and several at run time, so that the library is
// compiled once.
#pragma once

#include <shardwright/backend/processes/local_channel.hpp>
#include <variant>

#include "interpreter.hpp"
#include "relay.hpp"

namespace shardwright::python {

using detail::Index;
using detail::processes::LocalChannel;
using detail::processes::RingChannel;

/// Its rings end in relays.
class RelayChannel : public RingChannel {
 public:
  RelayChannel(int rank, int ranks, detail::Timeout deadline)
      : RingChannel(rank, ranks, deadline,
                    std::clamp<Index>(all_slots_bytes / ranks / 4096 * 4096, 64 << 10, 1 << 20) + 4096) {
    for (int peer = 0; peer < ranks; ++peer) {
      const auto& relay =
          peers_.emplace_back(peer == rank ? nullptr : std::make_shared<Relay>(slot_bytes)).relay;
      if (relay != nullptr) add_ring(peer, relay->outgoing_ring(), relay->incoming_ring());
    }
  }

  /// Null for this rank.
  const std::shared_ptr<Relay>& relay(int peer) const { return peers_[static_cast<std::size_t>(peer)].relay; }

  void notify_relays() {
    for (int number = 0; number < size(); ++number) {
      Peer& peer = peers_[static_cast<std::size_t>(number)];
      if (std::exchange(peer.notified_at, slots_moved(number)) != slots_moved(number)) peer.relay->notify();
    }
  }

  void listen() {
    advance_all();
    notify_relays();
    for (int peer = 0; peer < size(); ++peer)
      if (const auto failure = news(peer).failure) set_trouble(*failure);
  }
  bool has_left(int peer) const { return news(peer).has_left; }
  bool has_died(int peer) const { return news(peer).has_died; }
  void stop(const detail::Cause* cause) {
    halt();
    for (const Peer& peer : peers_)
      if (peer.relay != nullptr) peer.relay->stop(cause);
  }

 private:
  static constexpr Index all_slots_bytes = 8 << 20;  // of one slot to each peer

  struct Peer {
    std::shared_ptr<Relay> relay;
    Index notified_at = 0;
  };

  Relay::News news(int peer) const { return peer == rank() ? Relay::News{} : relay(peer)->news(); }

  std::vector<Peer> peers_;
};

class Channel : detail::Pinned {
  std::variant<LocalChannel, RelayChannel> own_;

 public:
  using Transfer = RingChannel::Transfer;
  static constexpr int largest_tag = RingChannel::largest_tag;

  RingChannel& rings = std::visit([](RingChannel& own) -> RingChannel& { return own; }, own_);
  RelayChannel* const relays = std::get_if<RelayChannel>(&own_);
  const detail::Timeout timeout = rings.timeout;
  bool was_interrupted = false;

  template <class Own>
  explicit Channel(std::in_place_type_t<Own> kind, const auto&... arguments) : own_(kind, arguments...) {}

  int rank() const { return rings.rank(); }
  int size() const { return rings.size(); }
  Transfer& add_transfer(int peer, bool incoming, bool borrows) {
    return rings.add_transfer(peer, incoming, borrows);
  }
  std::byte* add_buffer(Index bytes) { return rings.add_buffer(bytes); }

  void begin(Transfer& transfer, std::byte* data, Index bytes, int tag) {
    rings.begin(transfer, data, bytes, tag);
    notify_relays();
  }
  void begin_broadcast(Transfer& transfer, std::byte* data, Index bytes, int root) {
    rings.begin_broadcast(transfer, data, bytes, root);
    notify_relays();
  }
  bool is_done(Transfer& transfer) {
    const bool done = rings.is_done(transfer);
    notify_relays();
    return done;
  }
  bool has_message(int peer, int tag) {
    const bool has = rings.has_message(peer, tag);
    notify_relays();
    return has;
  }

  /// Every long wait comes here, so it is also where Ctrl-C is seen.
  void listen() {
    std::visit([](auto& own) { own.listen(); }, own_);
    if (trouble() || !is_interrupted()) return;
    was_interrupted = true;
    rings.set_trouble(
        {detail::Failure::peer, detail::text({"rank ", rank(), " was interrupted in a call."})});
  }
  bool has_left(int peer) const {
    return std::visit([&](const auto& own) { return own.has_left(peer); }, own_);
  }
  bool has_died(int peer) const {
    return std::visit([&](const auto& own) { return own.has_died(peer); }, own_);
  }
  static bool has_thrown(int) { return false; }
  const std::optional<detail::Cause>& trouble() const { return rings.trouble(); }
  void stop(const detail::Cause* cause) {
    std::visit([&](auto& own) { own.stop(cause); }, own_);
  }

  static constexpr auto is_finalized = RingChannel::is_finalized;
  static constexpr auto obstacle_to_threads = RingChannel::obstacle_to_threads;
  static constexpr auto drain = RingChannel::drain;
  static constexpr auto holds = RingChannel::holds;
  static constexpr auto held_text = RingChannel::held_text;
  static constexpr auto keep = RingChannel::keep;

 private:
  void notify_relays() {
    if (relays != nullptr) relays->notify_relays();
  }
};

}  // namespace shardwright::python
