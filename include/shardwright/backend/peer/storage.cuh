// SPDX-License-Identifier: MIT
// A rank's allocations. They must outlive every peer's use of them, however late that peer is.
#pragma once

#include <map>
#include <mutex>

#include "shardwright/backend/cuda/watchdog.cuh"
#include "shardwright/comm/signature.hpp"
#include "shardwright/core/task.hpp"
#include "shardwright/kernels/cuda/control_block.hpp"

namespace shardwright::detail::peer {

/// Pinned, and mapped into the device.
struct HostMemory {
  static constexpr int kept_signatures = 256;

  cuda::HostWords words;
  Fault fault;
  unsigned heard;  ///< the answer of a kernel that listens to peers
  cuda::Report reports[most_node_ranks];
  /// Of the latest calls, for a kernel that fails to quote.
  Index signatures[kept_signatures][cuda::Report::signature_words];
  static_assert(sizeof(Signature) <= sizeof(signatures[0]));
};

/// Every rank of the process that is in the node shares its ownership.
class Storage : Pinned {
 public:
  HostMemory* host = nullptr;
  cuda::ControlBlock* control = nullptr;
  std::byte* heap = nullptr;
  cudaError_t status;  ///< of making it

  // CUDA does not allow freeing what another process maps.
  bool keeps_control = false;
  bool keeps_heap = false;

  /// On the current device, with the control block zeroed.
  static std::shared_ptr<Storage> make(int device, Index heap_bytes, cudaStream_t stream, Timeout timeout) {
    const std::shared_ptr<Storage> made(new Storage(device, timeout));
    made->status = made->allocate(static_cast<std::size_t>(heap_bytes), stream);
    const std::lock_guard lock(all().mutex);
    std::erase_if(all().by_control, [](const auto& entry) { return entry.second.expired(); });
    all().by_control[address_of(made->control)] = made;
    return made;
  }

  /// That of another rank of this process.
  static std::shared_ptr<Storage> with_control(Index address) {
    const std::lock_guard lock(all().mutex);
    return all().by_control[address].lock();
  }

  /// Freeing waits for all work on the device. What is not done by the deadline goes on in the background.
  ~Storage() {
    const cuda::Background freeing(device_, [pinned = host, first = keeps_control ? nullptr : control,
                                             second = keeps_heap ? nullptr : heap] {
      cudaFreeHost(pinned);
      cudaFree(first);
      cudaFree(second);
    });
    cuda::poll_device(timeout_, [&] { return freeing.is_done(); });
  }

 private:
  struct All {
    std::mutex mutex;
    std::map<Index, std::weak_ptr<Storage>> by_control;
  };
  static All& all() {
    static All made;
    return made;
  }

  Storage(int device, Timeout timeout) : device_(device), timeout_(timeout) {}

  cudaError_t allocate(std::size_t heap_bytes, cudaStream_t stream) {
    cudaError_t result =
        cudaHostAlloc(&host, sizeof(HostMemory), cudaHostAllocPortable | cudaHostAllocMapped);
    if (result == cudaSuccess) new (host) HostMemory();
    if (result == cudaSuccess) result = cudaMalloc(&control, sizeof(cuda::ControlBlock));
    if (result == cudaSuccess) result = cudaMalloc(&heap, heap_bytes);
    if (result == cudaSuccess) result = cudaMemsetAsync(control, 0, sizeof(cuda::ControlBlock), stream);
    return result == cudaSuccess ? cudaStreamSynchronize(stream) : result;
  }

  int device_;
  Timeout timeout_;
};

}  // namespace shardwright::detail::peer
