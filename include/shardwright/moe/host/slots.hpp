// SPDX-License-Identifier: MIT
// The tasks of moe/slot_tasks.hpp, on the calling thread.
#pragma once

#include <algorithm>
#include <numeric>

#include "shardwright/moe/slot_tasks.hpp"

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

template <class Key>
void perform(Processor, const SortSlots<Key>& task) {
  std::iota(task.order, task.order + task.slots, 0);
  std::sort(task.order, task.order + task.slots,
            [keys = task.keys](Count a, Count b) { return keys[a] != keys[b] ? keys[a] < keys[b] : a < b; });
  for (Index i = 0; i < task.slots; ++i) task.sorted[i] = task.keys[task.order[i]];
}

template <class Step>
void perform(Processor processor, const EachItem<Step>& task) {
  const Step step = task.step;  // a copy, which the step's own stores cannot change
  for (Index i = 0, count = task.count; i < count; ++i) step(i, processor.fault);
}

}  // namespace shardwright::detail::host
