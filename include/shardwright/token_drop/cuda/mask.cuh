// SPDX-License-Identifier: MIT
// Picks the kept tokens' rows and columns of an attention mask. Neighbouring threads get neighbouring keys.
#pragma once

#include "shardwright/token_drop/cuda/check.cuh"

namespace shardwright::detail::cuda {

inline constexpr int queries_per_thread = 8;

template <class I, class Element>
SHARDWRIGHT_HOST_DEVICE Index threads_for(const GatherMask<I, Element>& task) {
  return task.indices.rows() * task.heads * ceil_div(task.queries, queries_per_thread) * task.keys;
}

/// The layers advance together: their ascending indices stay close, so they find the mask's rows in cache.
template <class I, class Element>
__global__ void __launch_bounds__(most_threads, 2)
    gather_mask_kernel(const __grid_constant__ GatherMask<I, Element> task, Fault* fault) {
  const KeptIndices<const I>& indices = task.indices;
  check_rule(indices, fault);
  for (Index number = first_thread(); number < threads_for(task); number += all_threads()) {
    Index sequence = number;
    const auto next_digit = [&](Index base) {
      const Index digit = sequence % base;
      sequence /= base;
      return digit;
    };
    const Index key = next_digit(task.keys);
    const Index layer = next_digit(indices.layers);
    const Index first = next_digit(ceil_div(task.queries, queries_per_thread)) * queries_per_thread;
    const Index head = next_digit(task.heads);
    const IndexRow<const I> tokens = indices.row(layer, sequence);
    const Index column = tokens[key];
    if (!indices.has(column)) continue;
#pragma unroll
    for (int i = 0; i < queries_per_thread; ++i)
      if (const Index token = first + i < task.queries ? tokens[first + i] : -1; indices.has(token))
        task.out_row(layer, sequence, head, first + i)[key * task.out_stride[4]] =
            task.mask_row(sequence, head, token)[column * task.mask_stride[3]];
  }
}

template <class I, class Element>
cudaError_t perform(Processor processor, const GatherMask<I, Element>& task) {
  return launch(gather_mask_kernel<I, Element>, ceil_div(threads_for(task), most_threads), most_threads,
                processor, task);
}

}  // namespace shardwright::detail::cuda
