// SPDX-License-Identifier: MIT
// WeighRows, on the calling thread.
#pragma once

#include "shardwright/kernels/host/indexed_rows.hpp"
#include "shardwright/moe/tasks.hpp"

namespace shardwright::detail::host {

template <class T>
Accumulator<T> dot_product(const std::byte* a, const std::byte* b, Index columns) {
  constexpr int lanes = WeighRows<T>::partial_sums;
  Accumulator<T> sums[lanes] = {};
  for (Index first = 0; first < columns; first += lanes) {
    T left[lanes] = {};
    T right[lanes] = {};
    const auto bytes = static_cast<std::size_t>(lesser(lanes, columns - first)) * sizeof(T);
    std::memcpy(left, a + first * Index{sizeof(T)}, bytes);
    std::memcpy(right, b + first * Index{sizeof(T)}, bytes);
    Accumulator<T> products[lanes];
    for (int i = 0; i < lanes; ++i)
      products[i] = static_cast<Accumulator<T>>(left[i]) * static_cast<Accumulator<T>>(right[i]);
    baseline::keep_rounded(products);
    for (int i = 0; i < lanes; ++i) sums[i] = reduce_pair<Op::sum>(sums[i], products[i]);
  }
  for (int half = lanes / 2; half > 0; half /= 2)
    for (int i = 0; i < half; ++i) sums[i] = reduce_pair<Op::sum>(sums[i], sums[i + half]);
  return sums[0];
}

template <class T>
void perform(Processor, const WeighRows<T>& task) {
  Operand target;
  for (Index row = 0; row < *task.used; ++row) {
    const std::byte* const gradient = target.data = task.gradients.row(row);
    task.dots[row] = dot_product<T>(gradient, task.values.row(row), task.columns);
    write_weighted<T>({&gradient, task.weights + row, 1}, target, task.columns, false);
  }
}

}  // namespace shardwright::detail::host
