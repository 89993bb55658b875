// SPDX-License-Identifier: MIT
// Picks the kept tokens' rows and columns of an attention mask. Neighbouring threads read neighbouring keys.
#pragma once

#include "shardwright/kernels/cuda/access.cuh"
#include "shardwright/token_drop/cuda/check.cuh"

namespace shardwright::detail::cuda {

/// A part of the kept mask: `Keys` by `Queries` elements of one head.
template <int Keys, int Queries>
struct MaskTile {
  Index first_key, layer, first_query, head, sequence;

  template <class Task>
  SHARDWRIGHT_HOST_DEVICE static Index count(const Task& task) {
    return task.indices.rows() * task.heads * ceil_div(task.queries, Queries) * ceil_div(task.keys, Keys);
  }

  /// The layers advance together: their ascending indices stay close, so they find the mask's rows in cache.
  template <class Task>
  __device__ __forceinline__ MaskTile(const Task& task, Index number) : sequence(number) {
    const auto next_digit = [&](Index base) {
      const Index digit = sequence % base;
      sequence /= base;
      return digit;
    };
    first_key = next_digit(ceil_div(task.keys, Keys)) * Keys;
    layer = next_digit(task.indices.layers);
    first_query = next_digit(ceil_div(task.queries, Queries)) * Queries;
    head = next_digit(task.heads);
  }
};

using ThreadMaskTile = MaskTile<1, 8>;

/// For any element and strides.
template <class I, class Element>
__global__ void __launch_bounds__(most_threads, 2)
    mask_elements_kernel(const __grid_constant__ GatherMask<I, Element> task, Fault* fault) {
  const KeptIndices<const I>& indices = task.indices;
  check_rule(indices, fault);
  for (Index number = first_thread(); number < ThreadMaskTile::count(task); number += all_threads()) {
    const ThreadMaskTile tile(task, number);
    const IndexRow<const I> tokens = indices.row(tile.layer, tile.sequence);
    const Index column = tokens[tile.first_key];
    if (!indices.has(column)) continue;
#pragma unroll
    for (Index query = tile.first_query; query < tile.first_query + 8; ++query)
      if (const Index token = query < task.queries ? tokens[query] : -1; indices.has(token))
        task.out_row(tile.layer, tile.sequence, tile.head, query)[tile.first_key * task.out_stride[4]] =
            task.mask_row(tile.sequence, tile.head, token)[column * task.mask_stride[3]];
  }
}

/// A warp has a vector's worth of keys for each lane. It reads so many `rows` before it writes one.
template <class Unit>
struct WarpMask {
  static constexpr int lanes = 16 / sizeof(Unit);
  static constexpr int rows = lanes == 16 ? 4 : 8;
  static constexpr int queries = 32;  ///< one for each lane
  using Tile = MaskTile<32 * lanes, queries>;
};

/// A warp puts its part of a row together in shared memory, as far off a vector as it will be in the output,
/// and writes whole vectors from there.
template <class I, class Element, class Unit>
__global__ void __launch_bounds__(most_threads, 2)
    mask_vectors_kernel(const __grid_constant__ GatherMask<I, Element> task, Fault* fault) {
  using Shape = WarpMask<Unit>;
  constexpr unsigned width = sizeof(Unit);
  __shared__ Vector shared[most_threads / 32][Shape::rows][33];
  const KeptIndices<const I>& indices = task.indices;
  const unsigned lane = threadIdx.x % 32;
  Vector(*const staged)[33] = shared[threadIdx.x / 32];
  for (Index number = first_thread() / 32; number < Shape::Tile::count(task); number += all_threads() / 32) {
    const typename Shape::Tile tile(task, number);
    const IndexRow<const I> tokens = indices.row(tile.layer, tile.sequence);
    const auto keys = static_cast<unsigned>(lesser(task.keys - tile.first_key, 32 * Shape::lanes));
    const auto queries = static_cast<unsigned>(lesser(task.queries - tile.first_query, Shape::queries));
    // Lanes past the end repeat the last key or query, so that no load needs a test.
    unsigned offsets[Shape::lanes];
    bool is_inside = true;
#pragma unroll
    for (int i = 0; i < Shape::lanes; ++i) {
      const Index column = tokens[tile.first_key + ::umin(lane + 32 * i, keys - 1)];
      is_inside &= indices.has(column);
      offsets[i] = static_cast<unsigned>(column) * static_cast<unsigned>(task.mask_stride[3] * width);
      asm volatile("" : "+r"(offsets[i]));  // without this, narrow elements spill on sm_100
    }
    const Index token = tokens[tile.first_query + ::umin(lane, queries - 1)];
    if (__all_sync(~0U, is_inside && indices.has(token)) == 0) continue;
    const auto own_row = reinterpret_cast<Index>(task.mask_row(tile.sequence, tile.head, token));
    const Index pitch = task.out_stride[3] * width;
    auto out = reinterpret_cast<Index>(task.out_row(tile.layer, tile.sequence, tile.head, tile.first_query) +
                                       tile.first_key);
    const bool is_aligned = (out | pitch | keys * width) % 16 == 0;

#pragma unroll 1
    for (unsigned first = 0; first < queries; first += Shape::rows, out += Shape::rows * pitch) {
      const auto shift_of = [&](int row) { return static_cast<unsigned>(out + row * pitch) % 16; };
      Unit units[Shape::rows][Shape::lanes];
#pragma unroll
      for (int row = 0; row < Shape::rows; ++row) {
        const Index from = __shfl_sync(~0U, own_row, static_cast<int>(first) + row);
#pragma unroll
        for (int i = 0; i < Shape::lanes; ++i) units[row][i] = load_global<Unit>(from + offsets[i]);
      }
      __syncwarp();
#pragma unroll
      for (int row = 0; row < Shape::rows; ++row) {
        Unit* const to = reinterpret_cast<Unit*>(staged[row]) + shift_of(row) / width + lane;
#pragma unroll
        for (int i = 0; i < Shape::lanes; ++i) to[32 * i] = units[row][i];
      }
      __syncwarp();
#pragma unroll
      for (int row = 0; row < Shape::rows; ++row) {
        if (first + row >= queries) break;
        // These count bytes from the vector in which the row begins.
        const unsigned begin = shift_of(row);
        const unsigned end = begin + keys * width;
        const Index start = out + row * pitch - begin;
        if (16 * lane >= begin && 16 * lane + 16 <= end) store_global(start + 16 * lane, staged[row][lane]);
        if (is_aligned) continue;
        // The partial vectors at both ends go byte by byte, and apart, since they may share banks.
        const auto store_byte = [&](unsigned at) {
          store_global(start + at, reinterpret_cast<const std::uint8_t*>(staged[row])[at]);
        };
        if (lane >= begin && lane < 16 && begin != 0 && end >= 16) store_byte(lane);
        if (const unsigned at = ::umax(end / 16 * 16, begin) + lane; at < end) store_byte(at);
      }
    }
  }
  check_rule(indices, fault);
}

template <class I, class Element>
cudaError_t perform(const Processor& processor, const GatherMask<I, Element>& task) {
  constexpr Index width = sizeof(Element);
  const LaunchShape& shape = processor.tuning.mask;
  if constexpr (width == alignof(Element) && width <= 8) {
    using Unit = std::conditional_t<width <= 2, std::conditional_t<width == 1, std::uint8_t, std::uint16_t>,
                                    std::conditional_t<width == 4, std::uint32_t, std::uint64_t>>;
    const Index stride = task.mask_stride[3] * width;
    if (task.out_stride[4] == 1 && stride >= 0 &&
        saturated_product(stride, task.indices.length) <= UINT32_MAX)
      return launch<mask_vectors_kernel<I, Element, Unit>>(processor, shape,
                                                           WarpMask<Unit>::Tile::count(task) * 32, task);
  }
  return launch<mask_elements_kernel<I, Element>>(processor, shape, ThreadMaskTile::count(task), task);
}

}  // namespace shardwright::detail::cuda
