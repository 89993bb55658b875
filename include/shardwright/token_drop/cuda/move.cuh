// SPDX-License-Identifier: MIT
// Moves tokens between a whole sequence and its kept part.
#pragma once

#include "shardwright/kernels/cuda/indexed_rows.cuh"
#include "shardwright/token_drop/cuda/check.cuh"

namespace shardwright::detail::cuda {

/// `to` is 0 for an index that is out of range, and `from` is for zeros.
struct TokenEnds {
  Index from = 0;
  Index to = 0;
};

template <class I>
struct TokenRows {
  TokenPairs<I> pairs;
  bool scatters;
  bool zeroes = false;  ///< the indices have then been checked already

  __device__ __forceinline__ void check(Fault* fault) const {
    if (!zeroes) check_rule(pairs.indices, fault);
  }
  __device__ __forceinline__ TokenEnds find(Index sequence, Index position, Index channel = 0) const {
    const Index token = pairs.indices.row(0, sequence)[position];
    if (!pairs.indices.has(token)) return {};
    const auto all = reinterpret_cast<Index>(pairs.all.at(sequence, token, channel));
    const auto kept = reinterpret_cast<Index>(pairs.kept.at(sequence, position, channel));
    return scatters ? TokenEnds{zeroes ? 0 : kept, all} : TokenEnds{all, kept};
  }
  /// A span is one token.
  __device__ __forceinline__ TokenEnds of_span(Index span) const {
    const Index sequence = span / pairs.indices.count;
    return find(sequence, span - sequence * pairs.indices.count);
  }
  template <class Read>
  __device__ __forceinline__ void for_span(Index span, const Read& read) const {
    if (const TokenEnds ends = of_span(span); ends.to != 0) read(ends.from).store(ends.to);
  }
};

template <class T, int Lanes, class Items, class From, class To>
__device__ __forceinline__ void add_items(const Items& items, const From& from, const To& to) {
  Pack<T, Lanes> sums[items_in_flight];
  Pack<T, Lanes> terms[items_in_flight];
  load_units<false>(sums, items, to);
  load_units<(Lanes > 1)>(terms, items, from);
#pragma unroll
  for (int i = 0; i < items_in_flight; ++i) {
    auto sum = widen<T, Lanes>(sums[i]);
    const auto term = widen<T, Lanes>(terms[i]);
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) sum.at[lane] = reduce_pair<Op::sum>(sum.at[lane], term.at[lane]);
    sums[i] = narrow<T, Lanes>(sum);
  }
  store_units(sums, items, to);
}

template <class I, class T>
__global__ void __launch_bounds__(most_threads, 2)
    add_tokens_kernel(const __grid_constant__ RowSpans<TokenRows<I>> all, Fault* fault) {
  all.rows.check(fault);
  all.for_own([&](Index span, unsigned thread) {
    const TokenEnds ends = all.rows.of_span(span);
    if (ends.to == 0) return;
    const auto add = [&]<int Lanes>(RowItems<Lanes> items) {
      add_items<T, Lanes>(items, items.in(ends.from, sizeof(T)), items.in(ends.to, sizeof(T)));
    };
    const Segment<16 / sizeof(T), sizeof(T)> segment(all.row, ends.to, thread);
    add(segment.body());
    segment.for_edges(add);
  });
}

/// For tokens that are short or strided, or that move within one buffer. A tile is a few neighbouring units
/// of the tokens of one band, and a block goes through it in ascending order. It has read a token before it
/// writes any later one, which is what a gather in place needs.
template <class I>
struct TokenColumns {
  TokenRows<I> rows;
  Index unit_bytes;
  Index piece_units;  ///< a piece is a token if that is dense, and else a channel
  Index token_units;
  bool in_place;
  int lanes =
      static_cast<int>(std::bit_ceil(static_cast<unsigned>(lesser(token_units, unit_bytes < 16 ? 32 : 16))));
  Index band_tokens = in_place ? rows.pairs.indices.count : 2 * items_in_flight * most_threads / lanes;
  Index bands = ceil_div(rows.pairs.indices.count, band_tokens);
  Index across = ceil_div(token_units, lanes);
  Index tiles = rows.pairs.indices.batch * bands * across;
};

