// SPDX-License-Identifier: MIT
// The kernel that does arithmetic. Like the host's, it reduces in order, in registers, and converts once.
#pragma once

#include "shardwright/kernels/cuda/convert.cuh"
#include "shardwright/kernels/cuda/launch.cuh"
#include "shardwright/kernels/cuda/tile.cuh"

namespace shardwright::detail::cuda {

template <class A, int Lanes, int Count>
__device__ __forceinline__ void reduce_items(const FlatTile& tile, const Items<Count>& items) {
  using T = typename A::Element;
  using Total = Accumulator<T>;
  constexpr Op op = A::reduction == Op::none ? Op::sum : A::reduction;  // the rest have no second term
  const int sources = tile.record().sources;
  const auto in = [&](int operand, Index width) {
    Window window = tile.window(operand);
    if constexpr (Lanes > 1) window.column_stride = width;  // as it is, but the compiler then knows
    return items.in(window);
  };
  Totals<Total, Lanes> totals[Count];
  const auto for_totals = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < Count * Lanes; ++i) visit(totals[i / Lanes].at[i % Lanes]);
  };
  for_totals(
      [&](Total& total) { total = identity<Total>(A::fills && tile.record().combine == Combine::one); });
#pragma unroll 1
  for (int term = 0; term < sources; ++term) {
    Pack<T, Lanes> packs[Count];
    load_units<(Lanes > 1)>(packs, items, in(term, sizeof(T)));
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const auto values = widen<T, Lanes>(packs[i]);
#pragma unroll
      for (int lane = 0; lane < Lanes; ++lane)
        totals[i].at[lane] = A::reduction == Op::none || (A::reduction != Op::sum && term == 0)
                                 ? values.at[lane]
                                 : reduce_pair<op>(totals[i].at[lane], values.at[lane]);
    }
  }
  if constexpr (A::averages || A::splits) {
    if (const int divisor = tile.record().divisor; divisor != 1 && sources > 0)
      for_totals([&](Total& total) { total = divide(total, divisor); });
  }
  Pack<typename A::Target, Lanes> results[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) results[i] = narrow<typename A::Target, Lanes>(totals[i]);
#pragma unroll 1
  for (int operand = sources; operand < tile.operands(); ++operand)
    store_units(results, items, in(operand, sizeof(typename A::Target)));
}

/// The reductions are long, and a program has many, so each of their two forms is expanded in one place.
/// The totals of 8-bit floats take so many registers that only one block fits a multiprocessor.
template <class A, int Words>
__global__ void __launch_bounds__(most_threads,
                                  sizeof(Accumulator<typename A::Element>) == 4 * sizeof(typename A::Element)
                                      ? 1
                                      : 2) reduce_kernel(const __grid_constant__ Table<Words> table, Fault*,
                                                         const __grid_constant__ Handshake call) {
  constexpr int target_width = sizeof(typename A::Target);
  constexpr int lanes = 16 / greater(sizeof(typename A::Element), target_width);
  for (Index number = enter(call) ? blockIdx.x : table.tiles; number < table.tiles; number += gridDim.x) {
    const FlatTile tile(table.word, number);
    const Columns counts = tile.record().counts;
    const bool has_segments = tile.has_segments();
#pragma unroll 1
    for (int turn = 0; turn < tile.record().turns; ++turn) {
      const auto own = tile.items<1>(has_segments ? turn : turn * items_in_flight);
      if (!own.has(0)) break;
      const Index target = has_segments ? tile.window(tile.record().sources).at(0, own.row[0]) : 0;
      const Segment<lanes, target_width> segment(tile.segmented_row(), target, own.column[0]);
      const auto choose = [&]<int Lanes>(const RowItems<Lanes>& in_row) {
        Items<items_in_flight> items;
        if (!has_segments) items = tile.items<items_in_flight>(turn * items_in_flight);
#pragma unroll
        for (int i = 0; i < items_in_flight; ++i) {
          items.column[i] = has_segments ? in_row.at(i) : items.column[i] * Lanes;
          items.row[i] = has_segments ? own.row[0] : items.row[i];
          items.present[i] = has_segments ? in_row.has(i) : items.present[i];
        }
        return items;
      };
      if constexpr (lanes > 1) {
        if (counts != Columns::elements) reduce_items<A, lanes>(tile, choose(segment.body()));
      }
#pragma unroll 1
      for (int side = 0; side < 2; ++side)
        if (has_segments ? segment.has_edge(side) : counts == Columns::elements && side == 0)
          reduce_items<A, 1>(tile, choose(segment.edge(side)));
    }
  }
  leave(call);
}

}  // namespace shardwright::detail::cuda
