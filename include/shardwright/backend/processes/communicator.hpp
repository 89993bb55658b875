// SPDX-License-Identifier: MIT
// A mesh or a sub-mesh as one rank sees it: a link to each peer, which is a ring if they share memory and
// otherwise the channel. Links keep order, so a communicator's calls take them one at a time.
#pragma once

#include "shardwright/backend/processes/connection.hpp"
#include "shardwright/backend/processes/ring.hpp"

namespace shardwright::detail::processes {

struct Tuning {
  /// Within a host, a ring stays in cache. Between hosts, slots are as large as messages.
  static constexpr Index slot_bytes = 256 << 10;
  static constexpr Index message_bytes = 1 << 20;
  /// Slots shrink, down to `least_slot_bytes`, to keep one rank's rings in a communicator within this.
  static constexpr Index rings_bytes = 4 << 20;
  static constexpr Index least_slot_bytes = 8 << 10;
  /// It is more than on threads, since private buffers are copied twice in any case.
  static constexpr Index eager_bytes = least_slot_bytes;
  /// Up to here, copying a piece in and out of a header on the channel costs less than a message of its own.
  static constexpr Index inline_bytes = 256 << 10;
  static constexpr Index all_inline_bytes = 1 << 20;
  /// Up to here MPI_Ibcast takes about 0.75 of the time of our two rounds. Above it, either can win.
  static constexpr Index broadcast_bytes = 16 << 10;
};

/// Where a rank that lets its peers address its buffers keeps their descriptors, in its own address space.
struct Descriptors {
  const Buffer* buffers = nullptr;
  const RowRange* ranges = nullptr;
  std::byte* workspace = nullptr;
  const std::byte* segment = nullptr;
};

/// What a rank tells a peer at the start of a call. One that knows the version reads only the front.
struct Header {
  struct Front {
    std::uint64_t call = 0;
    std::uint64_t version = 0;
    unsigned access = 0;       ///< the set of PeerAccess that the rank offers
    bool has_payload = false;  ///< the first piece of the rank's stream comes with it
  } front;

  std::byte gap[apart] = {};      ///< from the line that the peer polls
  std::uint64_t written_for = 0;  ///< the version of all that follows, which need not be written again
  Descriptors descriptors;
  CallHeader details;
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
  bool is_shared = false;         ///< every link is a ring
  Transfer* broadcast = nullptr;  ///< for the channel's own, which only the whole mesh can use
  std::byte* broadcast_buffer = nullptr;

  /// Collective over `group`.
  Communicator(Connection<C>& shared, detail::Communicator group, const char* call, Timeout timeout)
      : detail::Communicator(std::move(group)),
        connection(shared),
        channel_(shared.channel()),
        tag_(shared.new_tag()) {
    std::map<int, int> on_host;
    Index most_neighbours = 0;  // of any member
    for (const int peer : members) {
      links_.push_back({.local_rank = on_host[connection.host.host_of(peer)]++,
                        .always_compares = connection.host.is_near(peer)});
      most_neighbours = greater(most_neighbours, links_.back().local_rank);
    }
    const Index neighbours = on_host[connection.host.host_of(member(rank))] - 1;
    const bool one_host = on_host.size() == 1;
    const Index payload =
        std::clamp(Tuning::rings_bytes / depth / greater(most_neighbours, 1) / 4096 * 4096,
                   Tuning::least_slot_bytes, one_host ? Tuning::slot_bytes : Tuning::message_bytes);
    Heap& heap = connection.host.heap;
    const Heap::Block rings =
        neighbours > 0 ? heap.take_pages(neighbours * Ring::bytes_for(head_bytes + payload)) : Heap::Block{};
    const Index offset = rings.data != nullptr ? heap.offset_of(rings.data) : 0;
    if (introduce(offset, neighbours > 0 && rings.data == nullptr, call, timeout) && most_neighbours > 0) {
      slot_bytes_ = payload;
      add_rings();
    } else if (rings.data != nullptr) {
      heap.give(rings);
    }
    is_shared = size() == 1 || (slot_bytes_ > 0 && one_host);
    add_transfers();
    chain_hosts();
  }