struct ColumnItems {
  TokenEnds ends[items_in_flight];

  __device__ __forceinline__ bool has(int item) const { return ends[item].to != 0; }
};

/// It adds elements of type `T`, or copies if that is void.
template <class I, class T>
__global__ void __launch_bounds__(most_threads, 3)
    token_columns_kernel(const __grid_constant__ TokenColumns<I> all, Fault* fault) {
  all.rows.check(fault);
  const int step = most_threads / all.lanes;
  for (Index tile = blockIdx.x; tile < all.tiles; tile += gridDim.x) {
    const Index unit = tile % all.across * all.lanes + threadIdx.x % all.lanes;
    const Index channel = unit / all.piece_units;
    const Index offset = (unit - channel * all.piece_units) * all.unit_bytes;
    const Index sequence = tile / all.across / all.bands;
    Index first = tile / all.across % all.bands * all.band_tokens;
    for (const Index end = lesser(first + all.band_tokens, all.rows.pairs.indices.count); first < end;
         first += items_in_flight * step) {
      ColumnItems items;
#pragma unroll
      for (int i = 0; i < items_in_flight; ++i)
        if (const Index position = first + i * step + threadIdx.x / all.lanes;
            position < end && unit < all.token_units)
          items.ends[i] = all.rows.find(sequence, position, channel);
      const auto from = [&](int item) { return items.ends[item].from + offset; };
      const auto to = [&](int item) { return items.ends[item].to + offset; };
      if constexpr (std::is_void_v<T>) {
        with_unit(all.unit_bytes, [&](auto zero) {
          decltype(zero) units[items_in_flight] = {};
          if (!all.rows.zeroes) load_units<false>(units, items, from);
          if (all.in_place) __syncthreads();
          store_units(units, items, to);
        });
      } else {
        add_items<T, 1>(items, from, to);
      }
    }
  }
}

template <class I, TokenAction Action, class Element>
cudaError_t perform(const Processor& processor, const MoveTokens<I, Action, Element>& task) {
  constexpr Index width = sizeof(Element);
  constexpr bool adds = Action == TokenAction::add;
  constexpr bool in_place = Action == TokenAction::compact;
  constexpr Index shortest_row_bytes = 256;  // for segments
  static_assert(!adds || (width <= 16 && !std::is_same_v<Element, long double>),
                "a GPU cannot add long double.");
  const bool dense = task.is_dense(width);
  const Index bytes = task.channels * width;
  const auto starts = [&](const TokenArray& array) {
    return RowArray{array.data, array.batch_stride | array.token_stride | (dense ? 0 : array.channel_stride)};
  };
  const Index widest = widest_access(dense ? bytes : width, {starts(task.all), starts(task.kept)});
  const bool has_segments = dense && !in_place && bytes >= shortest_row_bytes && bytes <= longest_row_bytes &&
                            (!adds || widest >= width);
  const auto run = [&](const TokenRows<I>& rows) {
    if (!has_segments) {
      const Index unit = adds ? width : widest;
      const TokenColumns<I> all{rows, unit, (dense ? bytes : width) / unit, bytes / unit, in_place};
      return launch<token_columns_kernel<I, std::conditional_t<adds, Element, void>>>(processor, all.tiles,
                                                                                      most_threads, all);
    }
    const Index element = adds ? width : 1;
    const RowSpans<TokenRows<I>> all{rows, task.indices.batch * task.indices.count,
                                     SegmentedRow::of(bytes / element, 16 / element, widest == 16)};
    if constexpr (adds) {
      return launch<add_tokens_kernel<I, Element>>(processor, processor.tuning.sum_rows, all.threads(), all);
    } else {
      return launch<copy_rows_kernel<TokenRows<I>>>(processor, processor.tuning.copy_rows, all.threads(),
                                                    all);
    }
  };
  const cudaError_t status = run({task, adds || Action == TokenAction::scatter});
  // Threads that shift a row read one another's bytes, so the zeros wait for a launch of their own.
  return Action == TokenAction::take && status == cudaSuccess ? run({task, true, true}) : status;
}

}  // namespace shardwright::detail::cuda
