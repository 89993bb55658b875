// SPDX-License-Identifier: MIT
// Messages with tags, of any length, over a ring to every peer. It is the part of a Channel that is the same
// wherever the rings' other ends are.
#pragma once

#include <algorithm>
#include <deque>
#include <list>
#include <vector>

#include "shardwright/backend/processes/channel.hpp"
#include "shardwright/backend/processes/ring.hpp"
#include "shardwright/kernels/host/memory.hpp"

namespace shardwright::detail::processes {

class RingChannel : Pinned {
 public:
  struct Transfer {
    int peer = 0;
    bool incoming = false;
    int pending = 0;  ///< messages
  };

  /// Follows the mark of each slot. A message takes as many slots as it needs, one after another.
  struct SlotHeader {
    Index bytes;  ///< of the whole message
    int tag;
    int length;  ///< of the part in this slot
  };
  static constexpr Index head_bytes = Ring::mark_bytes + Index{sizeof(SlotHeader)};
  static constexpr int largest_tag = INT32_MAX;

  const Timeout timeout;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(peers_.size()); }

  Transfer& add_transfer(int peer, bool incoming, bool) {
    return transfers_.emplace_back(Transfer{peer, incoming});
  }
  std::byte* add_buffer(Index bytes) { return buffers_.push_back({bytes, 1, false}).data(); }

  void begin(Transfer& transfer, std::byte* data, Index bytes, int tag) {
    post(at(transfer.peer), transfer.incoming, {&transfer, data, bytes, tag});
  }
  void begin_broadcast(Transfer& transfer, std::byte* data, Index bytes, int root) {
    for (int peer = 0; peer < size(); ++peer)
      if (peer != rank_ && (peer == root || rank_ == root))
        post(at(peer), peer == root, {&transfer, data, bytes, broadcast_tag});
  }
  bool is_done(Transfer& transfer) {
    if (transfer.pending > 0) advance_all();
    return transfer.pending == 0;
  }

  /// Whether a message has come that no receive has asked for.
  bool has_message(int peer, int tag) {
    Peer& from = at(peer);
    const auto is_there = [&] {
      return std::ranges::find(from.unexpected, tag, &Unexpected::first) != from.unexpected.end();
    };
    for (advance(from); !is_halted_ && !is_there();)
      if (!receive_slot(from)) return false;
    return !is_halted_;
  }
  /// To and from the peer, so far.
  Index slots_moved(int peer) { return at(peer).slots_moved; }

  const std::optional<Cause>& trouble() const { return trouble_; }
  /// Keeps the first.
  void set_trouble(Cause cause) {
    if (!trouble_) trouble_ = std::move(cause);
  }
  static bool is_finalized() { return false; }
  static const char* obstacle_to_threads() { return nullptr; }

  // It touches a rank's memory only within that rank's own calls, and not at all once it has stopped.
  static void drain() {}
  static bool holds(const std::byte*, Index) { return false; }
  static std::string held_text() { return {}; }
  static void keep(const std::shared_ptr<void>&) {}

 protected:
  const Index slot_bytes;

  RingChannel(int rank, int ranks, Timeout deadline, Index each_slot_bytes)
      : timeout(deadline),
        slot_bytes(each_slot_bytes),
        rank_(rank),
        peers_(static_cast<std::size_t>(ranks)) {}

  void add_ring(int peer, std::byte* own, std::byte* theirs) {
    at(peer).sends.reserve(2 * Ring::depth);
    at(peer).receives.reserve(2 * Ring::depth);
    at(peer).ring = Ring(own, theirs, slot_bytes);
  }
  void advance_all() {
    for (Peer& peer : peers_) advance(peer);
  }
  /// No message moves from here on.
  void halt() { is_halted_ = true; }

 private:
  static constexpr int broadcast_tag = first_tag - 1;

  struct Message {
    Transfer* transfer;
    std::byte* data;
    Index bytes;
    int tag;
    Index done = 0;
  };

