// SPDX-License-Identifier: MIT
// The layout of a tensor's blocks, which is that of its scales.
#pragma once

#include <optional>

#include "shardwright/layout/dynamic.hpp"

namespace shardwright::detail {

inline Dims count_blocks(Dims shape, const Dims& block) {
  for (int dim = 0; dim < shape.count; ++dim) shape[dim] = ceil_div(shape[dim], block[dim]);
  return shape;
}

/// Whether `indices` are just the `blocks` of so many indices, of an `extent` whose last block may be short.
inline bool holds_blocks(const Holding& indices, const Holding& blocks, Index side, Index extent) {
  Index held = 0;
  for (Index local = 0; local < blocks.extent; ++local) {
    const Index first = blocks.global_index(local) * side;
    const Index length = lesser(side, extent - first);
    if (indices.count_below(first) != held || indices.count_below(first + length) != held + length)
      return false;
    held += length;
  }
  return held == indices.extent;
}

/// The cut that would give blocks of `side` indices to the coordinates that `cut` gives their indices to.
/// `extent` is -1 unless the axis is the only one that cuts the dimension.
inline Cut cut_of_blocks(Cut cut, Index side, Index extent, int n) {
  if (extent >= 0 && cut.size() == 1 && !cut[0].is_periodic() && !may_repeat(cut)) {
    std::vector<Index> sizes;
    sizes.reserve(static_cast<std::size_t>(n));
    for (int c = 0; c < n; ++c) sizes.push_back(ceil_div(share_size(cut, extent, n, c), side));
    return single(stated_rule(Rule::sizes, sizes));
  }
  for (SegmentRule& segment : cut) {
    if (segment.rule != Rule::strided) segment.unit = ceil_div(segment.unit, side);
    if (segment.extent != SegmentRule::whole) segment.extent = ceil_div(segment.extent, side);
    if (segment.rule == Rule::sizes)
      for (Index& sum : segment.sums) sum = ceil_div(sum, side);
  }
  return cut;
}

/// Nothing unless every rank holds whole blocks. @pre The layout is fitted to `shape`.
inline std::optional<GroupLayout> layout_of_blocks(const GroupLayout& placed, const Dims& shape,
                                                   const Dims& block) {
  GroupLayout found = placed;
  const Grid& grid = placed.layout.grid;
  for (int axis = 0; axis < grid.axes; ++axis) {
    Placement& on = found.layout.on[axis];
    if (on.kind == Kind::partial || grid.extent[axis] == 1) on = {};
    if (on.kind == Kind::shard && block[on.dim] > 1)
      on.cut = cut_of_blocks(on.cut, block[on.dim],
                             placed.layout.chain(on.dim).levels == 1 ? shape[on.dim] : -1, grid.extent[axis]);
  }
  const auto fits = [&] { return check_layout(found.layout, count_blocks(shape, block)), true; };
  if (!catching<ShapeError>(fits, [](ShapeError&) { return false; })) return {};
  for (int dim = 0; dim < shape.count; ++dim) {
    const Axes cutting = placed.layout.chain(dim).all;
    for (int line = 0; block[dim] > 1 && cutting != 0 && line < grid.count(cutting); ++line) {
      const int rank = grid.nth_offset(line, cutting);
      if (!holds_blocks(holding_of(placed.layout, dim, shape[dim], rank),
                        holding_of(found.layout, dim, ceil_div(shape[dim], block[dim]), rank), block[dim],
                        shape[dim]))
        return {};
    }
  }
  return found;
}

}  // namespace shardwright::detail
