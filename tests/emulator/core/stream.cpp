// SPDX-License-Identifier: MIT
#include "core/stream.hpp"

#include <algorithm>
#include <array>

#include "core/capture.hpp"
#include "core/handles.hpp"
#include "core/limits.hpp"
#include "core/state.hpp"

namespace shardwright::emulator {
namespace {

struct DeviceStreams {
  StreamPointer legacy;
  /// The streams that may have unfinished work, destroyed ones included.
  std::vector<StreamPointer> busy;
};

struct Streams {
  Handles<cudaStream_t, Stream> handles;
  std::array<DeviceStreams, limits::device_count> devices;
};

Streams& streams() { return immortal<Streams>(); }

StreamPointer make_stream(int device, bool blocking, bool legacy) {
  auto stream = std::make_shared<Stream>();
  stream->device = device;
  stream->blocking = blocking;
  stream->legacy = legacy;
  return stream;
}

/// A stream is on this list exactly while its tail is not null.
std::vector<StreamPointer>& busy_streams(int device) {
  std::vector<StreamPointer>& busy = streams().devices.at(device).busy;
  std::erase_if(busy, [](const StreamPointer& stream) {
    if (stream->tail->settled()) stream->tail = nullptr;
    return stream->tail == nullptr;
  });
  return busy;
}

}  // namespace

cudaStream_t create_stream(int device, bool blocking) {
  return streams().handles.add(make_stream(device, blocking, false));
}

void destroy_stream(cudaStream_t handle) {
  refuse_unless(handle != cudaStreamLegacy && handle != cudaStreamPerThread, cudaErrorInvalidResourceHandle);
  const StreamPointer stream = streams().handles.remove(handle);
  if (stream->capture && stream->capture->streams.front() == stream) close_capture(stream->capture);
}

StreamPointer find_stream(cudaStream_t handle, int device) {
  if (handle != nullptr && handle != cudaStreamLegacy && handle != cudaStreamPerThread) {
    return streams().handles.at(handle);
  }
  const bool legacy = handle != cudaStreamPerThread;
  if (legacy) {
    StreamPointer& stream = streams().devices.at(device).legacy;
    if (!stream) stream = make_stream(device, true, true);
    return stream;
  }
  thread_local std::array<cudaStream_t, limits::device_count> per_thread{};
  if (per_thread.at(device) == nullptr) per_thread.at(device) = create_stream(device, true);
  return streams().handles.at(per_thread.at(device));
}

StreamPointer find_stream(cudaStream_t handle) { return find_stream(handle, this_thread().device); }

void enqueue(Stream& stream, const OperationPointer& operation) {
  if (stream.legacy) refuse_legacy_stream_during_capture(stream.device);
  std::vector<StreamPointer>& busy = busy_streams(stream.device);
  for (const StreamPointer& other : busy) {
    const bool ordered =
        other.get() == &stream || (stream.legacy && other->blocking) || (stream.blocking && other->legacy);
    if (ordered && other->tail != operation) operation->depend_on(other->tail);
  }
  if (!stream.tail) busy.push_back(stream.shared_from_this());
  stream.tail = operation;
  ++state().activity;
}

void submit(const std::vector<StreamPointer>& streams, Recipe recipe) {
  if (streams.front()->capture) {
    add_node(streams, std::move(recipe));
    return;
  }
  // A refusal has to come before the recipe runs, since that may tell other ranks about the work.
  for (const StreamPointer& stream : streams) {
    if (stream->legacy) refuse_legacy_stream_during_capture(stream->device);
  }
  const OperationPointer operation = recipe();
  for (const StreamPointer& stream : streams) enqueue(*stream, operation);
}

OperationPointer pending_work(Stream& stream) {
  if (!stream.legacy) return stream.tail;
  refuse_legacy_stream_during_capture(stream.device);
  // Waiting for the legacy stream covers the blocking streams too. One join serves until they get more work.
  const auto is_covered = [&](const StreamPointer& other) {
    return other->legacy || !other->blocking ||
           (stream.tail && std::ranges::count(stream.tail->dependencies(), other->tail) != 0);
  };
  if (!std::ranges::all_of(busy_streams(stream.device), is_covered)) {
    enqueue(stream, std::make_shared<Operation>());
  }
  return stream.tail;
}

std::vector<OperationPointer> all_pending_work() {
  std::vector<OperationPointer> tails;
  for (int device = 0; device < limits::device_count; ++device) {
    for (const StreamPointer& stream : busy_streams(device)) tails.push_back(stream->tail);
  }
  return tails;
}

OperationPointer pending_work(int device) {
  auto all = std::make_shared<Operation>();
  for (const StreamPointer& stream : busy_streams(device)) all->depend_on(stream->tail);
  return all;
}

}  // namespace shardwright::emulator
