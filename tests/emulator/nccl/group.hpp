// SPDX-License-Identifier: MIT
#pragma once

#include <nccl.h>

#include "core/stream.hpp"
#include "nccl/communicator.hpp"
#include "nccl/request.hpp"

/// The calling thread's group. A call outside any group is a group of its own, and ends at once.
namespace shardwright::emulator {

/// Returns ncclInProgress if that ended a group on non-blocking communicators.
ncclResult_t add_to_group(const CommunicatorPointer& communicator, const StreamPointer& stream,
                          const Request& request);

/// As above, for a call that makes or ends a communicator. `name` is for messages.
ncclResult_t add_to_group(const CommunicatorPointer& communicator, const char* name, Task task);

/// Makes the open group, if there is one, end with `error` and enqueue nothing.
void spoil_open_group(ncclResult_t error);

}  // namespace shardwright::emulator
