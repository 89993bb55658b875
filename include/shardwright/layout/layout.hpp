// SPDX-License-Identifier: MIT
// A sharding on a mesh, as a plain value: what the planners work on.
#pragma once

#include "shardwright/core/reduction.hpp"
#include "shardwright/core/shape.hpp"
#include "shardwright/layout/cut_rule.hpp"
#include "shardwright/layout/mesh.hpp"

namespace shardwright::detail {

enum class Kind {
  replicate,
  shard,
  partial,
  root,  ///< only one coordinate holds anything: the source of a broadcast or a scatter
};

/// What a placement's type says of it.
struct Role {
  Kind kind = Kind::replicate;
  int dim = 0;
  Op op = Op::none;
};

struct Placement : Role {
  Cut cut = {};
  int root = 0;

  static constexpr Placement shard(int dim, Cut cut = single({})) {
    return {{Kind::shard, dim}, std::move(cut)};
  }
  static constexpr Placement partial(Op op) { return {{Kind::partial, 0, op}}; }
  static constexpr Placement only_at(int coordinate) { return {{Kind::root}, {}, coordinate}; }
};

/// The axes that cut one dimension, from first cut to last.
struct Chain {
  int levels = 0;
  std::uint8_t axis[max_axes] = {};  ///< bytes, so that a Chain is returned in registers
  Axes all = 0;

  constexpr void push(int next) {
    axis[levels++] = static_cast<std::uint8_t>(next);
    all |= 1U << next;
  }
  constexpr void pop() { all &= ~(1U << axis[--levels]); }
  constexpr const std::uint8_t* begin() const { return axis; }
  constexpr const std::uint8_t* end() const { return axis + levels; }
  constexpr int last() const { return levels == 0 ? -1 : axis[levels - 1]; }
};

struct Layout {
  Grid grid;
  Several<Placement, max_axes> on;
  int order[max_axes] = {0, 1, 2, 3, 4, 5, 6, 7};  ///< axes that cut the same dimension do so in this order

  constexpr Layout() = default;
  [[gnu::noinline]] constexpr explicit Layout(const Grid& mesh) : grid(mesh) {}
  // Out of line, since a planner copies and drops layouts in many places.
  [[gnu::noinline]] constexpr Layout(const Layout&) = default;
  [[gnu::noinline]] constexpr Layout(Layout&&) = default;
  [[gnu::noinline]] constexpr Layout& operator=(const Layout&) = default;
  [[gnu::noinline]] constexpr ~Layout() = default;

  /// Axes of size 1 change nothing, so planners never see them.
  [[gnu::noinline]] constexpr Chain chain(int dim, bool with_trivial_axes = false) const {
    Chain cuts;
    for (int turn = 0; turn < grid.axes; ++turn) {
      const int axis = order[turn];
      if (on[axis].dim == dim && on[axis].kind == Kind::shard && (grid.extent[axis] > 1 || with_trivial_axes))
        cuts.push(axis);
    }
    return cuts;
  }

  [[gnu::noinline]] constexpr Axes axes_of(Kind kind) const {
    Axes found = 0;
    for (int axis = 0; axis < grid.axes; ++axis)
      if (on[axis].kind == kind && grid.extent[axis] > 1) found |= 1U << axis;
    return found;
  }

  /// The offset, on the root axes, of the ranks that hold anything.
  constexpr int root_offset() const {
    int total = 0;
    for (int axis = 0; axis < grid.axes; ++axis) total += on[axis].root * grid.stride[axis];
    return total;
  }
  constexpr bool holds_anything(int rank) const {
    return grid.offset(rank, axes_of(Kind::root)) == root_offset();
  }

  /// Whether ranks along one of `some` axes may hold the same shard.
  constexpr bool repeats(Axes some = ~0U) const {
    for (int axis = 0; axis < grid.axes; ++axis)
      if (has_axis(some, axis) && grid.extent[axis] > 1 && may_repeat(on[axis].cut)) return true;
    return false;
  }

  /// No rank is left with more of `extent` after `cuts`.
  constexpr Index longest_extent(const Chain& cuts, Index extent) const {
    for (const int axis : cuts) extent = share_bound(on[axis].cut, extent, grid.extent[axis]);
    return extent;
  }

  [[gnu::noinline]] constexpr Dims local_dims(Dims shape, int rank) const {
    for (int dim = 0; dim < shape.count; ++dim) {
      const Chain cuts = chain(dim);
      for (const int axis : cuts)
        shape[dim] = share_size(on[axis].cut, shape[dim], grid.extent[axis], grid.coordinate(rank, axis));
    }
    return shape;
  }
};

/// How many cuts of `dim`, from the first, two layouts have in common.
[[gnu::noinline]] constexpr int common_cuts(const Layout& a, const Layout& b, int dim,
                                            bool with_trivial_axes = false) {
  const Chain x = a.chain(dim, with_trivial_axes);
  if (x.levels == 0) return 0;
  const Chain y = b.chain(dim, with_trivial_axes);
  int level = 0;
  while (level < x.levels && level < y.levels && x.axis[level] == y.axis[level] &&
         a.on[x.axis[level]].cut == b.on[y.axis[level]].cut)
    ++level;
  return level;
}

/// Whether all Partial axes reduce with the same op, so that their order does not matter.
constexpr bool partials_commute(const auto& roles) {
  Op seen = Op::none;
  for (const Role& role : roles) {
    if (role.kind != Kind::partial) continue;
    if (seen != Op::none && seen != combining_op(role.op)) return false;
    seen = combining_op(role.op);
  }
  return true;
}

[[gnu::cold, gnu::noinline]] constexpr void check_cuts(const Layout& layout, const Chain& cuts, int level,
                                                       Index extent, int dim) {
  const int axis = cuts.axis[level];
  const Cut& cut = layout.on[axis].cut;
  check_cut(cut, extent, layout.grid.extent[axis], dim, axis);
  bool later_cuts_can_fail = false;
  for (int later = level + 1; later < cuts.levels; ++later)
    later_cuts_can_fail = later_cuts_can_fail || !is_plain(layout.on[cuts.axis[later]].cut);
  Index checked = -1;
  for (int c = 0; later_cuts_can_fail && c < layout.grid.extent[axis]; ++c) {
    const Index left = share_size(cut, extent, layout.grid.extent[axis], c);
    if (left != checked) check_cuts(layout, cuts, level + 1, left, dim);
    checked = left;
  }
}

/// Refuses a layout that does not fit `shape` on some rank; so all ranks refuse alike.
[[gnu::noinline]] constexpr void check_layout(const Layout& layout, const Dims& shape) {
  if (!partials_commute(layout.on))
    fail<UsageError>({"a sharding mixes Partial ops that do not commute. Only Sum and Avg go together."});
  bool all_plain = true;
  for (const Placement& placement : layout.on) {
    if (placement.kind != Kind::shard) continue;
    all_plain = all_plain && is_plain(placement.cut);
    if (placement.dim < 0 || placement.dim >= shape.count)
      fail<ShapeError>(
          {"Shard<", placement.dim, "> names a dimension that shape ", shape, " does not have."});
  }
  for (int dim = 0; !all_plain && dim < shape.count; ++dim) {
    const Chain cuts = layout.chain(dim, true);
    if (cuts.levels > 0) check_cuts(layout, cuts, 0, shape[dim], dim);
  }
}

}  // namespace shardwright::detail
