// SPDX-License-Identifier: MIT
// Checks kept indices. A kernel that follows indices has its first blocks do so, which spares a launch; its
// other threads only pass over an index that is out of range.
#pragma once

#include "shardwright/kernels/cuda/launch.cuh"
#include "shardwright/token_drop/tasks.hpp"

namespace shardwright::detail::cuda {

/// Marks the row's tokens in shared memory, one window of them at a time.
template <class I>
__device__ __forceinline__ void report_repeats(const KeptIndices<I>& indices, Index number, Fault* fault) {
  constexpr Index window = 1 << 15;
  __shared__ unsigned seen[window / 32];
  const IndexRow<I> row = indices.row(number);
  for (Index first = 0; first < indices.length; first += window) {
    const Index tokens = lesser(window, indices.length - first);
    for (unsigned word = threadIdx.x; word * 32 < tokens; word += blockDim.x) seen[word] = 0;
    __syncthreads();
    for (Index i = threadIdx.x; i < indices.count; i += blockDim.x) {
      const Index token = row[i];
      if (token < first || token >= first + tokens) continue;
      const unsigned bit = 1U << (token & 31);
      if ((atomicOr(&seen[(token - first) >> 5], bit) & bit) != 0) indices.report_rule(fault, number, token);
    }
    __syncthreads();
  }
}

/// Every thread of the grid calls it.
template <class I>
__device__ __forceinline__ void check_rule(const KeptIndices<I>& indices, Fault* fault) {
  for (Index number = blockIdx.x; number < indices.rows(); number += gridDim.x) {
    const IndexRow<I> row = indices.row(number);
    bool descends = false;
    for (Index i = threadIdx.x; i < indices.count; i += blockDim.x) {
      const Index token = row[i];
      if (!indices.has(token)) {
        indices.report_outside(fault, number, i);
      } else if (i > 0 && indices.has(row[i - 1]) && token <= row[i - 1]) {
        descends = true;
        if (indices.rule == IndexRule::ascending) indices.report_rule(fault, number, token);
      }
    }
    if (indices.rule == IndexRule::distinct && __syncthreads_or(descends) != 0)
      report_repeats(indices, number, fault);
  }
}

template <class I>
__global__ void __launch_bounds__(most_threads)
    check_indices_kernel(const __grid_constant__ KeptIndices<I> indices, Fault* fault) {
  check_rule(indices, fault);
}

template <class I>
cudaError_t perform(const Processor& processor, const KeptIndices<I>& indices) {
  return launch<check_indices_kernel<I>>(processor, indices.rows(), most_threads, indices);
}

}  // namespace shardwright::detail::cuda
