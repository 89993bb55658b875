// SPDX-License-Identifier: MIT
// What all of one rank's meshes on one GPU share: their communicators, their failure and their deadlines.
#pragma once

#include <cuda_runtime.h>
#include <nccl.h>

#include <algorithm>
#include <list>
#include <vector>

#include "shardwright/comm/communicator.hpp"
#include "shardwright/comm/concepts.hpp"
#include "shardwright/comm/failure.hpp"

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0), "Shardwright needs NCCL 2.28 or later.");

namespace shardwright::nccl {

/// The same on every rank, but for the stream.
struct Config {
  /// For calls that name no stream. It must outlive the mesh.
  cudaStream_t stream = nullptr;
  /// Reduce terms in rank order and convert once, as on threads, in place of NCCL's own reductions.
  bool ordered_reductions = false;
  /// Ranks compare each call before anything is written. That waits on the host, except during graph capture.
  bool checked = false;
};

}  // namespace shardwright::nccl

namespace shardwright::detail::nccl {

inline std::string cuda_text(cudaError_t status, const char* call) {
  return text({call, " failed: ", cudaGetErrorString(status)});
}

/// For calls whose failure leaves nothing half done.
inline void require(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the caller's next check does not find it
  raise(BackendError(cuda_text(status, call), status));
}

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  require(cudaStreamIsCapturing(stream, &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

/// Makes a device current for as long as it lives.
class OnDevice : Pinned {
 public:
  explicit OnDevice(int device) {
    if (cudaGetDevice(&before_) != cudaSuccess || before_ == device || cudaSetDevice(device) != cudaSuccess)
      before_ = -1;
  }
  ~OnDevice() {
    if (before_ >= 0) cudaSetDevice(before_);
  }

 private:
  int before_ = -1;
};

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

/// It works on communicators of its own, split from the caller's, so that it may abort them: that is the only
/// way to free a stream that waits for a rank that will not come.
class Connection : Pinned {
 public:
  const shardwright::nccl::Config config;
  const Timeout timeout;  ///< for waits that belong to no call
  int device = 0;
  int compute_major = 0;
  cudaStream_t side_stream = nullptr;  ///< for work that must not queue behind the caller's
  Fault* fault = nullptr;              ///< pinned, and mapped into the device
  std::vector<cudaEvent_t> events;     ///< each marks the end of a prepared call's latest work

  Connection(const shardwright::nccl::Config& settings, Timeout deadline)
      : config(settings), timeout(deadline) {}

  ~Connection() {
    const OnDevice current(device);
    settle();
    for (auto own = communicators_.rbegin(); own != communicators_.rend(); ++own) {
      if (own->handle != nullptr &&
          finish(ncclCommFinalize(own->handle), own->handle, "ncclCommFinalize", timeout))
        ncclCommDestroy(std::exchange(own->handle, nullptr));
      cudaFree(own->headers);
    }
    if (side_stream != nullptr) cudaStreamDestroy(side_stream);
    if (fault != nullptr) cudaFreeHost(fault);
  }

  /// Collective over `borrowed`.
  Communicator& open(ncclComm_t borrowed) {
    if (borrowed == nullptr) fail<UsageError>({"nccl::make_mesh: the communicator is null."});
    Communicator& all = communicators_.emplace_back();
    const auto ask = [&](ncclResult_t result, const char* call) {
      ensure(finish(result, borrowed, call, timeout));
    };
    int size = 0;
    ask(ncclInProgress, "initialising the communicator");
    ask(ncclCommUserRank(borrowed, &all.rank), "ncclCommUserRank");
    ask(ncclCommCount(borrowed, &size), "ncclCommCount");
    all = {Communicator::whole(all.rank, size)};
    ask(ncclCommCuDevice(borrowed, &device), "ncclCommCuDevice");
    const OnDevice current(device);
    require(cudaDeviceGetAttribute(&compute_major, cudaDevAttrComputeCapabilityMajor, device),
            "cudaDeviceGetAttribute");
    require(cudaStreamCreateWithFlags(&side_stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
    require(cudaHostAlloc(&fault, sizeof(Fault), cudaHostAllocPortable | cudaHostAllocMapped),
            "cudaHostAlloc");
    *fault = {};
    split(borrowed, 0, all, timeout);
    return all;
  }

  Communicator* find(const Communicator& parent, std::span<const int> members) {
    const auto same = [&](int member, int peer) { return member == parent.member(peer); };
    for (Communicator& own : communicators_)
      if (own.parent == &parent && std::ranges::equal(own.members.all(), members, same)) return &own;
    return nullptr;
  }

  /// Collective over `parent`.
  Communicator& add(const Communicator& parent, std::span<const int> members, Timeout deadline) {
    check();
    const OnDevice current(device);
    Communicator& part = communicators_.emplace_back(Communicator{parent.subset(members), &parent});
    split(parent.handle, members[0], part, deadline);
    return part;
  }

  void check() { ensure(is_healthy()); }
  /// Raises, once, the bad data that a kernel has met. Collective calls never do: a rank that left one out
  /// for that would leave its peers waiting.
  void check_data() {
    if (*static_cast<const char* volatile*>(&fault->message) == nullptr) return;
    std::atomic_thread_fence(std::memory_order_acquire);
    raise_fault(std::exchange(*fault, {}), communicators_.front().rank);
  }
  void ensure(bool succeeded) const {
    if (!succeeded) failure_.cause().raise();
  }
  void ensure(cudaError_t status, const char* call) { ensure(succeeds(status, call)); }

  // These report a failure by returning false, so that destructors can use them. The first failure aborts
  // every communicator, and stays.

  bool succeeds(cudaError_t status, const char* call) {
    if (status == cudaSuccess) return true;
    cudaGetLastError();
    return record(Failure::engine, cuda_text(status, call), status);
  }

  /// A non-blocking communicator's work is on the stream only once this has returned.
  bool finish(ncclResult_t result, ncclComm_t handle, const char* call, Timeout deadline) {
    const auto settled = [&] {
      if (result == ncclInProgress)
        if (const ncclResult_t asked = ncclCommGetAsyncError(handle, &result); asked != ncclSuccess)
          result = asked;
      return result != ncclInProgress;
    };
    if (!poll_for(deadline, settled, longest_rest_microseconds))
      return time_out(text({call, " did not finish"}), deadline);
    return succeeds(result, handle, call);
  }

  /// `query()` is cudaStreamQuery's or cudaEventQuery's answer. After a timeout, `waiting()` says for what.
  template <class Query, class Describe>
  bool await(const Query& query, Timeout deadline, const Describe& waiting) {
    cudaError_t status = cudaErrorNotReady;
    const auto ended = [&] { return !is_healthy() || (status = query()) != cudaErrorNotReady; };
    if (!poll_for(deadline, ended, longest_rest_microseconds)) return time_out(waiting(), deadline);
    return !failure_.is_set() && succeeds(status, "work on the stream");
  }

  bool await_stream(cudaStream_t stream, Timeout deadline) {
    return await([&] { return cudaStreamQuery(stream); }, deadline,
                 [] { return "the stream's work did not finish"; });
  }

  /// Freeing device memory waits for the whole device with no deadline, so this comes first.
  void settle() {
    for (cudaEvent_t event : events)
      await([&] { return cudaEventQuery(event); }, timeout, [] { return "a call did not finish"; });
    if (side_stream != nullptr) await_stream(config.stream, timeout);
  }

  bool disagree(std::string cause) { return record(Failure::mismatch, std::move(cause), 0); }
  bool has_timed_out() const { return failure_.is_set() && failure_.cause().kind == Failure::timeout; }
  void add_to_cause(const std::string& more) { failure_.add_words(more); }

 private:
  static constexpr Index longest_rest_microseconds = 50;

  bool is_healthy() {
    for (const Communicator& own : communicators_) {
      ncclResult_t result = ncclSuccess;
      if (own.handle != nullptr) ncclCommGetAsyncError(own.handle, &result);
      if (result != ncclInProgress && !succeeds(result, own.handle, "a transfer")) return false;
    }
    return !failure_.is_set();
  }

  /// On a non-blocking parent the split returns at once, and writes the handle once the parent is ready.
  void split(ncclComm_t parent, int colour, Communicator& part, Timeout deadline) {
    if (part.size() == 1) return;
    const ncclResult_t result = ncclCommSplit(parent, colour, part.rank, &part.handle, nullptr);
    ensure(finish(result == ncclSuccess ? ncclInProgress : result, parent, "ncclCommSplit", deadline));
    ensure(finish(ncclInProgress, part.handle, "ncclCommSplit", deadline));
    if (config.checked) require(cudaMalloc(&part.headers, part.header_bytes()), "cudaMalloc");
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
    if (!failure_.set({kind, std::move(cause), code})) return false;
    // Every rank has seen a disagreement, and nothing is stuck; an abort could cut off a peer in mid-read.
    for (Communicator& own : communicators_)
      if (own.handle != nullptr && kind != Failure::mismatch)
        ncclCommAbort(std::exchange(own.handle, nullptr));
    return false;
  }

  std::list<Communicator> communicators_;
  FailureLatch failure_;
};

}  // namespace shardwright::detail::nccl
