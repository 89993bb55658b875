// SPDX-License-Identifier: MIT
// The kernel that does arithmetic. Like the host's, it reduces in order, in registers, and converts once.
#pragma once

#include "shardwright/core/reduction.hpp"
#include "shardwright/kernels/cuda/copy.cuh"

namespace shardwright::detail::cuda {

template <class T, int Lanes>
struct alignas(Lanes == 1 ? alignof(T) : 16) Elements {
  T at[Lanes];
};

/// Items of one-byte elements take so many registers that they go one at a time.
template <class A, int Lanes>
__device__ __forceinline__ void reduce_tile(const Tile& tile) {
  using T = typename A::Element;
  using Total = Accumulator<T>;
  using Unit = Elements<T, Lanes>;
  using Result = Elements<typename A::Target, Lanes>;
  constexpr Op op = A::reduction == Op::none ? Op::sum : A::reduction;  // the rest have no second term
  constexpr int together = Lanes > 8 ? 1 : reduce_items;
  const int sources = tile.get(&Record::sources);
#pragma unroll 1
  for (int first = 0; first < reduce_items && tile.has(first); first += together) {
    Total total[together][Lanes];
#pragma unroll
    for (int i = 0; i < together * Lanes; ++i)
      total[i / Lanes][i % Lanes] = identity<Total>(A::fills && tile.is(Combine::one));
#pragma unroll 1
    for (int term = 0; term < sources; ++term) {
      const Window source = tile.window(term);
      Unit units[together] = {};
#pragma unroll
      for (int i = 0; i < together; ++i)
        if (tile.has(first + i)) units[i] = source.at<Unit>(tile.column(first + i), tile.row(first + i));
#pragma unroll
      for (int i = 0; i < together * Lanes; ++i) {
        Total& running = total[i / Lanes][i % Lanes];
        const auto value = static_cast<Total>(units[i / Lanes].at[i % Lanes]);
        running = term == 0 ? value : reduce_pair<op>(running, value);
      }
    }
    if constexpr (A::averages || A::splits) {
      if (const int divisor = tile.get(&Record::divisor); divisor != 1 && sources > 0) {
#pragma unroll
        for (int i = 0; i < together * Lanes; ++i)
          total[i / Lanes][i % Lanes] = divide(total[i / Lanes][i % Lanes], divisor);
      }
    }
    Result units[together];
#pragma unroll
    for (int i = 0; i < together * Lanes; ++i)
      units[i / Lanes].at[i % Lanes] = static_cast<typename A::Target>(total[i / Lanes][i % Lanes]);
#pragma unroll 1
    for (int operand = sources; operand < tile.operands(); ++operand) {
      const Window target = tile.window(operand);
#pragma unroll
      for (int i = 0; i < together; ++i)
        if (tile.has(first + i)) target.at<Result>(tile.column(first + i), tile.row(first + i)) = units[i];
    }
  }
}

template <class A, int Words>
__global__ void __launch_bounds__(most_threads, 2) reduce_kernel(const __grid_constant__ Table<Words> table) {
  constexpr int width = sizeof(typename A::Element);
  for (Index number = blockIdx.x; number < table.tiles; number += gridDim.x) {
    const Tile tile(table.word, number);
    if (tile.get(&Record::unit_bytes) == width) {
      reduce_tile<A, 1>(tile);
    } else if constexpr (width < 16 && !A::converts) {
      reduce_tile<A, 16 / width>(tile);
    }
  }
}

}  // namespace shardwright::detail::cuda