  using Queue = std::vector<Message>;              // short, and it keeps its memory between calls
  using Unexpected = std::pair<int, std::string>;  // a whole message, after its tag

  struct Peer {
    Ring ring;
    Queue sends;
    Queue receives;
    std::string partial;  ///< the beginning of a message that no receive has asked for
    std::list<Unexpected> unexpected;
    Index slots_moved = 0;
  };

  Peer& at(int peer) { return peers_[static_cast<std::size_t>(peer)]; }

  void post(Peer& peer, bool incoming, const Message& message) {
    ++message.transfer->pending;
    (incoming ? peer.receives : peer.sends).push_back(message);
    advance(peer);
  }

  /// A message that nobody expects stays in the ring unless it is in the way of one that somebody does. So a
  /// sender cannot run far ahead of its receiver.
  void advance(Peer& peer) {
    while (!is_halted_ && !peer.sends.empty() && send_slot(peer)) {
    }
    while (!is_halted_ && !peer.receives.empty() && (take_unexpected(peer) || receive_slot(peer))) {
    }
  }

  bool send_slot(Peer& to) const {
    std::byte* const slot = to.ring.back();
    if (slot == nullptr) return false;
    Message& message = to.sends.front();
    const Index bytes = lesser(message.bytes - message.done, slot_bytes - head_bytes);
    ::new (slot + Ring::mark_bytes) SlotHeader{message.bytes, message.tag, static_cast<int>(bytes)};
    std::copy_n(message.data + message.done, bytes, slot + head_bytes);
    to.ring.push();
    ++to.slots_moved;
    message.done += bytes;
    if (message.done == message.bytes) complete(to.sends, to.sends.begin());
    return true;
  }

  bool receive_slot(Peer& from) {
    const std::byte* const slot = from.ring.front();
    if (slot == nullptr) return false;
    const SlotHeader header = *reinterpret_cast<const SlotHeader*>(slot + Ring::mark_bytes);
    const auto match = std::ranges::find(from.receives, header.tag, &Message::tag);
    const bool is_expected = from.partial.empty() && match != from.receives.end();
    if (is_expected && !fits(header.bytes, *match)) return false;
    const Index done = is_expected ? match->done : std::ssize(from.partial);
    const Index bytes = header.length;
    const bool is_last = done + bytes == header.bytes;
    if (is_expected) {
      std::copy_n(slot + head_bytes, bytes, match->data + done);
      match->done += bytes;
      if (is_last) complete(from.receives, match);
    } else {
      from.partial.append(reinterpret_cast<const char*>(slot + head_bytes), static_cast<std::size_t>(bytes));
      if (is_last) from.unexpected.emplace_back(header.tag, std::exchange(from.partial, {}));
    }
    from.ring.pop();
    ++from.slots_moved;
    return true;
  }

  bool take_unexpected(Peer& from) {
    for (auto kept = from.unexpected.begin(); kept != from.unexpected.end(); ++kept) {
      const auto match = std::ranges::find(from.receives, kept->first, &Message::tag);
      if (match == from.receives.end() || !fits(std::ssize(kept->second), *match)) continue;
      kept->second.copy(reinterpret_cast<char*>(match->data), kept->second.size());
      complete(from.receives, match);
      from.unexpected.erase(kept);
      return true;
    }
    return false;
  }

  bool fits(Index bytes, const Message& receive) {
    if (bytes <= receive.bytes) return true;
    set_trouble({Failure::mismatch,
                 text({"ranks disagree: rank ", rank_, " expects at most ", receive.bytes,
                       " bytes from rank ", receive.transfer->peer, ", and is sent ", bytes, "."})});
    halt();
    return false;
  }

  static void complete(Queue& queue, Queue::iterator message) {
    --message->transfer->pending;
    queue.erase(message);
  }

  int rank_;
  std::vector<Peer> peers_;
  std::deque<Transfer> transfers_;
  List<host::Memory> buffers_;
  std::optional<Cause> trouble_;
  bool is_halted_ = false;
};

}  // namespace shardwright::detail::processes
