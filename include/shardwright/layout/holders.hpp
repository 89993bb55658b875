// SPDX-License-Identifier: MIT
// The cut that names its holders: the whole segment goes to each of some coordinates.
#pragma once

#include <algorithm>
#include <vector>

#include "shardwright/layout/cut_rule.hpp"

namespace shardwright::detail {

/// They may come in any order.
inline SegmentRule holders_rule(std::vector<Index> holders) {
  std::ranges::sort(holders);
  if (holders.empty() || holders[0] < 0 || holders.back() >= max_ranks ||
      std::ranges::adjacent_find(holders) != holders.end())
    fail<ShapeError>(
        {"a cut must name one holder or more for each index, as coordinates from 0, each once."});
  return stated_rule(Rule::held_by, holders);
}

}  // namespace shardwright::detail
