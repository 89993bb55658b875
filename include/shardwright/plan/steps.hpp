// SPDX-License-Identifier: MIT
// The Stepwise planner's list of steps. It depends on the placements, and on no size.
#pragma once

#include "shardwright/plan/move.hpp"

namespace shardwright {

/// One move on one mesh axis.
struct Step {
  enum class Kind {
    all_gather,      ///< Shard<from_dim> -> Replicate
    all_to_all,      ///< Shard<from_dim> -> Shard<to_dim>
    all_reduce,      ///< Partial -> Replicate
    reduce_scatter,  ///< Partial -> Shard<to_dim>
    cut,             ///< Replicate -> Shard<to_dim>, with no traffic
    make_partial,    ///< Replicate -> Partial, with no traffic
  };

  Kind kind = Kind::cut;
  int axis = 0;
  int from_dim = -1;
  int to_dim = -1;

  friend constexpr bool operator==(const Step&, const Step&) = default;
};

/// Steps in order. Those on an axis of size 1 are skipped when the plan runs.
class Steps {
 public:
  constexpr int size() const { return size_; }
  constexpr const Step& operator[](int i) const { return at_[i]; }
  constexpr const Step* begin() const { return at_; }
  constexpr const Step* end() const { return at_ + size_; }
  constexpr void push_back(const Step& step) { at_[size_++] = step; }

 private:
  Step at_[2 * max_axes] = {};
  int size_ = 0;
};

namespace detail {

/// Only the last cut of a dimension can be undone, and a new cut always comes last. So: undo cuts from the
/// inner axes outward, reduce, cut from the outer axes inward, and make new terms last of all.
constexpr Steps steps_between(const Layout& from, const Layout& to, int dims, bool use_all_to_all) {
  using enum Step::Kind;
  Steps steps;
  Chain cuts[max_dims] = {};
  Chain wanted[max_dims] = {};
  int settled[max_dims] = {};  // this many of `cuts` are the target's
  for (int dim = 0; dim < dims; ++dim) {
    cuts[dim] = from.chain(dim, true);
    wanted[dim] = to.chain(dim, true);
    settled[dim] = common_cuts(from, to, dim, true);
  }
  const auto is_next_cut = [&](int axis) {
    const int dim = to.on[axis].dim;
    return to.on[axis].kind == Kind::shard && cuts[dim].levels == settled[dim] &&
           settled[dim] < wanted[dim].levels && wanted[dim].axis[settled[dim]] == axis;
  };
  const auto settle = [&](int axis) {
    cuts[to.on[axis].dim].push(axis);
    ++settled[to.on[axis].dim];
    return to.on[axis].dim;
  };

  const int axes = from.grid.axes;
  for (int turn = axes - 1; turn >= 0; --turn) {
    const int axis = from.order[turn];
    const int dim = from.on[axis].dim;
    if (from.on[axis].kind != Kind::shard || cuts[dim].last() != axis || cuts[dim].levels == settled[dim])
      continue;
    const bool exchanges = use_all_to_all && is_next_cut(axis);
    cuts[dim].pop();
    steps.push_back(exchanges ? Step{all_to_all, axis, dim, settle(axis)} : Step{all_gather, axis, dim});
  }
  for (int axis = 0; axis < axes; ++axis)
    if (reduces_terms(from.on[axis], to.on[axis]) && to.on[axis].kind != Kind::shard)
      steps.push_back({all_reduce, axis});
  for (int turn = 0; turn < axes; ++turn) {
    const int axis = to.order[turn];
    if (is_next_cut(axis))
      steps.push_back({from.on[axis].kind == Kind::partial ? reduce_scatter : cut, axis, -1, settle(axis)});
  }
  for (int axis = 0; axis < axes; ++axis)
    if (makes_terms(from.on[axis], to.on[axis])) steps.push_back({make_partial, axis});
  return steps;
}

}  // namespace detail
}  // namespace shardwright
