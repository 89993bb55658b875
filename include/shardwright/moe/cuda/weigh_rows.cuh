// SPDX-License-Identifier: MIT
// WeighRows, on a GPU.
#pragma once

#include "shardwright/kernels/cuda/indexed_rows.cuh"
#include "shardwright/moe/tasks.hpp"

namespace shardwright::detail::cuda {

/// A warp takes a row, and each of its threads keeps eight neighbouring partial sums.
template <class T, int Lanes>
__global__ void __launch_bounds__(most_threads, 2)
    weigh_rows_kernel(const __grid_constant__ WeighRows<T> task, Fault*) {
  using Total = Accumulator<T>;
  constexpr int own = WeighRows<T>::partial_sums / 32;
  constexpr int parts = own / Lanes;
  constexpr int count = greater(parts, items_in_flight);
  struct Columns {
    unsigned first, end;

    __device__ unsigned at(int item) const {
      return first + item / parts * WeighRows<T>::partial_sums + item % parts * Lanes;
    }
    __device__ bool has(int item) const { return at(item) < end; }
  };

  const Index row = first_thread() / 32;
  if (row >= *task.used) return;
  const Total weight = task.weights[row];
  Total sums[own] = {};
  for (Columns items{threadIdx.x % 32 * own, static_cast<unsigned>(task.columns)}; items.has(0);
       items.first += count / parts * WeighRows<T>::partial_sums) {
    const auto in = [&](const RowArray& rows) {
      return [&](int item) {
        return reinterpret_cast<Index>(rows.row(row)) + Index{items.at(item)} * sizeof(T);
      };
    };
    Pack<T, Lanes> gradients[count];
    Pack<T, Lanes> values[count];
    load_units<false>(gradients, items, in(task.gradients));
    load_units<false>(values, items, in(task.values));
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (!items.has(i)) continue;
      auto gradient = widen<T, Lanes>(gradients[i]);
      const auto value = widen<T, Lanes>(values[i]);
#pragma unroll
      for (int lane = 0; lane < Lanes; ++lane) {
        Total& sum = sums[i % parts * Lanes + lane];
        sum = add_product(sum, gradient.at[lane], value.at[lane]);
        gradient.at[lane] = add_product(Total(0), gradient.at[lane], weight);
      }
      gradients[i] = narrow<T, Lanes>(gradient);
    }
    store_units(gradients, items, in(task.gradients));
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
cudaError_t perform(const Processor& processor, const WeighRows<T>& task) {
  const bool wide = widest_access(task.columns * Index{sizeof(T)}, {task.gradients, task.values}) == 16;
  const Index blocks = ceil_div(task.most_rows * 32, most_threads);
  return wide ? launch<weigh_rows_kernel<T, 16 / sizeof(T)>>(processor, blocks, most_threads, task)
              : launch<weigh_rows_kernel<T, 1>>(processor, blocks, most_threads, task);
}

}  // namespace shardwright::detail::cuda
