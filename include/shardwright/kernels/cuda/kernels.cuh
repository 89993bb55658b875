// SPDX-License-Identifier: MIT
// Enqueues a batch of jobs on a stream.
#pragma once

#include "shardwright/kernels/cuda/copy.cuh"
#include "shardwright/kernels/cuda/reduce.cuh"
#include "shardwright/kernels/cuda/transpose.cuh"

namespace shardwright::detail::cuda {

/// Jobs run in the order of these numbers: copies, transpositions by their width, and reductions.
constexpr Index turn_of(JobKind kind, Index width) {
  return kind == JobKind::copy ? 0 : kind == JobKind::transpose ? width : 16;
}

/// One launch, if the batch's jobs of that `Kind` fit a table. `width` is that of the elements that
/// this kernel transposes. See TableWriter for the `conversion_lanes`.
template <JobKind Kind, auto Small, auto Large>
cudaError_t run_jobs(const Processor& processor, const LaunchShape& shape, const Batch& batch,
                     Index width = 0, Index conversion_lanes = 0) {
  Index most_elements = 0;
  Index bytes = 0;
  bool is_last = true;
  for (const Job& job : batch.jobs) {
    if (processor.handshake != nullptr)
      is_last = is_last &&
                turn_of(kind_of(job, batch.operands + job.first_operand), job.width) <= turn_of(Kind, width);
    most_elements = greater(most_elements, job.extent[0] * job.extent[1]);
    bytes += job.elements() * job.width;
  }
  const bool tiny = most_elements <= 32 * items_in_flight;  // one warp does a plane
  const int threads = Kind == JobKind::transpose ? most_threads : tiny ? 32 : shape.threads;
  constexpr Index busy_bytes = 64 << 10;  // of a multiprocessor's first turns
  const Index turns = lesser(ceil_div(bytes, busy_bytes * processor.multiprocessors), most_turns);
  TableWriter writer(Kind, conversion_lanes, threads, static_cast<int>(turns));
  const auto flush = [&](bool may_close) {
    const Index blocks = processor.blocks(shape, writer.table.tiles);
    return writer.used <= small_table_words
               ? launch_in_call<Small>(processor, blocks, threads, writer.table, may_close)
               : launch_in_call<Large>(processor, blocks, threads, writer.table, may_close);
  };
  for (const Job& job : batch.jobs) {
    const Operand* const operands = batch.operands + job.first_operand;
    if ((Kind == JobKind::transpose && job.width != width) || kind_of(job, operands) != Kind) continue;
    for (Index first = 0; first < job.extent[0]; first = writer.add(job, operands, first)) {
      if (writer.has_room_for(job)) continue;
      if (const cudaError_t status = flush(false); status != cudaSuccess) return status;
      writer.clear();
      if (!writer.has_room_for(job))
        fail<LimitError>({"a GPU kernel cannot reduce ", job.sources,
                          " terms at once. Reduce over one mesh axis at a time, with Stepwise."});
    }
  }
  return flush(is_last);
}

template <class A>
struct Kernels {
  static cudaError_t run(const Processor& processor, const Batch& batch) {
    constexpr int small = small_table_words;
    constexpr int large = large_table_words;
    const Tuning& tuning = processor.tuning;
    cudaError_t status =
        run_jobs<JobKind::copy, copy_kernel<small>, copy_kernel<large>>(processor, tuning.copy, batch);
    const auto transpose = [&]<class Unit>(Unit) {
      if (status == cudaSuccess)
        status = run_jobs<JobKind::transpose, transpose_kernel<Unit, small>, transpose_kernel<Unit, large>>(
            processor, tuning.transpose, batch, sizeof(Unit));
    };
    transpose(std::uint8_t());
    transpose(std::uint16_t());
    transpose(std::uint32_t());
    transpose(std::uint64_t());
    if constexpr (A::converts) {
      if (status == cudaSuccess) status = run_conversions(A(), processor, batch);
    } else if constexpr (A::reduction != Op::none || A::splits || A::fills) {
      constexpr Index width = sizeof(typename A::Element);
      static_assert(width <= 16 && !std::is_same_v<typename A::Element, long double>,
                    "a GPU cannot reduce long double.");
      if (status == cudaSuccess)
        status = run_jobs<JobKind::reduce, reduce_kernel<A, small>, reduce_kernel<A, large>>(
            processor, tuning.sum, batch);
    }
    return status;
  }
};

}  // namespace shardwright::detail::cuda
