// SPDX-License-Identifier: MIT
// The kernel that copies rows which a table picks, and the tasks of core/row_tasks.hpp on a GPU. Neighbouring
// threads get neighbouring units of a row, and each has that unit of several rows in flight.
#pragma once

#include "shardwright/core/row_tasks.hpp"
#include "shardwright/kernels/cuda/kernels.cuh"

namespace shardwright::detail::cuda {

inline constexpr int rows_in_flight = 4;

/// The widest access, up to 16 bytes, that suits rows of `bytes` in all the arrays.
inline Index widest_access(Index bytes, std::initializer_list<RowArray> arrays) {
  Index bits = bytes | 16;
  for (const RowArray& array : arrays) bits |= address_of(array.data) | array.pitch;
  return bits & -bits;
}

/// In global memory. nvcc 13.0 hangs if `Window`'s way of saying so meets an address that may have been null.
template <class Unit>
__device__ __forceinline__ Unit* units_at(std::byte* row) {
  __builtin_assume(__isGlobal(row));
  return reinterpret_cast<Unit*>(row);
}

/// Nothing is written if `to` is null, and zeros are if `from` is.
struct RowEnds {
  std::byte* from = nullptr;
  std::byte* to = nullptr;
};

/// `lists` lists of `items` rows, each of one or more pieces of whole units. `Rows` has
/// `find(list, item, piece)`, a `check(fault)` that every thread calls first, and `clears_source`.
template <class Rows>
struct RowColumns {
  Rows rows;
  Index lists, items;
  Index unit_bytes, piece_units, row_units;
  Index span = rows_in_flight;  ///< how many rows a thread moves, in ascending order
  Index spans = ceil_div(items, span);

  SHARDWRIGHT_HOST_DEVICE Index threads() const { return lists * spans * row_units; }
};

/// Calls `move(ends, unit)` for `rows_in_flight` of a thread's pieces at a time, with its unit's number.
template <class Rows, class Move>
__device__ __forceinline__ void for_own_units(const RowColumns<Rows>& columns, const Move& move) {
  for (Index number = first_thread(); number < columns.threads(); number += all_threads()) {
    const Index column = number % columns.row_units;
    const Index band = number / columns.row_units;
    const Index list = band / columns.spans;
    const Index piece = column / columns.piece_units;
    Index first = (band - list * columns.spans) * columns.span;
    for (const Index end = lesser(first + columns.span, columns.items); first < end;
         first += rows_in_flight) {
      RowEnds ends[rows_in_flight];
#pragma unroll
      for (int i = 0; i < rows_in_flight; ++i)
        if (first + i < end) ends[i] = columns.rows.find(list, first + i, piece);
      move(ends, column - piece * columns.piece_units);
    }
  }
}

template <class Rows>
__global__ void __launch_bounds__(most_threads, 2)
    copy_rows_kernel(const __grid_constant__ RowColumns<Rows> columns, Fault* fault) {
  columns.rows.check(fault);
  with_unit(columns.unit_bytes, [&](auto zero) {
    using Unit = decltype(zero);
    for_own_units(columns, [&](const RowEnds* ends, Index at) {
      Unit units[rows_in_flight] = {};
#pragma unroll
      for (int i = 0; i < rows_in_flight; ++i)
        if (ends[i].from != nullptr) units[i] = units_at<Unit>(ends[i].from)[at];
#pragma unroll
      for (int i = 0; i < rows_in_flight; ++i) {
        if (ends[i].to == nullptr) continue;
        units_at<Unit>(ends[i].to)[at] = units[i];
        if (columns.rows.clears_source) units_at<Unit>(ends[i].from)[at] = zero;
      }
    });
  });
}

template <class Task>
struct PlacedRows {
  Task task;
  static constexpr bool clears_source = false;

  __device__ __forceinline__ void check(Fault*) const {}
  __device__ __forceinline__ RowEnds find(Index, Index item, Index) const {
    const RowEnds ends{task.zeroes ? nullptr : task.from(item), task.to(item)};
    return ends.to != nullptr && (task.zeroes || ends.from != nullptr) ? ends : RowEnds{};
  }
};

template <std::same_as<MoveRows> Task>
cudaError_t perform(Processor processor, const Task& task) {
  const Index unit = widest_access(task.bytes, {task.from.own, task.from.other, task.to.own, task.to.other});
  const Index units = task.bytes / unit;
  const RowColumns<PlacedRows<Task>> columns{{task}, 1, task.items, unit, units, units};
  return launch(copy_rows_kernel<PlacedRows<Task>>, ceil_div(columns.threads(), most_threads), most_threads,
                processor, columns);
}

// These are never fused into one instruction, which would round differently from the host.
__device__ __forceinline__ float add_product(float sum, float a, float b) {
  return __fadd_rn(sum, __fmul_rn(a, b));
}
__device__ __forceinline__ double add_product(double sum, double a, double b) {
  return __dadd_rn(sum, __dmul_rn(a, b));
}

template <class T, int Lanes>
__global__ void __launch_bounds__(most_threads)
    sum_rows_kernel(const __grid_constant__ SumRows<T> task, Fault*) {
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
  const Index blocks = ceil_div(task.rows * (task.columns / (wide ? lanes : 1)), most_threads);
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  return launch(wide ? sum_rows_kernel<T, lanes> : sum_rows_kernel<T, 1>, blocks, most_threads, processor,
                task);
}

}  // namespace shardwright::detail::cuda
