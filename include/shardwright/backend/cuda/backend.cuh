// SPDX-License-Identifier: MIT
// The members of a Backend that are the same on every GPU back end.
#pragma once

#include "shardwright/backend/cuda/floats.cuh"
#include "shardwright/backend/cuda/resources.cuh"
#include "shardwright/comm/concepts.hpp"
#include "shardwright/kernels/cuda/kernels.cuh"

namespace shardwright::detail::cuda {

/// `Group` is a Communicator that the connection owns.
template <class ConnectionType, class Group>
class BasicBackend : public BackendDefaults {
 public:
  using Stream = cudaStream_t;
  using Memory = cuda::Memory<ConnectionType>;
  using Completion = cuda::Completion<ConnectionType>;
  static constexpr bool stream_ordered = true;
  static constexpr bool has_peer_kernels = true;

  const std::shared_ptr<ConnectionType>& connection() const { return connection_; }
  const Group& group() const { return *group_; }
  HeldCalls& held_calls() const { return connection_->held_calls; }
  int cuda_device() const { return connection_->device; }

  int rank() const { return group_->rank; }
  int size() const { return group_->size(); }
  int member(int rank) const { return group_->member(rank); }

  void check() const {
    connection_->check();
    held_calls().check();
  }
  void check_data() const { connection_->check_data(); }
  void skip_call() const noexcept { ++group_->calls; }

  Memory allocate(Index bytes, Index, bool zeroed) const { return {connection_, bytes, zeroed}; }
  void upload(std::byte* to, const std::byte* from, Index bytes) const {
    copy(to, from, bytes, cudaMemcpyHostToDevice);
  }
  void download(std::byte* to, const std::byte* from, Index bytes) const {
    copy(to, from, bytes, cudaMemcpyDeviceToHost);
  }
  void download_after(Stream stream, Timeout timeout, std::byte* to, const std::byte* from,
                      Index bytes) const {
    const OnDevice current(connection_->device);
    connection_->ensure(connection_->await_stream(stream, timeout));
    copy_now(stream, to, from, bytes, cudaMemcpyDeviceToHost);
  }
  bool captures(Stream stream) const {
    const OnDevice current(connection_->device);
    return is_capturing(stream);
  }
  Stream default_stream() const { return connection_->default_stream; }

  template <class A>
  void launch(const Batch& batch, Stream stream) const {
    run_kernels(stream, [&](const Processor& on) { return Kernels<A>::run(on, batch); });
  }
  template <class Task>
  void perform(const Task& task, Stream stream) const {
    check();
    run_kernels(stream, [&](const Processor& on) { return cuda::enqueue(on, task); });
  }
  template <class Task>
  Index scratch_bytes(const Task& task) const {
    return scratch_bytes_of(connection_->processor, task);
  }

  /// `launch(processor)` returns the first error.
  template <class Launch>
  void run_kernels(Stream stream, const Launch& launch) const {
    connection_->enqueue(stream, [&](Stream on) {
      Processor processor = connection_->processor;
      processor.stream = on;
      connection_->ensure(launch(processor), "a kernel launch");
    });
  }

  /// Waits for `stream` by the deadline, and raises whatever has gone wrong.
  void synchronize(Stream stream, Timeout timeout) const {
    const OnDevice current(connection_->device);
    held_calls().enqueue_all();
    connection_->ensure(connection_->await_stream(stream, timeout));
    connection_->free_retired();
    check();
    check_data();
  }

 protected:
  std::shared_ptr<ConnectionType> connection_;
  Group* group_ = nullptr;

 private:
  /// A copy to or from pageable memory waits with no deadline, so the stream is drained first.
  void copy(void* to, const void* from, Index bytes, cudaMemcpyKind kind) const {
    const OnDevice current(connection_->device);
    connection_->settle();
    copy_now(default_stream(), to, from, bytes, kind);
  }
};

}  // namespace shardwright::detail::cuda
