// SPDX-License-Identifier: MIT
// DropLightSlots on a GPU. A counting sort groups all ranks' weights by expert, and a block then selects each
// expert's first slot that does not fit, by weight and turn, one byte at a time.
#pragma once

#include <cub/block/block_scan.cuh>

#include "shardwright/moe/cuda/count.cuh"

namespace shardwright::detail::cuda {

struct ExpertsOfKeys {
  const WeightKey* keys;

  __device__ __forceinline__ Count operator[](Index slot) const {
    return static_cast<Count>(keys[slot] >> 32);
  }
};

/// The task and its scratch. Given no memory, it measures.
struct WeightGroups {
  DropLightSlots task;
  Index keys = task.ranks * task.line;

  BumpAllocator memory{task.scratch};
  StretchCounts table{keys, task.experts,
                      memory.take<Count>(StretchCounts{keys, task.experts, {}}.most_counts())};
  Count* turns = memory.take<Count>(keys);
  Count* counts = memory.take<Count>(task.experts);
  Count* starts = memory.take<Count>(task.experts);  ///< of each expert's group in `task.weights`
  Count* unused = memory.take<Count>(1);             ///< only an aborted exchange leaves bad ids
  Count* grouped = memory.take<Count>(1);

  /// The order of an expert's slots.
  __device__ __forceinline__ static std::uint64_t rank_of(std::uint32_t weight, Index turn) {
    return std::uint64_t{weight} << 32 | static_cast<std::uint32_t>(turn);
  }
  /// The least such number that an expert drops.
  __device__ __forceinline__ std::uint64_t& limit(Index expert) const {
    return reinterpret_cast<std::uint64_t*>(task.per_expert)[expert];
  }
};

struct ClearGroups : WeightGroups {
  __device__ __forceinline__ void operator()(Index, Fault*) const { *grouped = 0; }
};

/// For each expert. The groups may lie in any order.
struct PlaceGroups : WeightGroups {
  __device__ __forceinline__ void operator()(Index expert, Fault*) const {
    starts[expert] = counts[expert] > task.capacity ? atomicAdd(grouped, counts[expert]) : -1;
  }
};

/// For each key.
struct GroupWeights : WeightGroups {
  __device__ __forceinline__ void operator()(Index slot, Fault*) const {
    const WeightKey key = task.lines[slot];
    if (turns[slot] >= 0 && starts[key >> 32] >= 0)
      task.weights[starts[key >> 32] + turns[slot]] = static_cast<std::uint32_t>(key);
  }
};

struct SelectLimits : WeightGroups {
  int tiles = static_cast<int>(lesser(task.experts, most_phase_tiles));

  __device__ __forceinline__ void run(int tile, Fault*) const {
    for (Count expert = tile; expert < task.experts; expert += tiles) {
      const std::uint64_t found = starts[expert] < 0 ? UINT64_MAX : select(expert);
      if (threadIdx.x == 0) limit(expert) = found;
    }
  }

  /// A number that exactly `capacity` of the expert's are below. Each thread has one value of a byte.
  __device__ __forceinline__ std::uint64_t select(Count expert) const {
    using Scan = cub::BlockScan<Count, most_threads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage shared;
    __shared__ Count histogram[most_threads];
    __shared__ Count chosen[2];  // the byte, and how many numbers have a lower one
    const std::uint32_t* const weights = task.weights + starts[expert];
    const Count count = counts[expert];
    std::uint64_t found = 0;
    auto left = static_cast<Count>(task.capacity);
    for (int shift = 56; left > 0; shift -= 8) {
      histogram[threadIdx.x] = 0;
      __syncthreads();
      for (Index turn = threadIdx.x; turn < count; turn += most_threads)
        if (const std::uint64_t rest = (rank_of(weights[turn], turn) ^ found) >> shift; rest < most_threads)
          atomicAdd(&histogram[rest], 1);
      __syncthreads();
      Count below = 0;
      Scan(shared).ExclusiveSum(histogram[threadIdx.x], below);
      if (below <= left && left < below + histogram[threadIdx.x]) {
        chosen[0] = static_cast<Count>(threadIdx.x);
        chosen[1] = below;
      }
      __syncthreads();
      found |= static_cast<std::uint64_t>(chosen[0]) << shift;
      left -= chosen[1];
    }
    return found;
  }
};

/// For each of this rank's slots.
struct DropPastLimits : WeightGroups {
  __device__ __forceinline__ void operator()(Index slot, Fault*) const {
    const Index position = task.own * task.line + slot;
    const WeightKey key = task.lines[position];
    if (key != no_key && rank_of(static_cast<std::uint32_t>(key), turns[position]) >= limit(key >> 32))
      task.kept_ids[slot] = -1;
  }
};

template <std::same_as<DropLightSlots> Task>
auto phases_of(const Processor& processor, const Task& task) {
  const WeightGroups all{task};
  const auto each = [&](Index count, const auto& step) {
    return phases_of(processor, EachItem{count, step});
  };
  return sequence_of(each(1, ClearGroups{all}),
                     counting_phases(all.table, ExpertsOfKeys{task.lines}, all.counts, all.turns, all.unused),
                     each(task.experts, PlaceGroups{all}), each(all.keys, GroupWeights{all}),
                     SelectLimits{all}, each(task.slots, DropPastLimits{all}));
}

inline Index scratch_bytes_of(const Processor&, const DropLightSlots& task) {
  const WeightGroups all{task};
  if (all.keys > INT32_MAX)
    fail<LimitError>({"moe::Config: Keep::heaviest compares ", all.keys,
                      " slots of all ranks, and on a GPU the limit is 2^31 - 1. Lower max_tokens."});
  return all.memory.bytes();
}

}  // namespace shardwright::detail::cuda
