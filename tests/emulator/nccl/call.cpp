// SPDX-License-Identifier: MIT
#include "nccl/call.hpp"

#include <cuda_runtime_api.h>

#include <array>

#include "nccl/group.hpp"

namespace shardwright::emulator {
namespace {

struct LastError {
  std::string message;
};

ncclResult_t report(ncclResult_t result, const std::string& message) {
  immortal<LastError>().message = message;
  spoil_open_group(result);
  return result;
}

}  // namespace

ncclResult_t report_current_nccl_exception() {
  try {
    throw;
  } catch (const NcclRefusal& refusal) {
    return report(refusal.result, refusal.message);
  } catch (const Refusal& refusal) {
    const bool sticky = state().sticky_error != cudaSuccess;
    return report(ncclUnhandledCudaError, sticky ? state().failure_message : cudaGetErrorName(refusal.code));
  } catch (const Failure& failure) {
    record(failure);
    return report(ncclInvalidUsage, failure.what());
  }
}

ncclResult_t nccl_call(const std::function<ncclResult_t()>& body) {
  const std::lock_guard lock(state().mutex);
  try {
    if (this_thread().in_host_function) throw Failure("a host function called NCCL", cudaErrorNotPermitted);
    return body();
  } catch (...) {
    return report_current_nccl_exception();
  }
}

void check_not_in_progress(const Communicator& communicator) {
  if (communicator.pending) {
    throw Failure("a non-blocking communicator was used before ncclCommGetAsyncError reported success");
  }
}

CommunicatorPointer find_communicator(ncclComm_t handle) {
  check_argument(handle != nullptr, "the communicator is null");
  return communicators().at(handle);
}

CommunicatorPointer ready_communicator(ncclComm_t handle) {
  CommunicatorPointer communicator = find_communicator(handle);
  refuse_after_failure();
  if (communicator->async_error != ncclSuccess) {
    throw NcclRefusal{communicator->async_error, "the communicator has an asynchronous error"};
  }
  check_not_in_progress(*communicator);
  if (communicator->finalized) throw NcclRefusal{ncclInvalidArgument, "the communicator has been finalized"};
  return communicator;
}

}  // namespace shardwright::emulator

using namespace shardwright::emulator;

ncclResult_t ncclGetVersion(int* version) {
  if (version == nullptr) return ncclInvalidArgument;
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr std::array descriptions{"no error",
                                    "a CUDA call failed",
                                    "a system call failed",
                                    "internal error",
                                    "invalid argument",
                                    "invalid usage",
                                    "a peer or the network failed",
                                    "the operation is in progress"};
  const auto index = static_cast<std::size_t>(result);
  return index < descriptions.size() ? descriptions.at(index) : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t /*communicator*/) {
  // NCCL keeps one message for the process; the copy keeps it steady for this thread.
  thread_local std::string copy;
  const std::lock_guard lock(state().mutex);
  copy = state().sticky_error != cudaSuccess ? state().failure_message : immortal<LastError>().message;
  return copy.c_str();
}
