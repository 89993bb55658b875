// SPDX-License-Identifier: MIT
// The tasks on slots, on the calling thread.
#pragma once

#include <algorithm>
#include <utility>

#include "shardwright/moe/tasks.hpp"

namespace shardwright::detail::host {

template <class Id>
void perform(Processor, const CountSlots<Id>& task) {
  const Id* __restrict ids = task.ids;
  Count* __restrict counts = task.counts;
  Count* __restrict turns = task.turns;
  const auto bins = static_cast<std::make_unsigned_t<Id>>(task.bins);
  std::fill_n(counts, task.bins, 0);
  Index first_bad = no_bad_slot;
  for (Index slot = 0, slots = task.slots; slot < slots; ++slot) {
    const Id id = ids[slot];
    if (static_cast<std::make_unsigned_t<Id>>(id) < bins) [[likely]] {
      turns[slot] = counts[id]++;
    } else {
      turns[slot] = -1;
      if (id != -1) first_bad = lesser(first_bad, slot);
    }
  }
  *task.first_bad = static_cast<Count>(first_bad);
}

/// The value that sorting `values` would put at `place`, which becomes the number of equal values before it.
/// It finds one byte at a time, and overwrites the values.
inline std::uint32_t select_value(std::uint32_t* values, Index count, Index& place) {
  for (int shift = 24; shift >= 0 && count > 32; shift -= 8) {
    Index counts[256] = {};
    for (Index i = 0; i < count; ++i) ++counts[values[i] >> shift & 0xffU];
    std::uint32_t digit = 0;
    while (place >= counts[digit]) place -= counts[digit++];
    for (Index from = 0, to = 0; to < counts[digit]; ++from) {
      values[to] = values[from];
      to += (values[to] >> shift & 0xffU) == digit ? 1 : 0;
    }
    count = counts[digit];
  }
  if (count <= 32) std::sort(values, values + count);  // more than that are all equal
  const std::uint32_t value = values[place];
  place -= count_below(values, count, value);
  return value;
}

/// Groups the weights by expert, and selects each expert's first one that does not fit.
inline void perform(Processor, const DropLightSlots& given) {
  const DropLightSlots task = given;  // a copy, which the stores below cannot change
  const auto each_key = [&](Index count, const auto& visit) {
    for (Index i = 0; i < count; ++i)
      if (const WeightKey key = task.lines[i]; key != no_key)
        visit(i, key >> 32, static_cast<std::uint32_t>(key));
  };
  Index* const ends = task.per_expert;
  Index* const limits = ends + task.experts;
  std::fill_n(ends, task.experts, 0);
  each_key(task.ranks * task.line, [&](Index, WeightKey expert, std::uint32_t) { ++ends[expert]; });
  for (Index expert = 0, total = 0; expert < task.experts; ++expert)
    total += std::exchange(ends[expert], total);
  each_key(task.ranks * task.line,
           [&](Index, WeightKey expert, std::uint32_t weight) { task.weights[ends[expert]++] = weight; });

  Index* const ties = ends;  // from here on: how many slots at the limit still fit
  for (Index expert = 0, first = 0; expert < task.experts; ++expert) {
    const Index count = std::exchange(ties[expert], task.capacity) - first;
    limits[expert] =
        count > task.capacity ? Index{select_value(task.weights + first, count, ties[expert])} : INT64_MAX;
    first += count;
  }
  const Index own = task.own * task.line;
  each_key(own + task.slots, [&](Index i, WeightKey expert, Index weight) {
    bool drops = weight > limits[expert];
    if (weight == limits[expert]) drops = --ties[expert] < 0;
    if (i >= own) task.kept_ids[i - own] |= -Index{drops};
  });
}

template <class Step>
void perform(Processor processor, const EachItem<Step>& task) {
  const Step step = task.step;  // a copy, which the step's own stores cannot change
  for (Index i = 0, count = task.count; i < count; ++i) step(i, processor.fault);
}

template <class First, class Second>
void perform(Processor processor, const Sequence<First, Second>& tasks) {
  perform(processor, tasks.first);
  perform(processor, tasks.second);
}

template <class Tasks>
void perform(Processor processor, const OneLaunch<Tasks>& fused) {
  perform(processor, fused.tasks);
}

}  // namespace shardwright::detail::host
