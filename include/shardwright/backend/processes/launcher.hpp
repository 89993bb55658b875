// SPDX-License-Identifier: MIT
// Forks the ranks of one `launch`, waits for them, and works out which of their failures was the cause.
#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <iostream>

#include "shardwright/backend/processes/meeting.hpp"

namespace shardwright::detail::processes {

class Launcher : Pinned {
 public:
  explicit Launcher(int ranks) : bytes_(sizeof(Report) * static_cast<std::size_t>(ranks)) {
    children_.grow_to(ranks);
    void* const memory = ::mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) fail_in_system("mmap");
    reports_ = static_cast<Report*>(memory);
  }
  ~Launcher() {
    kill_all();
    await();
    ::munmap(reports_, bytes_);
  }

  /// Of this launch alone, for as long as it lasts.
  std::string name() const { return text({"launch ", parent_, ".", address_of(reports_)}); }

  /// From here on its peers find out by themselves if `rank` ends.
  void has_joined(int rank) const { reports_[rank].joined = true; }

  template <class Work>
  void run(const Work& work) {
    flush();  // or each child would write the same text again
    for (int rank = 0; rank < children_.size(); ++rank) {
      const pid_t process = ::fork();
      if (process < 0) fail_in_system("fork");
      if (process == 0) run_rank(rank, work);
      children_[rank].process = process;
    }
    await();
    raise_first_cause();
  }

 private:
  /// What a rank leaves for the parent, which reads it once the rank has ended.
  struct Report {
    bool joined;
    bool returned;
    bool blames_peer;
    std::chrono::steady_clock::time_point thrown_at;
    void (*rethrow)(const Cause&);  ///< a child has its parent's addresses
    SharedCause cause;
  };

  struct Child {
    pid_t process = 0;  ///< 0 once it has ended
    int status = 0;
    bool was_stopped = false;  ///< by the parent
  };

  static void flush() {
    std::cout.flush();
    std::clog.flush();
    std::fflush(nullptr);
  }

  template <class Work>
  [[noreturn]] void run_rank(int rank, const Work& work) noexcept {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent_) ::_exit(1);
#if defined(__cpp_exceptions)
    try {
      catching_each<ShapeError, UsageError, LimitError, MismatchError, BackendError, PeerError, TimeoutError>(
          rank, [&] {
            work(rank);
            reports_[rank].returned = true;
          });
    } catch (const std::exception& error) {
      record<Error>(rank, {.words = text({"rank ", rank, " threw: ", error.what()})});
    } catch (...) {
      record<Error>(rank,
                    {.words = text({"rank ", rank, " threw an exception that is not a std::exception."})});
    }
#else
    work(rank);
    reports_[rank].returned = true;
#endif
    flush();
    ::_exit(0);
  }

  /// The last type is tried first.
  template <class E, class... Rest>
  void catching_each(int rank, const auto& work) const {
    const auto inner = [&] {
      if constexpr (sizeof...(Rest) > 0) {
        catching_each<Rest...>(rank, work);
      } else {
        work();
      }
    };
    catching<E>(inner, [&](const E& error) {
      Cause cause{.words = error.what()};
      if constexpr (std::is_same_v<E, BackendError>) cause.code = error.code;
      record<E>(rank, cause);
    });
  }

  template <class E>
  void record(int rank, const Cause& cause) const {
    Report& report = reports_[rank];
    report.cause.write(cause);
    report.blames_peer = std::is_base_of_v<PeerError, E>;
    report.thrown_at = std::chrono::steady_clock::now();
    report.rethrow = [](const Cause& kept) {
      if constexpr (std::is_same_v<E, BackendError>) {
        raise(E(kept.words, kept.code));
      } else {
        raise(E(kept.words));
      }
    };
  }

  void kill_all() {
    for (Child& child : children_)
      if (child.process > 0) child.was_stopped = ::kill(child.process, SIGKILL) == 0;
  }

  /// It waits for no other child of the program's.
  void await() {
    const auto have_ended = [&] {
      bool all = true;
      for (int rank = 0; rank < children_.size(); ++rank) {
        Child& child = children_[rank];
        if (child.process == 0) continue;
        if (::waitpid(child.process, &child.status, WNOHANG) == 0) {
          all = false;
          continue;
        }
        child.process = 0;
        if (!reports_[rank].joined) kill_all();
      }
      return all;
    };
    poll_for(Timeout(INT64_MAX), have_ended, 20'000);
  }

  /// A death goes before an exception, and a rank's own exception before one that blames a peer.
  void raise_first_cause() const {
    const Report* first = nullptr;
    std::string deaths;  // all, since one may have caused the others
    for (int rank = 0; rank < children_.size(); ++rank) {
      const Report& report = reports_[rank];
      const int status = children_[rank].status;
      if (report.returned || (report.rethrow == nullptr && children_[rank].was_stopped)) continue;
      if (report.rethrow == nullptr) {
        deaths += WIFSIGNALED(status)
                      ? text({" Rank ", rank, " was killed by signal ", WTERMSIG(status), "."})
                      : text({" Rank ", rank, " ended before its function returned."});
        continue;
      }
      if (first == nullptr ||
          std::pair(report.blames_peer, report.thrown_at) < std::pair(first->blames_peer, first->thrown_at))
        first = &report;
    }
    if (!deaths.empty()) fail<PeerError>({"processes::launch has lost ranks.", deaths});
    if (first != nullptr) first->rethrow(first->cause.read());
  }

  const pid_t parent_ = ::getpid();
  std::size_t bytes_;
  Report* reports_ = nullptr;
  List<Child> children_;
};

}  // namespace shardwright::detail::processes
