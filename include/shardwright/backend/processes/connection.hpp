// SPDX-License-Identifier: MIT
// What all of one rank's meshes on one channel share: the ways to its peers, its requests and their failure.
#pragma once

#include "shardwright/backend/processes/channel.hpp"
#include "shardwright/backend/processes/host.hpp"

namespace shardwright::detail::processes {

/// What a wait has seen so far.
struct Watch {
  int gone = -1;  ///< a peer that had left before the last poll
  /// After word of a failure. A peer may have failed in its next call, having done its part in this one.
  int last_polls = 16;
  int suspect = 0;               ///< the peer whose process was last looked for, besides the awaited one's
  int dead_while_awaiting = -1;  ///< if that had ended, the peer that was awaited
};

template <Channel C>
class Connection {
  const std::shared_ptr<C> channel_;

 public:
  static constexpr const char* opening = "make_mesh";

  const Index message_bytes;
  Host host;
  detail::Communicator everyone = detail::Communicator::whole(channel_->rank(), channel_->size());
  RequestList requests;
  std::uint64_t versions = 0;

  /// Collective.
  Connection(std::shared_ptr<C> channel, Index shared_bytes, Index most_message_bytes)
      : channel_(std::move(channel)),
        message_bytes(most_message_bytes),
        host(channel_->rank(), channel_->size(), shared_bytes) {
    for (const int peer : everyone.members)
      for (const bool incoming : {false, true})
        setup_.push_back(&channel_->add_transfer(peer, incoming, false));
    setup_buffer_ = channel_->add_buffer(Index{everyone.size()} * most_setup_bytes);

    const auto names = gather(everyone, host.name, opening, channel_->timeout);
    host.settle(names, gather(everyone, host.map(names) ? 1 : 0, opening, channel_->timeout));
  }

  /// A child of fork() has no copy of the thread.
  ~Connection() {
    if (process_ != Segment::this_process())
      (void)progress_.release();  // NOLINT(bugprone-unused-return-value)
  }

  C& channel() const { return *channel_; }

  ProgressThread* progress() const { return progress_.get(); }
  void need_progress() {
    if (progress_ != nullptr) return;
    if (const char* const obstacle = channel_->obstacle_to_threads())
      detail::fail<UsageError>({"Options::background_progress: ", obstacle});
    progress_ = std::make_unique<ProgressThread>(
        [](void* own) {
          auto outcome = ProgressThread::Outcome::none_left;
          goes_well([&] { outcome = static_cast<Connection*>(own)->requests.advance_all(); });
          return outcome;
        },
        this);
  }

  /// Every member's `own`. It is for setting up, and goes through the channel.
  template <class T>
  List<T> gather(detail::Communicator& group, const T& own, const char* call, Timeout timeout) {
    static_assert(sizeof(T) <= most_setup_bytes && std::is_trivially_copyable_v<T>);
    check();
    const auto place = [&](int peer) { return setup_buffer_ + peer * Index{sizeof(T)}; };
    const auto transfer = [&](int peer, bool incoming) -> auto& {
      return *setup_[2 * group.member(peer) + (incoming ? 1 : 0)];
    };
    std::memcpy(place(group.rank), &own, sizeof(T));
    for (int peer = 0; peer < group.size(); ++peer) {
      if (peer == group.rank) continue;
      channel_->begin(transfer(peer, true), place(peer), sizeof(T), setup_tag);
      channel_->begin(transfer(peer, false), place(group.rank), sizeof(T), setup_tag);
    }
    const auto all_done = [&] {
      for (const bool incoming : {true, false})
        for (int peer = 0; peer < group.size(); ++peer)
          if (!group.unless_waiting(channel_->is_done(transfer(peer, incoming)), peer, incoming))
            return false;
      return true;
    };
    wait({.group = &group, .timeout = timeout}, all_done, call);
    List<T> all;
    for (int peer = 0; peer < group.size(); ++peer) std::memcpy(&all.push_back(own), place(peer), sizeof(T));
    return all;
  }

  /// Of all messages to a pair's sender, which is its rank 0, or to its receiver.
  static int pair_tag(int rank) { return setup_tag + 1 + rank; }
  int new_tag() {
    if (last_tag_ == C::largest_tag)
      detail::fail<LimitError>(
          {"this mesh can have at most ", C::largest_tag - pair_tag(1) - 1, " different sub-meshes."});
    return ++last_tag_;
  }

  bool has_failed() const { return failure_.is_set(); }
  void check() {
    if (has_failed() || host.has_failed() || channel_->is_finalized()) fail_as_told();
  }

  /// `setup` names a request that has no signature.
  template <class Poll>
  void wait(const RequestState& request, const Poll& poll, const char* setup = nullptr) {
    Watch seen;
    requests.await(request, host.is_crowded, poll, [&](WaitTimer& timer) {
      if (watch(request, setup, timer, seen)) timer.rest();
    });
    host.set_awaited(-1);
  }

  /// `seen` goes from one test of a request to the next.
  bool test(RequestState& request, Watch& seen) {
    if (!requests.test(request, host.is_crowded,
                       [&](WaitTimer& timer) { watch(request, nullptr, timer, seen); }))
      return false;
    host.set_awaited(-1);
    return true;
  }

