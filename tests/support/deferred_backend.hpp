// SPDX-License-Identifier: MIT
// A back end on the staged executor, for tests. It does nothing until it is waited for, and moves only copies
// of messages, so it shows up any op that touches a buffer itself or counts on work being done early.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <shardwright/comm/grouped.hpp>
#include <shardwright/exec/staged/executor.hpp>
#include <shardwright/shardwright.hpp>

#include "support/allocations.hpp"

namespace testing::deferred {

namespace sw = shardwright;
using namespace sw::detail;
using Members = std::vector<int>;

struct Header {
  std::vector<std::byte> bytes = {};
  // In a handshake:
  std::uint64_t call = 0;
  CallHeader details = {};
};

/// The mailboxes of one launch. Failures and departures are kept by a threads World.
struct Post {
  std::shared_ptr<threads::World> world;
  std::mutex mutex;
  std::condition_variable delivered;
  std::map<std::tuple<Members, int, int>, std::deque<Header>> boxes;
};

/// One rank's work, in the order in which it was given.
struct Queue {
  std::deque<std::function<void()>> work;
  long given = 0;
  std::map<Members, std::uint64_t> calls;
  Traffic bytes_moved;
  Fault fault;
  HeldCalls held;

  void run_until(long end) {
    const Uncounted uncounted;
    while (given - static_cast<long>(work.size()) < end) {
      const auto next = std::move(work.front());
      work.pop_front();
      next();
    }
  }
};

template <class Task>
void perform_on_host(const Task& task, Fault* fault) {
  perform(host::Processor{fault}, task);
}

class Backend : public BackendDefaults {
 public:
  struct Stream {};
  using Execution = StagedExecution<Backend>;
  using PairExecution = GroupedExecution<Backend>;

  /// Freeing it first finishes what may use it, as freeing device memory does.
  class Memory {
   public:
    Memory() = default;
    Memory(host::Memory memory, std::shared_ptr<Queue> queue)
        : memory_(std::move(memory)), queue_(std::move(queue)) {}
    Memory(Memory&&) = default;
    Memory& operator=(Memory&&) = default;
    ~Memory() {
      if (queue_ != nullptr && std::uncaught_exceptions() == 0) queue_->run_until(queue_->given);
    }
    std::byte* data() const { return memory_.data(); }

   private:
    host::Memory memory_;
    std::shared_ptr<Queue> queue_;
  };

  class Completion;

  Backend(std::shared_ptr<Post> post, int rank) : post_(std::move(post)), in_world_(rank), rank_(rank) {
    for (int peer = 0; peer < post_->world->size(); ++peer) members_.push_back(peer);
  }

  int rank() const { return rank_; }
  int size() const {
    return static_cast<int>(members_.size()) - (!members_.empty() && members_.back() < 0 ? 1 : 0);
  }
  int member(int rank) const { return members_[static_cast<std::size_t>(rank)]; }
  Traffic bytes_moved() const { return queue_->bytes_moved; }
  long pending() const { return static_cast<long>(queue_->work.size()); }

  Backend subset(std::span<const int> members, const sw::Options&) const {
    Backend part = *this;
    part.members_.clear();
    for (const int member : members) {
      if (member == rank_) part.rank_ = part.size();
      part.members_.push_back(members_[static_cast<std::size_t>(member)]);
    }
    return part;
  }

  /// Its members end in -1, so that it has mailboxes of its own.
  Backend pair(int sender, int receiver) const {
    Backend both = subset(std::vector{sender, receiver}, {});
    both.members_.push_back(-1);
    return both;
  }
  HeldCalls& held_calls() const { return queue_->held; }

  void check() const {
    if (!post_->world->has_failed()) return;
    queue_->work.clear();
    ++post_->world->rank(in_world_).failures_raised;
    post_->world->raise_failure();
  }

  /// As on a GPU, but it first does what has been put off.
  void check_data() const {
    queue_->run_until(queue_->given);
    if (queue_->fault.message != nullptr) raise_fault(std::exchange(queue_->fault, {}), rank_);
  }

  void skip_call() const noexcept {
    const Uncounted uncounted;
    ++queue_->calls[members_];
  }

  Memory allocate(Index bytes, Index alignment, bool zeroed) const {
    host::Memory memory(bytes, alignment, zeroed);
    if (!zeroed && bytes > 0) std::memset(memory.data(), 0xcd, static_cast<std::size_t>(bytes));
    return {std::move(memory), queue_};
  }
  void upload(std::byte* to, const std::byte* from, Index bytes) const {
    queue_->run_until(queue_->given);
    if (bytes > 0) std::memcpy(to, from, static_cast<std::size_t>(bytes));
  }
  void download(std::byte* to, const std::byte* from, Index bytes) const { upload(to, from, bytes); }
  void download_after(Stream, Timeout, std::byte* to, const std::byte* from, Index bytes) const {
    upload(to, from, bytes);
  }
  Stream default_stream() const { return {}; }

  template <class A>
  void launch(const Batch& batch, Stream) const {
    const Uncounted uncounted;
    const Job& last = batch.jobs.back();
    defer([jobs = std::vector(batch.jobs.begin(), batch.jobs.end()),
           operands = std::vector(
               batch.operands, batch.operands + last.first_operand + last.sources + last.targets)]() mutable {
      host::Kernels<A>::run({jobs, operands.data()});
    });
  }

