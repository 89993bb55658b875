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

template <class Task>
cudaError_t enqueue(const Processor& processor, const Task& task) {
  return perform(processor, task);
}

}  // namespace shardwright::detail::cuda
