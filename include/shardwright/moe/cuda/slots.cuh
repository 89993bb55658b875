// SPDX-License-Identifier: MIT
// The tasks of moe/slot_tasks.hpp on a GPU, with CUB's histogram, scan and stable sort.
#pragma once

#include <bit>
#include <cub/device/device_histogram.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "shardwright/kernels/cuda/processor.cuh"
#include "shardwright/moe/slot_tasks.hpp"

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

/// The arrays of a sort, and what is left of the scratch for CUB. Given no memory, it measures.
template <class Key>
struct SlotSort {
  TaskScratch scratch;
  int slots;
  Count bins;
  cudaStream_t stream;

  BumpAllocator memory{scratch.data};
  Key* keys = memory.take<Key>(slots);
  Key* sorted = memory.take<Key>(slots);
  Count* numbers = memory.take<Count>(slots);
  Count* order = memory.take<Count>(slots);
  Count* bin_of = memory.take<Count>(slots);
  Count* starts = memory.take<Count>(bins);
  std::byte* rest = memory.take<std::byte>(256);
  std::size_t rest_bytes = static_cast<std::size_t>(greater(scratch.bytes - memory.bytes(), 0) + 256);

  cudaError_t sort(const Key* from, Key* to, Count* to_order, int bits) {
    return call([&](std::size_t& bytes) {
      return cub::DeviceRadixSort::SortPairs(rest, bytes, from, to, numbers, to_order, slots, 0, bits,
                                             stream);
    });
  }

  /// Of `bin_of`, leaving out the bin past the last.
  cudaError_t count(Count* counts) {
    const cudaError_t status = call([&](std::size_t& bytes) {
      return cub::DeviceHistogram::HistogramEven(rest, bytes, bin_of, counts, bins + 1, 0, bins, slots,
                                                 stream);
    });
    if (status != cudaSuccess) return status;
    return call([&](std::size_t& bytes) {
      return cub::DeviceScan::ExclusiveSum(rest, bytes, counts, starts, bins, stream);
    });
  }

  template <class Call>
  cudaError_t call(const Call& cub_call) {
    std::size_t bytes = rest_bytes;
    const cudaError_t status = cub_call(bytes);
    if (scratch.data == nullptr && bytes > rest_bytes) rest_bytes = bytes;
    return status;
  }
};

template <class Id>
struct ClearCounts {
  CountSlots<Id> task;
  __device__ void operator()(Index bin, Fault*) const {
    if (bin == 0) *task.first_bad = no_bad_slot;
    task.counts[bin] = 0;
  }
};

/// Dropped and bad slots go to a bin past the last: a signed sort would put -1 first.
template <class Id>
struct BinSlots {
  CountSlots<Id> task;
  std::uint64_t* keys;
  Count* bin_of;
  Count* numbers;

  __device__ void operator()(Index slot, Fault*) const {
    const Id id = task.ids[slot];
    const bool valid = id >= 0 && id < task.bins;
    if (!valid && id != -1) atomicMin(task.first_bad, static_cast<Count>(slot));
    keys[slot] = bin_of[slot] = valid ? static_cast<Count>(id) : task.bins;
    numbers[slot] = static_cast<Count>(slot);
  }
};

struct TakeTurns {
  const std::uint64_t* sorted;
  const Count* order;
  const Count* starts;
  Count bins;
  Count* turns;

  __device__ void operator()(Index position, Fault*) const {
    const auto bin = static_cast<Count>(sorted[position]);
    turns[order[position]] = bin == bins ? -1 : static_cast<Count>(position) - starts[bin];
  }
};

template <class Id>
cudaError_t perform(Processor processor, const CountSlots<Id>& task) {
  cudaError_t status = perform(processor, EachItem<ClearCounts<Id>>{task.bins, {task}});
  if (status != cudaSuccess || task.slots == 0) return status;
  SlotSort<std::uint64_t> sort{task.scratch, static_cast<int>(task.slots), task.bins, processor.stream};
  const BinSlots<Id> bin{task, sort.keys, sort.bin_of, sort.numbers};
  const TakeTurns turns{sort.sorted, sort.order, sort.starts, task.bins, task.turns};
  const auto bits = static_cast<int>(std::bit_width(static_cast<unsigned>(task.bins)));
  status = perform(processor, EachItem<BinSlots<Id>>{task.slots, bin});
  if (status == cudaSuccess) status = sort.count(task.counts);
  if (status == cudaSuccess) status = sort.sort(sort.keys, sort.sorted, sort.order, bits);
  return status == cudaSuccess ? perform(processor, EachItem<TakeTurns>{task.slots, turns}) : status;
}

template <class Key>
struct TakeKeys {
  const Key* from;
  Key* to;
  Count* numbers;

  __device__ void operator()(Index slot, Fault*) const {
    to[slot] = from[slot];
    numbers[slot] = static_cast<Count>(slot);
  }
};

/// Sorts the line. `order` then has the slot of each position.
template <std::same_as<ArrangeKeys> Task>
cudaError_t perform(Processor processor, const Task& task) {
  if (task.slots == 0) return cudaSuccess;
  using Key = std::remove_pointer_t<decltype(task.lines)>;  // only a program that needs the sort has it
  SlotSort<Key> sort{task.scratch, static_cast<int>(task.slots), 0, processor.stream};
  const TakeKeys<Key> take{task.line_of(task.own), sort.keys, sort.numbers};
  const cudaError_t status = perform(processor, EachItem<TakeKeys<Key>>{task.slots, take});
  return status == cudaSuccess ? sort.sort(sort.keys, task.line_of(task.own), task.order, 64) : status;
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

/// Enough for fewer slots or bins too, and for an ArrangeKeys of as many.
template <class Id>
cudaError_t measure_scratch(Processor processor, const CountSlots<Id>& task, Index& bytes) {
  SlotSort<std::uint64_t> sort{{}, static_cast<int>(greater(task.slots, 1)), task.bins, processor.stream};
  cudaError_t status = sort.count(nullptr);
  if (status == cudaSuccess) status = sort.sort(nullptr, nullptr, nullptr, 64);
  bytes = sort.memory.bytes() + static_cast<Index>(sort.rest_bytes);
  return status;
}

}  // namespace shardwright::detail::cuda
