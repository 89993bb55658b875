// SPDX-License-Identifier: MIT
// Enqueues a batch of jobs: one launch for its copies and one for its arithmetic, unless they overflow a
// table.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

#include "shardwright/kernels/cuda/reduce.cuh"

namespace shardwright::detail::cuda {

template <class A>
class Kernels {
 public:
  static cudaError_t run(const Batch& batch, cudaStream_t stream) {
    const cudaError_t copied = run_kind<false>(batch, stream);
    if constexpr (A::reduction != Op::none || A::splits || A::fills || A::converts) {
      static_assert(width <= 16 && !std::is_same_v<typename A::Element, long double>,
                    "a GPU cannot reduce long double.");
      if (copied == cudaSuccess) return run_kind<true>(batch, stream);
    }
    return copied;
  }

 private:
  static constexpr Index width = sizeof(typename A::Element);

  static bool reduces(const Job& job) { return job.combine != Combine::copy && job.combine != Combine::zero; }

  template <bool Reduces>
  static cudaError_t run_kind(const Batch& batch, cudaStream_t stream) {
    Index most_elements = 0;
    for (const Job& job : batch.jobs) most_elements = greater(most_elements, job.extent[0] * job.extent[1]);
    const int threads =
        most_elements <= 32 * copy_items ? 32 : most_threads;  // one warp is enough for tiny planes
    TableWriter writer(Reduces ? width : 0, threads);
    for (const Job& job : batch.jobs) {
      if (reduces(job) != Reduces) continue;
      if (!writer.has_room_for(job))
        if (const cudaError_t status = launch<Reduces>(writer, threads, stream); status != cudaSuccess)
          return status;
      if (!writer.has_room_for(job))
        fail<LimitError>({"a GPU kernel cannot reduce ", job.sources,
                          " terms at once. Reduce over one mesh axis at a time, with Stepwise."});
      writer.add(job, batch.operands + job.first_operand);
    }
    return launch<Reduces>(writer, threads, stream);
  }

  template <bool Reduces>
  static cudaError_t launch(TableWriter& writer, int threads, cudaStream_t stream) {
    if (writer.table.tiles == 0) return cudaSuccess;
    const dim3 grid(static_cast<unsigned>(lesser(writer.table.tiles, INT32_MAX)));
    void* arguments[] = {&writer.table};  // a small table is the start of a large one
    const cudaError_t status =
        cudaLaunchKernel(writer.used <= small_table_words ? kernel<Reduces, small_table_words>()
                                                          : kernel<Reduces, large_table_words>(),
                         grid, dim3(static_cast<unsigned>(threads)), arguments, 0, stream);
    writer.clear();
    return status;
  }

  template <bool Reduces, int Words>
  static const void* kernel() {
    if constexpr (Reduces) {
      return reinterpret_cast<const void*>(&reduce_kernel<A, Words>);
    } else {
      return reinterpret_cast<const void*>(&copy_kernel<Words>);
    }
  }
};

}  // namespace shardwright::detail::cuda
