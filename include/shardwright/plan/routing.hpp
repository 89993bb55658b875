// SPDX-License-Identifier: MIT
// The Direct planner's choices for one overlap of a source cell and a target cell: who wants it, who supplies
// each of them, and who owns its slices. Every rank reaches the same answers without asking another.
#pragma once

#include "shardwright/core/schedule.hpp"
#include "shardwright/layout/index_class.hpp"
#include "shardwright/plan/move.hpp"

namespace shardwright::detail {

/// A product of index classes, one per dimension.
struct Cell {
  int dims = 0;
  const IndexClass* classes[max_dims] = {};

  /// How many combinations of holders it has; more than one only under repeated cuts.
  constexpr int holder_count() const {
    int total = 1;
    for (int dim = 0; dim < dims; ++dim) total *= classes[dim]->holders.size();
    return total;
  }
  constexpr int holder_offset(int index) const {
    int total = 0;
    for (int dim = dims - 1; dim >= 0; --dim) {
      const List<Holder>& holders = classes[dim]->holders;
      total += holders[index % holders.size()].offset;
      index /= holders.size();
    }
    return total;
  }
};

class Routing {
 public:
  Axes reduced = 0;       ///< Partial in the source, and reduced
  Axes kept = 0;          ///< Partial on both sides: each coordinate is a problem of its own
  Axes keepers = 0;       ///< newly Partial, and one coordinate keeps each value
  Axes copies = 0;        ///< every coordinate wants the same
  Axes roots = 0;         ///< one coordinate holds the source
  int terms = 1;          ///< of each element
  int divisor = 1;        ///< of each reduction
  Combine identity = {};  ///< for the coordinates that are not keepers
  bool local = true;      ///< every rank holds all that it wants, whatever the shape
  bool spreads = false;   ///< overlaps go in slices to owners, who share them in a second round
  bool holders_may_own =
      false;  ///< some ranks want so much more of a sum that its terms' holders may do better
  Chain from_cuts[max_dims] = {};
  Chain to_cuts[max_dims] = {};

  constexpr Routing(const Move& move, const Dims& shape)
      : grid_(move.grid()), dims_(shape.count), root_offset_(move.from.root_offset()) {
    roots = move.from.axes_of(Kind::root);
    for (int axis = 0; axis < grid_.axes; ++axis)
      if (grid_.extent[axis] > 1) classify_axis(axis, move.from.on[axis], move.to.on[axis]);
    terms = grid_.count(reduced);
    local = reduced == 0 && roots == 0;

    bool target_repeats = false;
    Index largest_cell = 1;
    Index largest_target = 1;
    for (int dim = 0; dim < dims_; ++dim) {
      classify_dim(move, dim);
      target_repeats = target_repeats || move.to.repeats(to_cuts[dim]);
      largest_cell *= longest_share(move.from, from_cuts[dim], shape[dim]);
      largest_target *= longest_share(move.to, to_cuts[dim], shape[dim]);
    }
    pooled_ &= ~aligned_;
    spare_ = (spare_ | copies) & ~aligned_;

    // When a few ranks hold everything, sending straight to all who want it would load those few alone.
    const Index full_cells = largest_cell == 0 ? 0 : ceil_div(shape.product(), largest_cell);
    const bool lopsided = full_cells > 0 && full_cells <= most_lopsided_cells &&
                          grid_.count(move.from.axes_of(Kind::shard) | roots) >= 3 * full_cells;
    if (lopsided) pinned_ = 0;
    // So would it when their cells are so uneven that one sends more than any rank receives.
    const Index copied = saturated_product(largest_cell, grid_.count(copies & ~aligned_)) /
                         grid_.count(move.from.axes_of(Kind::replicate) & ~copies);
    const bool uneven =
        copied - copied / 8 > largest_target && full_cells * grid_.count(copies) <= most_slices;
    spreads = terms > 1 ? copies != 0 || target_repeats
                        : !local && (lopsided || uneven) && grid_.count(copies) >= 3 &&
                              largest_cell >= least_slice * grid_.count(copies);

    const Index targets = grid_.count(move.to.axes_of(Kind::shard));
    holders_may_own = terms > 1 && keepers == 0 && targets * terms <= most_slices &&
                      largest_target >= least_slice * terms &&
                      largest_target - largest_target / 128 > shape.product() / targets;
  }

  constexpr int rounds() const { return spreads ? 2 : 1; }

  /// The keeper of a value is the coordinate that already has it, or else coordinate 0.
  constexpr int keeper_offset(const Cell& source) const {
    return grid_.offset(source.holder_offset(0), keepers);
  }

  constexpr bool holds(int rank, const Cell& source) const {
    for (int dim = 0; dim < dims_; ++dim)
      if (source.classes[dim]->find(grid_.offset(rank, from_cuts[dim].all)) == nullptr) return false;
    return grid_.offset(rank, roots) == root_offset_;
  }

