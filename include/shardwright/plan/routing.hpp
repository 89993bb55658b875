// SPDX-License-Identifier: MIT
// The Direct planner's choices for one overlap of a source cell and a target cell: who wants it, who supplies
// each of them, and who owns its slices. Every rank reaches the same answers without asking another.
//
// This is what follows from the placements alone. MeshRouting and GroupRouting add the choices, in positions:
//   open(overlap, boxes), turn_to_box(n)   before the others
//   supplier(source, receiver)             gives the receiver the overlap, or the first of its terms
//   term_holder(supplier, term, receiver)  gives it that term
//   supplies(source, receiver)             whether the planning rank is one of those
//   list_owners(overlap, supplier, out)    of the slices in which the planning rank gets it; false if in one
//   list_fed(overlap, group, out)          for each of `groups()`, those who get it from its holders; true if
//                                          they are owners, and get a slice each
//   list_sharers(overlap, slice, out)      those to whom the planning rank passes on a slice that it owns
#pragma once

#include "shardwright/plan/overlaps.hpp"

namespace shardwright::detail {

class Routing {
 public:
  // Axes of the source's mesh.
  Axes reduced = 0;   ///< Partial in the source, and reduced
  Axes replicas = 0;  ///< every coordinate holds the same
  Axes roots = 0;     ///< one coordinate holds the source
  // Axes of the target's mesh. It has Partial ones only if it is the source's too.
  Axes kept = 0;     ///< Partial on both sides: each coordinate is a problem of its own
  Axes keepers = 0;  ///< newly Partial, and one coordinate keeps each value
  Axes copies = 0;   ///< every coordinate wants the same

  int terms = 1;          ///< of each element
  int divisor = 1;        ///< of each reduction
  Combine identity = {};  ///< for the coordinates that are not keepers
  bool local = false;     ///< every rank holds all that it wants, whatever the shape
  bool spreads = false;   ///< overlaps may go in slices to owners, who share them in a second round
  Chain from_cuts[max_dims] = {};
  Chain to_cuts[max_dims] = {};

  constexpr Routing(const Move& move, const Dims& shape, const MoveSite& site)
      : move_(move), site_(site), dims_(shape.count), root_offset_(move.from.root_offset()) {
    replicas = move.from.axes_of(Kind::replicate);
    roots = move.from.axes_of(Kind::root);
    for (int axis = 0; axis < max_axes; ++axis) classify_axis(axis, move.from.on[axis], move.to.on[axis]);
    terms = move.from.grid.count(reduced);
    for (int dim = 0; dim < dims_; ++dim) {
      from_cuts[dim] = move.from.chain(dim);
      to_cuts[dim] = move.to.chain(dim);
    }
  }

  /// The keeper of a value is the coordinate that already has it, or else coordinate 0.
  constexpr bool keeps(const Cell& source) const {
    return keepers == 0 || move_.to.grid.offset(site_.to_position, keepers) ==
                               move_.to.grid.offset(source.holder_offset(0), keepers);
  }

  /// Those who want the overlap and keep the same terms as the planning rank; of them, those that have the
  /// source cell's coordinates on `pinned`.
  [[gnu::noinline]] constexpr void list_receivers(const Overlaps& overlap, List<int>& out,
                                                  Axes pinned = 0) const {
    const Grid& grid = move_.to.grid;
    const int base =
        grid.offset(site_.to_position, kept) + grid.offset(overlap.source.holder_offset(0), keepers | pinned);
    out.clear();
    for (int holder = 0, holders = overlap.target.holder_count(); holder < holders; ++holder)
      grid.append_line(base + overlap.target.holder_offset(holder), copies & ~pinned, out);
  }

 protected:
  /// Numbers the positions of a line along `axes`, as further digits of `number`.
  static constexpr Index number_on(const Grid& grid, int position, Axes axes, Index number = 0) {
    for (int axis = 0; axis < grid.axes; ++axis)
      if (has_axis(axes, axis)) number = number * grid.extent[axis] + grid.coordinate(position, axis);
    return number;
  }

  const Move& move_;
  const MoveSite& site_;
  int dims_;
  int root_offset_;

 private:
  constexpr void classify_axis(int axis, const Role& from, const Role& to) {
    const Axes bit = 1U << axis;
    if (reduces_terms(from, to) && move_.from.grid.extent[axis] > 1) {
      reduced |= bit;
      if (from.op == Op::avg) divisor *= move_.from.grid.extent[axis];
    }
    if (move_.to.grid.extent[axis] <= 1) return;
    if (keeps_terms(from, to)) {
      kept |= bit;
    } else if (to.kind == Kind::partial && has_one_keeper(to.op)) {
      keepers |= bit;
      identity = to.op == Op::sum ? Combine::negative_zero : Combine::one;
    } else if (to.kind != Kind::shard) {
      copies |= bit;
    }
  }
};

}  // namespace shardwright::detail
