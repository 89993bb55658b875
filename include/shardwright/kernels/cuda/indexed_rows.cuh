// SPDX-License-Identifier: MIT
// The tasks of core/row_tasks.hpp on a GPU. Rows move 16 bytes at a time where their alignment allows.
#pragma once

#include "shardwright/core/row_tasks.hpp"
#include "shardwright/kernels/cuda/processor.cuh"
#include "shardwright/kernels/cuda/reduce.cuh"

namespace shardwright::detail::cuda {

inline constexpr int row_threads = 256;
inline constexpr int row_units_in_flight = 4;

/// The widest access, up to 16 bytes, that suits rows of `bytes` in all the arrays.
inline Index widest_access(Index bytes, std::initializer_list<RowArray> arrays) {
  Index bits = bytes | 16;
  for (const RowArray& array : arrays)
    bits |= static_cast<Index>(reinterpret_cast<std::uintptr_t>(array.data)) | array.pitch;
  return bits & -bits;
}

template <class Unit>
__device__ __forceinline__ Unit* units_at(std::byte* row) {
  return &global<Unit>(reinterpret_cast<Index>(row));
}

/// A team of `1 << shift` threads copies one of a row's `stretches`.
template <class Unit>
__global__ void __launch_bounds__(row_threads)
    move_rows_kernel(const __grid_constant__ MoveRows task, int shift, Index stretches) {
  const Index team = first_thread() >> shift;
  const Index item = team / stretches;
  if (item >= task.items) return;
  std::byte* const to = task.to(item);
  std::byte* const from = task.from(item);
  if (to == nullptr || (from == nullptr && !task.zeroes)) return;
  const Index first =
      ((team - item * stretches) * row_units_in_flight << shift) + threadIdx.x % (1U << shift);
  const Index count = task.bytes / Index{sizeof(Unit)};
  Unit units[row_units_in_flight] = {};
#pragma unroll
  for (int i = 0; i < row_units_in_flight; ++i)
    if (!task.zeroes && first + (i << shift) < count) units[i] = units_at<Unit>(from)[first + (i << shift)];
#pragma unroll
  for (int i = 0; i < row_units_in_flight; ++i)
    if (first + (i << shift) < count) units_at<Unit>(to)[first + (i << shift)] = units[i];
}

template <std::same_as<MoveRows> Task>
cudaError_t perform(Processor processor, const Task& task) {
  const Index widest =
      widest_access(task.bytes, {task.from.own, task.from.other, task.to.own, task.to.other});
  const Index unit = widest == 8 ? 4 : widest;
  const Index turns = ceil_div(task.bytes / unit, row_units_in_flight);
  int shift = 0;
  while (shift < 5 && Index{1} << shift < turns) ++shift;
  const Index stretches = ceil_div(turns, Index{1} << shift);
  const auto kernel = unit == 16  ? move_rows_kernel<uint4>
                      : unit == 4 ? move_rows_kernel<std::uint32_t>
                      : unit == 2 ? move_rows_kernel<std::uint16_t>
                                  : move_rows_kernel<std::uint8_t>;
  return launch(kernel, ceil_div(task.items * stretches << shift, row_threads), row_threads, processor.stream,
                task, shift, stretches);
}

// These are never fused into one instruction, which would round differently from the host.
__device__ __forceinline__ float add_product(float sum, float a, float b) {
  return __fadd_rn(sum, __fmul_rn(a, b));
}
__device__ __forceinline__ double add_product(double sum, double a, double b) {
  return __dadd_rn(sum, __dmul_rn(a, b));
}

template <class T, int Lanes>
__global__ void __launch_bounds__(row_threads) sum_rows_kernel(const __grid_constant__ SumRows<T> task) {
  using Total = Accumulator<T>;
  using Unit = Elements<T, Lanes>;
  const Index count = task.columns / Lanes;
  const Index row = first_thread() / count;
  const Index column = first_thread() - row * count;
  if (row >= task.rows) return;
  Total total[Lanes] = {};
#pragma unroll 2
  for (int term = 0; term < task.terms; ++term) {
    const Index item = row * task.terms + term;
    std::byte* const from = task.from(item);
    if (from == nullptr) continue;
    const Unit unit = units_at<Unit>(from)[column];
    const Total weight = task.weights == nullptr ? Total(1) : task.weights[item];
#pragma unroll
    for (int i = 0; i < Lanes; ++i) total[i] = add_product(total[i], static_cast<Total>(unit.at[i]), weight);
  }
  Unit unit;
#pragma unroll
  for (int i = 0; i < Lanes; ++i) unit.at[i] = static_cast<T>(total[i]);
  units_at<Unit>(task.to.row(row))[column] = unit;
}

template <class T>
cudaError_t perform(Processor processor, const SumRows<T>& task) {
  constexpr int lanes = 16 / sizeof(T);
  const bool wide =
      widest_access(task.columns * Index{sizeof(T)}, {task.from.own, task.from.other, task.to}) == 16;
  return launch(wide ? sum_rows_kernel<T, lanes> : sum_rows_kernel<T, 1>,
                ceil_div(task.rows * (task.columns / (wide ? lanes : 1)), row_threads), row_threads,
                processor.stream, task);
}

}  // namespace shardwright::detail::cuda
