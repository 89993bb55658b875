// SPDX-License-Identifier: MIT
// One rank's communicators on one GPU: every wait for them has a deadline, and the first failure aborts them.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <list>
#include <optional>
#include <vector>

#include "shardwright/backend/peer/connection.cuh"

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0), "Shardwright needs NCCL 2.28 or later.");

namespace shardwright::detail::nccl {

using cuda::Background, cuda::OnDevice, cuda::poll_device, cuda::require;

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
class Watchdog : public peer::BasicConnection<Watchdog> {
 public:
  using BasicConnection::BasicConnection, BasicConnection::succeeds;

  /// A non-blocking communicator's work is on the stream only once this has returned.
  bool finish(ncclResult_t result, ncclComm_t handle, const char* call, Timeout deadline) {
    if (result == ncclInProgress &&
        !poll_device(deadline, [&] { return (result = state_of(handle)) != ncclInProgress; }))
      return time_out(text({call, " did not finish"}), deadline);
    return succeeds(result, handle, call);
  }

  // As the Engine of a cuda::Watchdog.

  void look_for_failure() {
    BasicConnection::look_for_failure();
    for (const Communicator& own : communicators_) {
      const ncclResult_t state = own.handle == nullptr ? ncclSuccess : state_of(own.handle);
      if (state != ncclInProgress && !succeeds(state, own.handle, "a transfer")) return;
    }
  }

  /// In the checked mode every rank has seen a disagreement, and nothing is stuck; an abort could cut off a
  /// peer in mid-read. A peer kernel that has failed holds up its stream until the end of this, so that NCCL
  /// does not pass on what it has left undone.
  void stop(const Cause& cause) {
    if (cause.kind != Failure::mismatch || (node != nullptr && node->has_failed()))
      end_communicators(ncclCommAbort);
    BasicConnection::stop(cause);
  }

 protected:
  /// Freeing waits for all work on the device. If that is stuck at the deadline, the mesh fails.
  void free_by_deadline(std::vector<void*> blocks) {
    const Background freeing(device, [blocks = std::move(blocks)] {
      for (void* block : blocks) cudaFree(block);
    });
    if (!poll_device(timeout, [&] { return !is_healthy() || freeing.is_done(); }))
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
    const bool may_be_stuck = was_captured_ || has_failed();
    poll_device(may_be_stuck && cuda::grace < timeout ? cuda::grace : timeout,
                [&] { return work.is_done(); });
  }

  std::list<Communicator> communicators_;

 private:
  static ncclResult_t state_of(ncclComm_t handle) {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = ncclCommGetAsyncError(handle, &state);
    return asked == ncclSuccess ? state : asked;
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
    poll_device(timeout, [&] { return told->load(); });
  }

  bool succeeds(ncclResult_t result, ncclComm_t handle, const char* call) {
    if (result == ncclSuccess) return true;
    const char* const meaning = ncclGetErrorString(result);
    return record_here(Failure::engine, text({call, " failed: ", meaning, " ", ncclGetLastError(handle)}),
                       result);
  }

  std::optional<Background> ending_;
};

}  // namespace shardwright::detail::nccl
