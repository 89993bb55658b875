// SPDX-License-Identifier: MIT
// The entry points that query and end communicators.
#include "nccl/communicator.hpp"

#include <thread>
#include <utility>

#include "nccl/call.hpp"
#include "nccl/group.hpp"

using namespace shardwright::emulator;

namespace {

/// The first poll never finishes a pending call, so that a caller who polls just once is caught.
ncclResult_t poll_status(Communicator& communicator) {
  if (state().sticky_error != cudaSuccess) return ncclUnhandledCudaError;
  if (communicator.async_error != ncclSuccess || !communicator.pending) return communicator.async_error;
  if (!std::exchange(communicator.polled, true)) return ncclInProgress;
  try {
    communicator.async_error = communicator.pending();
  } catch (...) {
    communicator.async_error = report_current_nccl_exception();
  }
  if (communicator.async_error == ncclInProgress) return std::exchange(communicator.async_error, ncclSuccess);
  communicator.pending = nullptr;
  return communicator.async_error;
}

template <class Read>
ncclResult_t read_property(ncclComm_t handle, int* result, Read read) {
  return nccl_call([&] {
    const CommunicatorPointer communicator = find_communicator(handle);
    check_argument(result != nullptr, "the place for the result is null");
    check_not_in_progress(*communicator);
    *result = read(*communicator);
    return ncclSuccess;
  });
}

void raise_abort_flag(const Communicator& communicator) {
  for (const auto& sharer : *communicator.abort_flag) {
    if (const CommunicatorPointer stopped = sharer.lock(); stopped && stopped->clique)
      leave(*stopped->clique, stopped->rank);
  }
}

void wait_for_graphs(const Communicator& communicator) {
  wait_until([&] { return communicator.graph_references == 0; },
             [&] { return text("a graph still holds the communicator of rank ", communicator.rank); });
}

/// What destroying and aborting share. Both block, even on a non-blocking communicator, when their group
/// ends: for the graphs that hold the communicator, and then for its device, since they free memory.
ncclResult_t dissolve(ncclComm_t handle, const char* name) {
  const CommunicatorPointer communicator = communicators().remove(handle);
  communicator->pending = nullptr;
  communicator->ended = communicator->blocking = true;
  const auto finish = [communicator] {
    communicator->last_work = nullptr;
    leave(*communicator->clique, communicator->rank);
    return ncclSuccess;
  };
  // After a failure it only frees, so that clean-up goes through.
  if (state().sticky_error != cudaSuccess) return finish();
  return add_to_group(communicator, name, [communicator, finish] {
    wait_for_graphs(*communicator);
    wait_for_device(communicator->device);
    return finish();
  });
}

}  // namespace

void shardwright::emulator::inject_async_error(ncclComm* handle, int result) {
  nccl_call([&] {
    const CommunicatorPointer communicator = communicators().at(handle);
    communicator->async_error = static_cast<ncclResult_t>(result);
    communicator->clique->member(communicator->rank).status = Clique::Status::broken;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* status) {
  const ncclResult_t result = nccl_call([&] {
    check_argument(status != nullptr, "the place for the status is null");
    *status = poll_status(*find_communicator(handle));
    return ncclSuccess;
  });
  // The rank that the caller waits for may need this core.
  if (result == ncclSuccess && *status == ncclInProgress) std::this_thread::yield();
  return result;
}

ncclResult_t ncclCommCount(ncclComm_t handle, int* count) {
  return read_property(handle, count,
                       [](const Communicator& communicator) { return communicator.clique->size(); });
}

ncclResult_t ncclCommUserRank(ncclComm_t handle, int* rank) {
  return read_property(handle, rank, [](const Communicator& communicator) { return communicator.rank; });
}

ncclResult_t ncclCommCuDevice(ncclComm_t handle, int* device) {
  return read_property(handle, device, [](const Communicator& communicator) { return communicator.device; });
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  if (handle == nullptr) return ncclSuccess;
  return nccl_call([&] {
    const CommunicatorPointer communicator = ready_communicator(handle);
    communicator->finalized = true;
    if (communicator->blocking) {
      wait_for(communicator->last_work);
      wait_for_graphs(*communicator);
      return ncclSuccess;
    }
    return add_to_group(communicator, "ncclCommFinalize", [&own = *communicator] {
      return poll(own.last_work) && own.graph_references == 0 ? ncclSuccess : ncclInProgress;
    });
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  if (handle == nullptr) return ncclSuccess;
  return nccl_call([&] {
    const CommunicatorPointer communicator = find_communicator(handle);
    if (state().sticky_error == cudaSuccess) {
      if (communicator->async_error != ncclSuccess) {
        throw NcclRefusal{communicator->async_error, "a communicator with an error needs ncclCommAbort"};
      }
      check_not_in_progress(*communicator);
    }
    return dissolve(handle, "ncclCommDestroy");
  });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  if (handle == nullptr) return ncclSuccess;
  return nccl_call([&] {
    raise_abort_flag(*find_communicator(handle));
    return dissolve(handle, "ncclCommAbort");
  });
}