  /// Of a pair. It waits for nobody: its tags are fixed, and the first of the two to come makes both rings.
  Communicator(Connection<C>& shared, detail::Communicator group, Index most_message_bytes)
      : detail::Communicator(std::move(group)),
        connection(shared),
        channel_(shared.channel()),
        tag_(shared.pair_tag(rank)),
        message_bytes_(most_message_bytes) {
    links_.grow_to(2);
    Link& link = links_[1 - rank];
    link.theirs.tag = shared.pair_tag(1 - rank);
    link.always_compares = true;
    // No stream goes back to the sender.
    constexpr Index slots[] = {head_bytes + Tuning::slot_bytes, head_bytes + Tuning::eager_bytes};
    const Index first = Ring::bytes_for(slots[0]);
    if (std::byte* const rings =
            connection.host.memory_of_pair(member(0), member(1), first + Ring::bytes_for(slots[1]))) {
      link.ring = Ring(rings + rank * first, rings + (1 - rank) * first, slots[rank], slots[1 - rank]);
      slot_bytes_ = Tuning::slot_bytes;
      is_shared = true;
    }
    add_transfers();
  }

  /// The lowest that any member allows.
  Index message_bytes() const { return message_bytes_; }

  /// Whether the two compare every call, even one that moves nothing between them. These pairs connect all
  /// ranks, so no disagreement goes unseen: those of one host, and the first ranks of successive hosts.
  bool always_compares_with(int peer) { return links_[peer].always_compares; }

  // Headers. One is null if it has not come, or if there is no room for it yet.

  Header* blank_header(int peer) {
    Link& to = links_[peer];
    return as_header(to.ring ? in_slot(to.ring.back(), Ring::mark_bytes, peer) : to.out.header);
  }
  void send_header(int peer, Index payload_bytes) {
    Link& to = links_[peer];
    if (to.ring) return to.ring.push();
    channel_.begin(*to.in.post, to.in.header, header_bytes + inline_bytes_, tag_);
    channel_.begin(*to.out.post, to.out.header, header_bytes + payload_bytes, to.theirs.tag);
    is_sending_ = true;
  }
  /// Takes the start of the next slot back from the peer's cache, while there is nothing else to do.
  void warm(int peer, Index bytes) {
    std::byte* const slot = links_[peer].ring ? links_[peer].ring.back() : nullptr;
    for (Index at = 0; slot != nullptr && at < lesser(bytes, prefetch_bytes); at += host::line_bytes)
      __builtin_prefetch(slot + head_bytes + at, 1);
  }
  /// @pre This rank has sent its own.
  Header* header_from(int peer) {
    Link& from = links_[peer];
    if (from.ring) return as_header(in_slot(from.ring.front(), Ring::mark_bytes, peer, true));
    return unless_waiting(channel_.is_done(*from.in.post), peer, true) ? as_header(from.in.header) : nullptr;
  }
  std::byte* inline_payload_of(int peer, Header* header) {
    return reinterpret_cast<std::byte*>(header) +
           (links_[peer].ring ? head_bytes - Ring::mark_bytes : header_bytes);
  }

  // As PolledLinks.

  Index piece_bytes() const { return slot_bytes_ > 0 ? lesser(slot_bytes_, message_bytes_) : message_bytes_; }
  bool is_one_ring() const { return is_pair && is_shared; }
  Index inline_bytes(int peer) { return links_[peer].ring ? slot_bytes_ : inline_bytes_; }
  template <class A>
  static void launch(const Batch& batch) {
    host::Kernels<A>::run(batch);
  }
  template <class A>
  void launch_packing(const Batch& batch) {
    is_shared ? filler_.run<A>(batch) : launch<A>(batch);
  }

  bool has_slots(int peer, Index width) { return links_[peer].ring && width <= slot_bytes_; }
  std::byte* free_slot(int peer) { return in_slot(links_[peer].ring.back(), head_bytes, peer); }
  void send_slot(int peer) { links_[peer].ring.push(); }
  std::byte* full_slot(int peer) { return in_slot(links_[peer].ring.front(), head_bytes, peer); }
  /// Gives the oldest slot or header back to its sender.
  void release(int peer) {
    if (links_[peer].ring) links_[peer].ring.pop();
  }

  bool is_done(Transfer* transfer, int peer) { return unless_waiting(channel_.is_done(*transfer), peer); }
  bool may_send(int peer, Index step) { return is_done(links_[peer].out.pieces[step % depth], peer); }
  void send(int peer, Index step, std::byte* data, Index bytes) {
    channel_.begin(*links_[peer].out.pieces[step % depth], data, bytes, links_[peer].theirs.tag);
    is_sending_ = true;
  }
  void expect(int peer, Index step, std::byte* data, Index bytes) {
    channel_.begin(*links_[peer].in.pieces[step % depth], data, bytes, tag_);
  }
  bool has_come(int peer, Index step) { return is_done(links_[peer].in.pieces[step % depth], peer); }
  bool all_sent() {
    for (int peer = 0; is_sending_ && peer < size(); ++peer) {
      if (peer == rank) continue;
      if (!is_done(links_[peer].out.post, peer)) return false;
      for (Transfer* piece : links_[peer].out.pieces)
        if (!is_done(piece, peer)) return false;
    }
    is_sending_ = false;
    return true;
  }

