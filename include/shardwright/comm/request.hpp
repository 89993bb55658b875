// SPDX-License-Identifier: MIT
// Calls in flight on a host back end: how a rank waits for one, and what it says when it gives up.
#pragma once

#include <cstdint>

#include "shardwright/comm/concepts.hpp"
#include "shardwright/kernels/host/vector.hpp"

namespace shardwright::detail {

/// Neighbouring cache lines are fetched in pairs, so what different ranks write is kept this far apart.
inline constexpr std::size_t apart = 128;

/// What a rank shows its peers. Its version is unique on that rank and changes whenever the rest does, so a
/// call that is repeated on the same buffers needs no new comparison and no new binding.
struct Notice {
  const Signature* signature = nullptr;
  Arguments arguments;
  std::uint64_t version = 0;  ///< 0 after a new schedule

  /// Row ranges change behind their pointer, so a call that has them is always new.
  bool shows(const Arguments& call) const {
    return version != 0 && call.ranges == nullptr && call == arguments;
  }
};

/// A call in flight. While a rank waits for one call it advances its others, through `advance`.
struct RequestState {
  bool (*advance)(RequestState&) = nullptr;  ///< true once it is complete
  RequestState* next = nullptr;
  void* group = nullptr;  ///< the transport's
  std::uint64_t call = 0;
  int phase = 0;  ///< how far this rank has come; the deadline counts from its last change
  bool active = false;
  const Notice* notice = nullptr;
  std::chrono::milliseconds timeout{};
};

/// How long a rank has waited with nothing happening.
class WaitTimer {
 public:
  explicit WaitTimer(int phase = 0) : phase_(phase) {}

  bool spins(int phase, bool crowded) {
    if (phase != phase_) *this = WaitTimer(phase);
    return ++polls_ < (crowded ? 2 : 256);
  }

  /// Since it was first asked.
  std::chrono::microseconds waited() {
    const Clock::time_point now = Clock::now();
    if (since_ == Clock::time_point{}) since_ = now;
    return std::chrono::duration_cast<std::chrono::microseconds>(now - since_);
  }

  /// In milliseconds, so that the longest timeout does not overflow.
  static bool is_past(std::chrono::microseconds waited, std::chrono::milliseconds timeout) {
    return std::chrono::duration_cast<std::chrono::milliseconds>(waited) >= timeout;
  }

 private:
  using Clock = std::chrono::steady_clock;

  int phase_;
  std::int64_t polls_ = 0;
  Clock::time_point since_ = {};
};

/// One rank's calls in flight, the latest first.
struct RequestList {
  RequestState* first = nullptr;

  void add(RequestState& request, void* group, std::uint64_t call) {
    request.group = group;
    request.call = call;
    request.phase = 0;
    request.active = true;
    request.next = std::exchange(first, &request);
  }

  void land(RequestState& request) {
    RequestState** link = &first;
    while (*link != nullptr && *link != &request) link = &(*link)->next;
    if (*link != nullptr) *link = request.next;
    request.active = false;
  }

  /// Until `poll()`. It spins at first, and then calls `idle(timer)` between polls. `crowded`: ranks
  /// outnumber processors, so spinning only keeps a peer from running.
  template <class Poll, class Idle>
  void await(const RequestState& request, bool crowded, const Poll& poll, const Idle& idle) {
    WaitTimer timer;
    while (!poll()) {
      if (first != &request || request.next != nullptr) advance_others(request);
      if (timer.spins(request.phase, crowded)) {
        host::pause();
      } else {
        idle(timer);
      }
    }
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

/// For destructors: false if `work()` raised an error, which the mesh's next call will raise again.
template <class Work>
bool goes_well(const Work& work) noexcept {
#if defined(__cpp_exceptions)
  try {
    work();
  } catch (const Error&) {
    return false;
  }
#else
  work();
#endif
  return true;
}

enum class Failure { mismatch, usage, peer, timeout, engine };

/// `code` is the engine's.
[[noreturn]] inline void raise_failure(Failure kind, const std::string& cause, int code = 0) {
  if (kind == Failure::mismatch) raise(MismatchError(cause));
  if (kind == Failure::usage) raise(UsageError(cause));
  if (kind == Failure::timeout) raise(TimeoutError(cause));
  if (kind == Failure::engine) raise(BackendError(cause, code));
  raise(PeerError(cause));
}

inline std::string waiting_text(const RequestState& request, int rank, int peer) {
  return text({to_text(*request.notice->signature), ": rank ", rank, " waits for rank ", peer});
}

inline std::string left_text(const RequestState& request, int rank, int peer) {
  return text({waiting_text(request, rank, peer), ", which has left.", same_calls});
}

inline std::string overdue_text(const RequestState& request, int rank, int peer) {
  return text({waiting_text(request, rank, peer), ", which has not come in ", request.timeout.count(),
               " ms. If it is only slow, raise Options::timeout."});
}

inline std::string threw_text(const RequestState& request, int rank) {
  return text({"rank ", rank, " threw while it was in ", to_text(*request.notice->signature), "."});
}

/// To follow a message that names ranks of `members`; nothing if those are all `ranks` ranks in order.
inline std::string submesh_text(std::span<const int> members, int ranks) {
  bool whole = std::ssize(members) == ranks;
  for (std::size_t i = 0; i < members.size(); ++i) whole = whole && members[i] == static_cast<int>(i);
  if (whole) return {};
  std::string out = " (These are ranks of the sub-mesh of ranks";
  for (std::size_t i = 0; i < members.size() && i < 16; ++i) out += text({i == 0 ? " " : ", ", members[i]});
  return out + (members.size() > 16 ? " and more.)" : ".)");
}

}  // namespace shardwright::detail
