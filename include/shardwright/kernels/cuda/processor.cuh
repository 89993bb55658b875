// SPDX-License-Identifier: MIT
// What a task's GPU kernels are given; see core/task.hpp.
#pragma once

#include <cuda_runtime.h>

#include "shardwright/core/task.hpp"

namespace shardwright::detail::cuda {

/// `perform(processor, task)` enqueues on the stream and returns the first error.
struct Processor {
  cudaStream_t stream;
  Fault* fault;
};

/// This thread's number in its grid.
__device__ __forceinline__ Index first_thread() { return Index{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ __forceinline__ Index all_threads() { return Index{gridDim.x} * blockDim.x; }

/// An empty grid launches nothing. A kernel that may want 2^31 blocks or more loops over those that it gets.
template <class Task>
cudaError_t launch(void (*kernel)(Task, Fault*), Index blocks, Index threads, Processor processor,
                   Task task) {
  if (blocks == 0) return cudaSuccess;
  void* arguments[] = {&task, &processor.fault};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel),
                          static_cast<unsigned>(lesser(blocks, INT32_MAX)), static_cast<unsigned>(threads),
                          arguments, 0, processor.stream);
}

template <class Task>
cudaError_t enqueue(const Processor& processor, const Task& task) {
  return perform(processor, task);
}

}  // namespace shardwright::detail::cuda