 private:
  static constexpr Index header_bytes = round_up(sizeof(Header), host::line_bytes);
  static constexpr Index head_bytes = round_up(Ring::mark_bytes + Index{sizeof(Header)}, apart);  // of a slot

  struct Introduction {
    std::uint64_t members;
    Index rings;  ///< their offset in the rank's segment
    Index message_bytes;
    int tag;        ///< of messages to the rank
    bool is_short;  ///< of memory for its rings, so no member uses any
  };

  struct Direction {
    std::byte* header = nullptr;
    Transfer* post = nullptr;
    Transfer* pieces[depth] = {};
  };

  struct Link {
    Ring ring = {};
    Introduction theirs = {};
    int local_rank = 0;  ///< the peer's number among the members on its host
    bool always_compares = false;
    Direction out = {};
    Direction in = {};
  };

  /// Whether every member has its rings.
  bool introduce(Index rings, bool is_short, const char* call, Timeout timeout) {
    const std::string_view roll(reinterpret_cast<const char*>(members.begin()), members.all().size_bytes());
    const Introduction own{digest_of(roll), rings, connection.message_bytes, tag_, is_short};
    const List<Introduction> all = connection.gather(*this, own, call, timeout);
    for (int peer = 0; peer < size(); ++peer) {
      const Introduction& theirs = links_[peer].theirs = all[peer];
      if (theirs.members != own.members)
        connection.fail({Failure::mismatch, text({"ranks disagree: rank ", member(rank), " and rank ",
                                                  member(peer), " make different sub-meshes.", same_calls})});
      message_bytes_ = lesser(message_bytes_, theirs.message_bytes);
    }
    return std::ranges::none_of(all, &Introduction::is_short);
  }

  void add_rings() {
    const auto ring = [&](int from, int to) {
      const int number = links_[to].local_rank - (to > from ? 1 : 0);
      return connection.host.segment_of(member(from)) + links_[from].theirs.rings +
             number * Ring::bytes_for(head_bytes + slot_bytes_);
    };
    for (int peer = 0; peer < size(); ++peer)
      if (peer != rank && connection.host.is_near(member(peer)))
        links_[peer].ring = Ring(ring(rank, peer), ring(peer, rank), head_bytes + slot_bytes_);
  }

  /// Peers with a ring get them too, for elements that are larger than their slots.
  void add_transfers() {
    inline_bytes_ = lesser(piece_bytes(), lesser(Tuning::all_inline_bytes / size(), Tuning::inline_bytes));
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank) continue;
      for (const bool incoming : {false, true}) {
        Direction& direction = incoming ? links_[peer].in : links_[peer].out;
        if (!links_[peer].ring)
          ::new (direction.header = channel_.add_buffer(header_bytes + inline_bytes_)) Header;
        direction.post = &channel_.add_transfer(member(peer), incoming, false);
        for (Transfer*& piece : direction.pieces)
          piece = &channel_.add_transfer(member(peer), incoming, true);
      }
    }
    if (is_shared || is_pair || size() < channel_.size() || !std::ranges::is_sorted(members)) return;
    broadcast = &channel_.add_transfer(rank, false, false);
    broadcast_buffer = channel_.add_buffer(Tuning::broadcast_bytes);
  }

  /// Has the first ranks of hosts that follow each other compare every call.
  void chain_hosts() {
    for (int peer = 1, before = 0; peer < size(); ++peer) {
      if (links_[peer].local_rank > 0) continue;
      if (peer == rank || before == rank) links_[peer == rank ? before : peer].always_compares = true;
      before = peer;
    }
  }

  static Header* as_header(std::byte* bytes) { return reinterpret_cast<Header*>(bytes); }
  /// `offset` bytes into `slot`; or null, if that is.
  std::byte* in_slot(std::byte* slot, Index offset, int peer, bool to_begin = false) {
    return unless_waiting(slot != nullptr, peer, to_begin) ? slot + offset : nullptr;
  }

  C& channel_;
  List<Link> links_;
  SlotFiller filler_;
  int tag_;
  bool is_sending_ = false;
  Index slot_bytes_ = 0;  // of a slot's payload
  Index message_bytes_ = INT64_MAX;
  Index inline_bytes_ = 0;  // on the channel
};

}  // namespace shardwright::detail::processes
