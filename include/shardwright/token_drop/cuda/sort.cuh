// SPDX-License-Identifier: MIT
// Sorts rows of indices in place, with no workspace. A block sorts a row that fits a tile. A longer row is
// sorted tile by tile, and the whole device merges the tiles with a bitonic network.
#pragma once

#include <cub/block/block_radix_sort.cuh>

#include "shardwright/token_drop/cuda/check.cuh"

namespace shardwright::detail::cuda {

template <int Threads, int Items>
struct SortPolicy {
  static constexpr int threads = Threads;
  static constexpr int items = Items;
  static constexpr Index tile = Threads * Items;
};

template <class I>
struct SortPass {
  KeptIndices<I> indices;
  Index distance = 0;     ///< between the halves that a merge compares; 0 before the first merge
  bool mirrored = false;  ///< the second half is taken backwards
};

/// A tile with an index that is out of range stays as it is.
template <class I, class Policy>
__global__ void __launch_bounds__(Policy::threads)
    sort_tiles_kernel(const __grid_constant__ SortPass<I> pass, Fault* fault) {
  using Sort = cub::BlockRadixSort<unsigned, Policy::threads, Policy::items>;
  __shared__ typename Sort::TempStorage shared;
  const KeptIndices<I>& indices = pass.indices;
  const int bits = 32 - __clz(static_cast<int>(indices.length));  // so that padding sorts after every token
  const Index tiles = ceil_div(indices.count, Policy::tile);
  for (Index tile = blockIdx.x; tile < indices.rows() * tiles; tile += gridDim.x) {
    const IndexRow<I> row = indices.row(tile / tiles);
    const Index first = tile % tiles * Policy::tile + threadIdx.x;
    unsigned keys[Policy::items];
    Index outside = -1;
#pragma unroll
    for (int item = 0; item < Policy::items; ++item) {
      const Index i = first + item * Policy::threads;
      keys[item] = ~0U;
      if (i >= indices.count) continue;
      keys[item] = static_cast<unsigned>(row[i]);
      if (!indices.has(row[i])) outside = i;
    }
    if (outside >= 0 && pass.distance == 0) indices.report_outside(fault, tile / tiles, outside);
    if (__syncthreads_or(outside >= 0) != 0) continue;
    Sort(shared).SortBlockedToStriped(keys, 0, bits);
#pragma unroll
    for (int item = 0; item < Policy::items; ++item)
      if (const Index i = first + item * Policy::threads; i < indices.count)
        row[i] = static_cast<I>(keys[item]);
  }
}

template <class I>
SHARDWRIGHT_HOST_DEVICE Index pairs_per_row(const SortPass<I>& pass) {
  return ceil_div(pass.indices.count, 2 * pass.distance) * pass.distance;
}

/// Every comparison puts the lesser index first, so the places past a row's end can be left out.
template <class I>
__global__ void __launch_bounds__(most_threads)
    merge_tiles_kernel(const __grid_constant__ SortPass<I> pass, Fault*) {
  const Index pairs = pairs_per_row(pass);
  for (Index number = first_thread(); number < pass.indices.rows() * pairs; number += all_threads()) {
    const Index pair = number % pairs;
    const Index low = 2 * pair - (pair & (pass.distance - 1));
    const Index high = low ^ (pass.mirrored ? 2 * pass.distance - 1 : pass.distance);
    if (high >= pass.indices.count) continue;
    const IndexRow<I> row = pass.indices.row(number / pairs);
    if (const I first = row[low], second = row[high]; second < first) {
      row[low] = second;
      row[high] = first;
    }
  }
}

/// With the first policy whose tile holds a row, or else with the last.
template <class I, class Policy, class... Larger>
cudaError_t sort_rows(const Processor& processor, const KeptIndices<I>& indices) {
  if constexpr (sizeof...(Larger) > 0)
    if (indices.count > Policy::tile) return sort_rows<I, Larger...>(processor, indices);
  SortPass<I> pass{indices};
  const auto sort_tiles = [&] {
    return launch<sort_tiles_kernel<I, Policy>>(
        processor, indices.rows() * ceil_div(indices.count, Policy::tile), Policy::threads, pass);
  };
  cudaError_t status = sort_tiles();
  for (Index sorted = Policy::tile; sorted < indices.count && status == cudaSuccess; sorted *= 2) {
    for (pass.distance = sorted; pass.distance >= Policy::tile && status == cudaSuccess; pass.distance /= 2) {
      pass.mirrored = pass.distance == sorted;
      status =
          launch<merge_tiles_kernel<I>>(processor, LaunchShape(), indices.rows() * pairs_per_row(pass), pass);
    }
    if (status == cudaSuccess) status = sort_tiles();  // in place of the network's stages within a tile
  }
  return status;
}

template <class I>
cudaError_t perform(const Processor& processor, const SortTokens<I>& task) {
  return sort_rows<I, SortPolicy<32, 4>, SortPolicy<128, 8>, SortPolicy<512, 8>>(processor, task);
}

}  // namespace shardwright::detail::cuda
