// SPDX-License-Identifier: MIT
// Checks kept indices. Every host kernel that follows indices does so before it writes anything.
#pragma once

#include "shardwright/kernels/host/memory.hpp"
#include "shardwright/token_drop/tasks.hpp"

namespace shardwright::detail::host {

/// False if it was set already.
inline bool set_bit(std::uint64_t* words, Index bit) {
  const std::uint64_t before = words[bit >> 6];
  return (words[bit >> 6] = before | std::uint64_t{1} << (bit & 63)) != before;
}

/// A set of the tokens below `capacity`, on the stack.
class TokenSet {
 public:
  static constexpr Index capacity = 1 << 17;

  explicit TokenSet(Index tokens) : words(ceil_div(lesser(tokens, capacity), 64)) {
    std::memset(word, 0, static_cast<std::size_t>(words) * sizeof(word[0]));
  }

  Index words;
  std::uint64_t word[capacity / 64];
};

/// The first index that a row of a sequence of `length` has for the second time, or -1. Past a TokenSet's
/// capacity it takes a bit a token from the `heap`, once for all rows, and touches only their indices' words.
template <class I>
Index find_repeat(IndexRow<I> row, Index count, Index length, std::unique_ptr<void, Free>& heap) {
  const bool is_long = length > TokenSet::capacity;
  if (is_long && !heap) heap.reset(std::calloc(static_cast<std::size_t>(ceil_div(length, 64)), 8));
  if (is_long && !heap) fail_out_of_memory();
  TokenSet tokens(is_long ? 0 : length);
  std::uint64_t* const words = is_long ? static_cast<std::uint64_t*>(heap.get()) : tokens.word;
  for (Index i = 0; i < count; ++i)
    if (!set_bit(words, row[i])) return row[i];
  for (Index i = 0; is_long && i < count; ++i) words[row[i] >> 6] = 0;
  return -1;
}

/// Reports the first index that breaks the rule.
template <class I>
bool follows_rule(const KeptIndices<I>& indices, Fault* fault) {
  std::unique_ptr<void, Free> heap;
  for (Index number = 0; number < indices.rows(); ++number) {
    const IndexRow<I> row = indices.row(number);
    for (Index i = 0; i < indices.count; ++i) {
      if (indices.has(row[i])) continue;
      indices.report_outside(fault, number, i);
      return false;
    }
    if (indices.rule == IndexRule::in_range) continue;
    Index ascending = 1;
    while (ascending < indices.count && row[ascending - 1] < row[ascending]) ++ascending;
    if (ascending >= indices.count) continue;
    const Index culprit = indices.rule == IndexRule::ascending
                              ? Index{row[ascending]}
                              : find_repeat(row, indices.count, indices.length, heap);
    if (culprit < 0) continue;
    indices.report_rule(fault, number, culprit);
    return false;
  }
  return true;
}

template <class I>
void perform(Processor processor, const KeptIndices<I>& indices) {
  follows_rule(indices, processor.fault);
}

}  // namespace shardwright::detail::host