  /// The rank that gives `receiver` the first term of `source`; the other terms lie along the reduced axes.
  constexpr int supplier(const Cell& source, int receiver) const {
    if (holds(receiver, source)) return receiver - grid_.offset(receiver, reduced);
    Index turn = pooled_ == 0 && source.holder_count() == 1 ? 0 : turn_of(receiver);
    int rank = root_offset_ + grid_.offset(receiver, kept | aligned_) + grid_.nth_offset(turn, pooled_);
    turn /= grid_.count(pooled_);
    for (int dim = 0; dim < dims_; ++dim) {
      const List<Holder>& holders = source.classes[dim]->holders;
      const Holder* holder = holders.size() == 1
                                 ? holders.begin()
                                 : source.classes[dim]->find(grid_.offset(receiver, from_cuts[dim].all));
      if (holder == nullptr) {
        holder = &holders[static_cast<int>(turn % holders.size())];
        turn /= holders.size();
      }
      rank += holder->offset;
    }
    return rank;
  }

  /// The ranks that want the overlap, among those that keep the same terms as `rank`.
  constexpr void list_receivers(const Cell& source, const Cell& target, int rank, List<int>& out) const {
    list(source, target, rank, 0, out);
  }

  /// Of a sum, the receivers nearest to its terms; of a copy, the receivers that lack it.
  constexpr void list_owners(const Cell& source, const Cell& target, int rank, List<int>& out) const {
    list(source, target, rank, terms > 1 ? pinned_ : 0, out);
    if (terms > 1) return;
    int lacking = 0;
    for (const int receiver : out)
      if (!holds(receiver, source)) out[lacking++] = receiver;
    out.shrink_to(lacking);
  }

 private:
  static constexpr Index most_lopsided_cells =
      16;                                   // a rank's schedule has about this many entries per receiver
  static constexpr Index least_slice = 64;  // in elements; below it a second round costs more than it saves

  static constexpr Index most_slices = 1 << 14;  // in one rank's schedule, for a gain of a few percent

  constexpr Index longest_share(const Layout& layout, const Chain& cuts, Index extent) const {
    for (int level = 0; level < cuts.levels; ++level)
      extent = share_bound(layout.on[cuts.axis[level]].cut, extent, grid_.extent[cuts.axis[level]]);
    return extent;
  }

  constexpr void classify_axis(int axis, const Role& from, const Role& to) {
    const Axes bit = 1U << axis;
    if (keeps_terms(from, to)) {
      kept |= bit;
      return;
    }
    if (from.kind == Kind::partial) {
      reduced |= bit;
      if (from.op == Op::avg) divisor *= grid_.extent[axis];
    }
    if (to.kind == Kind::partial && has_one_keeper(to.op)) {
      keepers |= bit;
      identity = to.op == Op::sum ? Combine::zero : Combine::one;
    } else if (to.kind != Kind::shard) {
      copies |= bit;
    }
    if (from.kind == Kind::replicate) (to.kind == Kind::shard ? pooled_ : aligned_) |= bit;
  }

  constexpr void classify_dim(const Move& move, int dim) {
    const Chain& from = from_cuts[dim] = move.from.chain(dim);
    const Chain& to = to_cuts[dim] = move.to.chain(dim);
    const int common = common_cuts(move.from, move.to, dim);
    Axes leaving = 0;
    Axes entering = 0;
    for (int level = common; level < from.levels; ++level) leaving |= 1U << from.axis[level];
    for (int level = common; level < to.levels; ++level) entering |= 1U << to.axis[level];

    if (leaving == 0) {  // each source cell spans every coordinate of the entering axes
      aligned_ |= entering & pooled_;
      spare_ |= entering;
    } else {
      local = false;
      crossing_[dim] = entering;
      targets_per_source_[dim] = static_cast<int>(greater(1, grid_.count(entering) / grid_.count(leaving)));
    }
    if (entering == 0 && !move.from.repeats(from)) pinned_ |= leaving & copies;
  }

  /// Numbers the ranks that want parts of one source cell, so that its holders can take turns.
  constexpr Index turn_of(int receiver) const {
    Index turn = 0;
    for (int axis = 0; axis < grid_.axes; ++axis)
      if (has_axis(spare_, axis)) turn = turn * grid_.extent[axis] + grid_.coordinate(receiver, axis);
    for (int dim = 0; dim < dims_; ++dim) {
      if (crossing_[dim] == 0) continue;
      Index part = 0;
      for (int level = 0; level < to_cuts[dim].levels; ++level) {
        const int axis = to_cuts[dim].axis[level];
        if (has_axis(crossing_[dim], axis))
          part = part * grid_.extent[axis] + grid_.coordinate(receiver, axis);
      }
      turn = turn * targets_per_source_[dim] + part;
    }
    return turn;
  }

  /// The receivers that have the source cell's coordinates on `pinned`.
  constexpr void list(const Cell& source, const Cell& target, int rank, Axes pinned, List<int>& out) const {
    out.clear();
    const int base = grid_.offset(rank, kept) + grid_.offset(source.holder_offset(0), keepers | pinned);
    for (int holder = 0, holders = target.holder_count(); holder < holders; ++holder)
      grid_.append_line(base + target.holder_offset(holder), copies & ~pinned, out);
  }

  Grid grid_;
  int dims_;
  int root_offset_;
  Axes aligned_ = 0;  // Replicate in the source, where a receiver's own coordinate already spreads the load
  Axes pooled_ = 0;   // Replicate in the source, where it does not, so holders take turns
  Axes spare_ = 0;    // the receivers of a source cell span all of these
  Axes pinned_ = 0;  // copies along which the source cells of one target cell differ: each has its own owners
  Axes crossing_[max_dims] = {};  // target cuts of a dimension that the source cuts otherwise
  int targets_per_source_[max_dims] = {};
};

}  // namespace shardwright::detail
