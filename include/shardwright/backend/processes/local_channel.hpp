// SPDX-License-Identifier: MIT
// A channel between the processes of one host that needs no engine. Each rank has a small segment for it,
// with a control block and a ring to every peer. Peers keep their mappings, so what a rank has sent outlives
// it.
#pragma once

#include <algorithm>
#include <deque>
#include <exception>
#include <list>
#include <vector>

#include "shardwright/backend/processes/channel.hpp"
#include "shardwright/backend/processes/ring.hpp"
#include "shardwright/backend/processes/segment.hpp"
#include "shardwright/kernels/host/memory.hpp"

namespace shardwright::detail::processes {

/// A processes::Channel.
class LocalChannel : Pinned {
 public:
  struct Transfer {
    int peer = 0;
    bool incoming = false;
    int pending = 0;  ///< messages
  };

  static constexpr int largest_tag = INT32_MAX;

  const Timeout timeout;

  /// Collective. `gather(own)` returns every rank's SegmentName.
  LocalChannel(int rank, int ranks, Timeout deadline, const auto& gather)
      : timeout(deadline),
        rank_(rank),
        slot_bytes_(greater(all_slots_bytes / Ring::depth / ranks / Index{apart}, 2) * Index{apart}),
        peers_(static_cast<std::size_t>(ranks)) {
    const Index bytes = round_up(ring_offset(ranks), Segment::page_bytes());
    const Segment& own = *(at(rank).segment = std::make_unique<Segment>(bytes, ranks));
    if (own.name().bytes < bytes || !own.reserve(0, bytes))
      fail<LimitError>({opening, "rank ", rank, " cannot get ", bytes,
                        " bytes of shared memory. Check /proc, and its limits on memory and files."});
    control_block(rank).ranks = ranks;
    const List<SegmentName> names = gather(own.name());
    if (names[rank].process != own.name().process || names[rank].inode != own.name().inode)
      refuse(Failure::usage, {"the all-gather did not put rank ", rank, "'s bytes in place ", rank, "."});
    for (int peer = 0; peer < ranks; ++peer)
      if (peer != rank) connect(peer, names[peer]);
  }

  /// A child of fork() must not speak for its parent.
  ~LocalChannel() {
    if (segment(rank_).is_own()) stop(nullptr);
  }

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

  void listen() {
    advance_all();
    for (int peer = 0; peer < size() && !trouble_; ++peer)
      if (const ControlBlock& block = control_block(peer); block.stopped.load() && block.failed)
        trouble_ = block.cause.read();
  }
  bool has_left(int peer) {
    if (!control_block(peer).stopped.load()) return false;
    return stopped_ || (at(peer).ring.front() == nullptr && at(peer).unexpected.empty());
  }
  bool has_thrown(int peer) const { return control_block(peer).threw; }
  bool has_died(int peer) const { return !segment(peer).is_kept() && !control_block(peer).stopped.load(); }
  const std::optional<Cause>& trouble() const { return trouble_; }
  static bool is_finalized() { return false; }
  static const char* obstacle_to_threads() { return nullptr; }

  void stop(const Cause* cause) {
    if (std::exchange(stopped_, true)) return;
    ControlBlock& own = control_block(rank_);
    own.threw = std::uncaught_exceptions() > exceptions_;
    own.failed = cause != nullptr;
    if (own.failed) own.cause.write(*cause);
    own.stopped.store(true);
  }

  // It touches a rank's memory only within that rank's own calls, and not at all once it has stopped.
  static void drain() {}
  static bool holds(const std::byte*, Index) { return false; }
  static std::string held_text() { return {}; }
  static void keep(const std::shared_ptr<void>&) {}

  /// Collective over the ranks that still have the channel, and returns them. All get the same answer: a rank
  /// counts if it has reached this round, and one that is gone can no longer do so.
  List<int> survivors() {
    const int round = ++control_block(rank_).round;
    List<int> found;
    WaitTimer timer;
    for (int peer = 0; peer < size(); ++peer) {
      const auto has_come = [&] { return control_block(peer).round.load() >= round; };
      while (!has_come() && segment(peer).is_kept())
        if (!timer.rests_within(timeout))
          raise(TimeoutError(timeout_text(
              text({"processes::survivors: rank ", peer, " is alive, but has not come"}), timeout)));
      if (has_come()) found.push_back(peer);
    }
    return found;
  }

  /// The same on every rank, and for no other round or channel that is open.
  std::string name() const {
    return text(
        {segment(0).name().process, ".", segment(0).name().inode, ".", control_block(rank_).round.load()});
  }

 private:
  static constexpr const char* opening = "processes::make_mesh: ";
  static constexpr int broadcast_tag = first_tag - 1;
  static constexpr Index all_slots_bytes = 256 << 10;

