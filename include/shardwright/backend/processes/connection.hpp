// SPDX-License-Identifier: MIT
// What all of one rank's meshes on one communicator share: the ways to its peers, waiting with a deadline,
// and their failure.
#pragma once

#include <exception>
#include <numeric>

#include "shardwright/backend/processes/host.hpp"

namespace shardwright::mpi {

/// Ranks may differ in it.
struct Config {
  /// The most shared memory that this rank takes, for its tensors and its rings. Past it, tensors are private
  /// and messages go through MPI. With 0, all of them do.
  std::int64_t shared_bytes = INT64_MAX;
  /// Moves are cut into pieces of at most this, or of one element. The lowest of any rank holds.
  std::int64_t message_bytes = 1 << 20;
};

}  // namespace shardwright::mpi

namespace shardwright::detail::mpi {

using shardwright::mpi::Config;

/// Ranks that make calls together, and which of them holds this one up.
struct Party {
  std::vector<int> members;  ///< as ranks of the channel
  int rank = 0;
  int awaited = 0;       ///< set by each poll that finds nothing
  bool unheard = false;  ///< it has not begun the call, as far as this rank knows

  int size() const { return static_cast<int>(members.size()); }
  int member(int peer) const { return members[static_cast<std::size_t>(peer)]; }

  /// `ready`, noting who is awaited if it is not.
  bool unless_waiting(bool ready, int peer, bool to_begin = false) {
    if (!ready) {
      awaited = peer;
      unheard = to_begin;
    }
    return ready;
  }
};

class Connection {
  const std::shared_ptr<Channel> channel_;

 public:
  const Config config;
  Host host;
  RequestList requests;  ///< each has its Party as its group
  std::uint64_t versions = 0;

