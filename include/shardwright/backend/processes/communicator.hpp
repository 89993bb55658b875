// SPDX-License-Identifier: MIT
// A mesh or a sub-mesh as one rank sees it: a link to each peer, which is a ring if they share memory and
// otherwise the channel. Links keep order, so a communicator's calls take them one at a time.
#pragma once

#include "shardwright/backend/processes/connection.hpp"
#include "shardwright/backend/processes/header.hpp"
#include "shardwright/backend/processes/ring.hpp"
#include "shardwright/backend/processes/slot_filler.hpp"

namespace shardwright::detail::processes {

struct Tuning {
  /// Within a host, a ring stays in cache. Between hosts, slots are as large as messages.
  static constexpr Index slot_bytes = 256 << 10;
  static constexpr Index message_bytes = 1 << 20;
  /// Slots shrink, down to `least_slot_bytes`, to keep one rank's rings in a communicator within this.
  static constexpr Index rings_bytes = 4 << 20;
  static constexpr Index least_slot_bytes = 8 << 10;
  /// Up to here, copying a piece in and out of a header on the channel costs less than a message of its own.
  static constexpr Index inline_bytes = 256 << 10;
  static constexpr Index all_inline_bytes = 1 << 20;
  /// Up to here MPI_Ibcast takes about 0.75 of the time of our two rounds. Above it, either can win.
  static constexpr Index broadcast_bytes = 16 << 10;
};

template <Channel C>
class Communicator : public detail::Communicator {
  using Transfer = typename C::Transfer;

 public:
  static constexpr Index depth = Ring::depth;
  static constexpr Index prefetch_bytes = 4096;

  Connection<C>& connection;
  std::uint64_t begun = 0;
  std::uint64_t ended = 0;

  /// Collective over `group`.
  Communicator(Connection<C>& shared, detail::Communicator group, const char* call, Timeout timeout)
      : detail::Communicator(std::move(group)),
        connection(shared),
        channel_(shared.channel()),
        links_(members.size()) {
    const HostPlacement placement(connection.host, *this);
    const Index payload =
        std::clamp(Tuning::rings_bytes / depth / greater(placement.most_neighbours, 1) / 4096 * 4096,
                   Tuning::least_slot_bytes, placement.one_host ? Tuning::slot_bytes : Tuning::message_bytes);
    head_bytes_ = round_up(Ring::mark_bytes + Index{sizeof(Header)}, apart);
    Heap& heap = connection.host.heap;
    const Heap::Block rings =
        placement.neighbours > 0
            ? heap.take_pages(placement.neighbours * Ring::bytes_for(head_bytes_ + payload))
            : Heap::Block{};
    const std::vector<Introduction> all =
        introduce(rings.data != nullptr ? heap.offset_of(rings.data) : 0,
                  placement.neighbours > 0 && rings.data == nullptr, call, timeout);

    if (placement.most_neighbours > 0 && std::ranges::none_of(all, &Introduction::is_short)) {
      slot_bytes_ = payload;
      piece_bytes_ = lesser(piece_bytes_, payload);
      add_rings(placement, all);
    } else if (rings.data != nullptr) {
      heap.give(rings);
    }
    is_shared_ = size() == 1 || (slot_bytes_ > 0 && placement.one_host);
    add_transfers();
    connect_all(placement);
  }

  /// Whether every link is a ring.
  bool is_shared() const { return is_shared_; }

  /// Whether the two compare every call, even one that moves nothing between them. These pairs connect all
  /// ranks, so no disagreement goes unseen: those of one host, and the first ranks of hosts that follow each
  /// other.
  bool always_compares_with(int peer) { return link(peer).always_compares; }

  // Headers. One is null if it has not come, or if there is no room for it yet.