  struct alignas(apart) ControlBlock {
    std::atomic<bool> stopped;  ///< after the rest is written
    std::atomic<int> round;     ///< how often it has called `survivors`
    int ranks;
    bool threw;
    bool failed;
    SharedCause cause;
  };

  /// Follows the mark of each slot. A message takes as many slots as it needs, one after another.
  struct SlotHeader {
    Index bytes;  ///< of the whole message
    int tag;
  };
  static constexpr Index head_bytes = Ring::mark_bytes + Index{sizeof(SlotHeader)};

  struct Message {
    Transfer* transfer;
    std::byte* data;
    Index bytes;
    int tag;
    Index done = 0;
  };

  using Queue = std::vector<Message>;  // short, and it keeps its memory between calls

  struct Peer {
    std::unique_ptr<Segment> segment;
    Ring ring;
    Queue sends;
    Queue receives;
    std::string partial;  ///< the beginning of a message that no receive has asked for
    std::list<std::pair<int, std::string>> unexpected;  ///< whole ones, with their tags
  };

  Peer& at(int peer) { return peers_[static_cast<std::size_t>(peer)]; }
  const Segment& segment(int peer) const { return *peers_[static_cast<std::size_t>(peer)].segment; }
  ControlBlock& control_block(int peer) const {
    return *reinterpret_cast<ControlBlock*>(segment(peer).data());
  }
  Index ring_offset(int peer) const {
    return Index{sizeof(ControlBlock)} + peer * Ring::bytes_for(slot_bytes_);
  }

  /// Peers that have mapped this rank's segment by now get the same error.
  [[noreturn]] void refuse(Failure kind, std::initializer_list<Word> words) {
    const Cause cause{kind, opening + text(words)};
    stop(&cause);
    cause.raise();
  }

  void connect(int peer, const SegmentName& name) {
    if (name.bytes == 0)
      refuse(Failure::usage, {"the all-gather left place ", peer, " empty. Has the grid too many ranks?"});
    if (name.host != segment(rank_).name().host)
      refuse(Failure::usage, {"rank ", rank_, " and rank ", peer,
                              " are on different hosts or containers. This back end serves one host."});
    std::byte* const theirs = (at(peer).segment = std::make_unique<Segment>(name))->data();
    if (theirs == nullptr)
      refuse(Failure::peer, {"rank ", rank_, " cannot map the memory of rank ", peer,
                             ", which has ended or failed, or belongs to another user."});
    if (control_block(peer).ranks != size())
      refuse(Failure::mismatch, {"rank ", rank_, " and rank ", peer, " disagree on the number of ranks."});
    at(peer).sends.reserve(2 * Ring::depth);
    at(peer).receives.reserve(2 * Ring::depth);
    at(peer).ring = Ring(segment(rank_).data() + ring_offset(peer), theirs + ring_offset(rank_), slot_bytes_);
  }

  void post(Peer& peer, bool incoming, const Message& message) {
    ++message.transfer->pending;
    (incoming ? peer.receives : peer.sends).push_back(message);
    advance(peer);
  }

  void advance_all() {
    for (Peer& peer : peers_) advance(peer);
  }

  /// A message that nobody expects stays in the ring unless it is in the way of one that somebody does. So a
  /// sender cannot run far ahead of its receiver.
  void advance(Peer& peer) {
    while (!stopped_ && !peer.sends.empty() && send_slot(peer)) {
    }
    while (!stopped_ && !peer.receives.empty() && (take_unexpected(peer) || receive_slot(peer))) {
    }
  }

  bool send_slot(Peer& to) const {
    std::byte* const slot = to.ring.back();
    if (slot == nullptr) return false;
    Message& message = to.sends.front();
    const Index bytes = lesser(message.bytes - message.done, slot_bytes_ - head_bytes);
    ::new (slot + Ring::mark_bytes) SlotHeader{message.bytes, message.tag};
    std::copy_n(message.data + message.done, bytes, slot + head_bytes);
    to.ring.push();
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
    const Index bytes = lesser(header.bytes - done, slot_bytes_ - head_bytes);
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
    if (!trouble_)
      trouble_ = {Failure::mismatch, text({"ranks disagree: rank ", rank_, " expects at most ", receive.bytes,
                                           " bytes, and is sent ", bytes, "."})};
    stop(&*trouble_);
    return false;
  }

  static void complete(Queue& queue, Queue::iterator message) {
    --message->transfer->pending;
    queue.erase(message);
  }

  int rank_;
  Index slot_bytes_;
  std::vector<Peer> peers_;
  std::deque<Transfer> transfers_;
  List<host::Memory> buffers_;
  std::optional<Cause> trouble_;
  int exceptions_ = std::uncaught_exceptions();
  bool stopped_ = false;
};

}  // namespace shardwright::detail::processes
