// SPDX-License-Identifier: MIT
// How kernels are launched: their shapes, which are data, and the list by which they are loaded ahead.
#pragma once

#include <cuda_runtime.h>

#include <mutex>
#include <utility>
#include <vector>

#include "shardwright/core/task.hpp"
#include "shardwright/kernels/cuda/handshake.cuh"

namespace shardwright::detail::cuda {

inline constexpr int most_threads = 256;

struct LaunchShape {
  int threads = most_threads;  ///< 64, 128 or 256
  /// If it is not 0, the grid has at most so many blocks for each multiprocessor, and they loop.
  int blocks_per_multiprocessor = 0;
};

/// `gpu_bench --tune` times other shapes. These have not been timed on any card.
struct Tuning {
  LaunchShape copy = {};
  LaunchShape transpose = {};  ///< its threads are always 256
  LaunchShape sum = {};
  LaunchShape copy_rows = {};
  LaunchShape sum_rows = {};
  LaunchShape mask = {};
};

/// `perform(processor, task)` enqueues on the stream and returns the first error.
struct Processor {
  cudaStream_t stream = nullptr;
  Fault* fault = nullptr;
  int multiprocessors = 1;
  Tuning tuning = {};
  /// If it is set, launches are part of a call with peers. They clear its `opens` and `closes` as they do
  /// those.
  Handshake* handshake = nullptr;
  Index most_blocks = INT32_MAX;  ///< of such a launch
  Index waiting_blocks =
      INT32_MAX;  ///< so many may wait for a peer, and leave room for ranks on the same GPU

  Index blocks(const LaunchShape& shape, Index wanted) const {
    const Index most = Index{shape.blocks_per_multiprocessor} * multiprocessors;
    return most == 0 ? wanted : lesser(wanted, most);
  }

  Handshake next_launch(bool may_close) const {
    if (handshake == nullptr) return {};
    Handshake call = *handshake;
    call.closes = may_close && std::exchange(handshake->closes, false);
    handshake->opens = false;
    return call;
  }
};

/// CUDA loads a kernel at its first launch, and may wait for the whole device then, with no deadline. So each
/// kernel that a program can launch puts itself on this list before `main`, and a mesh loads them all.
class KnownKernel : Pinned {
 public:
  const void* const function;

  /// Each shared library has a CUDA runtime of its own, which alone knows its kernels, so it brings `load`.
  KnownKernel(const void* kernel, void (*load)(const void*)) : function(kernel), load_(load) {
    const std::lock_guard lock(list().mutex);
    list().kernels.push_back(this);
    number_ = ++list().added;
  }
  ~KnownKernel() {
    const std::lock_guard lock(list().mutex);
    std::erase(list().kernels, this);
  }

  /// On the current device, those that were added after the first `loaded`, which it brings up to date.
  static void load_new(Index& loaded) {
    std::unique_lock lock(list().mutex);
    if (loaded == list().added) return;
    const Index before = std::exchange(loaded, list().added);
    const std::vector<const KnownKernel*> kernels = list().kernels;
    lock.unlock();  // loading may wait for a rank that is another thread
    for (const KnownKernel* kernel : kernels)
      if (kernel->number_ > before) kernel->load_(kernel->function);
  }

 private:
  struct All {
    std::mutex mutex;
    std::vector<const KnownKernel*> kernels;
    Index added = 0;
  };
  static All& list() {
    static All all;
    return all;
  }

  void (*load_)(const void*);
  Index number_;
};

/// A kernel that has no code for this device fails again when it is launched.
[[gnu::visibility("hidden")]] inline void load_kernel(const void* kernel) {
  cudaFuncAttributes unused;
  if (cudaFuncGetAttributes(&unused, kernel) != cudaSuccess) cudaGetLastError();
}

template <auto Kernel>
[[gnu::visibility("hidden")]] inline const KnownKernel known_kernel(reinterpret_cast<const void*>(Kernel),
                                                                    load_kernel);

/// This thread's number in its grid.
__device__ __forceinline__ Index first_thread() { return Index{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ __forceinline__ Index all_threads() { return Index{gridDim.x} * blockDim.x; }

/// `Kernel` takes the `task`, or the start of it, the Fault, and perhaps the Handshake. An empty grid
/// launches nothing. A kernel that may want 2^31 blocks or more loops over those that it gets.
template <auto Kernel, class Task>
[[gnu::visibility("hidden")]] cudaError_t launch(Processor processor, Index blocks, Index threads,
                                                 const Task& task, Handshake call = {}) {
  if (blocks == 0) return cudaSuccess;
  void* arguments[] = {const_cast<Task*>(&task), &processor.fault, &call};
  return cudaLaunchKernel(known_kernel<Kernel>.function, static_cast<unsigned>(lesser(blocks, INT32_MAX)),
                          static_cast<unsigned>(threads), arguments, 0, processor.stream);
}

struct NoRows {};
struct AllRowCounts {
  RowCounts of[most_node_ranks];
};

template <class Rows>
__global__ void __launch_bounds__(most_node_ranks)
    handshake_kernel(const __grid_constant__ Rows rows, Fault*, const __grid_constant__ Handshake call) {
  if constexpr (std::same_as<Rows, NoRows>) {
    enter(call);
  } else {
    enter(call, rows.of);
  }
  leave(call);
}

/// Opens and closes, as far as the processor's handshake still has to, in a launch that does nothing else.
template <class Rows = NoRows>
cudaError_t shake_hands(const Processor& processor, bool may_close, const Rows& rows = {}) {
  const Handshake call = processor.next_launch(may_close);
  return launch<handshake_kernel<Rows>>(processor, call.opens || call.closes ? 1 : 0, most_node_ranks, rows,
                                        call);
}

/// For a kernel that enters and leaves the processor's handshake, if there is one, and loops over its blocks.
template <auto Kernel, class Task>
cudaError_t launch_in_call(const Processor& processor, Index blocks, Index threads, const Task& task,
                           bool may_close = true) {
  if (processor.handshake == nullptr || blocks == 0) return launch<Kernel>(processor, blocks, threads, task);
  blocks = lesser(blocks, processor.most_blocks);
  if (blocks > processor.waiting_blocks)
    if (const cudaError_t status = shake_hands(processor, false); status != cudaSuccess) return status;
  return launch<Kernel>(processor, blocks, threads, task, processor.next_launch(may_close));
}

/// For a kernel that loops over the work of so many threads.
template <auto Kernel, class Task>
cudaError_t launch(const Processor& processor, const LaunchShape& shape, Index threads, const Task& task) {
  return launch_in_call<Kernel>(processor, processor.blocks(shape, ceil_div(threads, shape.threads)),
                                shape.threads, task);
}

template <class Task>
cudaError_t enqueue(const Processor& processor, const Task& task) {
  return perform(processor, task);
}

}  // namespace shardwright::detail::cuda