  Header* blank_header(int peer) {
    Link& to = link(peer);
    return to.ring ? in_slot(to.ring.back(), peer, false) : to.out.header;
  }
  void send_header(int peer, Index payload_bytes) {
    Link& to = link(peer);
    if (to.ring) return to.ring.push();
    channel_.begin(*to.in.post, reinterpret_cast<std::byte*>(to.in.header), header_bytes + inline_bytes_,
                   tag_);
    channel_.begin(*to.out.post, reinterpret_cast<std::byte*>(to.out.header), header_bytes + payload_bytes,
                   to.tag);
    is_sending_ = true;
  }
  /// Takes the start of the next slot back from the peer's cache, while there is nothing else to do.
  void warm(int peer, Index bytes) {
    std::byte* const slot = link(peer).ring ? link(peer).ring.back() : nullptr;
    for (Index at = 0; slot != nullptr && at < lesser(bytes, prefetch_bytes); at += host::line_bytes)
      __builtin_prefetch(slot + head_bytes_ + at, 1);
  }
  /// @pre This rank has sent its own.
  Header* header_from(int peer) {
    Link& from = link(peer);
    if (from.ring) return in_slot(from.ring.front(), peer, true);
    return unless_waiting(channel_.is_done(*from.in.post), peer, true) ? from.in.header : nullptr;
  }
  std::byte* inline_payload_of(int peer, Header* header) {
    return reinterpret_cast<std::byte*>(header) +
           (link(peer).ring ? head_bytes_ - Ring::mark_bytes : header_bytes);
  }

  // The channel's broadcast, which only the whole mesh can use.

  bool has_broadcast() const { return broadcast_ != nullptr; }
  std::byte* broadcast_buffer() const { return broadcast_buffer_; }
  void begin_broadcast(Index bytes, int root) {
    channel_.begin_broadcast(*broadcast_, broadcast_buffer_, bytes, root);
  }
  bool is_broadcast_done(int root) { return is_done(broadcast_, root != rank ? root : (root + 1) % size()); }

  // As PolledLinks.

  Index piece_bytes() const { return piece_bytes_; }
  Index inline_bytes(int peer) { return link(peer).ring ? slot_bytes_ : inline_bytes_; }
  template <class A>
  static void launch(const Batch& batch) {
    host::Kernels<A>::run(batch);
  }

  template <class A>
  void launch_packing(const Batch& batch) {
    is_shared_ ? filler_.run<A>(batch) : launch<A>(batch);
  }

  bool has_slots(int peer, Index width) { return link(peer).ring && width <= slot_bytes_; }
  std::byte* free_slot(int peer) { return payload_of(link(peer).ring.back(), peer); }
  void send_slot(int peer) { link(peer).ring.push(); }
  std::byte* full_slot(int peer) { return payload_of(link(peer).ring.front(), peer); }
  /// Gives the oldest slot or header back to its sender.
  void release(int peer) {
    if (link(peer).ring) link(peer).ring.pop();
  }

  bool may_send(int peer, Index step) { return is_done(link(peer).out.pieces[step % depth], peer); }
  void send(int peer, Index step, std::byte* data, Index bytes) {
    channel_.begin(*link(peer).out.pieces[step % depth], data, bytes, link(peer).tag);
    is_sending_ = true;
  }
  void expect(int peer, Index step, std::byte* data, Index bytes) {
    channel_.begin(*link(peer).in.pieces[step % depth], data, bytes, tag_);
  }
  bool has_come(int peer, Index step) { return is_done(link(peer).in.pieces[step % depth], peer); }
  bool all_sent() {
    for (int peer = 0; is_sending_ && peer < size(); ++peer) {
      if (peer == rank) continue;
      if (!is_done(link(peer).out.post, peer)) return false;
      for (Transfer* piece : link(peer).out.pieces)
        if (!is_done(piece, peer)) return false;
    }
    is_sending_ = false;
    return true;
  }

 private:
  static constexpr Index header_bytes = round_up(sizeof(Header), host::line_bytes);

  struct Introduction {
    std::uint64_t members;
    Index rings;  ///< their offset in the rank's segment
    Index message_bytes;
    int tag;        ///< of messages to the rank
    bool is_short;  ///< of memory for its rings, so no member uses any
  };

  /// How the members lie on hosts.
  struct HostPlacement {
    std::vector<int> local_ranks;  ///< each member's number among those of its host
    Index neighbours;
    Index most_neighbours;  ///< of any member
    bool one_host;

    HostPlacement(const Host& host, const detail::Communicator& group) {
      std::map<int, int> on_host;
      local_ranks.reserve(group.members.size());
      for (const int member : group.members) local_ranks.push_back(on_host[host.host_of(member)]++);
      neighbours = on_host[host.host_of(group.member(group.rank))] - 1;
      most_neighbours = *std::ranges::max_element(local_ranks);
      one_host = on_host.size() == 1;
    }

    int of(int rank) const { return local_ranks[static_cast<std::size_t>(rank)]; }
  };

