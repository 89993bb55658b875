// SPDX-License-Identifier: MIT
// Calls in flight on a host back end: how a rank waits for one, and what it says when it gives up.
#pragma once

#include "shardwright/comm/communicator.hpp"
#include "shardwright/comm/concepts.hpp"
#include "shardwright/comm/failure.hpp"
#include "shardwright/kernels/host/vector.hpp"

namespace shardwright::detail {

/// Neighbouring cache lines are fetched in pairs, so what different ranks write is kept this far apart.
inline constexpr std::size_t apart = 128;

/// A call in flight. While a rank waits for one call it advances its others, through `advance`.
struct RequestState {
  bool (*advance)(RequestState&) = nullptr;  ///< true once it is complete
  RequestState* next = nullptr;
  Communicator* group = nullptr;
  std::uint64_t call = 0;  ///< its number in the group
  int phase = 0;           ///< how far this rank has come; the deadline counts from its last change
  bool active = false;
  std::uint64_t turn = 0;  ///< its number among those of the group's calls that were not skipped
  int awaited = -1;        ///< if it waits for one peer alone: that peer, and the phase that it must reach
  int awaited_phase = 0;
  const Signature* signature = nullptr;  ///< for messages
  Timeout timeout{};
  WaitTimer tested = WaitTimer(-1);  ///< how long tests have seen it stand still
};

/// One rank's calls in flight, the latest first.
struct RequestList {
  RequestState* first = nullptr;

  /// As the group's next call.
  void add(RequestState& request, Communicator& group) {
    request.group = &group;
    request.call = ++group.calls;
    request.phase = 0;
    request.active = true;
    request.tested = WaitTimer(-1);
    request.next = std::exchange(first, &request);
  }

  void remove(RequestState& request) {
    RequestState** link = &first;
    while (*link != nullptr && *link != &request) link = &(*link)->next;
    if (*link != nullptr) *link = request.next;
    request.active = false;
  }

  /// Until `poll()`. It spins at first, and then calls `idle(timer)` between polls, which raises when the
  /// deadline has passed.
  template <class Poll, class Idle>
  void await(const RequestState& request, bool crowded, const Poll& poll, const Idle& idle) {
    for (WaitTimer timer; !poll();) {
      if (first != &request || request.next != nullptr) advance_others(request);
      timer.spins(request.phase, crowded) ? host::pause() : idle(timer);
    }
  }

  /// One poll of an active request. If it is not complete, `watch(timer)` raises if it never will be.
  template <class Watch>
  bool test(RequestState& request, bool crowded, const Watch& watch) const {
    const auto poll = [&] { return request.advance(request) || (advance_others(request), false); };
    if (poll()) return true;
    const int phase = request.phase;
    request.tested.spins(phase, crowded);
    request.tested.measure();
    // An engine that has been left alone for long may need several polls to see what has come.
    if (request.tested.is_past(request.timeout) &&
        poll_for(Timeout(20), [&] { return poll() || request.phase != phase; }))
      return !request.active;
    watch(request.tested);
    if (crowded) std::this_thread::yield();
    return false;
  }

  /// A ProgressThread's step, but that it may raise.
  [[gnu::cold]] ProgressThread::Outcome advance_all() const {
    bool has_advanced = false;
    for (RequestState* request = first; request != nullptr;) {
      RequestState* const next = request->next;
      const int phase = request->phase;
      has_advanced = request->advance(*request) || request->phase != phase || has_advanced;
      request = next;
    }
    using enum ProgressThread::Outcome;
    return first == nullptr ? none_left : has_advanced ? advanced : waiting;
  }

 private:
  [[gnu::noinline]] void advance_others(const RequestState& own) const {
    for (RequestState* other = first; other != nullptr;) {
      RequestState* const next = other->next;
      if (other != &own) other->advance(*other);
      other = next;
    }
  }
};

/// `peer` is a rank of `group`.
[[gnu::cold]] inline std::string waiting_text(const std::string& call, const Communicator& group, int peer) {
  return text({call, ": rank ", group.member(group.rank), " waits for rank ", group.member(peer)});
}

[[gnu::cold]] inline std::string left_text(const std::string& call, const Communicator& group, int peer) {
  return text({waiting_text(call, group, peer), ", which has left.", same_calls});
}

/// A late peer may only be waiting itself, so this follows `awaited_by(rank)` to the rank that waits for
/// nobody, where it gives -1. Those are ranks of the whole mesh, which has `ranks` of them.
template <class AwaitedBy>
[[gnu::cold]] std::string overdue_text(const std::string& call, const RequestState& request, int peer,
                                       int ranks, const AwaitedBy& awaited_by) {
  const Communicator& group = *request.group;
  std::string words = waiting_text(call, group, peer);
  List<int> named;
  for (int rank = 0; rank < ranks; ++rank) named.push_back(rank == group.member(group.rank) ? 1 : 0);
  for (int rank = group.member(peer); named[rank]++ == 0;) {
    rank = awaited_by(rank);
    if (rank < 0) return timeout_text(words + ", which has not come", request.timeout);
    words += text({", which waits for rank ", rank});
  }
  return text({words, ". None of them has gone on in ", request.timeout.count(), " ms.", same_calls});
}

[[gnu::cold]] inline std::string threw_text(const RequestState& request) {
  return text({"rank ", request.group->member(request.group->rank), " threw while it was in ",
               to_text(*request.signature), "."});
}

}  // namespace shardwright::detail
