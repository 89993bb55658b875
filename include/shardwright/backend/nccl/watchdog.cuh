// SPDX-License-Identifier: MIT
// One rank's communicators on one GPU: every wait for them has a deadline, and the first failure aborts them.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <list>
#include <optional>
#include <vector>

#include "shardwright/backend/nccl/runtime.cuh"
#include "shardwright/comm/communicator.hpp"
#include "shardwright/comm/concepts.hpp"
#include "shardwright/comm/failure.hpp"

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0), "Shardwright needs NCCL 2.28 or later.");

namespace shardwright::detail::nccl {

/// For the checked mode.
struct Header {
  std::uint64_t call = 0;  ///< 0 until it has arrived
  CallHeader details;
};

/// A rank that is alone has no handle.
struct Communicator : detail::Communicator {
  const Communicator* parent = nullptr;
  ncclComm_t handle = nullptr;
  std::byte* headers = nullptr;  ///< on the device: those that go out, and then those that come in

  std::size_t header_bytes() const { return 2 * static_cast<std::size_t>(size()) * sizeof(Header); }
};

/// An abort is the only way to free a stream that waits for a rank that will not come.
class Watchdog : Pinned {
 public:
  const Timeout timeout;  ///< for waits that belong to no call
  int device = 0;

  explicit Watchdog(Timeout deadline) : timeout(deadline) {}

  void check() { ensure(is_healthy()); }
  void ensure(bool succeeded) const {
    if (!succeeded) failure_.cause().raise();
  }
  void ensure(cudaError_t status, const char* call) { ensure(succeeds(status, call)); }

  // These report a failure by returning false, so that destructors can use them. The first failure stays.

  bool succeeds(cudaError_t status, const char* call) {
    if (status == cudaSuccess) return true;
    cudaGetLastError();
    return record(Failure::engine, cuda_text(status, call), status);
  }

  /// A non-blocking communicator's work is on the stream only once this has returned.
  bool finish(ncclResult_t result, ncclComm_t handle, const char* call, Timeout deadline) {
    if (result == ncclInProgress &&
        !poll(deadline, [&] { return (result = state_of(handle)) != ncclInProgress; }))
      return time_out(text({call, " did not finish"}), deadline);
    return succeeds(result, handle, call);
  }

  /// `query()` is cudaStreamQuery's or cudaEventQuery's answer. After a timeout, `waiting()` says for what.
  template <class Query, class Describe>
  bool await(const Query& query, Timeout deadline, const Describe& waiting) {
    const RelaxedCapture relaxed;
    cudaError_t status = cudaErrorNotReady;
    if (!poll(deadline, [&] { return !is_healthy() || (status = query()) != cudaErrorNotReady; }))
      return time_out(waiting(), deadline);
    return !failure_.is_set() && succeeds(status, "work on the stream");
  }

  bool disagree(std::string cause) { return record(Failure::mismatch, std::move(cause), 0); }
  bool has_timed_out() const { return failure_.is_set() && failure_.cause().kind == Failure::timeout; }
  void add_to_cause(const std::string& more) { failure_.add_words(more); }

 protected:
  /// Freeing waits for all work on the device. If that is stuck at the deadline, the mesh fails.
  void free_by_deadline(std::vector<void*> blocks) {
    const Background freeing(device, [blocks = std::move(blocks)] {
      for (void* block : blocks) cudaFree(block);
    });
    if (!poll(timeout, [&] { return !is_healthy() || freeing.is_done(); }))
      time_out("freeing memory waits for all work on the device, which did not finish", timeout);
    await_end(freeing);
  }

  /// NCCL keeps a communicator until the last graph that holds it is destroyed. What is not done in time goes
  /// on in the background.
  void destroy_communicators() {
    is_healthy();  // one that has an error must be aborted
    if (!ending_) end_communicators(ncclCommDestroy);
    await_end(*ending_);
  }

  void await_end(const Background& work) const {
    constexpr Timeout grace(5000);  // for what may be waiting for a graph, or for a peer that has failed
    const bool may_be_stuck = was_captured_ || failure_.is_set();
    poll(may_be_stuck && grace < timeout ? grace : timeout, [&] { return work.is_done(); });
  }

  std::list<Communicator> communicators_;
  bool was_captured_ = false;  ///< a graph may hold them

 private:
  template <class Done>
  static bool poll(Timeout deadline, const Done& done) {
    constexpr Index longest_rest_microseconds = 50;
    return poll_for(deadline, done, longest_rest_microseconds);
  }

  static ncclResult_t state_of(ncclComm_t handle) {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = ncclCommGetAsyncError(handle, &state);
    return asked == ncclSuccess ? state : asked;
  }

  bool is_healthy() {
    for (const Communicator& own : communicators_) {
      const ncclResult_t state = own.handle == nullptr ? ncclSuccess : state_of(own.handle);
      if (state != ncclInProgress && !succeeds(state, own.handle, "a transfer")) return false;
    }
    return !failure_.is_set();
  }

  /// Aborts or destroys them all, and returns once each has been told. In one group, every abort flag is up
  /// before the first communicator frees its memory, which waits for the kernels of the others. The flags
  /// stay up, so a graph that is replayed later does not hang.
  void end_communicators(ncclResult_t (*end)(ncclComm_t)) {
    std::vector<ncclComm_t> handles;
    for (Communicator& own : communicators_)
      if (own.handle != nullptr) handles.push_back(std::exchange(own.handle, nullptr));
    // An abort waits for a call that is in progress, which may itself wait for another's kernel.
    std::ranges::partition(handles, [](ncclComm_t handle) { return state_of(handle) != ncclInProgress; });
    const auto told = std::make_shared<std::atomic<bool>>(false);
    ending_.emplace(device, [end, handles, told] {
      ncclGroupStart();
      for (ncclComm_t handle : handles) end(handle);
      *told = true;
      ncclGroupEnd();
    });
    poll(timeout, [&] { return told->load(); });
  }

  bool time_out(const std::string& what, Timeout deadline) {
    return record(Failure::timeout, timeout_text(what, deadline), 0);
  }

  bool succeeds(ncclResult_t result, ncclComm_t handle, const char* call) {
    if (result == ncclSuccess) return true;
    const char* const meaning = ncclGetErrorString(result);
    return record(Failure::engine, text({call, " failed: ", meaning, " ", ncclGetLastError(handle)}), result);
  }

  bool record(Failure kind, std::string cause, int code) {
    if (kind != Failure::mismatch)
      cause = text({"rank ", communicators_.front().rank, ", on device ", device, ": ", cause});
    // Every rank has seen a disagreement, and nothing is stuck; an abort could cut off a peer in mid-read.
    if (failure_.set({kind, std::move(cause), code}) && kind != Failure::mismatch)
      end_communicators(ncclCommAbort);
    return false;
  }

  FailureLatch failure_;
  std::optional<Background> ending_;
};

}  // namespace shardwright::detail::nccl
