// SPDX-License-Identifier: MIT
// Device memory, and the event that marks the end of a call.
#pragma once

#include "shardwright/backend/cuda/connection.cuh"
#include "shardwright/comm/signature.hpp"

namespace shardwright::detail::cuda {

/// From the connection's `allocate`, and back to its `free`.
template <class ConnectionType>
class Memory {
 public:
  Memory() = default;
  Memory(const std::shared_ptr<ConnectionType>& connection, Index bytes, bool zeroed) {
    if (bytes == 0) return;
    const OnDevice current(connection->device);
    data_ = {connection->allocate(bytes), Free{connection, bytes}};
    if (!zeroed) return;
    require(cudaMemsetAsync(data(), 0, static_cast<std::size_t>(bytes), connection->side_stream),
            "cudaMemsetAsync");
    require(cudaStreamSynchronize(connection->side_stream), "cudaStreamSynchronize");
  }

  std::byte* data() const { return data_.get(); }

 private:
  struct Free {
    std::shared_ptr<ConnectionType> connection;
    Index bytes;

    void operator()(std::byte* data) const { connection->free(data, bytes); }
  };
  std::unique_ptr<std::byte, Free> data_;
};

template <class ConnectionType>
class Completion : Pinned {
 public:
  /// If it `takes_turns`, its calls run one at a time with all others that do.
  template <class Backend>
  Completion(const Backend& backend, const Options& options, bool takes_turns = false)
      : connection_(backend.connection()), timeout_(options.timeout), takes_turns_(takes_turns) {
    const OnDevice current(connection_->device);
    connection_->load_kernels();
    connection_->events.reserve(connection_->events.size() + 1);
    require(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cudaEventCreateWithFlags");
    connection_->events.push_back(event_);
  }
  ~Completion() {
    drop(false);
    std::erase(connection_->events, event_);
    if (connection_->latest_turn == event_) connection_->latest_turn = nullptr;
    cudaEventDestroy(event_);
    if (captured_event_ != nullptr) cudaEventDestroy(captured_event_);
  }

  /// A call waits for the last, since they share a workspace. Equal handles need not be the same stream.
  void begin(const Signature& signature, const Options& options, cudaStream_t stream) {
    const OnDevice current(connection_->device);
    timeout_ = options.timeout;
    signature_ = &signature;
    captured_ = is_capturing(stream);
    if (captured_) connection_->note_capture();
    cudaEvent_t last = pending_ ? event_ : nullptr;
    if (takes_turns_)
      last = connection_->latest_turn_is_default && is_default(stream) ? nullptr : connection_->latest_turn;
    if (last != nullptr && !captured_) require(cudaStreamWaitEvent(stream, last), "cudaStreamWaitEvent");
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
    const OnDevice current(connection_->device);
    if (captured_ && captured_event_ == nullptr)
      connection_->ensure(cudaEventCreateWithFlags(&captured_event_, cudaEventDisableTiming),
                          "cudaEventCreateWithFlags");
    connection_->ensure(cudaEventRecord(latest_event(), stream), "cudaEventRecord");
    if (captured_) return;
    tested_ = WaitTimer();
    pending_ = true;
    if (!takes_turns_) return;
    connection_->latest_turn = event_;
    connection_->latest_turn_is_default = is_default(stream);
  }

  /// A captured call has not run, so there is nothing to wait for.
  void wait() { connection_->ensure(captured_ || await()); }

  bool test() {
    if (captured_ || !pending_) return true;
    const RelaxedCapture relaxed;
    const bool is_running = connection_->is_healthy() && cudaEventQuery(event_) == cudaErrorNotReady;
    tested_.measure();
    if (is_running && !tested_.is_past(timeout_)) return false;
    connection_->ensure(await(is_running));
    return true;
  }

  void order(cudaStream_t stream) {
    const OnDevice current(connection_->device);
    connection_->check();
    require(cudaStreamWaitEvent(stream, latest_event()), "cudaStreamWaitEvent");
  }

  /// All of a call is enqueued when it starts, so it ends without this rank's help even during unwinding.
  void drop(bool) noexcept {
    if (!captured_) await();
  }

 private:
  bool is_default(cudaStream_t stream) const {
    return stream == connection_->default_stream && !is_per_thread(stream);
  }

  cudaEvent_t latest_event() const { return captured_ ? captured_event_ : event_; }

  bool await(bool is_overdue = false) {
    const auto waiting = [&] {
      return text(
          {to_text(*signature_),
           takes_turns_
               ? " did not begin: the work before it on its stream did not finish"
               : " did not finish: a peer has not made this call, or disagrees. nccl::Config::checked "
                 "tells which. Nothing came"});
    };
    return !std::exchange(pending_, false) ||
           connection_->await([&] { return cudaEventQuery(event_); }, timeout_, waiting, is_overdue);
  }

  std::shared_ptr<ConnectionType> connection_;
  Timeout timeout_;
  bool takes_turns_;
  cudaEvent_t event_ = nullptr;
  cudaEvent_t captured_event_ = nullptr;  // the host may not query one that was recorded in a capture
  WaitTimer tested_;
  SideStream transfers_;
  const Signature* signature_ = nullptr;
  bool pending_ = false;
  bool captured_ = false;
};

}  // namespace shardwright::detail::cuda
