// SPDX-License-Identifier: MIT
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "races/clock.hpp"

namespace shardwright::emulator {

class Operation;
using OperationPointer = std::shared_ptr<Operation>;

/// Why work cannot finish yet.
struct Obstacles {
  /// Other ranks' work that has to finish first.
  std::vector<OperationPointer> needed;
  /// Whether something that a host thread may still do would help. If not, the work is deadlocked.
  bool host_can_help = false;
  /// Whether it waits for a rank that has gone. Only an abort helps then.
  bool abandoned = false;
  /// Set when a message is wanted; the operations then fill in `description`.
  bool describe = false;
  std::string description;

  /// Adds a line to the description, once, however often the operation is tried.
  void explain(const std::string& line) {
    if (description.find(line) == std::string::npos) description += "\n  " + line;
  }
};

/// A node in the graph of all enqueued work. It runs only when a host thread waits for it or for something
/// that needs it. The base class does nothing, and serves to join its dependencies.
class Operation {
 public:
  Operation();
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation();

  /// Ignores null and settled operations.
  void depend_on(const OperationPointer& other);
  [[nodiscard]] bool finished() const;
  /// Whether new work need not depend on it. For the race detector, a host must also know that it has
  /// finished.
  [[nodiscard]] bool settled() const;
  /// Whether all its dependencies have finished, so that a device would be running it.
  [[nodiscard]] bool started() const;
  [[nodiscard]] const std::vector<OperationPointer>& dependencies() const { return dependencies_; }

  // For the race detector, once it has been advanced.
  [[nodiscard]] const Work& work() const { return work_; }
  /// What it follows, and itself once it has finished.
  [[nodiscard]] const Clock& clock() const { return clock_; }

 protected:
  void follow(const Clock& other) { clock_.join(other); }

 private:
  friend class Scheduler;

  /// Does what can be done now, without blocking, and returns whether that was all. @pre started()
  virtual bool advance(Obstacles& /*obstacles*/) { return true; }

  std::vector<OperationPointer> dependencies_;
  Work work_;
  Clock clock_ = Clock::of_hosts();
  std::uint64_t generation_;
  std::uint64_t last_visit_ = 0;
  bool finished_ = false;
  bool polled_ = false;
};

/// The one that is being advanced.
const Operation& running_operation();

/// Makes a fresh operation each time it is called: once for a stream, once per launch for a graph.
using Recipe = std::function<OperationPointer()>;

/// The recipe for work that never has to wait once it has started.
Recipe recipe_for(std::function<void()> action);

/// Runs `target` and all that it needs, blocking while that takes other host threads. Null counts as
/// finished.
/// @throws Failure for a deadlock or a fault in the work; Refusal if another thread meets a failure
/// meanwhile. Work that waits for a rank that has gone is a deadlock at once, unless `watched`: another
/// thread may then abort it.
void wait_for(const OperationPointer& target, bool watched = false);

/// Says whether `target` has finished, and never blocks. The first poll runs nothing; later ones run all they
/// can.
/// @throws Failure for a fault in the work, or a cycle that nothing can break.
bool poll(const OperationPointer& target);

/// Blocks until `ready` returns true; it is asked again after each `announce_change()`.
/// @throws Failure with the text of `describe` if nothing happens anywhere for the deadlock time.
void wait_until(const std::function<bool()>& ready, const std::function<std::string()>& describe);

}  // namespace shardwright::emulator
