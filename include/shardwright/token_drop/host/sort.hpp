// SPDX-License-Identifier: MIT
// Sorts rows of indices in place: through a set of bits where that serves, and else digit by digit.
#pragma once

#include <bit>
#include <utility>

#include "shardwright/token_drop/host/check.hpp"
#include "shardwright/token_drop/host/index_writer.hpp"

namespace shardwright::detail::host {

/// False, with the row as it was, if an index is repeated.
template <class I>
bool sort_as_set(IndexRow<I> row, Index count, Index length) {
  TokenSet tokens(length);
  bool distinct = true;
  for (Index i = 0; i < count; ++i) distinct &= set_bit(tokens.word, row[i]);
  if (!distinct) return false;
  IndexWriter<I> writer(row);
  for (Index word = 0; word < tokens.words; ++word) writer.add(tokens.word[word], word * 64);
  return true;
}

template <class I>
void sort_by_insertion(IndexRow<I> row, Index count) {
  for (Index i = 1; i < count; ++i)
    for (Index at = i; at > 0 && row[at] < row[at - 1]; --at) std::swap(row[at], row[at - 1]);
}

/// Swaps each index into the bucket of its highest byte, and sorts the buckets likewise.
/// @pre The indices differ only in their lowest `bits`.
template <class I>
void sort_by_digits(IndexRow<I> row, Index count, int bits) {
  if (count <= 32) return sort_by_insertion(row, count);
  const int shift = bits > 8 ? bits - 8 : 0;
  const auto bucket_of = [&](I index) { return index >> shift & 0xff; };
  Index next[256];
  Index end[256] = {};
  for (Index i = 0; i < count; ++i) ++end[bucket_of(row[i])];
  for (Index bucket = 0, total = 0; bucket < 256; ++bucket) {
    next[bucket] = total;
    end[bucket] = total += end[bucket];
  }
  for (Index bucket = 0, first = 0; bucket < 256; first = end[bucket++]) {
    while (next[bucket] < end[bucket]) {
      I& index = row[next[bucket]];
      std::swap(index, row[next[bucket_of(index)]++]);
    }
    if (shift > 0 && end[bucket] - first > 1)
      sort_by_digits<I>({&row[first], row.stride}, end[bucket] - first, shift);
  }
}

template <class I>
void perform(Processor processor, const SortTokens<I>& indices) {
  if (!follows_rule(indices, processor.fault)) return;
  const bool set_pays = indices.length <= TokenSet::capacity && indices.length / 512 <= indices.count;
  const auto bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(indices.length - 1)));
  for (Index row = 0; row < indices.rows(); ++row)
    if (!set_pays || !sort_as_set(indices.row(row), indices.count, indices.length))
      sort_by_digits(indices.row(row), indices.count, bits);
}

}  // namespace shardwright::detail::host
