// SPDX-License-Identifier: MIT
// Recognises the moves that are exactly one standard collective.
#pragma once

#include "shardwright/plan/routing.hpp"

namespace shardwright::detail {

/// Marks round `first`, and the rounds after it, as `native` among the ranks along `axes`.
constexpr void mark_native(Schedule& schedule, int first, Native native, const Grid& grid, Axes axes) {
  native.rounds = schedule.rounds() - first;
  native.first_member = schedule.members.size();
  native.member_count = grid.count(axes);
  grid.append_line(schedule.rank, axes, schedule.members);
  schedule.all_rounds[first].native = native;
}

/// The cuts that one side of a move has beyond those that it shares with the other.
struct ExtraCuts {
  Axes axes = 0;
  int dim = -1;
  bool flat = true;  ///< together they make equal parts of one dimension, in rank order

  constexpr void add(const Layout& layout, int cut_dim, int common, Index extent) {
    const Chain cuts = layout.chain(cut_dim);
    if (common == cuts.levels) return;
    flat = flat && dim < 0 && extent % layout.grid.count(cuts.all) == 0;
    dim = cut_dim;
    for (int level = 0; level < cuts.levels; ++level) {
      flat = flat && is_plain(layout.on[cuts.axis[level]].cut);
      if (level > common) flat = flat && cuts.axis[level - 1] < cuts.axis[level];
      if (level >= common) axes |= 1U << cuts.axis[level];
    }
  }
};

/// Whether the target deals every source shard out in equal parts, along the dimension that is already cut.
constexpr bool deals_out(const Move& move, const Dims& shape, const ExtraCuts& leaving,
                         const ExtraCuts& entering) {
  if (leaving.dim < 0 || entering.dim != leaving.dim || move.to.axes_of(Kind::shard) != entering.axes)
    return false;
  const Chain cuts = move.to.chain(leaving.dim);
  const Cut& cut = move.to.on[cuts.axis[0]].cut;
  const Index n = move.grid().count(entering.axes);
  return entering.axes == 1U << cuts.axis[0] && cut.size() == 1 && cut[0].rule == Rule::strided &&
         cut[0].unit == n && shape[leaving.dim] % (n * n) == 0;
}

constexpr void mark_if_native(Schedule& schedule, const Move& move, const Dims& shape,
                              const Routing& routing) {
  ExtraCuts leaving;
  ExtraCuts entering;
  for (int dim = 0; dim < shape.count; ++dim) {
    const int common = common_cuts(move.from, move.to, dim);
    leaving.add(move.from, dim, common, shape[dim]);
    entering.add(move.to, dim, common, shape[dim]);
  }
  const bool makes_terms = (move.to.axes_of(Kind::partial) & ~routing.kept) != 0;
  const Axes axes = leaving.axes | routing.reduced | routing.roots;
  const bool one_kind = axes == leaving.axes || axes == routing.reduced || axes == routing.roots;
  if (axes == 0 || !one_kind || makes_terms || !leaving.flat) return;
  const bool splits_evenly =
      entering.dim == leaving.dim ? deals_out(move, shape, leaving, entering) : entering.flat;
  if (entering.axes != 0 && (entering.axes != axes || !splits_evenly || routing.roots != 0)) return;

  Native native;
  if (routing.roots != 0) {
    native.kind = NativeKind::broadcast;
    while (move.grid().nth_offset(native.root, axes) != move.from.root_offset()) ++native.root;
  } else if (routing.reduced != 0) {
    native.kind = entering.axes == 0 ? NativeKind::all_reduce : NativeKind::reduce_scatter;
  } else {
    native.kind = entering.axes == 0 ? NativeKind::all_gather : NativeKind::all_to_all;
  }
  native.from = schedule.add_region(input_buffer, Box::whole(schedule.buffers[input_buffer].extents));
  native.into = schedule.add_region(output_buffer, Box::whole(schedule.buffers[output_buffer].extents));
  native.split_dim = entering.dim;
  native.join_dim = leaving.dim;
  mark_native(schedule, 0, native, move.grid(), axes);
}

}  // namespace shardwright::detail
