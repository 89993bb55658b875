// SPDX-License-Identifier: MIT
// One rank's waits for its GPU. Each has a deadline, and the first failure stops whatever waits on the
// device.
#pragma once

#include <vector>

#include "shardwright/backend/cuda/runtime.cuh"
#include "shardwright/comm/deadline.hpp"
#include "shardwright/comm/failure.hpp"

namespace shardwright::detail::cuda {

template <class Done>
bool poll_device(Timeout deadline, const Done& done) {
  constexpr Index longest_rest_microseconds = 50;
  return poll_for(deadline, done, longest_rest_microseconds);
}

/// For what may be waiting for a graph, or for a peer that has failed.
inline constexpr Timeout grace(5000);
/// For a kernel that is running to answer the host, or a peer.
inline constexpr Timeout answer_time(1000);

/// `Engine` derives from it, and has these:
///   look_for_failure()  records one that has happened on the device
///   hurry(deadline)     whether it has asked kernels that wait to give up and name the missing rank
///   stop(cause)         once, after the first failure: frees the streams
template <class Engine>
class Watchdog : Pinned {
 public:
  const Timeout timeout;  ///< for waits that belong to no call
  int device = 0;
  int rank = 0;

  explicit Watchdog(Timeout deadline) : timeout(deadline) {}

  void check() { ensure(is_healthy()); }
  void ensure(bool succeeded) {
    if (succeeded) return;
    has_raised_ = true;
    failure_.cause().raise();
  }
  void ensure(cudaError_t status, const char* call) { ensure(succeeds(status, call)); }

  // These report a failure by returning false, so that destructors can use them. The first failure stays.

  bool succeeds(cudaError_t status, const char* call) {
    if (status == cudaSuccess) return true;
    cudaGetLastError();
    return record_here(Failure::engine, cuda_text(status, call), status);
  }

  /// `query()` is cudaStreamQuery's or cudaEventQuery's answer. After a timeout, `waiting()` says for what.
  /// If it `is_overdue`, the deadline has passed already.
  template <class Query, class Describe>
  bool await(const Query& query, Timeout deadline, const Describe& waiting, bool is_overdue = false) {
    const RelaxedCapture relaxed;
    cudaError_t status = cudaErrorNotReady;
    const auto is_over = [&] { return !is_healthy() || (status = query()) != cudaErrorNotReady; };
    if (poll_device(is_overdue ? Timeout() : deadline, is_over))
      return is_healthy() && succeeds(status, "work on the stream");
    if (engine().hurry(deadline)) poll_device(answer_time, is_over);
    return is_healthy() && time_out(waiting(), deadline);
  }

  bool is_healthy() {
    if (!has_failed()) engine().look_for_failure();
    return !has_failed();
  }
  bool record(Cause cause) {
    if (failure_.set(std::move(cause))) engine().stop(failure_.cause());
    return false;
  }

  bool has_failed() const { return failure_.is_set(); }
  bool has_raised() const { return has_raised_; }
  bool has_timed_out() const { return has_failed() && failure_.cause().kind == Failure::timeout; }
  void add_to_cause(const std::string& more) { failure_.add_words(more); }

 protected:
  /// For a cause that names no rank.
  bool record_here(Failure kind, const std::string& words, int code = 0) {
    return record({kind, text({"rank ", rank, ", on device ", device, ": ", words}), code});
  }
  bool time_out(const std::string& what, Timeout deadline) {
    return record_here(Failure::timeout, timeout_text(what, deadline));
  }

 private:
  Engine& engine() { return static_cast<Engine&>(*this); }

  FailureLatch failure_;
  bool has_raised_ = false;
};

}  // namespace shardwright::detail::cuda
