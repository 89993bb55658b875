// SPDX-License-Identifier: MIT
#pragma once

#include <nccl.h>

#include <functional>
#include <string>

#include "nccl/communicator.hpp"

/// The frame around every entry point of NCCL.
namespace shardwright::emulator {

/// An error that NCCL documents and a program may handle.
struct NcclRefusal {
  ncclResult_t result;
  std::string message;
};

inline void check_argument(bool condition, const char* message) {
  if (!condition) throw NcclRefusal{ncclInvalidArgument, message};
}

/// Turns the exception in flight into a result, and notes its message for ncclGetLastError.
ncclResult_t report_current_nccl_exception();

/// Runs `body` under the lock and turns what it throws into a result, which also spoils an open group.
ncclResult_t nccl_call(const std::function<ncclResult_t()>& body);

/// @throws NcclRefusal for a null handle, Failure for a stale one.
CommunicatorPointer find_communicator(ncclComm_t handle);

/// @throws Failure if the last call on a non-blocking communicator has not been polled to its end.
void check_not_in_progress(const Communicator& communicator);

/// As `find_communicator`, for a call that starts something.
/// @throws Failure if the communicator is in progress; its error, or the sticky one, if there is one.
CommunicatorPointer ready_communicator(ncclComm_t handle);

}  // namespace shardwright::emulator