  struct Direction {
    Header* header = nullptr;
    Transfer* post = nullptr;
    Transfer* pieces[depth] = {};
  };

  struct Link {
    Ring ring;
    int tag = 0;
    bool always_compares = false;
    Direction out;
    Direction in;
  };

  Link& link(int peer) { return links_[static_cast<std::size_t>(peer)]; }

  std::vector<Introduction> introduce(Index rings, bool is_short, const char* call, Timeout timeout) {
    const std::string_view roll(reinterpret_cast<const char*>(members.data()), members.size() * sizeof(int));
    const Introduction own{digest_of(roll), rings, connection.message_bytes, tag_, is_short};
    std::vector<Introduction> all = connection.gather(*this, own, call, timeout);
    for (int peer = 0; peer < size(); ++peer) {
      const Introduction& theirs = all[static_cast<std::size_t>(peer)];
      if (theirs.members != own.members)
        connection.fail({Failure::mismatch, text({"ranks disagree: rank ", member(rank), " and rank ",
                                                  member(peer), " make different sub-meshes.", same_calls})});
      piece_bytes_ = lesser(piece_bytes_, theirs.message_bytes);
      link(peer).tag = theirs.tag;
    }
    return all;
  }

  void add_rings(const HostPlacement& placement, const std::vector<Introduction>& all) {
    const auto ring = [&](int from, int to) {
      const int number = placement.of(to) - (to > from ? 1 : 0);
      return connection.host.segment_of(member(from)) + all[static_cast<std::size_t>(from)].rings +
             number * Ring::bytes_for(head_bytes_ + slot_bytes_);
    };
    for (int peer = 0; peer < size(); ++peer)
      if (peer != rank && connection.host.is_near(member(peer)))
        link(peer).ring = Ring(ring(rank, peer), ring(peer, rank), head_bytes_ + slot_bytes_);
  }

  /// Peers with a ring get them too, for elements that are larger than their slots.
  void add_transfers() {
    inline_bytes_ = lesser(piece_bytes_, lesser(Tuning::all_inline_bytes / size(), Tuning::inline_bytes));
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank) continue;
      for (const bool incoming : {false, true}) {
        Direction& direction = incoming ? link(peer).in : link(peer).out;
        if (!link(peer).ring)
          direction.header = ::new (channel_.add_buffer(header_bytes + inline_bytes_)) Header;
        direction.post = &channel_.add_transfer(member(peer), incoming, false);
        for (Transfer*& piece : direction.pieces)
          piece = &channel_.add_transfer(member(peer), incoming, true);
      }
    }
    if (is_shared_ || size() < channel_.size() || !std::ranges::is_sorted(members)) return;
    broadcast_ = &channel_.add_transfer(rank, false, false);
    broadcast_buffer_ = channel_.add_buffer(Tuning::broadcast_bytes);
  }

  void connect_all(const HostPlacement& placement) {
    for (int peer = 0; peer < size(); ++peer)
      link(peer).always_compares = connection.host.is_near(member(peer));
    for (int peer = 1, before = 0; peer < size(); ++peer) {
      if (placement.of(peer) > 0) continue;
      if (peer == rank || before == rank) link(peer == rank ? before : peer).always_compares = true;
      before = peer;
    }
  }

  bool is_done(Transfer* transfer, int peer) { return unless_waiting(channel_.is_done(*transfer), peer); }
  Header* in_slot(std::byte* slot, int peer, bool to_begin) {
    return unless_waiting(slot != nullptr, peer, to_begin)
               ? reinterpret_cast<Header*>(slot + Ring::mark_bytes)
               : nullptr;
  }
  std::byte* payload_of(std::byte* slot, int peer) {
    return unless_waiting(slot != nullptr, peer) ? slot + head_bytes_ : nullptr;
  }

  C& channel_;
  std::vector<Link> links_;
  SlotFiller filler_;
  Transfer* broadcast_ = nullptr;
  std::byte* broadcast_buffer_ = nullptr;
  int tag_ = connection.new_tag();
  bool is_shared_ = false;
  bool is_sending_ = false;
  Index head_bytes_ = 0;  // of a slot, before its payload
  Index slot_bytes_ = 0;  // of its payload
  Index piece_bytes_ = INT64_MAX;
  Index inline_bytes_ = 0;  // on the channel
};

}  // namespace shardwright::detail::processes
