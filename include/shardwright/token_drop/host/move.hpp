// SPDX-License-Identifier: MIT
// Moves tokens between a whole sequence and its kept part.
#pragma once

#include "shardwright/kernels/host/indexed_rows.hpp"
#include "shardwright/token_drop/host/check.hpp"

namespace shardwright::detail::host {

/// Calls `visit(token of all, token of kept)`, in the order of the kept tokens' memory.
template <class I, class Visit>
void for_each_pair(const TokenPairs<I>& pairs, const Visit& visit) {
  const bool batch_first = magnitude(pairs.kept.batch_stride) >= magnitude(pairs.kept.token_stride);
  for (Index a = 0; a < (batch_first ? pairs.indices.batch : pairs.indices.count); ++a) {
    for (Index b = 0; b < (batch_first ? pairs.indices.count : pairs.indices.batch); ++b) {
      const Index sequence = batch_first ? a : b;
      const Index token = batch_first ? b : a;
      visit(pairs.all.at(sequence, pairs.indices.row(0, sequence)[token]), pairs.kept.at(sequence, token));
    }
  }
}

/// Copies dense tokens past the caches, one at a time: four together took 1.3 to 3 times as long on Zen 3.
/// The processor cannot guess where the next starts, so each copy waits until its end can prefetch that.
template <bool Scatters, class I>
void stream_tokens(const TokenPairs<I>& pairs, Index bytes) {
  constexpr Index ahead = Lookahead::ahead_bytes;
  Operand target;
  const std::byte* from = nullptr;
  const auto push = [&](std::byte* next_to, const std::byte* next) {
    prefetch<line_bytes, true>(next, 0);
    const Index bulk = greater(bytes - ahead - (address_of(target.data) + bytes) % line_bytes, 0);
    if (from != nullptr) {
      write_rows<1>(Copied{from, 0, ahead}, {&target, 1}, 1, bulk, Stores::streamed);
      target.data += bulk;
      const Copied rest{from + bulk, 0, address_of(next) - address_of(from + bulk)};
      write_rows<1>(rest, {&target, 1}, 1, bytes - bulk, Stores::streamed);
    }
    target.data = next_to;
    from = next;
  };
  for_each_pair(pairs, [&](auto* all, auto* kept) { Scatters ? push(all, kept) : push(kept, all); });
  push(nullptr, from);
  finish_streaming();
}

template <class T, class I>
void add_tokens(const TokenPairs<I>& pairs) {
  constexpr Index width = sizeof(T);
  const bool dense = pairs.is_dense(width);
  Operand terms[2];
  for_each_pair(pairs, [&](std::byte* all, std::byte* kept) {
    for (Index channel = 0; channel < (dense ? 1 : pairs.channels); ++channel) {
      terms[0].data = all + channel * pairs.all.channel_stride;
      terms[1].data = kept + channel * pairs.kept.channel_stride;
      if (dense) return reduce_rows<T, Op::sum, false>(terms, {terms, 1}, {pairs.channels, 1}, 1);
      baseline::read<width>(Reduced<T, Op::sum, false>{terms}, 0, 0).store(terms[0].data);
    }
  });
}

template <TokenAction Action, Index Width, class I>
void copy_tokens(const TokenPairs<I>& pairs) {
  constexpr bool scatters = Action == TokenAction::scatter;
  const Index bytes = pairs.channels * Width;
  const auto move = [](std::byte* all, std::byte* kept, Index size) {
    std::memmove(scatters ? all : kept, scatters ? kept : all, static_cast<std::size_t>(size));
    if constexpr (Action == TokenAction::take) std::memset(all, 0, static_cast<std::size_t>(size));
  };
  if (!pairs.is_dense(Width)) {
    return for_each_pair(pairs, [&](std::byte* all, std::byte* kept) {
      for (Index channel = 0; channel < pairs.channels; ++channel)
        move(all + channel * pairs.all.channel_stride, kept + channel * pairs.kept.channel_stride, Width);
    });
  }
  if constexpr (scatters || Action == TokenAction::gather)
    if (streams_rows(bytes, pairs.indices.batch * pairs.indices.count * bytes))
      return stream_tokens<scatters>(pairs, bytes);
  for_each_pair(pairs, [&](std::byte* all, std::byte* kept) { move(all, kept, bytes); });
}

template <class I, TokenAction Action, class Element>
void perform(Processor processor, const MoveTokens<I, Action, Element>& task) {
  if (!follows_rule(task.indices, processor.fault)) return;
  if constexpr (Action == TokenAction::add) {
    add_tokens<Element>(task);
  } else {
    copy_tokens<Action, sizeof(Element)>(task);
  }
}

}  // namespace shardwright::detail::host
