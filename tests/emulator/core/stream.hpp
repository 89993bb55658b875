// SPDX-License-Identifier: MIT
#pragma once

#include <driver_types.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "core/operation.hpp"

namespace shardwright::emulator {

struct Capture;

struct Stream : std::enable_shared_from_this<Stream> {
  static constexpr const char* noun = "stream";

  int device = 0;
  /// Whether it takes turns with its device's legacy stream.
  bool blocking = true;
  bool legacy = false;
  /// The last work enqueued; it depends on all before it.
  OperationPointer tail;

  /// The capture that the stream is part of, and the nodes that its next one will depend on.
  std::shared_ptr<Capture> capture;
  std::vector<std::size_t> frontier;
};
using StreamPointer = std::shared_ptr<Stream>;

cudaStream_t create_stream(int device, bool blocking);

/// Its unfinished work stays enqueued on the device.
void destroy_stream(cudaStream_t handle);

/// Resolves a handle; those of the default streams name a stream of `device`.
StreamPointer find_stream(cudaStream_t handle, int device);

/// As above, for the calling thread's current device.
StreamPointer find_stream(cudaStream_t handle);

/// Puts `operation` at the end of `stream`, with the legacy stream's implicit ordering. @pre Not capturing.
void enqueue(Stream& stream, const OperationPointer& operation);

/// Enqueues one piece of work on all of `streams` at once, or adds it to their capture.
/// @pre All are in the same capture, or none is in any.
void submit(const std::vector<StreamPointer>& streams, Recipe recipe);

/// What a host thread waits for when it waits for `stream`; null if there is nothing.
OperationPointer pending_work(Stream& stream);

/// The last work of every stream of every device.
std::vector<OperationPointer> all_pending_work();

/// Everything that is enqueued on `device`.
OperationPointer pending_work(int device);

/// Waits for that, as calls do that free memory or load code. A program may make those on a thread that
/// another one watches.
inline void wait_for_device(int device) { wait_for(pending_work(device), true); }

}  // namespace shardwright::emulator
