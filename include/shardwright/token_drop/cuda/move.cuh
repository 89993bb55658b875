// SPDX-License-Identifier: MIT
// Moves tokens between a whole sequence and its kept part.
#pragma once

#include "shardwright/kernels/cuda/indexed_rows.cuh"
#include "shardwright/token_drop/cuda/check.cuh"

namespace shardwright::detail::cuda {

/// The `Rows` of a RowColumns. A token is one piece if it is dense, and else one for each channel.
template <class I>
struct TokenRows {
  TokenPairs<I> pairs;
  bool scatters, clears_source;

  __device__ __forceinline__ void check(Fault* fault) const { check_rule(pairs.indices, fault); }
  __device__ __forceinline__ RowEnds find(Index sequence, Index position, Index piece) const {
    const Index token = pairs.indices.row(0, sequence)[position];
    if (!pairs.indices.has(token)) return {};
    std::byte* const all = pairs.all.at(sequence, token, piece);
    std::byte* const kept = pairs.kept.at(sequence, position, piece);
    return scatters ? RowEnds{kept, all} : RowEnds{all, kept};
  }
};

template <class I, class T, int Lanes>
__global__ void __launch_bounds__(most_threads, 2)
    add_tokens_kernel(const __grid_constant__ RowColumns<TokenRows<I>> columns, Fault* fault) {
  using Unit = Elements<T, Lanes>;
  columns.rows.check(fault);
  for_own_units(columns, [&](const RowEnds* ends, Index at) {
#pragma unroll
    for (int i = 0; i < rows_in_flight; ++i) {
      if (ends[i].to == nullptr) continue;
      Unit sum = units_at<Unit>(ends[i].to)[at];
      const Unit term = units_at<Unit>(ends[i].from)[at];
#pragma unroll
      for (int lane = 0; lane < Lanes; ++lane)
        sum.at[lane] = static_cast<T>(reduce_pair<Op::sum>(static_cast<Accumulator<T>>(sum.at[lane]),
                                                           static_cast<Accumulator<T>>(term.at[lane])));
      units_at<Unit>(ends[i].to)[at] = sum;
    }
  });
}

/// With the widest unit that the addresses allow. Sums take 16 bytes or one element.
template <class I, TokenAction Action, class Element>
cudaError_t perform(Processor processor, const MoveTokens<I, Action, Element>& task) {
  constexpr Index width = sizeof(Element);
  constexpr bool adds = Action == TokenAction::add;
  const bool dense = task.is_dense(width);
  const Index piece_bytes = dense ? task.channels * width : width;
  const auto starts = [&](const TokenArray& array) {
    return RowArray{array.data, array.batch_stride | array.token_stride | (dense ? 0 : array.channel_stride)};
  };
  const Index widest = widest_access(piece_bytes, {starts(task.all), starts(task.kept)});
  const Index unit = adds && widest < 16 ? width : widest;
  // In place, a token may be overwritten only after it has been read, so one thread does a whole column.
  const Index span = Action == TokenAction::compact ? task.indices.count : rows_in_flight;
  const TokenRows<I> rows{task, adds || Action == TokenAction::scatter, Action == TokenAction::take};
  const RowColumns<TokenRows<I>> columns{rows, task.indices.batch, task.indices.count,
                                         unit, piece_bytes / unit, task.channels * width / unit,
                                         span};
  const Index blocks = ceil_div(columns.threads(), most_threads);
  if constexpr (adds) {
    static_assert(width <= 16 && !std::is_same_v<Element, long double>, "a GPU cannot add long double.");
    return launch(
        unit == width ? add_tokens_kernel<I, Element, 1> : add_tokens_kernel<I, Element, 16 / width>, blocks,
        most_threads, processor, columns);
  } else {
    return launch(copy_rows_kernel<TokenRows<I>>, blocks, most_threads, processor, columns);
  }
}

}  // namespace shardwright::detail::cuda
