// SPDX-License-Identifier: MIT
// Checks kept indices. Every host kernel that follows indices does so before it writes anything.
#pragma once

#include <cstring>

#include "shardwright/token_drop/tasks.hpp"

namespace shardwright::detail::host {

/// A set of the tokens below `capacity`, on the stack.
class TokenSet {
 public:
  static constexpr Index capacity = 1 << 17;

  explicit TokenSet(Index tokens) : words(ceil_div(lesser(tokens, capacity), 64)) {
    std::memset(word, 0, static_cast<std::size_t>(words) * sizeof(word[0]));
  }

  /// False if it was there already.
  bool insert(Index token) {
    const std::uint64_t before = word[token >> 6];
    return (word[token >> 6] = before | std::uint64_t{1} << (token & 63)) != before;
  }

  Index words;
  std::uint64_t word[capacity / 64];
};

/// An index that the row has twice, or -1.
template <class I>
Index repeated_index(IndexRow<I> row, Index count, Index length) {
  for (Index first = 0; first < length; first += TokenSet::capacity) {
    TokenSet seen(length - first);
    for (Index i = 0; i < count; ++i)
      if (const Index token = row[i] - first; token >= 0 && token < TokenSet::capacity && !seen.insert(token))
        return row[i];
  }
  return -1;
}

/// Reports the first index that breaks the rule.
template <class I>
bool follows_rule(const KeptIndices<I>& indices, Fault* fault) {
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
    const Index culprit = indices.rule == IndexRule::ascending
                              ? Index{row[ascending]}
                              : repeated_index(row, indices.count, indices.length);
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
