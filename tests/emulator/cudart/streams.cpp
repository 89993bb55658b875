// SPDX-License-Identifier: MIT
#include <memory>
#include <thread>
#include <utility>

#include "core/capture.hpp"
#include "core/stream.hpp"
#include "cudart/call.hpp"

using namespace shardwright::emulator;

namespace {

/// Runs on a thread of its own, as in CUDA, so that a function that blocks holds up its stream and nothing
/// else.
class HostFunction : public Operation, public std::enable_shared_from_this<HostFunction> {
 public:
  HostFunction(cudaHostFn_t function, void* argument) : function_(function), argument_(argument) {}

 private:
  bool advance(Obstacles& obstacles) override {
    if (returned_) return true;
    if (!std::exchange(called_, true)) std::thread(call, shared_from_this()).detach();
    obstacles.host_can_help = true;
    if (obstacles.describe) obstacles.explain("a host function has not returned");
    return false;
  }

  static void call(std::shared_ptr<HostFunction> self) {
    this_thread().in_host_function = true;
    self->function_(self->argument_);
    const std::lock_guard lock(state().mutex);
    self->returned_ = true;
    self = nullptr;
    announce_change();
  }

  cudaHostFn_t function_;
  void* argument_;
  bool called_ = false;
  bool returned_ = false;
};

OperationPointer work_to_wait_for(cudaStream_t handle) {
  const StreamPointer stream = find_stream(handle);
  if (stream->capture) stream->capture->invalidate(cudaErrorStreamCaptureUnsupported);
  if (stream->legacy) refuse_legacy_stream_during_capture(stream->device);
  refuse_unsafe_call_during_capture();
  return pending_work(*stream);
}

}  // namespace

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return runtime_call([&] {
    refuse_unless(stream != nullptr && flags <= cudaStreamNonBlocking);
    *stream = create_stream(this_thread().device, flags == cudaStreamDefault);
  });
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

// There is one priority, and CUDA clamps any other to the range.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return runtime_call([&] {
    if (least != nullptr) *least = 0;
    if (greatest != nullptr) *greatest = 0;
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return unconditional_call([&] { destroy_stream(stream); });
}

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) {
  return runtime_call(
      [&] { output(flags) = find_stream(stream)->blocking ? cudaStreamDefault : cudaStreamNonBlocking; });
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* device) {
  return runtime_call([&] { output(device) = find_stream(stream)->device; });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return query_call([&] { return poll(work_to_wait_for(stream)); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime_call([&] {
    ++this_thread().counters.host_synchronizations;
    wait_for(work_to_wait_for(stream));
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return runtime_call([&] {
    refuse_unless(function != nullptr);
    submit({find_stream(stream)}, [=] { return std::make_shared<HostFunction>(function, argument); });
  });
}
