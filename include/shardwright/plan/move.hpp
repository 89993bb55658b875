// SPDX-License-Identifier: MIT
// A redistribution as a plain value, and what follows from its placements alone.
#pragma once

#include "shardwright/core/schedule.hpp"
#include "shardwright/layout/layout.hpp"

namespace shardwright::detail {

/// Who reduces a sum under Direct: the ranks that want it, those that hold its terms, or whichever leaves
/// rank 0 the lighter load.
enum class Owners { receivers, holders, lighter };

struct Move {
  Layout from;
  Layout to;
  bool floats = true;  ///< elements can be divided into equal terms; only Stepwise asks
  Owners owners = Owners::lighter;

  constexpr const Grid& grid() const { return from.grid; }

  constexpr void check(const Dims& shape) const {
    check_layout(from, shape);
    check_layout(to, shape);
  }
};

/// How a sum uses scratch.
enum class SumScratch {
  none,
  host_sums,  ///< each host's terms are reduced first
  terms,      ///< the owner first gathers the terms, which could not travel at equal offsets in their streams
};

/// Where a move takes place: in which group of ranks, and between which buffers of a schedule. A position is
/// a rank's number in the source's or the target's mesh.
struct MoveSite {
  int from_position = 0;  ///< of the planning rank; -1 if it is not in that mesh
  int to_position = 0;
  Dims target_shape;
  Dims offset = {};                      ///< of the tensor in the target, of which it may be only a part
  std::span<const int> hosts = {};       ///< by rank of the group; empty if all links are alike
  std::span<const int> from_ranks = {};  ///< by position; empty if ranks are positions
  std::span<const int> to_ranks = {};
  int input = input_buffer;
  int output = output_buffer;
  Index turn = 0;  ///< tensors of a list differ in it, so that equal ranks take turns

  SumScratch scratch = SumScratch::none;
  const Box* window = nullptr;  ///< with scratch: the part of each rank's input that is planned
  Index scratch_offset = 0;     ///< in elements
  bool hosts_divide = false;    ///< each host's sum is divided by the divisor, in place of the total

  constexpr int from_rank(int position) const {
    return from_ranks.empty() ? position : from_ranks[static_cast<std::size_t>(position)];
  }
  constexpr int to_rank(int position) const {
    return to_ranks.empty() ? position : to_ranks[static_cast<std::size_t>(position)];
  }
  constexpr int host(int rank) const { return hosts.empty() ? 0 : hosts[static_cast<std::size_t>(rank)]; }
};

constexpr bool keeps_terms(const Role& from, const Role& to) {
  return from.kind == Kind::partial && to.kind == Kind::partial && from.op == to.op;
}
constexpr bool reduces_terms(const Role& from, const Role& to) {
  return from.kind == Kind::partial && !keeps_terms(from, to);
}
constexpr bool makes_terms(const Role& from, const Role& to) {
  return to.kind == Kind::partial && !keeps_terms(from, to);
}

/// The arithmetic between two lists of roles. `splits_sums`: a new Partial sum is made by division.
constexpr Needs needs_between(const auto& from, const auto& to, bool splits_sums) {
  Needs needs;
  for (int axis = 0; axis < max_axes; ++axis) {
    if (reduces_terms(from[axis], to[axis])) {
      needs.reduction = combining_op(from[axis].op);
      needs.averages = needs.averages || from[axis].op == Op::avg;
    }
    if (makes_terms(from[axis], to[axis])) {
      needs.splits = needs.splits || (splits_sums && to[axis].op == Op::sum);
      needs.fills = needs.fills || to[axis].op == Op::product || (!splits_sums && to[axis].op == Op::sum);
    }
  }
  return needs;
}

/// Enough memory to plan and bind `move` for any shape up to `largest`. It is generous, since pages that are
/// never touched cost nothing, and capped: past the cap an Arena grows instead.
[[gnu::cold]] inline std::size_t planning_bytes(const Move& move, const Dims& largest) {
  struct Side {
    double parts = 1;   // holdings along the dimension
    double runs = 1;    // in one holding
    double period = 0;  // of its pattern of runs, if it has one
    Index stride = 0;   // the same, if a single cyclic cut makes the pattern
  };
  const auto measure = [&](const Layout& layout, int dim) {
    Side side;
    const Chain cuts = layout.chain(dim);
    for (int level = 0; level < cuts.levels; ++level) {
      const int n = layout.grid.extent[cuts.axis[level]];
      const Cut& cut = layout.on[cuts.axis[level]].cut;
      side.parts *= n;
      side.runs *= cut.size() * (may_repeat(cut) && level + 1 < cuts.levels ? 2.0 * n : 1.0);
      for (const SegmentRule& segment : cut) {
        if (!segment.is_periodic()) continue;
        const double period = static_cast<double>(segment.unit) * n;
        side.runs *= 4 * (side.period == 0 ? 1 : side.period + period);
        side.stride =
            side.period == 0 && segment.rule == Rule::cyclic ? saturated_product(segment.unit, n) : 0;
        side.period = side.period == 0 ? period : side.period * period;
      }
    }
    return side;
  };
  const auto at_most = [](double value, Index limit) {
    return value < static_cast<double>(limit) ? value : static_cast<double>(limit);
  };

  double received = 1;
  double sent = 1;
  double classes = 0;
  double copies = move.grid().size;
  for (int dim = 0; dim < largest.count; ++dim) {
    const Side from = measure(move.from, dim);
    const Side to = measure(move.to, dim);
    const double shared =
        from.stride > 0 && to.stride > 0 ? static_cast<double>(gcd(from.stride, to.stride)) : 1;
    const double crossings = from.period > 0 && to.period > 0 ? (from.period + to.period) / shared : 1;
    const double runs = from.runs * to.runs * crossings;
    received *= at_most(from.parts * runs, greater(largest[dim], 1));
    sent *= at_most(to.parts * runs, greater(largest[dim], 1));
    classes += (from.parts + to.parts) * at_most(runs, greater(largest[dim], 1));
    if (!move.to.repeats(move.to.chain(dim).all)) copies /= to.parts;
  }
  const double terms = move.grid().count(move.from.axes_of(Kind::partial));
  double line_ranks = 0;
  for (int axis = 0; axis < move.grid().axes; ++axis) line_ranks += move.grid().extent[axis];
  const double entries = received * (terms + 2 * copies) + sent * (copies + 2 * terms) +
                         8 * (classes + line_ranks + move.grid().size);
  return static_cast<std::size_t>(at_most(16384 + entries * (1024 + 512 * largest.count), Index{256} << 20));
}

}  // namespace shardwright::detail
