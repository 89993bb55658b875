// SPDX-License-Identifier: MIT
// A mesh as Python uses it: from any thread, with calls that go on in the background, until it is closed.
#pragma once

#include <shardwright/backend/processes/backend.hpp>
#include <shardwright/plan/hosts.hpp>
#include <shardwright/shardwright.hpp>

#include "channel.hpp"

namespace shardwright::python {

using Backend = detail::processes::Backend<Channel>;
using Device = DeviceMesh<Backend, DynMesh<1>>;
using Connection = detail::processes::Connection<Channel>;

class Group : detail::Pinned {
 public:
  const std::shared_ptr<Channel> channel;

  explicit Group(std::shared_ptr<Channel> opened) : channel(std::move(opened)) {}
  ~Group();

  /// Collective. If there are relays, their threads must be running.
  void open();
  /// Fails the calls that are under way, tells the peers, and refuses all later calls. Returns whether all
  /// had gone well.
  bool close();

  /// Fails the group, unless it has failed or closed already.
  void give_up(const char* deed);

  /// Returns `work(mesh)`, which no other thread's overlaps.
  auto use(const auto& work) {
    const Turn turn(*this);
    const Use in_use(*this);
    auto result = work(*mesh_);
    raise_interruption();
    return result;
  }
  /// Destroys what `use` has made.
  template <class State>
  void discard(std::unique_ptr<State>& state) {
    if (is_forked()) return (void)state.release();  // NOLINT(bugprone-unused-return-value)
    const Turn turn(*this);
    state = nullptr;
  }

  /// Has a thread advance the requests that are under way, since their owner will not wait for them at once.
  void keep_going();

  // Within `use`.

  Connection& connection() const { return *connection_; }
  /// A number that changes while any request advances.
  int progress() const;

  /// While one exists, the background thread leaves the work to its owner.
  class Waiter : detail::Pinned {
   public:
    explicit Waiter(Group& group) : waiters_(group.waiters_) { ++waiters_; }
    ~Waiter() { --waiters_; }

   private:
    std::atomic<int>& waiters_;
  };

 private:
  struct Turn : std::unique_lock<std::recursive_mutex> {
    explicit Turn(Group& group);
  };
  struct Use : detail::Pinned {
    Group& group;
    explicit Use(Group& used);
    ~Use();
  };

  bool is_forked() const { return process_ != detail::processes::Segment::this_process(); }
  /// A call may have been complete just after Ctrl-C.
  void raise_interruption() const;
  detail::ProgressThread::Outcome step();

  const int process_ = detail::processes::Segment::this_process();
  std::atomic<int> waiters_{0};
  std::recursive_mutex mutex_;  // guards all that follows; a signal handler may come in while it is held
  std::unique_ptr<Device> mesh_;
  std::shared_ptr<Connection> connection_;
  std::unique_ptr<detail::ProgressThread> thread_;
  std::uint64_t starts_ = 0;
  std::uint64_t starts_seen_ = 0;  // by the thread
  int idle_steps_ = 0;
  bool is_thread_awake_ = false;
  bool is_in_use_ = false;
};

/// A started call. Destroying one that is not complete ends its group, since its buffers may go next.
class Request : detail::Pinned {
 public:
  struct State {
    virtual ~State() = default;
    /// As the library's `test`.
    virtual bool test(Connection& connection) = 0;
    /// Of a message that has been received.
    virtual int sender() const { return -1; }
  };

  /// `start(mesh)` returns the State.
  Request(std::shared_ptr<Group> group, const auto& start) : group_(std::move(group)) {
    group_->use([&](const Device& mesh) { return state_ = start(mesh), true; });
  }
  ~Request();

  /// Both throw again whatever they have thrown once.
  bool test();
  /// False if the `limit` passes first; the call then goes on.
  bool wait(std::optional<detail::Timeout> limit);
  int sender() const { return sender_; }

 private:
  bool poll(int& progress);

  std::shared_ptr<Group> group_;
  std::unique_ptr<State> state_;  // null once it has ended
  std::exception_ptr error_;
  std::atomic<bool> is_complete_{false};
  int sender_ = -1;
};

}  // namespace shardwright::python
