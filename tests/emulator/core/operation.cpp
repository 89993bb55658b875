// SPDX-License-Identifier: MIT
#include "core/operation.hpp"

#include <algorithm>
#include <utility>

#include "core/failure.hpp"
#include "core/state.hpp"

namespace shardwright::emulator {

namespace {
const Operation* running = nullptr;
/// Between two turns of a kernel that spins while nothing moves.
constexpr std::chrono::milliseconds spin_pause(1);
}  // namespace

/// Walks the graph of operations with a stack of its own, since a stream can be very long.
class Scheduler {
 public:
  /// Runs what `target` needs until it has finished or nothing moves, and returns what stands in the way.
  static Obstacles drive(const OperationPointer& target, bool describe = false) {
    while (true) {
      const std::uint64_t activity = state().activity;
      Scheduler pass;
      pass.obstacles_.describe = describe;
      pass.run(target);
      if (target->finished() || state().activity == activity) return std::move(pass.obstacles_);
    }
  }

  static bool first_poll(Operation& operation) { return !std::exchange(operation.polled_, true); }

 private:
  enum class Stage { dependencies, first_try, second_try };
  struct Step {
    OperationPointer operation;
    Stage stage;
  };

  void run(const OperationPointer& target) {
    static std::uint64_t passes = 0;
    pass_ = ++passes;
    steps_.push_back({target, Stage::dependencies});
    while (!steps_.empty()) {
      const Step step = std::move(steps_.back());
      steps_.pop_back();
      if (!step.operation->finished()) take(step);
    }
  }

  void take(const Step& step) {
    Operation& operation = *step.operation;
    if (step.stage == Stage::dependencies) {
      if (std::exchange(operation.last_visit_, pass_) == pass_) return;
      steps_.push_back({step.operation, Stage::first_try});
      schedule(operation.dependencies_);
      return;
    }
    if (!operation.started()) return;
    if (state().detects_races && !operation.work_.chain) join_chain(operation);
    operation.dependencies_.clear();
    obstacles_.needed.clear();
    running = &operation;
    if (operation.advance(obstacles_)) {
      operation.finished_ = true;
      if (operation.work_.chain) operation.clock_.add(operation.work_);
      ++state().activity;
    } else if (step.stage == Stage::first_try && !obstacles_.needed.empty()) {
      steps_.push_back({step.operation, Stage::second_try});
      schedule(obstacles_.needed);
    }
  }

  /// It continues the chain of a dependency if it can.
  static void join_chain(Operation& operation) {
    std::shared_ptr<Chain>& chain = operation.work_.chain;
    for (const OperationPointer& other : operation.dependencies_) {
      if (!other->finished_ || !other->work_.chain) continue;
      operation.clock_.join(other->clock_);
      if (other->work_.position + 1 == other->work_.chain->length) chain = other->work_.chain;
    }
    if (!chain) chain = std::make_shared<Chain>();
    operation.work_.position = chain->length++;
  }

  void schedule(const std::vector<OperationPointer>& operations) {
    const auto first = static_cast<std::ptrdiff_t>(steps_.size());
    for (const OperationPointer& operation : operations) steps_.push_back({operation, Stage::dependencies});
    if (state().seed != 0) {
      std::shuffle(steps_.begin() + first, steps_.end(), state().dice);
    } else if (state().order == ThreadOrder::ascending) {
      std::reverse(steps_.begin() + first, steps_.end());
    }
  }

  std::vector<Step> steps_;
  Obstacles obstacles_;
  std::uint64_t pass_ = 0;
};

namespace {

class Action : public Operation {
 public:
  explicit Action(std::function<void()> action) : action_(std::move(action)) {}

