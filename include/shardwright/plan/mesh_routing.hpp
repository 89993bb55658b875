// SPDX-License-Identifier: MIT
// Routing on one mesh whose links are all alike. The mesh's axes give every answer in closed form.
#pragma once

#include "shardwright/plan/routing.hpp"

namespace shardwright::detail {

class MeshRouting : public Routing {
 public:
  static constexpr bool knows_hosts = false;

  bool holders_may_own = false;  ///< some want so much more of a sum that its terms' holders may do better

  [[gnu::noinline]] constexpr MeshRouting(const Move& move, const Dims& shape, const MoveSite& site, Arena*)
      : Routing(move, shape, site), grid_(move.grid()) {
    for (int axis = 0; axis < grid_.axes; ++axis)
      if (has_axis(replicas, axis)) (move.to.on[axis].kind == Kind::shard ? pooled_ : aligned_) |= 1U << axis;
    local = reduced == 0 && roots == 0;

    Index largest_cell = 1;
    Index largest_target = 1;
    for (int dim = 0; dim < dims_; ++dim) {
      classify_dim(move, dim);
      largest_cell *= move.from.longest_extent(from_cuts[dim], shape[dim]);
      largest_target *= move.to.longest_extent(to_cuts[dim], shape[dim]);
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
    spreads = terms > 1 ? copies != 0 || move.to.repeats()
                        : !local && (lopsided || uneven) && grid_.count(copies) >= 3 &&
                              largest_cell >= least_slice * grid_.count(copies);

    const Index targets = grid_.count(move.to.axes_of(Kind::shard));
    holders_may_own = terms > 1 && keepers == 0 && targets * terms <= most_slices &&
                      largest_target >= least_slice * terms &&
                      largest_target - largest_target / 128 > shape.product() / targets;
  }

  static constexpr void open(const Overlaps&, List<Box>&) {}
  static constexpr void turn_to_box(int) {}
  /// A rank's copy to itself is found with the sends of the same region, so that it is read once.
  constexpr bool keeps_while_sending() const { return !local && !spreads; }
  constexpr int slice_turn() const { return static_cast<int>(site_.turn % max_ranks); }

  constexpr bool holds(int rank, const Cell& source) const {
    for (int dim = 0; dim < dims_; ++dim)
      if (source.classes[dim]->find(grid_.offset(rank, from_cuts[dim].all)) == nullptr) return false;
    return grid_.offset(rank, roots) == root_offset_;
  }

  /// The rank that gives `receiver` the first term of `source`; the other terms lie along the reduced axes.
  [[gnu::noinline]] constexpr int supplier(const Cell& source, int receiver) const {
    if (holds(receiver, source)) return receiver - grid_.offset(receiver, reduced);
    // The terms of all sums that a rank receives in one round must come from the same suppliers.
    Index turn =
        pooled_ == 0 && source.holder_count() == 1 ? 0 : turn_of(receiver) + (terms > 1 ? 0 : site_.turn);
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

  constexpr int term_holder(int supplier, int term, int) const {
    return supplier + grid_.nth_offset(term, reduced);
  }
  constexpr bool supplies(const Cell& source, int receiver) const {
    return supplier(source, receiver) == site_.from_position - grid_.offset(site_.from_position, reduced);
  }

  constexpr bool list_owners(const Overlaps& overlap, int supplier, List<int>& out) const {
    return spreads && (terms > 1 || supplier != site_.to_position) && list_fed(overlap, 0, out);
  }
  static constexpr int groups() { return 1; }
  /// The owners of a sum are the receivers nearest to its terms; those of a copy are all that lack it.
  [[gnu::noinline]] constexpr bool list_fed(const Overlaps& overlap, int, List<int>& out) const {
    list_receivers(overlap, out, spreads && terms > 1 ? pinned_ : 0);
    if (!spreads || terms > 1) return spreads;
    int lacking = 0;
    for (const int receiver : out)
      if (!holds(receiver, overlap.source)) out[lacking++] = receiver;
    out.shrink_to(lacking);
    return true;
  }
  constexpr void list_sharers(const Overlaps& overlap, int, List<int>& out) const {
    terms > 1 ? list_receivers(overlap, out) : void(list_fed(overlap, 0, out));
  }

 private:
  static constexpr Index most_lopsided_cells = 16;  // a schedule has about this many entries per receiver
  static constexpr Index least_slice = 64;          // in elements; below it a second round does not pay
  static constexpr Index most_slices = 1 << 14;     // in one rank's schedule, for a gain of a few percent

  constexpr void classify_dim(const Move& move, int dim) {
    const Chain& from = from_cuts[dim];
    const Chain& to = to_cuts[dim];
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
      recut_[dim] = entering;
      targets_per_source_[dim] = static_cast<int>(greater(1, grid_.count(entering) / grid_.count(leaving)));
    }
    if (entering == 0 && !move.from.repeats(from.all)) pinned_ |= leaving & copies;
  }

  /// Numbers the ranks that want parts of one source cell, so that its holders can take turns.
  constexpr Index turn_of(int receiver) const {
    Index turn = number_on(grid_, receiver, spare_);
    for (int dim = 0; dim < dims_; ++dim) {
      if (recut_[dim] == 0) continue;
      Index part = 0;
      for (int level = 0; level < to_cuts[dim].levels; ++level) {
        const int axis = to_cuts[dim].axis[level];
        if (has_axis(recut_[dim], axis)) part = part * grid_.extent[axis] + grid_.coordinate(receiver, axis);
      }
      turn = turn * targets_per_source_[dim] + part;
    }
    return turn;
  }

  const Grid& grid_;
  Axes aligned_ = 0;  // Replicate in the source, where a receiver's own coordinate already spreads the load
  Axes pooled_ = 0;   // Replicate in the source, where it does not, so holders take turns
  Axes spare_ = 0;    // the receivers of a source cell span all of these
  Axes pinned_ = 0;  // copies along which the source cells of one target cell differ: each has its own owners
  Axes recut_[max_dims] = {};  // target cuts of a dimension that the source cuts otherwise
  int targets_per_source_[max_dims] = {};
};

}  // namespace shardwright::detail