  Connection(MPI_Comm borrowed, const Config& settings, std::chrono::milliseconds timeout)
      : channel_(Channels::open(borrowed, timeout)),
        config(settings),
        host(channel_->rank(), channel_->size(), settings.shared_bytes) {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() { Channels::close(*channel_, std::uncaught_exceptions() > exceptions_); }

  Channel& channel() const { return *channel_; }

  /// Collective. Returns every rank.
  Party open() {
    if (!poll_for(channel_->timeout, [&] { return channel_->try_to_open() || channel_->trouble(); }))
      fail({Failure::timeout, text({"mpi::make_mesh, rank ", channel_->rank(), " of ", channel_->size(),
                                    ": not every rank has come in ", channel_->timeout.count(),
                                    " ms. If one is only slow, raise Options::timeout."})});
    heed_channel();
    Party all{std::vector<int>(static_cast<std::size_t>(channel_->size())), channel_->rank()};
    std::iota(all.members.begin(), all.members.end(), 0);
    for (const int peer : all.members)
      for (const bool incoming : {false, true}) setup_.push_back(&channel_->add_transfer(peer, incoming));
    setup_buffer_ = channel_->add_buffer(Index{all.size()} * most_setup_bytes);

    const auto names = gather(all, host.name(), "mpi::make_mesh", channel_->timeout);
    host.settle(names, gather(all, host.map(names) ? 1 : 0, "mpi::make_mesh", channel_->timeout));
    return all;
  }

  /// Every member's `own`. It is for setting up, and goes through MPI.
  template <class T>
  std::vector<T> gather(Party& party, const T& own, const char* call, std::chrono::milliseconds timeout) {
    static_assert(sizeof(T) <= most_setup_bytes && std::is_trivially_copyable_v<T>);
    check();
    const auto place = [&](int peer) { return setup_buffer_ + peer * Index{sizeof(T)}; };
    const auto transfer = [&](int peer, bool incoming) -> Transfer& {
      return *setup_[2 * static_cast<std::size_t>(party.member(peer)) + (incoming ? 1 : 0)];
    };
    std::memcpy(place(party.rank), &own, sizeof(T));
    for (int peer = 0; peer < party.size(); ++peer) {
      if (peer == party.rank) continue;
      channel_->begin(transfer(peer, true), place(peer), sizeof(T), Channel::setup_tag);
      channel_->begin(transfer(peer, false), place(party.rank), sizeof(T), Channel::setup_tag);
    }
    const Signature signature{call, make_dims(party.size())};
    const Notice notice{&signature};
    const RequestState request{.group = &party, .notice = &notice, .timeout = timeout};
    wait(request, [&] {
      for (const bool incoming : {true, false})
        for (int peer = 0; peer < party.size(); ++peer)
          if (!party.unless_waiting(channel_->is_done(transfer(peer, incoming)), peer, incoming))
            return false;
      return true;
    });
    std::vector<T> all(party.members.size());
    std::memcpy(all.data(), setup_buffer_, all.size() * sizeof(T));
    return all;
  }

  int new_tag() {
    if (tags_ > Channel::largest_tag)
      detail::fail<LimitError>({"a mesh on MPI has at most ", Channel::largest_tag - Channel::first_free_tag,
                                " different sub-meshes."});
    return tags_++;
  }

  bool has_failed() const { return failure_.has_value(); }
  void check() {
    if (failure_ || host.has_failed() || channel_->is_finalized()) raise_why();
  }

  template <class Poll>
  void wait(const RequestState& request, const Poll& poll) {
    int gone = -1;
    requests.await(request, host.is_crowded(), poll, [&](WaitTimer& timer) { idle(request, timer, gone); });
  }

  /// Keeps the first cause and tells every rank. On return no peer touches this rank's buffers, and MPI holds
  /// none of them, unless the cause says so.
  [[gnu::cold, gnu::noinline]] void give_up(const Cause& cause) noexcept {
    if (failure_) return;
    Cause& kept = failure_.emplace(host.has_failed() ? host.cause() : cause);
    host.tell(kept);
    channel_->stop(&kept);
    const auto peers_have_stopped = [&] {
      channel_->drain();
      for (const RequestState* request = requests.first; request != nullptr; request = request->next)
        for (const int peer : static_cast<const Party*>(request->group)->members)
          if (peer != channel_->rank() && !host.is_near(peer) && !channel_->has_left(peer)) return false;
      return true;
    };
    const auto buffers_are_back = [&] {
      channel_->drain();
      return channel_->holder_of() == nullptr && host.busy_neighbour() < 0;
    };
    const std::chrono::milliseconds timeout =
        requests.first != nullptr ? requests.first->timeout : channel_->timeout;
    if (!channel_->is_finalized()) poll_for(grace(timeout), peers_have_stopped);
    if (requests.first != nullptr &&
        !poll_for(kept.kind == Failure::timeout ? grace(timeout) : timeout, buffers_are_back))
      kept.words += held_text();
    requests = {};
  }

  [[noreturn]] void fail(const Cause& cause) {
    give_up(cause);
    raise_why();
  }
  [[noreturn]] void fail(const Party& party, Failure kind, const std::string& words) {
    fail({kind, words + submesh_text(party.members, channel_->size())});
  }

 private:
  static constexpr Index most_setup_bytes = 64;
  static constexpr std::chrono::milliseconds look_for_deaths_after{20};

  [[noreturn, gnu::cold, gnu::noinline]] void raise_why() {
    if (!failure_)
      give_up(
          {Failure::usage, "this mesh cannot be used after MPI_Finalize. Its tensors can still be read."});
    const Cause cause = failure_.value_or(Cause{});
    raise_failure(cause.kind, cause.words, cause.code);
  }

  void heed_channel() {
    if (const std::optional<Cause>& trouble = channel_->trouble()) fail(*trouble);
  }

  std::string held_text() const {
    std::string words;
    if (const int peer = host.busy_neighbour(); peer >= 0)
      words = text({" Rank ", peer, " has stalled in mid-copy, and may yet write to rank ", channel_->rank(),
                    "'s output."});
    if (const Transfer* held = channel_->holder_of()) {
      char address[32];
      std::snprintf(address, sizeof(address), "%p", static_cast<const void*>(held->data));
      words += text(
          {" MPI cannot cancel rank ", channel_->rank(), "'s ", held->incoming ? "receive from" : "send to",
           " rank ", held->peer, ", and still holds ", held->bytes, " bytes at ", address,
           ". Keep the buffers that you gave this call until MPI_Finalize; the library keeps its own."});
    }
    return words;
  }

  /// `gone` is a peer that had left before the last poll.
  [[gnu::noinline]] void idle(const RequestState& request, WaitTimer& timer, int& gone) {
    check();
    const std::chrono::microseconds waited = timer.waited();
    if (waited >= yield_for) {
      channel_->listen();
      heed_channel();
      const Party& party = *static_cast<const Party*>(request.group);
      const int peer = party.awaited;
      const int member = party.member(peer);
      const auto blame = [&](const char* deed) { return waiting_text(request, party.rank, peer) + deed; };
      if (party.unheard && gone == peer)
        fail(party, Failure::peer,
             channel_->has_thrown(member) ? blame(", which threw and has left.")
                                          : left_text(request, party.rank, peer));
      if (waited >= look_for_deaths_after && host.has_died(member))
        fail(party, Failure::peer, blame(", whose process has ended."));
      if (WaitTimer::is_past(waited, request.timeout))
        fail(party, Failure::timeout, overdue_text(request, party.rank, peer));
      gone = channel_->has_left(member) ? peer : -1;
    }
    rest(waited);
  }

  std::optional<Cause> failure_;
  std::vector<Transfer*> setup_;  // to each rank, and from it
  std::byte* setup_buffer_ = nullptr;
  int tags_ = Channel::first_free_tag;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace shardwright::detail::mpi
