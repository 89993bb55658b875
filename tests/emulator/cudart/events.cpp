// SPDX-License-Identifier: MIT
#include <chrono>
#include <memory>
#include <vector>

#include "core/capture.hpp"
#include "core/handles.hpp"
#include "core/stream.hpp"
#include "cudart/call.hpp"

using namespace shardwright::emulator;

namespace {

/// One recording of an event.
class Mark : public Operation {
 public:
  std::chrono::steady_clock::time_point time;

 private:
  bool advance(Obstacles& /*obstacles*/) override {
    time = std::chrono::steady_clock::now();
    return true;
  }
};

struct Event {
  static constexpr const char* noun = "CUDA event";

  int device = 0;
  bool timed = true;
  /// The last recording: a mark, or a place in a capture, or neither.
  std::shared_ptr<Mark> mark;
  std::shared_ptr<Capture> capture;
  std::vector<std::size_t> frontier;
};

Handles<cudaEvent_t, Event>& events() { return immortal<Handles<cudaEvent_t, Event>>(); }

std::shared_ptr<Mark> mark_to_wait_for(cudaEvent_t handle) {
  const Event& event = *events().at(handle);
  if (event.capture) event.capture->invalidate(cudaErrorCapturedEvent);
  refuse_unsafe_call_during_capture();
  return event.mark;
}

}  // namespace

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  return runtime_call([&] {
    refuse_unless(handle != nullptr && flags <= (cudaEventBlockingSync | cudaEventDisableTiming));
    const auto event = std::make_shared<Event>();
    event->device = this_thread().device;
    event->timed = (flags & cudaEventDisableTiming) == 0;
    *handle = events().add(event);
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) {
  return cudaEventCreateWithFlags(handle, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  return unconditional_call([&] { events().remove(handle); });
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
  return runtime_call([&] {
    Event& event = *events().at(handle);
    const StreamPointer queue = find_stream(stream);
    refuse_unless(queue->device == event.device, cudaErrorInvalidResourceHandle);
    std::shared_ptr<Mark> mark;
    if (queue->capture) {
      refuse_unless(!queue->capture->invalidated, cudaErrorStreamCaptureInvalidated);
    } else {
      mark = std::make_shared<Mark>();
      enqueue(*queue, mark);
    }
    event.mark = mark;
    event.capture = queue->capture;
    event.frontier = queue->frontier;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned flags) {
  return runtime_call([&] {
    if (flags == cudaEventWaitExternal)
      throw Failure("cudaEventWaitExternal is not emulated", cudaErrorNotSupported);
    refuse_unless(flags == cudaEventWaitDefault);
    const Event& event = *events().at(handle);
    const StreamPointer queue = find_stream(stream);
    if (event.capture) {
      join_capture(queue, event.capture, event.frontier);
    } else if (event.mark) {
      if (queue->capture) queue->capture->invalidate(cudaErrorStreamCaptureIsolation);
      const auto wait = std::make_shared<Operation>();
      wait->depend_on(event.mark);
      enqueue(*queue, wait);
    }
  });
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  return query_call([&] { return poll(mark_to_wait_for(handle)); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  return runtime_call([&] {
    ++this_thread().counters.host_synchronizations;
    wait_for(mark_to_wait_for(handle));
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return query_call([&] {
    const Event& first = *events().at(start);
    const Event& last = *events().at(end);
    refuse_unless(!first.capture && !last.capture, cudaErrorCapturedEvent);
    refuse_unless(first.mark && last.mark && first.timed && last.timed && first.device == last.device,
                  cudaErrorInvalidResourceHandle);
    const bool first_finished = poll(first.mark);
    if (!poll(last.mark) || !first_finished) return false;
    output(milliseconds) =
        std::chrono::duration<float, std::milli>(last.mark->time - first.mark->time).count();
    return true;
  });
}
