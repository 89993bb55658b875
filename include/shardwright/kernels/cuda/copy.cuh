// SPDX-License-Identifier: MIT
// The kernel that copies and zeroes. One launch does any number of jobs, of any element type.
#pragma once

#include "shardwright/kernels/cuda/tile.cuh"

namespace shardwright::detail::cuda {

inline constexpr int most_threads = 256;

/// Calls `visit` with an unsigned value of so many bytes: 1, 2, 4, 8 or 16.
template <class Visit>
__device__ __forceinline__ void with_unit(Index bytes, const Visit& visit) {
  switch (bytes) {
    case 1: return visit(std::uint8_t{});
    case 2: return visit(std::uint16_t{});
    case 4: return visit(std::uint32_t{});
    case 8: return visit(std::uint64_t{});
    default: return visit(uint4{});
  }
}

/// All of a thread's loads are issued before its first store.
template <class Unit>
__device__ __forceinline__ void copy_tile(const Tile& tile) {
  Unit units[copy_items] = {};
  if (tile.is(Combine::copy)) {
    const Window source = tile.window(0);
#pragma unroll
    for (int i = 0; i < copy_items; ++i)
      if (tile.has(i)) units[i] = source.at<Unit>(tile.column(i), tile.row(i));
  }
#pragma unroll 1
  for (int operand = tile.get(&Record::sources); operand < tile.operands(); ++operand) {
    const Window target = tile.window(operand);
#pragma unroll
    for (int i = 0; i < copy_items; ++i)
      if (tile.has(i)) target.at<Unit>(tile.column(i), tile.row(i)) = units[i];
  }
}

/// Through shared memory, so that both the reads and the writes coalesce. The padding avoids bank conflicts.
template <class Unit>
__device__ __forceinline__ void transpose_tile(const Tile& tile, void* shared) {
  auto* const square = static_cast<Unit*>(shared);
  const int items = turned_side * turned_side / static_cast<int>(blockDim.x);
  const Window source = tile.window(0);
  __syncthreads();
#pragma unroll 4
  for (int i = 0; i < items; ++i)
    if (tile.has(tile.row(i), tile.column(i)))
      square[tile.column(i) * (turned_side + 1) + tile.row(i)] = source.at<Unit>(tile.row(i), tile.column(i));
  __syncthreads();
#pragma unroll 1
  for (int operand = 1; operand < tile.operands(); ++operand) {
    const Window target = tile.window(operand);
#pragma unroll 4
    for (int i = 0; i < items; ++i)
      if (tile.has(i))
        target.at<Unit>(tile.column(i), tile.row(i)) =
            square[tile.row(i) * (turned_side + 1) + tile.column(i)];
  }
}

template <int Words>
__global__ void __launch_bounds__(most_threads, 2) copy_kernel(const __grid_constant__ Table<Words> table) {
  __shared__ std::uint64_t shared[turned_side * (turned_side + 1)];
  for (Index number = blockIdx.x; number < table.tiles; number += gridDim.x) {
    const Tile tile(table.word, number);
    with_unit(tile.get(&Record::unit_bytes), [&](auto unit) {
      using Unit = decltype(unit);
      if constexpr (sizeof(Unit) <= sizeof(shared[0]))
        if (tile.get(&Record::turned) != 0) return transpose_tile<Unit>(tile, shared);
      if (tile.has(0)) copy_tile<Unit>(tile);
    });
  }
}

}  // namespace shardwright::detail::cuda
