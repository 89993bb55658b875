// SPDX-License-Identifier: MIT
// A layout as a sequence of integers, so that ranks can compare layouts and quote one another's.
#pragma once

#include "shardwright/layout/layout.hpp"

namespace shardwright::detail {

/// Visits all that defines the layout on its mesh.
template <class Visit>
void for_each_value(const Layout& layout, const Visit& visit) {
  for (int axis = 0; axis < layout.grid.axes; ++axis) {
    const Placement& on = layout.on[axis];
    visit(static_cast<Index>(on.kind) | static_cast<Index>(on.op) << 4 | Index{on.dim} << 8 |
          Index{layout.order[axis]} << 12 | Index{on.root} << 16 | Index{on.cut.size()} << 40);
    for (const SegmentRule& segment : on.cut) {
      visit(static_cast<Index>(segment.rule) | Index{segment.sums.size()} << 4);
      visit(segment.unit);
      visit(segment.extent);
      for (const Index sum : segment.sums) visit(sum);
    }
  }
}

/// The reverse. It moves `next` past what it reads.
[[gnu::cold, gnu::noinline]] inline Layout layout_from_values(const Grid& grid, const Index*& next) {
  Layout layout(grid);
  for (int axis = 0; axis < grid.axes; ++axis) {
    const Index head = *next++;
    Placement& on = layout.on[axis];
    on.kind = static_cast<Kind>(head & 15);
    on.op = static_cast<Op>(head >> 4 & 15);
    on.dim = static_cast<int>(head >> 8 & 15);
    layout.order[axis] = static_cast<int>(head >> 12 & 15);
    on.root = static_cast<int>(head >> 16 & 0xffffff);
    for (Index segments = head >> 40; segments > 0; --segments) {
      SegmentRule& segment = on.cut.push_back({static_cast<Rule>(next[0] & 15), next[1], {}, next[2]});
      Index sums = next[0] >> 4;
      for (next += 3; sums > 0; --sums) segment.sums.push_back(*next++);
    }
  }
  return layout;
}

}  // namespace shardwright::detail
