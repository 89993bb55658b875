// SPDX-License-Identifier: MIT
// The kernel that copies dense rows which a table picks, and the tasks of core/row_tasks.hpp on a GPU. A
// thread finds a row once for all its items in it.
#pragma once

#include "shardwright/core/row_tasks.hpp"
#include "shardwright/kernels/cuda/convert.cuh"
#include "shardwright/kernels/cuda/launch.cuh"

namespace shardwright::detail::cuda {

/// The widest access, up to 16 bytes, that suits rows of `bytes` in all the arrays.
inline Index widest_access(Index bytes, std::initializer_list<RowArray> arrays) {
  Index bits = bytes | 16;
  for (const RowArray& array : arrays) bits |= address_of(array.data) | array.pitch;
  return bits & -bits;
}

/// Rows in `spans` groups. The threads of a `row` do a span's rows one after another.
template <class Rows>
struct RowSpans {
  Rows rows;
  Index spans;
  SegmentedRow row;

  SHARDWRIGHT_HOST_DEVICE Index threads() const { return spans * row.threads; }
  /// Calls `visit(span, thread)`, with the thread's number in the row.
  template <class Visit>
  __device__ __forceinline__ void for_own(const Visit& visit) const {
    for (Index number = first_thread(); number < threads(); number += all_threads()) {
      const Index span = number / row.threads;
      visit(span, static_cast<unsigned>(number - span * row.threads));
    }
  }
};

/// `Rows` has a `check(fault)` that every thread calls first, and `for_span(span, read)`. For each source,
/// that calls `read(from)`, with 0 for zeros, and then the result's `store(to)` for each target.
template <class Rows>
__global__ void __launch_bounds__(most_threads, 3)
    copy_rows_kernel(const __grid_constant__ RowSpans<Rows> all, Fault* fault,
                     const __grid_constant__ Handshake call) {
  all.rows.check(fault);
  if (enter(call))
    all.for_own([&](Index span, unsigned thread) {
      all.rows.for_span(span,
                        [&](Index from) { return HeldSegment(all.row, thread, from, !all.row.aligned); });
    });
  leave(call);
}

/// The items that have one source are neighbours, and one span does them all, so that it is read once.
template <class Task>
struct PlacedRows {
  Task task;
  /// Those of a token. A span of a message has the rows that begin in it, and is shorter if there are few.
  Index span_items = task.from.staged ? lesser(ceil_div(task.items, 32), task.from.group) : task.from.group;
  /// Each row of padding has a span after these.
  Index item_spans = ceil_div(task.items, greater(span_items, 1));

  __device__ __forceinline__ void check(Fault*) const {}

  template <class Read>
  __device__ __forceinline__ void for_span(Index span, const Read& read) const {
    if (span >= item_spans) {
      const Place place = task.padding.places[span - item_spans];
      if (place.rank >= 0) read(0).store(reinterpret_cast<Index>(task.to.own.row(place.row)));
      return;
    }
    Index item = span * span_items;
    const Index end = lesser(item + span_items, task.items);
    while (item < end && continues(item)) ++item;
    while (item < end) {
      const auto from = reinterpret_cast<Index>(task.from(item));
      Index last = task.from.staged ? item + 1 : end;
      while (last < task.items && continues(last)) ++last;
      while (item < last && task.to(item) == nullptr) ++item;
      if (item < last && from != 0) {
        const auto held = read(from);
#pragma unroll 1
        for (; item < last; ++item)
          if (const std::byte* const to = task.to(item)) held.store(reinterpret_cast<Index>(to));
      }
      item = last;
    }
  }

  /// Whether an item has the same row of a message as the one before.
  __device__ __forceinline__ bool continues(Index item) const {
    if (!task.from.staged || item == 0) return false;
    const Place own = task.from.places[item];
    const Place last = task.from.places[item - 1];
    return own.rank >= 0 && own.rank == last.rank && own.row == last.row;
  }
};

template <std::same_as<MoveRows> Task>
cudaError_t perform(const Processor& processor, const Task& task) {
  const Index unit = widest_access(task.bytes, {task.from.own, task.from.other, task.to.own, task.to.other});
  const PlacedRows<Task> rows{task};
  const RowSpans<PlacedRows<Task>> all{rows, rows.item_spans + task.padding.count,
                                       SegmentedRow::of(task.bytes, 16, unit == 16)};
  return launch<copy_rows_kernel<PlacedRows<Task>>>(processor, processor.tuning.copy_rows, all.threads(),
                                                    all);
}

// These are never fused into one instruction, which would round differently from the host.
__device__ __forceinline__ float add_product(float sum, float a, float b) {
  return __fadd_rn(sum, __fmul_rn(a, b));
}
__device__ __forceinline__ double add_product(double sum, double a, double b) {
  return __dadd_rn(sum, __dmul_rn(a, b));
}

template <class T, int Lanes>
__device__ __forceinline__ void sum_items(const SumRows<T>& task, Index row, RowItems<Lanes> items) {
  using Total = Accumulator<T>;
  Totals<Total, Lanes> totals[items_in_flight] = {};
  Pack<T, Lanes> packs[items_in_flight];
#pragma unroll 1
  for (int term = task.added.data != nullptr ? -1 : 0; term < task.terms; ++term) {
    const Index item = row * task.terms + term;
    const auto from = reinterpret_cast<Index>(term < 0 ? task.added.row(row) : task.from(item));
    if (from == 0) continue;
    const Total weight = task.weights == nullptr || term < 0 ? Total(1) : task.weights[item];
    load_units<(Lanes > 1)>(packs, items, items.in(from, sizeof(T)));
#pragma unroll
    for (int i = 0; i < items_in_flight; ++i) {
      const auto values = widen<T, Lanes>(packs[i]);
#pragma unroll
      for (int lane = 0; lane < Lanes; ++lane)
        totals[i].at[lane] = add_product(totals[i].at[lane], values.at[lane], weight);
    }
  }
#pragma unroll
  for (int i = 0; i < items_in_flight; ++i) packs[i] = narrow<T, Lanes>(totals[i]);
  store_units(packs, items, items.in(reinterpret_cast<Index>(task.to.row(row)), sizeof(T)));
}

template <class T>
__global__ void __launch_bounds__(most_threads, 2)
    sum_rows_kernel(const __grid_constant__ RowSpans<SumRows<T>> all, Fault*,
                    const __grid_constant__ Handshake call) {
  const auto sum = [&](Index row, unsigned thread) {
    const Segment<16 / sizeof(T), sizeof(T)> segment(all.row, reinterpret_cast<Index>(all.rows.to.row(row)),
                                                     thread);
    if (segment.body().has(0)) sum_items(all.rows, row, segment.body());
    segment.for_edges([&](RowItems<1> edge) { sum_items(all.rows, row, edge); });
  };
  if (enter(call)) all.for_own(sum);
  leave(call);
}

template <class T>
cudaError_t perform(const Processor& processor, const SumRows<T>& task) {
  const Index unit =
      widest_access(task.columns * Index{sizeof(T)}, {task.from.own, task.from.other, task.to, task.added});
  const RowSpans<SumRows<T>> all{task, task.rows, SegmentedRow::of(task.columns, 16 / sizeof(T), unit == 16)};
  return launch<sum_rows_kernel<T>>(processor, processor.tuning.sum_rows, all.threads(), all);
}

}  // namespace shardwright::detail::cuda
