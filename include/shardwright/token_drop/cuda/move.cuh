// SPDX-License-Identifier: MIT
// Moves tokens between a whole sequence and its kept part. Neighbouring threads get neighbouring units of a
// token, and each has that unit of several tokens in flight.
#pragma once

#include "shardwright/kernels/cuda/reduce.cuh"
#include "shardwright/token_drop/cuda/check.cuh"

namespace shardwright::detail::cuda {

inline constexpr int tokens_in_flight = 4;

/// A token is pieces of whole units: one piece if it is dense, and else one for each channel.
template <class I>
struct TokenColumns {
  TokenPairs<I> pairs;
  TokenAction action;
  Index unit_bytes, piece_units, token_units;
  Index span;  ///< how many kept tokens a thread moves, in ascending order
  Index spans;

  SHARDWRIGHT_HOST_DEVICE Index threads() const { return pairs.indices.batch * spans * token_units; }
};

/// Calls `move(all, kept)` with the addresses of a thread's units. Those of `all` are null where there is
/// none.
template <class I, class Move>
__device__ __forceinline__ void for_own_units(const TokenColumns<I>& columns, const Move& move) {
  const TokenPairs<I>& pairs = columns.pairs;
  for (Index number = first_thread(); number < columns.threads(); number += all_threads()) {
    const Index column = number % columns.token_units;
    const Index band = number / columns.token_units;
    const Index sequence = band / columns.spans;
    const Index piece = column / columns.piece_units;
    const Index offset = (column - piece * columns.piece_units) * columns.unit_bytes;
    const IndexRow<const I> row = pairs.indices.row(0, sequence);
    Index first = (band - sequence * columns.spans) * columns.span;
    for (const Index end = lesser(first + columns.span, pairs.indices.count); first < end;
         first += tokens_in_flight) {
      std::byte* all[tokens_in_flight];
      std::byte* kept[tokens_in_flight];
#pragma unroll
      for (int i = 0; i < tokens_in_flight; ++i) {
        const Index token = first + i < end ? row[first + i] : -1;
        all[i] = pairs.indices.has(token)
                     ? pairs.all.at(sequence, token) + piece * pairs.all.channel_stride + offset
                     : nullptr;
        kept[i] = pairs.kept.at(sequence, first + i) + piece * pairs.kept.channel_stride + offset;
      }
      move(all, kept);
    }
  }
}

template <class Unit>
__device__ __forceinline__ Unit& unit_at(std::byte* address) {
  return global<Unit>(reinterpret_cast<Index>(address));
}

template <class Unit, class I>
__device__ __forceinline__ void copy_units(const TokenColumns<I>& columns) {
  const bool scatters = columns.action == TokenAction::scatter;
  for_own_units(columns, [&](const auto& all, const auto& kept) {
    Unit units[tokens_in_flight] = {};
#pragma unroll
    for (int i = 0; i < tokens_in_flight; ++i)
      if (all[i] != nullptr) units[i] = unit_at<Unit>(scatters ? kept[i] : all[i]);
#pragma unroll
    for (int i = 0; i < tokens_in_flight; ++i) {
      if (all[i] == nullptr) continue;
      unit_at<Unit>(scatters ? all[i] : kept[i]) = units[i];
      if (columns.action == TokenAction::take) unit_at<Unit>(all[i]) = Unit{};
    }
  });
}

template <class T, int Lanes, class I>
__device__ __forceinline__ void add_units(const TokenColumns<I>& columns) {
  using Unit = Elements<T, Lanes>;
  for_own_units(columns, [&](const auto& all, const auto& kept) {
#pragma unroll
    for (int i = 0; i < tokens_in_flight; ++i) {
      if (all[i] == nullptr) continue;
      Unit sum = unit_at<Unit>(all[i]);
      const Unit term = unit_at<Unit>(kept[i]);
#pragma unroll
      for (int lane = 0; lane < Lanes; ++lane)
        sum.at[lane] = static_cast<T>(reduce_pair<Op::sum>(static_cast<Accumulator<T>>(sum.at[lane]),
                                                           static_cast<Accumulator<T>>(term.at[lane])));
      unit_at<Unit>(all[i]) = sum;
    }
  });
}

template <class I>
__global__ void __launch_bounds__(most_threads, 2)
    copy_tokens_kernel(const __grid_constant__ TokenColumns<I> columns, Fault* fault) {
  check_rule(columns.pairs.indices, fault);
  switch (columns.unit_bytes) {
    case 1: return copy_units<std::uint8_t>(columns);
    case 2: return copy_units<std::uint16_t>(columns);
    case 4: return copy_units<std::uint32_t>(columns);
    case 8: return copy_units<std::uint64_t>(columns);
    default: return copy_units<uint4>(columns);
  }
}

template <class I, class T>
__global__ void __launch_bounds__(most_threads, 2)
    add_tokens_kernel(const __grid_constant__ TokenColumns<I> columns, Fault* fault) {
  check_rule(columns.pairs.indices, fault);
  if (columns.unit_bytes == sizeof(T)) {
    add_units<T, 1>(columns);
  } else if constexpr (sizeof(T) < 16) {
    add_units<T, 16 / sizeof(T)>(columns);
  }
}

/// With the widest unit that the addresses allow. Sums take 16 bytes or one element.
template <class I>
TokenColumns<I> columns_of(const TokenPairs<I>& pairs, TokenAction action, Index width) {
  const bool dense = pairs.is_dense(width);
  const Index piece_bytes = dense ? pairs.channels * width : width;
  Index bits = piece_bytes | 16;
  for (const TokenArray* array : {&pairs.all, &pairs.kept})
    bits |= reinterpret_cast<Index>(array->data) | array->batch_stride | array->token_stride |
            (dense ? 0 : array->channel_stride);
  Index unit = bits & -bits;
  if (action == TokenAction::add && unit < 16) unit = width;
  // In place, a token may be overwritten only after it has been read, so one thread does a whole column.
  const Index span = action == TokenAction::compact ? pairs.indices.count : tokens_in_flight;
  return {pairs,
          action,
          unit,
          piece_bytes / unit,
          pairs.channels * width / unit,
          span,
          ceil_div(pairs.indices.count, span)};
}

template <class I, TokenAction Action, class Element>
cudaError_t perform(Processor processor, const MoveTokens<I, Action, Element>& task) {
  const TokenColumns<I> columns = columns_of<I>(task, Action, sizeof(Element));
  const Index blocks = ceil_div(columns.threads(), most_threads);
  if constexpr (Action == TokenAction::add) {
    static_assert(sizeof(Element) <= 16 && !std::is_same_v<Element, long double>,
                  "a GPU cannot add long double.");
    return launch_task(add_tokens_kernel<I, Element>, blocks, most_threads, processor, columns);
  } else {
    return launch_task(copy_tokens_kernel<I>, blocks, most_threads, processor, columns);
  }
}

}  // namespace shardwright::detail::cuda
