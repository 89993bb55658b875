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
    if (task.zeroes) {
      std::memset(target.data, 0, static_cast<std::size_t>(task.bytes));
    } else if (const std::byte* from = task.from(item)) {
      write_rows<1>(RowReader{from, 0, task.from.own.pitch}, {&target, 1}, 1, task.bytes,
                    stream && (!task.to.staged || task.to.places[item].rank == task.to.me));
    }
  }
  if (stream) finish_streaming();
}

/// The weighted sum of some rows. While it reads them it fetches those of the next sum.
template <class T>
struct WeightedReader {
  const std::byte* const* rows;
  const Accumulator<T>* weights;
  int terms;
  const std::byte* const* next_rows = nullptr;
  int next_terms = 0;

  static bool is_usual() { return true; }
  WeightedReader usual(Index) const { return *this; }

  template <Index Size>
  [[gnu::always_inline]] void prefetch(Index, Index at) const {
    for (int term = 0; term < next_terms; ++term) host::prefetch<Size, true>(next_rows[term], at);
  }

  template <Index Size>
  [[gnu::always_inline]] Block<Size> read(Index, Index at) const {
    constexpr Index part_bytes = greater(Block<Size>::part_bytes, sizeof(T));
    constexpr Index parts = Size / part_bytes;
    using Running = Total<T, Op::sum, part_bytes>;
    Running total[parts] = {};
    for (int term = 0; term < terms; ++term) {
      SHARDWRIGHT_UNROLL
      for (Index i = 0; i < parts; ++i) {
        Running product = Running::load(rows[term] + at + i * part_bytes);
        product.scale_by(weights[term]);
        total[i].add(product);
      }
    }
    Block<Size> block;
    SHARDWRIGHT_UNROLL
    for (Index i = 0; i < parts; ++i) total[i].store(&block.part[i * part_bytes / block.part_bytes]);
    return block;
  }
};

template <class T>
[[gnu::noinline]] void write_weighted(const WeightedReader<T>& reader, const Operand& target, Index columns,
                                      bool stream) {
  write_rows<sizeof(T)>(reader, {&target, 1}, 1, columns * Index{sizeof(T)}, stream);
}

template <class T>
void perform(Processor, const SumRows<T>& task) {
  struct Terms {
    const std::byte* rows[SumRows<T>::most_terms];
    Accumulator<T> weights[SumRows<T>::most_terms];
    int count;
  } terms[2];
  const auto collect = [&](Index row) {
    Terms& found = terms[row % 2];
    found.count = 0;
    for (Index item = row * task.terms; row < task.rows && item < (row + 1) * task.terms; ++item) {
      found.rows[found.count] = task.from(item);
      if (found.rows[found.count] == nullptr) continue;
      found.weights[found.count++] = task.weights == nullptr ? 1 : task.weights[item];
    }
  };
  const bool stream = streams_rows(task.columns * Index{sizeof(T)}, task.call_bytes);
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
