// SPDX-License-Identifier: MIT
// Enqueues work on a stream: a batch of jobs, or the kernels of a task (see core/task.hpp).
#pragma once

#include <cuda_runtime.h>

#include "shardwright/core/task.hpp"
#include "shardwright/kernels/cuda/reduce.cuh"

namespace shardwright::detail::cuda {

/// One launch for a batch's copies and one for its arithmetic, if each fits a table.
template <class A>
class Kernels {
 public:
  static cudaError_t run(const Batch& batch, cudaStream_t stream) {
    const cudaError_t copied =
        run_kind(batch, stream, false, copy_kernel<small_table_words>, copy_kernel<large_table_words>);
    if constexpr (A::reduction != Op::none || A::splits || A::fills || A::converts) {
      static_assert(width <= 16 && !std::is_same_v<typename A::Element, long double>,
                    "a GPU cannot reduce long double.");
      if (copied == cudaSuccess)
        return run_kind(batch, stream, true, reduce_kernel<A, small_table_words>,
                        reduce_kernel<A, large_table_words>);
    }
    return copied;
  }

 private:
  static constexpr Index width = sizeof(typename A::Element);
  using Small = void (*)(Table<small_table_words>);
  using Large = void (*)(Table<large_table_words>);

  static cudaError_t run_kind(const Batch& batch, cudaStream_t stream, bool reduces, Small small,
                              Large large) {
    Index most_elements = 0;
    for (const Job& job : batch.jobs) most_elements = greater(most_elements, job.extent[0] * job.extent[1]);
    const int threads = most_elements <= 32 * copy_items ? 32 : most_threads;  // tiny planes need one warp
    TableWriter writer(reduces ? width : 0, threads);
    const auto flush = [&] {
      const auto blocks = static_cast<unsigned>(lesser(writer.table.tiles, INT32_MAX));
      if (blocks == 0) return cudaSuccess;
      const void* const kernel = writer.used <= small_table_words ? reinterpret_cast<const void*>(small)
                                                                  : reinterpret_cast<const void*>(large);
      void* arguments[] = {&writer.table};  // a small table is the start of a large one
      return cudaLaunchKernel(kernel, blocks, static_cast<unsigned>(threads), arguments, 0, stream);
    };
    for (const Job& job : batch.jobs) {
      if (reduces != (job.combine != Combine::copy && job.combine != Combine::zero)) continue;
      if (!writer.has_room_for(job)) {
        if (const cudaError_t status = flush(); status != cudaSuccess) return status;
        writer.clear();
      }
      if (!writer.has_room_for(job))
        fail<LimitError>({"a GPU kernel cannot reduce ", job.sources,
                          " terms at once. Reduce over one mesh axis at a time, with Stepwise."});
      writer.add(job, batch.operands + job.first_operand);
    }
    return flush();
  }
};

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
