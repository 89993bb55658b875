// SPDX-License-Identifier: MIT
// A channel between the processes of one host that needs no engine. Each rank has a small segment for it,
// with a control block and a ring to every peer. Peers keep their mappings, so what a rank has sent outlives
// it.
#pragma once

#include <exception>

#include "shardwright/backend/processes/ring_channel.hpp"
#include "shardwright/backend/processes/segment.hpp"

namespace shardwright::detail::processes {

/// A processes::Channel.
class LocalChannel : public RingChannel {
 public:
  /// Collective. `gather(own)` returns every rank's SegmentName.
  LocalChannel(int rank, int ranks, Timeout deadline, const auto& gather)
      : RingChannel(rank, ranks, deadline,
                    greater(all_slots_bytes / Ring::depth / ranks / Index{apart}, 2) * Index{apart}),
        segments_(static_cast<std::size_t>(ranks)) {
    const Index bytes = round_up(ring_offset(ranks), Segment::page_bytes());
    const Segment& own = add_segment(rank, bytes, ranks);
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
    if (segment(rank()).is_own()) stop(nullptr);
  }

  void listen() {
    advance_all();
    for (int peer = 0; peer < size() && !trouble(); ++peer)
      if (const ControlBlock& block = control_block(peer); block.stopped.load() && block.failed)
        set_trouble(block.cause.read());
  }
  /// One poll takes in all that it has sent, so that need not be asked.
  bool has_left(int peer) const { return control_block(peer).stopped.load(); }
  bool has_thrown(int peer) const { return control_block(peer).threw; }
  bool has_died(int peer) const { return !segment(peer).is_kept() && !control_block(peer).stopped.load(); }

  void stop(const Cause* cause) {
    if (std::exchange(stopped_, true)) return;
    halt();
    ControlBlock& own = control_block(rank());
    own.threw = std::uncaught_exceptions() > exceptions_;
    own.failed = cause != nullptr;
    if (own.failed) own.cause.write(*cause);
    own.stopped.store(true);
  }

  /// Collective over the ranks that still have the channel, and returns them. All get the same answer: a rank
  /// counts if it has reached this round, and one that is gone can no longer do so.
  List<int> survivors() {
    const int round = ++control_block(rank()).round;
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
        {segment(0).name().process, ".", segment(0).name().inode, ".", control_block(rank()).round.load()});
  }

 private:
  static constexpr const char* opening = "processes::make_mesh: ";
  static constexpr Index all_slots_bytes = 256 << 10;

  struct alignas(apart) ControlBlock {
    std::atomic<bool> stopped;  ///< after the rest is written
    std::atomic<int> round;     ///< how often it has called `survivors`
    int ranks;
    bool threw;
    bool failed;
    SharedCause cause;
  };

  const Segment& add_segment(int peer, const auto&... arguments) {
    return *(segments_[static_cast<std::size_t>(peer)] = std::make_unique<Segment>(arguments...));
  }
  const Segment& segment(int peer) const { return *segments_[static_cast<std::size_t>(peer)]; }
  ControlBlock& control_block(int peer) const {
    return *reinterpret_cast<ControlBlock*>(segment(peer).data());
  }
  Index ring_offset(int peer) const {
    return Index{sizeof(ControlBlock)} + peer * Ring::bytes_for(slot_bytes);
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
    if (name.host != segment(rank()).name().host)
      refuse(Failure::usage, {"rank ", rank(), " and rank ", peer,
                              " are on different hosts or containers. This back end serves one host."});
    std::byte* const theirs = add_segment(peer, name).data();
    if (theirs == nullptr)
      refuse(Failure::peer, {"rank ", rank(), " cannot map the memory of rank ", peer,
                             ", which has ended or failed, or belongs to another user."});
    if (control_block(peer).ranks != size())
      refuse(Failure::mismatch, {"rank ", rank(), " and rank ", peer, " disagree on the number of ranks."});
    add_ring(peer, segment(rank()).data() + ring_offset(peer), theirs + ring_offset(rank()));
  }

  std::vector<std::unique_ptr<Segment>> segments_;
  int exceptions_ = std::uncaught_exceptions();
  bool stopped_ = false;
};

}  // namespace shardwright::detail::processes
