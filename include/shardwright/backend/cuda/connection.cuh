// SPDX-License-Identifier: MIT
// What all of one rank's meshes on one GPU share, whatever carries their data: its streams and its kernels.
#pragma once

#include <algorithm>

#include "shardwright/backend/cuda/watchdog.cuh"
#include "shardwright/comm/grouped.hpp"
#include "shardwright/kernels/cuda/launch.cuh"

namespace shardwright::detail::cuda {

template <class Engine>
class Connection : public Watchdog<Engine> {
 public:
  const cudaStream_t default_stream;
  cudaStream_t side_stream = nullptr;  ///< for work that must not queue behind the caller's
  Processor processor;  ///< the engine gives it a Fault that is pinned, and mapped into the device
  std::vector<cudaEvent_t> events;  ///< each marks the end of a prepared call's latest work

  /// Of the calls that must take turns, the latest: its event, and whether it was on a stream that is known
  /// to be the default one.
  cudaEvent_t latest_turn = nullptr;
  bool latest_turn_is_default = false;
  HeldCalls held_calls;

  Connection(cudaStream_t stream, Timeout deadline) : Watchdog<Engine>(deadline), default_stream(stream) {}

  /// Those that have not been loaded yet, such as a plug-in's. @pre The device is current.
  void load_kernels() { KnownKernel::load_new(loaded_kernels_); }

  /// Calls `work` with the stream to use for `stream`. A per-thread handle will not do, since a rank may
  /// change threads and NCCL launches on a thread of its own, so all such work goes through one stream.
  template <class Work>
  void enqueue(cudaStream_t stream, const Work& work) {
    const OnDevice current(this->device);
    if (!is_per_thread(stream)) return work(stream);
    this->ensure(for_threads_.fork(stream), "ordering two streams");
    work(for_threads_.handle());
    this->ensure(for_threads_.join(stream), "ordering two streams");
  }

  void note_capture() { was_captured_ = may_be_capturing_ = true; }

  /// Raises, once, the bad data that a kernel has met. Collective calls never do: a rank that left one out
  /// for that would leave its peers waiting.
  void check_data() {
    Fault* const fault = processor.fault;
    if (*static_cast<const char* volatile*>(&fault->message) == nullptr) return;
    std::atomic_thread_fence(std::memory_order_acquire);
    raise_fault(std::exchange(*fault, {}), this->rank);
  }

  bool await_stream(cudaStream_t stream, Timeout deadline) {
    if (is_per_thread(stream) && !this->succeeds(for_threads_.join(stream), "ordering two streams"))
      return false;
    return this->await([&] { return cudaStreamQuery(stream); }, deadline,
                       [] { return "the stream's work did not finish"; });
  }

  /// Waits for the rank's calls, on any stream, and for the mesh's stream.
  bool settle() {
    for (cudaEvent_t event : events)
      this->await([&] { return cudaEventQuery(event); }, this->timeout,
                  [] { return "a call did not finish"; });
    return await_stream(default_stream, this->timeout);
  }

 protected:
  /// @pre `device` is set, and current.
  void use_device() {
    require(cudaDeviceGetAttribute(&processor.multiprocessors, cudaDevAttrMultiProcessorCount, this->device),
            "cudaDeviceGetAttribute");
    side_stream = side_.create();
    load_kernels();
  }

  /// Whether `settle` would return at once, as far as that can be told without enqueuing anything.
  bool is_settled() const {
    const RelaxedCapture relaxed;
    return !is_per_thread(default_stream) && cudaStreamQuery(default_stream) == cudaSuccess &&
           std::ranges::all_of(events,
                               [](cudaEvent_t event) { return cudaEventQuery(event) == cudaSuccess; });
  }

  bool was_captured_ = false;
  std::atomic<bool> may_be_capturing_ = false;

 private:
  OwnedStream side_;
  SideStream for_threads_;
  Index loaded_kernels_ = 0;
};

}  // namespace shardwright::detail::cuda
