// SPDX-License-Identifier: MIT
// A channel for the processes back end whose ranks are threads. A send is a copy into a queue, and is done at
// once.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <shardwright/backend/processes/backend.hpp>
#include <shardwright/plan/hosts.hpp>

namespace testing {

class MemoryChannel {
  using Cause = shardwright::detail::Cause;
  using Index = shardwright::detail::Index;
  using Bytes = std::vector<std::byte>;

 public:
  /// What one rank has sent another. No lock is shared by more than a pair, since TSan takes each for a proof
  /// that what came before it is in order.
  struct Link {
    std::mutex mutex;
    std::map<int, std::map<long, Bytes>> messages;  ///< by tag, and then by number
    bool stopped = false;
    bool threw = false;
    std::optional<Cause> cause;
  };

  struct Network {
    explicit Network(int size) : ranks(size), links(static_cast<std::size_t>(size * size)) {}

    int ranks;
    std::vector<Link> links;
  };

  struct Transfer {
    int peer = 0;
    bool incoming = false;
    bool pending = false;
    std::byte* data = nullptr;
    Index bytes = 0;
    int tag = 0;
    long number = 0;
  };

  static constexpr int largest_tag = 100;
  const shardwright::detail::Timeout timeout = std::chrono::seconds(60);
  Index bytes_sent = 0;
  /// Runs after a poll that finds nothing, where an MPI may give up the processor.
  std::function<void()> after_miss;

  MemoryChannel(Network& network, int rank) : network_(network), rank_(rank) {}
  MemoryChannel(const MemoryChannel&) = delete;
  MemoryChannel& operator=(const MemoryChannel&) = delete;
  ~MemoryChannel() { stop(nullptr); }

  int rank() const { return rank_; }
  int size() const { return network_.ranks; }

  Transfer& add_transfer(int peer, bool incoming, bool) {
    return transfers_.emplace_back(Transfer{peer, incoming});
  }
  std::byte* add_buffer(Index bytes) { return buffers_.emplace_back(bytes, 1, true).data(); }

  void begin(Transfer& transfer, std::byte* data, Index bytes, int tag) {
    const long number = numbers_[{transfer.peer, transfer.incoming, tag}]++;
    transfer = {transfer.peer, transfer.incoming, transfer.incoming, data, bytes, tag, number};
    if (transfer.incoming) return;
    bytes_sent += bytes;
    Link& to = link(rank_, transfer.peer);
    const std::lock_guard lock(to.mutex);
    to.messages[tag][number].assign(data, data + bytes);
  }

  void begin_broadcast(Transfer& transfer, std::byte* data, Index bytes, int root) {
    for (int peer = 0; peer < size(); ++peer)
      if (peer != rank_ && (peer == root || rank_ == root))
        begin(transfer = {peer, peer == root}, data, bytes, broadcast_tag);
  }

  bool is_done(Transfer& transfer) {
    if (!transfer.pending) return true;
    Link& from = link(transfer.peer, rank_);
    std::unique_lock lock(from.mutex);
    const auto message = from.messages[transfer.tag].extract(transfer.number);
    lock.unlock();
    if (message.empty() && after_miss) after_miss();
    if (message.empty()) return false;
    if (std::ssize(message.mapped()) > transfer.bytes)
      throw std::length_error("a message is longer than its receive");
    std::ranges::copy(message.mapped(), transfer.data);
    transfer.pending = false;
    return true;
  }

  void listen() {
    for (int peer = 0; peer < size() && !trouble_; ++peer) {
      const std::lock_guard lock(link(peer, rank_).mutex);
      trouble_ = link(peer, rank_).cause;
    }
  }
  bool has_left(int peer) {
    Link& from = link(peer, rank_);
    const std::lock_guard lock(from.mutex);
    return from.stopped &&
           (stopped_ || std::ranges::all_of(from.messages, [](auto& tag) { return tag.second.empty(); }));
  }
  bool has_thrown(int peer) {
    const std::lock_guard lock(link(peer, rank_).mutex);
    return link(peer, rank_).threw;
  }
  const std::optional<Cause>& trouble() const { return trouble_; }
  static bool has_died(int) { return false; }
  static bool is_finalized() { return false; }
  static const char* obstacle_to_threads() { return nullptr; }

  void stop(const Cause* cause) {
    if (std::exchange(stopped_, true)) return;
    for (int peer = 0; peer < size(); ++peer) {
      Link& to = link(rank_, peer);
      const std::lock_guard lock(to.mutex);
      to.stopped = true;
      to.threw = std::uncaught_exceptions() > 0;
      if (cause != nullptr) to.cause = *cause;
    }
  }

  // It touches a rank's memory only within that rank's own calls, so it never holds any.
  static void drain() {}
  static bool holds(const std::byte*, Index) { return false; }
  static std::string held_text() { return {}; }
  static void keep(const std::shared_ptr<void>&) {}

 private:
  static constexpr int broadcast_tag = shardwright::detail::processes::first_tag - 1;

  Link& link(int from, int to) {
    const int number = from * size() + to;
    return network_.links[static_cast<std::size_t>(number)];
  }

  Network& network_;
  int rank_;
  std::deque<Transfer> transfers_;
  std::vector<shardwright::detail::host::Memory> buffers_;
  std::map<std::tuple<int, bool, int>, long> numbers_;  // of the next message, by peer, direction and tag
  std::optional<Cause> trouble_;
  bool stopped_ = false;
};

}  // namespace testing
