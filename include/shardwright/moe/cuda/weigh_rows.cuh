// SPDX-License-Identifier: MIT
// WeighRows, on a GPU.
#pragma once

#include "shardwright/kernels/cuda/indexed_rows.cuh"
#include "shardwright/moe/tasks.hpp"

namespace shardwright::detail::cuda {

/// A warp takes a row, and each of its threads keeps eight neighbouring partial sums.
template <class T, int Lanes>
__global__ void __launch_bounds__(most_threads)
    weigh_rows_kernel(const __grid_constant__ WeighRows<T> task, Fault*) {
  using Total = Accumulator<T>;
  using Unit = Elements<T, Lanes>;
  constexpr int own = WeighRows<T>::partial_sums / 32;
  const Index row = first_thread() / 32;
  if (row >= *task.used) return;
  Unit* const gradients = units_at<Unit>(task.gradients.row(row));
  const Unit* const values = units_at<Unit>(task.values.row(row));
  const Total weight = task.weights[row];
  Total sums[own] = {};
  for (Index first = threadIdx.x % 32 * own; first < task.columns; first += WeighRows<T>::partial_sums) {
#pragma unroll
    for (int part = 0; part < own / Lanes; ++part) {
      const Index at = first / Lanes + part;
      if (at * Lanes >= task.columns) continue;
      Unit gradient = gradients[at];
      const Unit value = values[at];
#pragma unroll
      for (int i = 0; i < Lanes; ++i) {
        const auto wide = static_cast<Total>(gradient.at[i]);
        sums[part * Lanes + i] = add_product(sums[part * Lanes + i], wide, static_cast<Total>(value.at[i]));
        gradient.at[i] = static_cast<T>(add_product(Total(0), wide, weight));
      }
      gradients[at] = gradient;
    }
  }
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
#pragma unroll
    for (Total& sum : sums) sum += __shfl_down_sync(~0U, sum, distance);
  }
  if (threadIdx.x % 32 == 0)
    task.dots[row] =
        ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

template <class T>
cudaError_t perform(Processor processor, const WeighRows<T>& task) {
  const bool wide = widest_access(task.columns * Index{sizeof(T)}, {task.gradients, task.values}) == 16;
  return launch(wide ? weigh_rows_kernel<T, 16 / sizeof(T)> : weigh_rows_kernel<T, 1>,
                ceil_div(task.most_rows * 32, most_threads), most_threads, processor, task);
}

}  // namespace shardwright::detail::cuda
