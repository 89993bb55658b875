// SPDX-License-Identifier: MIT
// The kernel that copies and zeroes. One launch does any number of jobs, of any element type.
#pragma once

#include "shardwright/kernels/cuda/launch.cuh"
#include "shardwright/kernels/cuda/tile.cuh"

namespace shardwright::detail::cuda {

template <class Unit>
__device__ __forceinline__ void copy_units(const FlatTile& tile) {
#pragma unroll 1
  for (int turn = 0; turn < tile.record().turns; ++turn) {
    const auto items = tile.items<items_in_flight>(turn * items_in_flight);
    if (!items.has(0)) return;
    Unit units[items_in_flight] = {};
    if (tile.record().sources > 0) load_units<false>(units, items, items.in(tile.window(0)));
#pragma unroll 1
    for (int operand = tile.record().sources; operand < tile.operands(); ++operand)
      store_units(units, items, items.in(tile.window(operand)));
  }
}

/// One target has a form of its own, since the loop over targets costs a tenth more instructions.
template <bool HasOneTarget>
__device__ __forceinline__ void copy_segments(const FlatTile& tile) {
  const int sources = tile.record().sources;
  const Window source = tile.window(0);
  const Window target = tile.window(sources);
  const SegmentedRow row = tile.segmented_row();
#pragma unroll 1
  for (int turn = 0; turn < tile.record().turns; ++turn) {
    const auto own = tile.items<1>(turn);
    if (!own.has(0)) return;
    const Index from = sources > 0 ? source.at(0, own.row[0]) : 0;
    Index to = target.at(0, own.row[0]);
    const HeldSegment held(row, own.column[0], from, !HasOneTarget || (from - to) % 16 != 0);
#pragma unroll 1
    for (int operand = sources + 1;; to = tile.window(operand++).at(0, own.row[0])) {
      held.store(to);
      if (HasOneTarget || operand == tile.operands()) break;
    }
  }
}

template <int Words>
__global__ void __launch_bounds__(most_threads, 3)
    copy_kernel(const __grid_constant__ Table<Words> table, Fault*, const __grid_constant__ Handshake call) {
  for (Index number = enter(call) ? blockIdx.x : table.tiles; number < table.tiles; number += gridDim.x) {
    const FlatTile tile(table.word, number);
    if (tile.has_segments()) {
      tile.record().targets == 1 ? copy_segments<true>(tile) : copy_segments<false>(tile);
    } else {
      with_unit(tile.record().unit_bytes, [&](auto unit) { copy_units<decltype(unit)>(tile); });
    }
  }
  leave(call);
}

}  // namespace shardwright::detail::cuda
