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

/// Finds repeated indices in rows of `length` tokens. Past a TokenSet's capacity it takes a bit a token from
/// the heap, once for all rows, and touches only the words that their indices name.
class RepeatFinder {
 public:
  explicit RepeatFinder(Index length) : length_(length) {}

  /// The first index that the row has for the second time, or -1.
  template <class I>
  Index find(IndexRow<I> row, Index count) {
    if (length_ <= TokenSet::capacity) return find_with(TokenSet(length_).word, row, count);
    if (!words_) words_.reset(std::calloc(static_cast<std::size_t>(ceil_div(length_, 64)), 8));
    if (!words_) fail_out_of_memory();
    auto* const words = static_cast<std::uint64_t*>(words_.get());
    const Index repeated = find_with(words, row, count);
    for (Index i = 0; i < count; ++i) words[row[i] >> 6] = 0;
    return repeated;
  }

 private:
  template <class I>
  static Index find_with(std::uint64_t* words, IndexRow<I> row, Index count) {
    for (Index i = 0; i < count; ++i)
      if (!set_bit(words, row[i])) return row[i];
    return -1;
  }

  Index length_;
  std::unique_ptr<void, Free> words_;
};

/// Reports the first index that breaks the rule.
template <class I>
bool follows_rule(const KeptIndices<I>& indices, Fault* fault) {
  RepeatFinder repeats(indices.length);
  for (Index number = 0; number < indices.rows(); ++number) {
    const IndexRow<I> row = indices.row(number);
    for (Index i = 0; i < indices.count; ++i) {
      if (indices.has(row[i])) continue;
      report(fault, indices.outside_message, row[i], i, number, indices.length);
      return false;
    }
    if (indices.rule == IndexRule::in_range) continue;
    Index ascending = 1;
    while (ascending < indices.count && row[ascending - 1] < row[ascending]) ++ascending;
    if (ascending >= indices.count) continue;
    const Index culprit =
        indices.rule == IndexRule::ascending ? Index{row[ascending]} : repeats.find(row, indices.count);
    if (culprit < 0) continue;
    report(fault, indices.rule_message, culprit, number);
    return false;
  }
  return true;
}

template <class I>
void perform(Processor processor, const KeptIndices<I>& indices) {
  follows_rule(indices, processor.fault);
}

}  // namespace shardwright::detail::host
