// SPDX-License-Identifier: MIT
// The tasks on slots, on a GPU, with CUB's stable sort.
#pragma once

#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "shardwright/kernels/cuda/kernels.cuh"
#include "shardwright/moe/tasks.hpp"

namespace shardwright::detail::cuda {

template <class Step>
__global__ void each_item_kernel(const __grid_constant__ EachItem<Step> task, Fault* fault) {
  const Index item = first_thread();
  if (item < task.count) task.step(item, fault);
}

template <class Step>
cudaError_t perform(Processor processor, const EachItem<Step>& task) {
  const Index threads = task.count <= 32 ? 32 : 256;
  return launch(each_item_kernel<Step>, ceil_div(task.count, threads), threads, processor, task);
}

/// The arrays of a sort of slots, and what is left of the scratch for CUB. Given no memory, it measures.
template <class KeyOf>
struct SlotSort {
  KeyOf key_of;
  Index slots;
  TaskScratch scratch;

  BumpAllocator memory{scratch.data};
  std::uint64_t* keys = memory.take<std::uint64_t>(slots);
  Count* numbers = memory.take<Count>(slots);
  std::uint64_t* sorted = memory.take<std::uint64_t>(slots);
  Count* order = memory.take<Count>(slots);  ///< the slot of each sorted key
  std::byte* rest = memory.take<std::byte>(256);
  std::size_t rest_bytes = static_cast<std::size_t>(greater(scratch.bytes - memory.bytes(), 0) + 256);

  __device__ void operator()(Index slot, Fault*) const {
    keys[slot] = key_of(slot);
    numbers[slot] = static_cast<Count>(slot);
  }

  /// By the keys' lowest `bits`.
  cudaError_t run(Processor processor, int bits) {
    const cudaError_t status = perform(processor, EachItem<SlotSort>{keys == nullptr ? 0 : slots, *this});
    if (status != cudaSuccess || slots == 0) return status;
    return cub::DeviceRadixSort::SortPairs(rest, rest_bytes, keys, sorted, numbers, order,
                                           static_cast<int>(slots), 0, bits, processor.stream);
  }
};

/// Bad slots go to the bin past the last, and dropped ones to the one after that.
template <class Id>
struct BinOf {
  const Id* ids;
  Count bins;

  __device__ std::uint64_t operator()(Index slot) const {
    return ids[slot] == -1 ? bins + 1 : ids[slot] >= 0 && ids[slot] < bins ? ids[slot] : bins;
  }
};

/// For each bin, and each position among the sorted slots.
template <class Id>
struct TakeTurns {
  CountSlots<Id> task;
  const std::uint64_t* sorted;
  const Count* order;

  __device__ void operator()(Index item, Fault*) const {
    const auto start_of = [&](std::uint64_t bin) {
      return static_cast<Count>(count_below(sorted, task.slots, bin));
    };
    if (item < task.bins) task.counts[item] = start_of(item + 1) - start_of(item);
    if (item == 0)
      *task.first_bad =
          start_of(task.bins) < start_of(task.bins + 1) ? order[start_of(task.bins)] : no_bad_slot;
    if (item < task.slots)
      task.turns[order[item]] = static_cast<Count>(sorted[item]) < task.bins
                                    ? static_cast<Count>(item) - start_of(sorted[item])
                                    : -1;
  }
};

template <class Id>
cudaError_t perform(Processor processor, const CountSlots<Id>& task) {
  SlotSort<BinOf<Id>> sort{{task.ids, task.bins}, task.slots, task.scratch};
  const cudaError_t status =
      sort.run(processor, static_cast<int>(std::bit_width(static_cast<unsigned>(task.bins) + 1)));
  const EachItem<TakeTurns<Id>> turns{greater(task.slots, task.bins), {task, sort.sorted, sort.order}};
  return status == cudaSuccess ? perform(processor, turns) : status;
}

template <class Task>
struct OwnKey {
  Task task;
  __device__ WeightKey operator()(Index slot) const { return task.line_of(task.own)[slot]; }
};

/// Sorts the line. `order` then has the slot of each position.
template <std::same_as<ArrangeKeys> Task>
cudaError_t perform(Processor processor, const Task& task) {
  SlotSort<OwnKey<Task>> sort{{task}, task.slots, task.scratch};
  sort.sorted = task.line_of(task.own);
  sort.order = task.order;
  return sort.run(processor, 64);
}

/// Counts what the other ranks' sorted lines put ahead of a key. Its own line then takes one look.
template <class Task>
struct DropIfLight {
  Task task;

  __device__ void operator()(Index position, Fault*) const {
    const WeightKey* const own = task.line_of(task.own);
    const WeightKey key = own[position];
    if (key == no_key) return;
    Index room = task.capacity;
    for (int rank = 0; rank < task.ranks; ++rank)
      if (rank != task.own)
        room -= count_below(task.line_of(rank), task.line, key + (rank < task.own ? 1 : 0)) -
                count_below(task.line_of(rank), task.line, key >> 32 << 32);
    if (room <= 0 || (room <= position && own[position - room] >> 32 == key >> 32))
      task.kept_ids[task.order[position]] = -1;
  }
};

template <std::same_as<DropLightSlots> Task>
cudaError_t perform(Processor processor, const Task& task) {
  return perform(processor, EachItem<DropIfLight<Task>>{task.slots, {task}});
}

/// Enough for fewer slots too, and for an ArrangeKeys of as many.
template <class Id>
cudaError_t measure_scratch(Processor processor, const CountSlots<Id>& task, Index& bytes) {
  SlotSort<BinOf<Id>> sort{{}, greater(task.slots, 1), {}};
  const cudaError_t status = sort.run(processor, 64);
  bytes = sort.memory.bytes() + static_cast<Index>(sort.rest_bytes);
  return status;
}

}  // namespace shardwright::detail::cuda
