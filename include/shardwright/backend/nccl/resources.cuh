// SPDX-License-Identifier: MIT
// Device memory, and the event that marks the end of a call.
#pragma once

#include "shardwright/backend/nccl/connection.cuh"

namespace shardwright::detail::nccl {

/// Making it does not wait for the caller's streams, unless memory is left over from a capture. Freeing it
/// waits for the device, by the deadline.
class Memory {
 public:
  Memory() = default;
  Memory(const std::shared_ptr<Connection>& connection, Index bytes, bool zeroed) {
    if (bytes == 0) return;
    const OnDevice current(connection->device);
    void* data = nullptr;
    cudaError_t status = cudaMalloc(&data, static_cast<std::size_t>(bytes));
    if (status == cudaErrorMemoryAllocation && connection->free_retired()) {
      cudaGetLastError();
      status = cudaMalloc(&data, static_cast<std::size_t>(bytes));
    }
    if (status != cudaSuccess)
      require(status, text({"cudaMalloc of ", bytes, " bytes on device ", connection->device}).c_str());
    data_ = {static_cast<std::byte*>(data), Free{connection}};
    connection->free_retired();
    if (!zeroed) return;
    require(cudaMemsetAsync(data, 0, static_cast<std::size_t>(bytes), connection->side_stream),
            "cudaMemsetAsync");
    require(cudaStreamSynchronize(connection->side_stream), "cudaStreamSynchronize");
  }

  std::byte* data() const { return data_.get(); }

 private:
  struct Free {
    std::shared_ptr<Connection> connection;

    void operator()(std::byte* data) const { connection->free(data); }
  };
  std::unique_ptr<std::byte, Free> data_;
};

class Completion : Pinned {
 public:
  template <class Backend>
  Completion(const Backend& backend, const Options& options)
      : connection_(backend.connection()), timeout_(options.timeout) {
    const OnDevice current(connection_->device);
    connection_->load_kernels();
    connection_->events.reserve(connection_->events.size() + 1);
    require(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cudaEventCreateWithFlags");
    connection_->events.push_back(event_);
  }
  ~Completion() {
    drop(false);
    std::erase(connection_->events, event_);
    cudaEventDestroy(event_);
  }

  /// A call waits for the last, since they share a workspace. Equal handles need not be the same stream.
  void begin(const Signature& signature, const Options& options, cudaStream_t stream) {
    const OnDevice current(connection_->device);
    timeout_ = options.timeout;
    signature_ = &signature;
    captured_ = is_capturing(stream);
    if (captured_) connection_->note_capture();
    if (pending_ && !captured_) require(cudaStreamWaitEvent(stream, event_), "cudaStreamWaitEvent");
  }

  cudaStream_t fork(cudaStream_t stream) {
    const OnDevice current(connection_->device);
    connection_->ensure(transfers_.fork(stream), "ordering two streams");
    return transfers_.handle();
  }
  void join(cudaStream_t stream) {
    const OnDevice current(connection_->device);
    connection_->ensure(transfers_.join(stream), "ordering two streams");
  }

  void record(cudaStream_t stream) {
    if (captured_) return;
    const OnDevice current(connection_->device);
    connection_->ensure(cudaEventRecord(event_, stream), "cudaEventRecord");
    pending_ = true;
  }

  /// A captured call has not run, so there is nothing to wait for.
  void wait() { connection_->ensure(captured_ || await()); }

  /// All of a call is enqueued when it starts, so it ends without this rank's help even during unwinding.
  void drop(bool) noexcept {
    if (!captured_) await();
  }

 private:
  bool await() {
    const auto waiting = [&] {
      return text({to_text(*signature_),
                   " did not finish: a peer has not made this call, or disagrees. nccl::Config::checked "
                   "tells which. Nothing came"});
    };
    return !std::exchange(pending_, false) ||
           connection_->await([&] { return cudaEventQuery(event_); }, timeout_, waiting);
  }

  std::shared_ptr<Connection> connection_;
  Timeout timeout_;
  cudaEvent_t event_ = nullptr;
  SideStream transfers_;
  const Signature* signature_ = nullptr;
  bool pending_ = false;
  bool captured_ = false;
};

}  // namespace shardwright::detail::nccl
