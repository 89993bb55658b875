// SPDX-License-Identifier: MIT
// The bookkeeping of a heap.
#pragma once

#include <map>
#include <set>

#include "shardwright/core/config.hpp"

namespace shardwright::detail {

/// The free parts of a range of offsets.
class Gaps {
 public:
  /// From the smallest gap that is long enough, or if that is badly aligned, the smallest that has room at
  /// any alignment. -1 if there is none.
  Index take(Index bytes, Index alignment) {
    for (const Index least : {bytes, bytes + alignment - 1}) {
      const auto gap = by_length_.lower_bound({least, 0});
      if (gap == by_length_.end()) break;
      const Index start = gap->second;
      const Index end = start + gap->first;
      const Index offset = round_up(start, alignment);
      if (bytes > end - offset) continue;
      remove(ends_.find(start));
      add(start, offset);
      add(offset + bytes, end);
      return offset;
    }
    return -1;
  }

  void give(Index start, Index bytes) {
    Index end = start + bytes;
    if (const auto after = ends_.find(end); after != ends_.end()) end += remove(after);
    if (const auto after = ends_.lower_bound(start);
        after != ends_.begin() && std::prev(after)->second == start)
      start -= remove(std::prev(after));
    add(start, end);
  }

 private:
  void add(Index start, Index end) {
    if (start == end) return;
    ends_.emplace(start, end);
    by_length_.emplace(end - start, start);
  }
  /// Returns its length.
  Index remove(std::map<Index, Index>::iterator gap) {
    const Index length = gap->second - gap->first;
    by_length_.erase({length, gap->first});
    ends_.erase(gap);
    return length;
  }

  std::map<Index, Index> ends_;                  // by their starts
  std::set<std::pair<Index, Index>> by_length_;  // their lengths and starts
};

}  // namespace shardwright::detail
