// SPDX-License-Identifier: MIT
#include "group.hpp"

namespace shardwright::python {

using detail::Failure;
using detail::ProgressThread;

Group::Turn::Turn(Group& group) : unique_lock(group.mutex_, std::try_to_lock) {
  if (group.is_forked())
    detail::fail<UsageError>({"a group cannot be used in a child of the process that made it."});
  if (owns_lock()) return;
  lock_without_gil(group.mutex_);
  unique_lock::operator=({group.mutex_, std::adopt_lock});
}

Group::Use::Use(Group& used) : group(used) {
  if (group.is_in_use_)
    detail::fail<UsageError>({"a signal handler cannot use a group whose call it has interrupted."});
  if (group.mesh_ == nullptr) detail::fail<UsageError>({"this group has been closed."});
  group.is_in_use_ = true;
}

Group::Use::~Use() { group.is_in_use_ = false; }

Group::~Group() {
  close();
  if (!is_forked()) return;
  // The child has no copy of the thread, which may have been changing all of this.
  (void)thread_.release();  // NOLINT(bugprone-unused-return-value)
  (void)mesh_.release();    // NOLINT(bugprone-unused-return-value)
}

void Group::open() {
  const Backend backend(channel, INT64_MAX, detail::processes::Tuning::message_bytes);
  connection_ = backend.connection();
  // A rank that spins keeps its relays' threads and the engine's from running.
  if (channel->relays != nullptr) connection_->host.is_crowded = true;
  mesh_ = std::make_unique<Device>(backend, DynMesh<1>(backend.size()), Options{.timeout = channel->timeout});
  raise_interruption();
}

void Group::raise_interruption() const {
  if (channel->was_interrupted) connection_->fail(channel->trouble().value_or(detail::Cause{}));
}

bool Group::close() {
  if (is_forked()) return false;
  const Turn turn(*this);
  const detail::Cause cause{Failure::peer,
                            detail::text({"rank ", channel->rank(), " closed its group during a call."})};
  if (is_in_use_) return channel->rings.set_trouble(cause), false;
  thread_ = nullptr;
  if (connection_ != nullptr && connection_->requests.first != nullptr) connection_->give_up(cause);
  const bool went_well = connection_ != nullptr && !connection_->has_failed();
  channel->stop(nullptr);
  mesh_ = nullptr;
  connection_ = nullptr;
  return went_well;
}

void Group::give_up(const char* deed) {
  if (is_forked()) return;
  const Turn turn(*this);
  if (connection_ != nullptr)
    connection_->give_up({Failure::peer, detail::text({"rank ", channel->rank(), deed})});
}

int Group::progress() const {
  unsigned sum = 0;
  for (const auto* request = connection_->requests.first; request != nullptr; request = request->next)
    sum += 1 + static_cast<unsigned>(request->phase);
  return static_cast<int>(sum);
}

// DTensor starts every call, and mostly waits for it at once. Waking a thread each time would cost more than
// a small call does, so the thread naps on for a while after the last one.
void Group::keep_going() {
  const Turn turn(*this);
  ++starts_;
  if (mesh_ == nullptr || std::exchange(is_thread_awake_, true)) return;
  if (thread_ == nullptr)
    thread_ =
        std::make_unique<ProgressThread>([](void* own) { return static_cast<Group*>(own)->step(); }, this);
  const detail::ProgressLock lock(thread_.get());
  thread_->wake();
}

ProgressThread::Outcome Group::step() {
  using enum ProgressThread::Outcome;
  constexpr int most_idle_steps = 100;
  if (waiters_.load() > 0) return waiting;
  const std::unique_lock turn(mutex_, std::try_to_lock);
  if (!turn.owns_lock()) return waiting;
  auto outcome = none_left;
  detail::goes_well([&] { outcome = connection_->requests.advance_all(); });
  const bool is_idle = std::exchange(starts_seen_, starts_) == starts_ && outcome == none_left;
  idle_steps_ = is_idle ? idle_steps_ + 1 : 0;
  is_thread_awake_ = idle_steps_ < most_idle_steps;
  return outcome == none_left && is_thread_awake_ ? waiting : outcome;
}

Request::~Request() {
  if (state_ == nullptr) return;
  group_->give_up(" dropped a call before its end.");
  group_->discard(state_);
}

bool Request::poll(int& progress) {
  return is_complete_.load() || group_->use([&](const Device&) {
    if (error_ != nullptr) std::rethrow_exception(error_);
    if (state_ == nullptr) return true;
    try {
      const bool is_complete = state_->test(group_->connection());
      progress = group_->progress();
      if (!is_complete) return false;
    } catch (const Error&) {
      error_ = std::current_exception();
      state_ = nullptr;
      throw;
    }
    sender_ = state_->sender();
    state_ = nullptr;
    return is_complete_ = true;
  });
}

bool Request::test() {
  int progress = 0;
  return poll(progress);
}

// It is a loop of tests, so that other threads can use the group meanwhile.
bool Request::wait(std::optional<detail::Timeout> limit) {
  const Group::Waiter waiter(*group_);
  detail::WaitTimer still;
  detail::WaitTimer whole;
  for (int progress = 0; !poll(progress);) {
    if (limit && (whole.measure(), whole.is_past(*limit))) return false;
    if (still.spins(progress, false)) continue;
    still.measure();
    still.rest();
  }
  return true;
}

}  // namespace shardwright::python