  /// Keeps the first cause and tells every rank. On return no peer touches this rank's buffers, and the
  /// channel holds none of them, unless the cause says so.
  [[gnu::cold, gnu::noinline]] void give_up(const Cause& cause) noexcept {
    if (!failure_.set(host.has_failed() ? host.cause() : cause)) return;
    const Cause& kept = failure_.cause();
    host.tell(kept);
    channel_->stop(&kept);
    const auto peers_have_stopped = [&] {
      channel_->drain();
      for (const RequestState* request = requests.first; request != nullptr; request = request->next)
        for (const int peer : request->group->members)
          if (peer != channel_->rank() && !host.is_near(peer) && !channel_->has_left(peer) &&
              !channel_->has_died(peer))
            return false;
      return true;
    };
    const auto buffers_are_back = [&] {
      channel_->drain();
      return !channel_->holds(nullptr, INT64_MAX) && host.busy_neighbour() < 0;
    };
    const Timeout timeout = requests.first != nullptr ? requests.first->timeout : channel_->timeout;
    if (!channel_->is_finalized()) poll_for(grace(timeout), peers_have_stopped);
    if (requests.first != nullptr &&
        !poll_for(kept.kind == Failure::timeout ? grace(timeout) : timeout, buffers_are_back))
      failure_.add_words(stalled_text() + channel_->held_text());
    requests = {};
  }

  [[noreturn]] void fail(const Cause& cause) {
    give_up(cause);
    failure_.cause().raise();
  }

 private:
  static constexpr int setup_tag = first_tag;
  static constexpr Index most_setup_bytes = 64;
  static constexpr Timeout look_for_deaths_after{20};

  /// With the cause that this rank, its host or its channel already has.
  [[noreturn, gnu::cold, gnu::noinline]] void fail_as_told() {
    const ProgressLock lock(progress());
    fail(channel_->trouble().value_or(Cause{}));
  }

  std::string stalled_text() const {
    const int peer = host.busy_neighbour();
    return peer < 0 ? ""
                    : text({" Rank ", peer, " has stalled in mid-copy, and may yet write to rank ",
                            channel_->rank(), "'s output."});
  }

  /// A peer that is through with the opening may fail in its first call, while a slower one's part of the
  /// opening is still on its way here. That failure belongs to this rank's first call too.
  bool may_yet_open(const RequestState& request, const char* setup, WaitTimer& timer) {
    if (setup == nullptr || std::string_view(setup) != opening) return false;
    timer.measure();
    channel_->listen();
    const int member = request.group->member(request.group->awaited);
    return !timer.is_past(grace(request.timeout)) && !channel_->has_left(member) &&
           !channel_->has_died(member);
  }

  /// Raises if the request will never be complete. Returns whether to rest before the next poll.
  [[gnu::noinline]] bool watch(const RequestState& request, const char* setup, WaitTimer& timer,
                               Watch& seen) {
    if (has_failed() || channel_->is_finalized()) fail_as_told();
    if (host.has_failed() || channel_->trouble()) {
      if (may_yet_open(request, setup, timer)) return true;
      if (seen.last_polls-- == 0) fail_as_told();
      return false;
    }
    if (timer.measure() >= WaitTimer::yield_for) {
      channel_->listen();
      if (channel_->trouble()) return false;
      const detail::Communicator& group = *request.group;
      const int peer = group.awaited;
      const int member = group.member(peer);
      host.set_awaited(member);
      const auto call = [&] { return setup != nullptr ? std::string(setup) : to_text(*request.signature); };
      const auto blame = [&](const char* deed) { return waiting_text(call(), group, peer) + deed; };
      if (group.unheard && seen.gone == peer)
        fail({Failure::peer, channel_->has_thrown(member) ? blame(", which threw and has left.")
                                                          : left_text(call(), group, peer)});
      if (timer.is_past(look_for_deaths_after) && (host.has_died(member) || channel_->has_died(member)))
        fail({Failure::peer, blame(", whose process has ended.")});
      // No rank of the host can have finished a call that one of them has not begun.
      if (timer.is_past(look_for_deaths_after) && group.unheard && host.is_near(member)) {
        if (seen.dead_while_awaiting == peer)
          fail({Failure::peer, waiting_text(call(), group, seen.suspect) + ", whose process has ended."});
        seen.suspect = (seen.suspect + 1) % group.size();
        seen.dead_while_awaiting = host.has_died(group.member(seen.suspect)) ? peer : -1;
      }
      if (timer.is_past(request.timeout))
        fail({Failure::timeout, overdue_text(call(), request, peer, channel_->size(),
                                             [this](int rank) { return host.awaited_by(rank); })});
      seen.gone = channel_->has_left(member) ? peer : -1;
    }
    return true;
  }

  FailureLatch failure_;
  List<typename C::Transfer*> setup_;  // to each rank, and from it
  std::byte* setup_buffer_ = nullptr;
  int last_tag_ = pair_tag(1);
  const decltype(Segment::this_process()) process_ = Segment::this_process();
  std::unique_ptr<ProgressThread> progress_;  // last, since it uses the rest
};

}  // namespace shardwright::detail::processes
