// SPDX-License-Identifier: MIT
// Moves tokens between a whole sequence and its kept part.
#pragma once

#include "shardwright/kernels/host/kernels.hpp"
#include "shardwright/token_drop/host/check.hpp"

namespace shardwright::detail::host {

/// Calls `visit(token of all, token of kept)`, in the order of the kept tokens' memory.
template <class I, class Visit>
void for_each_pair(const TokenPairs<I>& pairs, const Visit& visit) {
  const bool batch_first = magnitude(pairs.kept.batch_stride) >= magnitude(pairs.kept.token_stride);
  const Index outer = batch_first ? pairs.indices.batch : pairs.indices.count;
  const Index inner = batch_first ? pairs.indices.count : pairs.indices.batch;
  for (Index a = 0; a < outer; ++a) {
    for (Index b = 0; b < inner; ++b) {
      const Index sequence = batch_first ? a : b;
      const Index token = batch_first ? b : a;
      visit(pairs.all.at(sequence, pairs.indices.row(0, sequence)[token]), pairs.kept.at(sequence, token));
    }
  }
}

/// Copies rows past the caches. The processor cannot guess where the next row starts, so each copy is put off
/// until two more are known: it prefetches on into the next, and touches the page of the one after.
///
/// Rows go one at a time. Streaming four together took 1.3 to 3 times as long on Zen 3.
class RowStreamer : Pinned {
 public:
  /// @pre row_bytes >= short_row_bytes
  explicit RowStreamer(Index row_bytes) : bytes_(row_bytes) {}
  ~RowStreamer() {
    add(nullptr, nullptr);
    add(nullptr, nullptr);
    finish_streaming();
  }

  void add(std::byte* to, const std::byte* from) {
    prefetch<line_bytes, true>(from, 0);
    if (first_.to != nullptr) copy(first_, second_.from);
    first_ = second_;
    second_ = {to, from};
  }

 private:
  static constexpr Index ahead_bytes = 512;

  struct Row {
    std::byte* to = nullptr;
    const std::byte* from = nullptr;
  };

  template <Index Size = line_bytes>
  void copy(Row row, const std::byte* next) const {
    const Index bytes = bytes_;
    const Index ahead = lesser(ahead_bytes, bytes);
    auto at = static_cast<Index>(-reinterpret_cast<std::uintptr_t>(row.to) % Size);
    if (at > 0) std::memcpy(row.to, row.from, static_cast<std::size_t>(at));
    const auto stream_until = [&](Index end, const std::byte* source, Index distance) {
      for (; at + Size <= end; at += Size) {
        prefetch<Size>(source, at + distance);
        Block<Size>::load(row.from + at).stream_aligned(row.to + at);
      }
    };
    stream_until(bytes - ahead, row.from, ahead);
    stream_until(bytes, next, ahead - bytes);
    if (at < bytes) std::memcpy(row.to + at, row.from + at, static_cast<std::size_t>(bytes - at));
  }

  Index bytes_;
  Row first_;
  Row second_;
};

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
      ReduceReader<T, Op::sum, false>{{terms}, 1}.template read<width>(0, 0).store(terms[0].data);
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
  if constexpr (scatters || Action == TokenAction::gather) {
    if (bytes >= short_row_bytes &&
        pairs.indices.batch * pairs.indices.count * bytes >= Tuning::stream_from_bytes) {
      RowStreamer streamer(bytes);
      return for_each_pair(pairs, [&](std::byte* all, std::byte* kept) {
        streamer.add(scatters ? all : kept, scatters ? kept : all);
      });
    }
  }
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
