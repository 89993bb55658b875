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

/// An empty grid launches nothing.
template <class... Parameters>
cudaError_t launch(void (*kernel)(Parameters...), Index blocks, Index threads, cudaStream_t stream,
                   std::type_identity_t<Parameters>... values) {
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  void* arguments[] = {&values...};
  return blocks == 0
             ? cudaSuccess
             : cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(static_cast<unsigned>(blocks)),
                                dim3(static_cast<unsigned>(threads)), arguments, 0, stream);
}

template <class Task>
cudaError_t enqueue(const Processor& processor, const Task& task) {
  return perform(processor, task);
}

}  // namespace shardwright::detail::cuda