  template <class Task>
  void perform(const Task& task, Stream) const {
    const Uncounted uncounted;
    defer([task, fault = &queue_->fault] { perform_on_host(task, fault); });
  }

  void agree(const Signature& signature, std::span<const Traffic> traffic, const sw::Options& options,
             Stream) const {
    const Uncounted uncounted;
    defer([self = unowned(), call = ++queue_->calls[members_], signature, options,
           traffic = std::vector(traffic.begin(), traffic.end())] {
      const auto own = [&](int peer) {
        return CallHeader{traffic[static_cast<std::size_t>(peer)], staging_of(options), signature};
      };
      for (int peer = 0; peer < self.size(); ++peer) self.send(peer, {{}, call, own(peer)});
      for (int peer = 0; peer < self.size(); ++peer) {
        const Header theirs = self.receive(peer, options.timeout);
        const std::string words =
            disagreement(self.in_world_, call, own(peer), self.member(peer), theirs.call, theirs.details);
        if (!words.empty()) self.fail(Failure::mismatch, words);
      }
    });
  }

  void exchange(std::span<const Message> sends, std::span<const Message> receives, const sw::Options& options,
                Stream) const {
    const Uncounted uncounted;
    defer([self = unowned(), timeout = options.timeout, sends = std::vector(sends.begin(), sends.end()),
           receives = std::vector(receives.begin(), receives.end())] {
      for (const Message& message : sends) {
        self.send(message.peer, {{message.data, message.data + message.bytes}});
        self.queue_->bytes_moved.sent += message.bytes;
      }
      for (const Message& message : receives) {
        const Header header = self.receive(message.peer, timeout);
        if (message.bytes == 0 || static_cast<Index>(header.bytes.size()) != message.bytes)
          throw std::logic_error("the executor's messages do not match");
        std::memcpy(message.data, header.bytes.data(), header.bytes.size());
        self.queue_->bytes_moved.received += message.bytes;
      }
    });
  }

 private:
  /// A copy that the queue can hold without keeping itself alive.
  Backend unowned() const {
    Backend copy = *this;
    copy.queue_ = std::shared_ptr<Queue>(std::shared_ptr<Queue>(), queue_.get());
    return copy;
  }

  void defer(std::function<void()> work) const {
    queue_->work.push_back(std::move(work));
    ++queue_->given;
  }

  void fail(Failure kind, const std::string& cause) const {
    post_->world->fail(in_world_, kind, cause);
    check();
  }

  void send(int peer, Header header) const {
    const std::lock_guard lock(post_->mutex);
    post_->boxes[{members_, rank_, peer}].push_back(std::move(header));
    post_->delivered.notify_all();
  }

  Header receive(int peer, std::chrono::milliseconds timeout) const {
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    std::unique_lock lock(post_->mutex);
    auto& box = post_->boxes[{members_, peer, rank_}];
    while (box.empty()) {
      check();
      if (post_->world->rank(members_[static_cast<std::size_t>(peer)]).left)
        fail(Failure::peer, text({"rank ", member(peer), " has left."}));
      if (std::chrono::steady_clock::now() > deadline)
        fail(Failure::timeout, text({"rank ", member(peer), " has not come."}));
      post_->delivered.wait_for(lock, std::chrono::milliseconds(5));
    }
    Header header = std::move(box.front());
    box.pop_front();
    return header;
  }

  std::shared_ptr<Post> post_;
  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  Members members_;
  int in_world_;
  int rank_;
};

class Backend::Completion {
 public:
  Completion(Backend backend, const sw::Options&) : backend_(std::move(backend)) {}

  void begin(const Signature&, const sw::Options&, Stream) {}
  static Stream fork(Stream stream) { return stream; }
  static void join(Stream) {}
  void record(Stream) { end_ = backend_.queue_->given; }
  void wait() {
    if (backend_.queue_->work.empty() && !done_when_empty()) backend_.check();
    backend_.queue_->run_until(end_);
  }
  bool test() { return wait(), true; }
  static void order(Stream) {}
  void drop(bool unwinding) noexcept {
    if (unwinding) {
      backend_.post_->world->fail(backend_.in_world_, Failure::peer,
                                  text({"rank ", backend_.in_world_, " threw in mid-call."}));
      backend_.queue_->work.clear();
      return;
    }
    try {
      wait();
    } catch (const sw::Error&) {
      --backend_.post_->world->rank(backend_.in_world_).failures_raised;
    }
  }

 private:
  /// A failure empties the queue without running it.
  bool done_when_empty() const {
    return backend_.post_->world->rank(backend_.in_world_).failures_raised == 0;
  }

  Backend backend_;
  long end_ = 0;
};

template <class MeshType, class Body>
void launch(const MeshType& grid, const Body& body, const sw::Options& options) {
  threads::Launcher launcher(grid.size());
  const auto post = std::make_shared<Post>();
  post->world = launcher.world();
  launcher.run([&](int rank) {
    sw::DeviceMesh<Backend, MeshType> mesh(Backend(post, rank), grid, options);
    body(mesh);
  });
}

}  // namespace testing::deferred
