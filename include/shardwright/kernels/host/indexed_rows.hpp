// SPDX-License-Identifier: MIT
// The tasks of core/row_tasks.hpp, on the calling thread.
#pragma once

#include "shardwright/core/row_tasks.hpp"
#include "shardwright/kernels/host/kernels.hpp"

namespace shardwright::detail::host {

/// Whether rows of `bytes` go past the caches, in a call that writes `call_bytes`.
inline bool streams_rows(Index bytes, Index call_bytes) {
  return call_bytes >= Tuning::stream_from_bytes && bytes >= short_row_bytes;
}

template <std::same_as<MoveRows> Task>
void perform(Processor, const Task& task) {
  const bool stream = streams_rows(task.bytes, task.call_bytes);
  Operand target;
  for (Index item = 0; item < task.items; ++item) {
    target.data = task.to(item);
    if (target.data == nullptr) continue;
    if (const std::byte* from = task.from(item)) {
      if (stream && (!task.to.staged || task.to.places[item].rank == task.to.me)) {
        write_rows<1>(Copied{from, 0, task.from.own.pitch}, {&target, 1}, 1, task.bytes, Stores::streamed);
      } else {
        std::memmove(target.data, from, static_cast<std::size_t>(task.bytes));
      }
    }
  }
  if (stream) finish_streaming();
  for (const Place& place : std::span(task.padding.places, static_cast<std::size_t>(task.padding.count)))
    if (place.rank >= 0) std::memset(task.to.own.row(place.row), 0, static_cast<std::size_t>(task.bytes));
}

template <class T>
void write_weighted(const WeightedSum<T>& sum, const Operand& target, Index columns, bool stream) {
  write_rows<sizeof(T)>(sum, {&target, 1}, 1, columns * Index{sizeof(T)},
                        stream ? Stores::streamed : Stores::cached);
}

template <class T>
void perform(Processor, const SumRows<T>& task) {
  struct Terms {
    const std::byte* rows[SumRows<T>::most_terms + 1];
    Accumulator<T> weights[SumRows<T>::most_terms + 1];
    int count;
  } terms[2];
  const auto collect = [&](Index row) {
    Terms& found = terms[row % 2];
    found.count = task.added.data != nullptr && row < task.rows ? 1 : 0;
    if (found.count > 0) found.rows[0] = task.added.row(row);
    found.weights[0] = 1;
    for (Index item = row * task.terms; row < task.rows && item < (row + 1) * task.terms; ++item) {
      found.rows[found.count] = task.from(item);
      if (found.rows[found.count] == nullptr) continue;
      found.weights[found.count++] = task.weights == nullptr ? 1 : task.weights[item];
    }
  };
  const bool stream =
      task.added.data != task.to.data && streams_rows(task.columns * Index{sizeof(T)}, task.call_bytes);
  Operand target;
  collect(0);
  for (Index row = 0; row < task.rows; ++row) {
    collect(row + 1);
    const Terms& now = terms[row % 2];
    const Terms& next = terms[1 - row % 2];
    target.data = task.to.row(row);
    write_weighted<T>({now.rows, now.weights, now.count, next.rows, next.count}, target, task.columns,
                      stream);
  }
  if (stream) finish_streaming();
}

}  // namespace shardwright::detail::host
