// SPDX-License-Identifier: MIT
// The ranks that share memory with this one: their segments, and the flags that make it safe to touch them.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "shardwright/backend/processes/heap.hpp"

namespace shardwright::detail::processes {

/// Ranks are numbered as on the channel.
class Host : Pinned {
 public:
  Heap heap;
  SegmentName name;  ///< of this rank's segment
  bool is_crowded = true;

  Host(int rank, int ranks, Index most_bytes) : segments_(static_cast<std::size_t>(ranks)), rank_(rank) {
    for (int peer = 0; peer < ranks; ++peer) first_on_host_.push_back(peer);
    const Segment& own = segments_[static_cast<std::size_t>(rank)].emplace(ranks > 1 ? most_bytes : 0, ranks);
    name = own.name();
    if (own.data() != nullptr) heap = Heap(own);
    if (heap.take_pages(Index{sizeof(ControlBlock)} + ranks * Index{sizeof(Index)}).data == nullptr)
      name.bytes = 0;
  }
  ~Host() {
    if (!neighbours_.empty() && segment(rank_).is_own()) control_block(rank_).left.store(true);
  }

  /// Maps the segments of this host, given every rank's name; false if one could not be.
  bool map(const List<SegmentName>& names) {
    const auto on_machine = std::ranges::count(names, name.machine, &SegmentName::machine);
    is_crowded = on_machine > static_cast<Index>(std::thread::hardware_concurrency());
    for (int peer = 0; name.bytes > 0 && peer < names.size(); ++peer)
      if (peer != rank_ && names[peer].bytes > 0 && names[peer].host == name.host)
        if (segments_[static_cast<std::size_t>(peer)].emplace(names[peer]).data() == nullptr) return false;
    return true;
  }

  /// Given what `map` said on every rank. A host shares memory only if all its segments are mapped by all.
  void settle(const List<SegmentName>& names, const List<int>& mapped) {
    std::map<std::uint64_t, int> firsts;
    for (int peer = 0; peer < names.size(); ++peer)
      if (mapped[peer] == 0) firsts[names[peer].host] = -1;
    for (int peer = 0; peer < names.size(); ++peer) {
      if (names[peer].bytes == 0) continue;
      const int first = firsts.try_emplace(names[peer].host, peer).first->second;
      if (first >= 0) first_on_host_[peer] = first;
    }
    for (int peer = 0; peer < names.size(); ++peer)
      if (peer != rank_ && is_near(peer)) neighbours_.push_back(peer);
    if (!neighbours_.empty()) return;
    heap = {};
    segments_.clear();
  }

  /// The same for ranks that share memory.
  int host_of(int rank) const { return first_on_host_[rank]; }
  bool is_near(int rank) const { return host_of(rank) == host_of(rank_); }
  std::byte* segment_of(int rank) const { return segment(rank).data(); }

  /// Zeroed memory that the two have in common, or null for both. The first to ask takes it from its own
  /// heap.
  std::byte* memory_of_pair(int sender, int receiver, Index bytes) {
    if (!is_near(sender) || !is_near(receiver)) return nullptr;
    // A word for each receiver follows the control block: 0, or -1 for no memory, or its offset plus its
    // owner.
    auto& word = reinterpret_cast<std::atomic<Index>*>(&control_block(sender) + 1)[receiver];
    Index known = word.load();
    if (known == 0) {
      const Heap::Block block = heap.take_pages(bytes);
      const Index own = block.data == nullptr ? -1 : heap.offset_of(block.data) + (rank_ == sender ? 0 : 1);
      if (word.compare_exchange_strong(known, own)) return block.data;
      if (block.data != nullptr) heap.give(block);
    }
    return known < 0 ? nullptr : segment_of(known % 2 == 0 ? sender : receiver) + known / 2 * 2;
  }

  bool has_died(int rank) const {
    return rank != rank_ && is_near(rank) && !segment(rank).is_kept() && !control_block(rank).left.load();
  }

  std::atomic<bool>& busy() { return neighbours_.empty() ? busy_alone_ : control_block(rank_).busy; }

  /// Shows whom this rank waits for, or with -1 that it no longer does.
  void set_awaited(int rank) {
    if (std::exchange(awaited_, rank) != rank && !neighbours_.empty())
      control_block(rank_).awaited.store(rank + 1);
  }
  /// -1 if `rank` waits for nobody, or is on another host.
  int awaited_by(int rank) const { return is_near(rank) ? control_block(rank).awaited.load() - 1 : -1; }

  bool has_failed() const { return !neighbours_.empty() && control_block(rank_).told_by.load() != 0; }
  /// @pre has_failed()
  Cause cause() const { return control_block(control_block(rank_).told_by.load() - 1).cause.read(); }

  /// From here on no rank of the host begins to touch a peer's tensors. Call it once.
  void tell(const Cause& cause) const {
    if (neighbours_.empty()) return;
    ControlBlock& own = control_block(rank_);
    own.busy.store(false);
    own.cause.write(cause);
    for (const int peer : neighbours_) {
      int nobody = 0;
      control_block(peer).told_by.compare_exchange_strong(nobody, rank_ + 1);
    }
  }

  /// A rank that is still copying, or -1.
  int busy_neighbour() const {
    for (const int peer : neighbours_)
      if (control_block(peer).busy.load() && !has_died(peer)) return peer;
    return -1;
  }

 private:
  /// At the start of each segment.
  struct ControlBlock {
    alignas(apart) std::atomic<int> told_by;  ///< 1 + the rank whose block holds the cause of a failure
    std::atomic<bool> left;
    alignas(apart) std::atomic<bool> busy;
    std::atomic<int> awaited;  ///< 1 + the rank that it has long been waiting for
    SharedCause cause;
  };

  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): callers name only ranks of this host
  const Segment& segment(int rank) const { return *segments_[static_cast<std::size_t>(rank)]; }
  ControlBlock& control_block(int rank) const { return *reinterpret_cast<ControlBlock*>(segment_of(rank)); }

  std::vector<std::optional<Segment>> segments_;  // of this rank and its neighbours
  List<int> first_on_host_;
  List<int> neighbours_;
  int rank_;
  int awaited_ = -1;
  std::atomic<bool> busy_alone_{false};  // which no other rank reads
};

}  // namespace shardwright::detail::processes
