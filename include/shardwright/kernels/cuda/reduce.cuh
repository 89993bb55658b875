// SPDX-License-Identifier: MIT
// The kernel that does arithmetic. Like the host's, it reduces in order, in registers, and converts once.
#pragma once

#include "shardwright/kernels/cuda/convert.cuh"
#include "shardwright/kernels/cuda/launch.cuh"
#include "shardwright/kernels/cuda/tile.cuh"

namespace shardwright::detail::cuda {

template <class T, int Lanes, int Count>
__device__ __forceinline__ auto addresses(const FlatTile& tile, const Items<Count>& items, int operand) {
  Window window = tile.window(operand);
  if constexpr (Lanes > 1) window.column_stride = sizeof(T);  // as it is, but the compiler then knows
  return items.in(window);
}

template <class A, int Lanes, int Count>
__device__ __forceinline__ void reduce_items(const FlatTile& tile, const Items<Count>& items) {
  using T = typename A::Element;
  using Total = Accumulator<T>;
  constexpr Op op = A::reduction == Op::none ? Op::sum : A::reduction;  // the rest have no second term
  const int sources = tile.record().sources;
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
    load_units<(Lanes > 1)>(packs, items, addresses<T, Lanes>(tile, items, term));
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
  Pack<T, Lanes> results[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) results[i] = narrow<T, Lanes>(totals[i]);
#pragma unroll 1
  for (int operand = sources; operand < tile.operands(); ++operand)
    store_units(results, items, addresses<T, Lanes>(tile, items, operand));
}

/// A block's share of a table of reductions. It calls `work(tile, items, lanes)` for each turn of a thread,
/// with items of `Lanes` elements or of one. `target_of(tile, address)` is where the row would begin if its
/// elements had `Width` bytes. The reductions are long, and a program has many, so each of their two forms is
/// expanded in one place.
template <int Lanes, int Width, int Words, class TargetOf, class Work>
__device__ __forceinline__ void for_each_turn(const Table<Words>& table, const Handshake& call,
                                              const TargetOf& target_of, const Work& work) {
  for (Index number = enter(call) ? blockIdx.x : table.tiles; number < table.tiles; number += gridDim.x) {
    const FlatTile tile(table.word, number);
    const Columns counts = tile.record().counts;
    const bool has_segments = tile.has_segments();
#pragma unroll 1
    for (int turn = 0; turn < tile.record().turns; ++turn) {
      const auto own = tile.items<1>(has_segments ? turn : turn * items_in_flight);
      if (!own.has(0)) break;
      const Index target =
          has_segments ? target_of(tile, tile.window(tile.record().sources).at(0, own.row[0])) : 0;
      const Segment<Lanes, Width> segment(tile.segmented_row(), target, own.column[0]);
      const auto choose = [&]<int Each>(const RowItems<Each>& in_row) {
        Items<items_in_flight> items;
        if (!has_segments) items = tile.items<items_in_flight>(turn * items_in_flight);
#pragma unroll
        for (int i = 0; i < items_in_flight; ++i) {
          items.column[i] = has_segments ? in_row.at(i) : items.column[i] * Each;
          items.row[i] = has_segments ? own.row[0] : items.row[i];
          items.present[i] = has_segments ? in_row.has(i) : items.present[i];
        }
        return items;
      };
      if constexpr (Lanes > 1) {
        if (counts != Columns::elements)
          work(tile, choose(segment.body()), std::integral_constant<int, Lanes>());
      }
#pragma unroll 1
      for (int side = 0; side < 2; ++side)
        if (has_segments ? segment.has_edge(side) : counts == Columns::elements && side == 0)
          work(tile, choose(segment.edge(side)), std::integral_constant<int, 1>());
    }
  }
  leave(call);
}

/// The totals of 8-bit floats take so many registers that only one block fits a multiprocessor.
template <class A, int Words>
__global__ void __launch_bounds__(most_threads,
                                  sizeof(Accumulator<typename A::Element>) == 4 * sizeof(typename A::Element)
                                      ? 1
                                      : 2) reduce_kernel(const __grid_constant__ Table<Words> table, Fault*,
                                                         const __grid_constant__ Handshake call) {
  constexpr int width = sizeof(typename A::Element);
  for_each_turn<16 / width, width>(
      table, call, [](const FlatTile&, Index target) { return target; },
      []<int Lanes>(const FlatTile& tile, const Items<items_in_flight>& items,
                    std::integral_constant<int, Lanes>) { reduce_items<A, Lanes>(tile, items); });
}

}  // namespace shardwright::detail::cuda