 private:
  bool advance(Obstacles& /*obstacles*/) override {
    std::exchange(action_, nullptr)();
    return true;
  }
  std::function<void()> action_;
};

std::string describe_obstacles(const OperationPointer& target) {
  return Scheduler::drive(target, true).description;
}

/// Whether it has finished, which the hosts then know.
bool is_seen_to_finish(const OperationPointer& target) {
  if (target && !target->finished()) return false;
  if (target && !target->settled()) target->clock().observe();
  return true;
}

Failure deadlock(const std::string& description) {
  return Failure("deadlock: " + description, cudaErrorLaunchTimeout);
}

}  // namespace

Operation::Operation() : generation_(state().generation) {}

Operation::~Operation() {
  // Unlinks a chain that never ran one node at a time; recursion would overflow the stack.
  while (!dependencies_.empty()) {
    const OperationPointer last = std::move(dependencies_.back());
    dependencies_.pop_back();
    if (last.use_count() != 1) continue;
    for (OperationPointer& next : last->dependencies_) dependencies_.push_back(std::move(next));
    last->dependencies_.clear();
  }
}

void Operation::depend_on(const OperationPointer& other) {
  if (other && !other->settled()) dependencies_.push_back(other);
}

bool Operation::finished() const { return finished_ || generation_ != state().generation; }

bool Operation::settled() const {
  return generation_ != state().generation || (finished_ && (!work_.chain || work_.is_observed()));
}

const Operation& running_operation() { return *running; }

bool Operation::started() const {
  return std::ranges::all_of(dependencies_, [](const OperationPointer& other) { return other->finished(); });
}

Recipe recipe_for(std::function<void()> action) {
  return [action = std::move(action)] { return std::make_shared<Action>(action); };
}

void wait_for(const OperationPointer& target, bool watched) {
  if (is_seen_to_finish(target)) return;
  // The caller's pointer may be reassigned by another thread while this one sleeps.
  wait_until(
      [target, watched] {
        const Obstacles obstacles = Scheduler::drive(target);
        if (is_seen_to_finish(target)) return true;
        if (obstacles.abandoned ? !watched : !obstacles.host_can_help)
          throw deadlock(describe_obstacles(target));
        return false;
      },
      [target] { return describe_obstacles(target); });
}

bool poll(const OperationPointer& target) {
  if (is_seen_to_finish(target)) return true;
  if (Scheduler::first_poll(*target)) return false;
  // Hosts that ran the spinning kernels at each poll would keep the lock from the host that those wait for.
  static std::uint64_t activity = 0;
  static std::chrono::steady_clock::time_point next_turn;
  if (activity == state().activity && std::chrono::steady_clock::now() < next_turn) return false;
  state().kernel_spins = false;
  const Obstacles obstacles = Scheduler::drive(target);
  if (state().kernel_spins) {
    activity = state().activity;
    next_turn = std::chrono::steady_clock::now() + spin_pause;
  }
  if (is_seen_to_finish(target)) return true;
  if (!obstacles.abandoned && !obstacles.host_can_help) throw deadlock(describe_obstacles(target));
  return false;
}

void wait_until(const std::function<bool()>& ready, const std::function<std::string()>& describe) {
  State& shared = state();
  const std::uint64_t generation = shared.generation;
  std::uint64_t activity = shared.activity;
  auto moved = std::chrono::steady_clock::now();
  for (shared.kernel_spins = false; !ready();) {
    if (std::exchange(activity, shared.activity) != shared.activity) moved = std::chrono::steady_clock::now();
    const std::chrono::milliseconds patience = shared.deadlock_time;
    const auto pause = std::exchange(shared.kernel_spins, false) ? spin_pause : patience;
    std::unique_lock lock(shared.mutex, std::adopt_lock);
    const bool active = shared.changed.wait_for(lock, pause, [&] { return shared.activity != activity; });
    lock.release();
    refuse_after_failure();
    refuse_unless(shared.generation == generation, cudaErrorLaunchFailure);
    if (!active && std::chrono::steady_clock::now() - moved >= patience)
      throw deadlock(text("nothing has moved for ", patience.count(), " ms: ", describe()));
  }
}

}  // namespace shardwright::emulator
