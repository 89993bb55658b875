// SPDX-License-Identifier: MIT
// Layouts for sweeps: all plain ones on a mesh, and seeded random ones with every cut.
#pragma once

#include <random>

#include "support/reference.hpp"
#include "support/thinning.hpp"

namespace testing {

using shardwright::detail::Dims;
using shardwright::detail::Grid;
using shardwright::detail::Index;
using shardwright::detail::Layout;
using shardwright::detail::make_dims;
using shardwright::detail::Move;

/// Every legal sharding of a tensor of `dims` dimensions, with plain cuts.
inline std::vector<Layout> all_layouts(const Grid& grid, int dims) {
  using namespace shardwright::detail;
  std::vector<Placement> placements{{}};
  for (int dim = 0; dim < dims; ++dim) placements.push_back(Placement::shard(dim));
  for (const Op op : {Op::sum, Op::avg, Op::max, Op::min, Op::product})
    placements.push_back(Placement::partial(op));
  std::vector<Layout> layouts;
  Dims choice{grid.axes};
  Dims choices{grid.axes};
  for (int axis = 0; axis < grid.axes; ++axis) choices[axis] = static_cast<Index>(placements.size());
  do {
    Layout layout(grid);
    for (int axis = 0; axis < grid.axes; ++axis)
      layout.on[axis] = placements[static_cast<std::size_t>(choice[axis])];
    if (partials_commute(layout.on)) layouts.push_back(layout);
  } while (next_position(choice, choices));
  return layouts;
}

class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}

  /// From `low` to `high`, inclusive; the same with every standard library.
  int roll(int low, int high) {
    return low + static_cast<int>(engine_() % static_cast<unsigned>(high - low + 1));
  }

  Dims shape(int most_dims, int most_elements) {
    Dims extents{roll(1, most_dims)};
    const int longest = static_cast<int>(std::pow(most_elements, 1.0 / extents.count));
    for (int dim = 0; dim < extents.count; ++dim) extents[dim] = roll(0, 19) == 0 ? 0 : roll(1, longest);
    return extents;
  }

  /// `any_shape`: no cut that fixes the extent, so the layout fits smaller shapes too.
  Layout layout(const Grid& grid, const Dims& shape, bool any_shape = false) {
    using namespace shardwright::detail;
    for (;;) {
      Layout made(grid);
      for (int axis = 1; axis < grid.axes; ++axis) std::swap(made.order[axis], made.order[roll(0, axis)]);
      const Op op = static_cast<Op>(roll(1, 5));
      for (int turn = 0; turn < grid.axes; ++turn) {
        const int axis = made.order[turn];
        const int kind = roll(0, 9);
        if (kind == 0) made.on[axis] = Placement::partial(op == Op::avg && roll(0, 1) == 0 ? Op::sum : op);
        if (kind <= 2) continue;
        const int dim = roll(0, shape.count - 1);
        const Index left = reference::length(reference::held(made, dim, shape[dim], 0));
        made.on[axis] = Placement::shard(dim, cut(static_cast<int>(left), grid.extent[axis], any_shape));
      }
      try {
        check_layout(made, shape);
        return made;
      } catch (const shardwright::ShapeError&) {
        continue;  // stated sizes fit rank 0's extent, but not every rank's
      }
    }
  }

 private:
  std::vector<Index> split(int total, int parts) {
    std::vector<Index> sizes(static_cast<std::size_t>(parts));
    for (Index& size : sizes) {
      size = &size == &sizes.back() ? total : roll(0, total);
      total -= static_cast<int>(size);
    }
    return sizes;
  }

  shardwright::detail::SegmentRule rule(int extent, int n, bool any_shape) {
    using namespace shardwright::detail;
    const auto chosen = static_cast<Rule>(roll(0, 6));
    if (chosen == Rule::chunks || (chosen == Rule::sizes && any_shape)) return {};
    if (chosen == Rule::sizes) return stated_rule(chosen, split(extent, n));
    if (chosen == Rule::weights) return stated_rule(chosen, split(roll(1, 9), n));
    return unit_rule(chosen, chosen == Rule::repeated ? roll(extent / 3 + 1, extent + 1) : roll(1, 5));
  }

  shardwright::detail::Cut cut(int extent, int n, bool any_shape) {
    if (any_shape || roll(0, 3) > 0) return shardwright::detail::single(rule(extent, n, any_shape));
    shardwright::detail::Cut segments;
    for (const Index length : split(extent, roll(1, 3)))
      segments.push_back(rule(static_cast<int>(length), n, false)).extent = length;
    return segments;
  }

  std::mt19937 engine_;
};

}  // namespace testing
