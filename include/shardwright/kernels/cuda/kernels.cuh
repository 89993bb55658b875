// SPDX-License-Identifier: MIT
// Enqueues a batch of jobs on a stream.
#pragma once

#include "shardwright/kernels/cuda/copy.cuh"
#include "shardwright/kernels/cuda/reduce.cuh"
#include "shardwright/kernels/cuda/transpose.cuh"

namespace shardwright::detail::cuda {

/// One launch, if the batch's jobs of that `Kind` fit a table.
template <JobKind Kind, auto Small, auto Large>
cudaError_t run_jobs(const Processor& processor, const LaunchShape& shape, const Batch& batch,
                     Index source_width = 0) {
  Index most_elements = 0;
  for (const Job& job : batch.jobs) most_elements = greater(most_elements, job.extent[0] * job.extent[1]);
  const bool tiny = most_elements <= 32 * items_in_flight * turns_per_tile;  // one warp does a plane
  const int threads = Kind == JobKind::transpose ? most_threads : tiny ? 32 : shape.threads;
  TableWriter writer(Kind, source_width, threads);
  const auto flush = [&] {
    const Index blocks = processor.blocks(shape, writer.table.tiles);
    return writer.used <= small_table_words ? launch<Small>(processor, blocks, threads, writer.table)
                                            : launch<Large>(processor, blocks, threads, writer.table);
  };
  for (const Job& job : batch.jobs) {
    const Operand* const operands = batch.operands + job.first_operand;
    if (kind_of(job, operands) != Kind) continue;
    for (Index first = 0; first < job.extent[0]; first = writer.add(job, operands, first)) {
      if (writer.has_room_for(job)) continue;
      if (const cudaError_t status = flush(); status != cudaSuccess) return status;
      writer.clear();
      if (!writer.has_room_for(job))
        fail<LimitError>({"a GPU kernel cannot reduce ", job.sources,
                          " terms at once. Reduce over one mesh axis at a time, with Stepwise."});
    }
  }
  return flush();
}

template <class A>
struct Kernels {
  static cudaError_t run(const Processor& processor, const Batch& batch) {
    constexpr int small = small_table_words;
    constexpr int large = large_table_words;
    const Tuning& tuning = processor.tuning;
    cudaError_t status =
        run_jobs<JobKind::copy, copy_kernel<small>, copy_kernel<large>>(processor, tuning.copy, batch);
    if (status == cudaSuccess)
      status = run_jobs<JobKind::transpose, transpose_kernel<small>, transpose_kernel<large>>(
          processor, tuning.transpose, batch);
    if constexpr (A::reduction != Op::none || A::splits || A::fills || A::converts) {
      constexpr Index width = sizeof(typename A::Element);
      static_assert(width <= 16 && !std::is_same_v<typename A::Element, long double>,
                    "a GPU cannot reduce long double.");
      if (status == cudaSuccess)
        status = run_jobs<JobKind::reduce, reduce_kernel<A, small>, reduce_kernel<A, large>>(
            processor, tuning.sum, batch, width);
    }
    return status;
  }
};

}  // namespace shardwright::detail::cuda
