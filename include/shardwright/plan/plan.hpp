// SPDX-License-Identifier: MIT
// Plans: how a tensor gets from one sharding to another, known without touching it.
#pragma once

#include "shardwright/layout/sharding.hpp"
#include "shardwright/plan/direct.hpp"
#include "shardwright/plan/stepwise.hpp"

namespace shardwright {

/// Moves each element once, from a rank that has it to a rank that needs it. The default.
struct Direct {};

/// One collective on one mesh axis at a time, with padding, as PyTorch does. It rounds after each axis.
struct Stepwise {};

/// Stepwise, with Shard -> Shard as an all-gather and a cut in place of an all-to-all.
struct GatherThenCut {};

namespace detail {

template <class Planner>
inline constexpr bool is_stepwise = std::same_as<Planner, Stepwise> || std::same_as<Planner, GatherThenCut>;

template <class Planner>
inline constexpr const char* planner_name = std::same_as<Planner, Direct>     ? "Direct"
                                            : std::same_as<Planner, Stepwise> ? "Stepwise"
                                                                              : "GatherThenCut";

/// @pre `move.check(shape)` passed.
template <class Planner, bool MarksNative = true>
[[gnu::noinline]] constexpr Schedule schedule_of(const Move& move, const Dims& shape, int rank,
                                                 Arena* arena = nullptr) {
  if constexpr (is_stepwise<Planner>) {
    return StepwisePlanner::plan(move, shape, rank, arena, std::same_as<Planner, Stepwise>);
  } else {
    return direct_schedule<MeshRouting, MarksNative>(move, shape, rank, {}, arena);
  }
}

template <class From, class To, class Planner, int AxisCount, int DimCount>
constexpr bool move_fits() {
  constexpr bool is_planner = std::same_as<Planner, Direct> || is_stepwise<Planner>;
  static_assert(is_planner, "the planner is Direct, Stepwise or GatherThenCut.");
  if constexpr (sharding_fits<From, AxisCount, DimCount>())
    return sharding_fits<To, AxisCount, DimCount>() && is_planner;
  return false;
}

template <class From, class To>
constexpr Move move_between(const From& from, const To& to, const Grid& grid, int dims, bool floats = true) {
  return {layout_of(from, grid, dims), layout_of(to, grid, dims), floats};
}

}  // namespace detail

/// Stores only its inputs, and is empty if they are all constants. Every question is answered by deriving a
/// rank's schedule, in a constant expression as well as at run time.
template <class From, class To, class MeshType, class ShapeType, class Planner = Direct>
class Plan {
 public:
  constexpr Plan(const MeshType& mesh, const ShapeType& shape, From from, To to)
      : inputs_(mesh, shape, std::move(from), std::move(to)) {
    if constexpr (detail::move_fits<From, To, Planner, MeshType::axes, ShapeType::dims>())
      move_of(*this).check(detail::dims_of(shape));
  }

  constexpr MeshType mesh() const { return inputs_.template get<0>(); }
  constexpr ShapeType shape() const { return inputs_.template get<1>(); }
  constexpr From from() const { return inputs_.template get<2>(); }
  constexpr To to() const { return inputs_.template get<3>(); }

  /// What `rank` does. It has `rounds()`, and for each round `sends(round)` and `receives(round)`: a send has
  /// a `peer` and `elements`; a receive has `elements`, and `sources(receive)` that each have a `peer`.
  constexpr detail::Schedule schedule(int rank) const {
    const detail::Move move = move_of(*this);
    move.grid().check_rank(rank);
    return detail::schedule_of<Planner>(move, detail::dims_of(shape()), rank);
  }

  /// The same on every rank. A round may be all local.
  constexpr int rounds() const { return schedule(0).rounds(); }

  /// To and from other ranks, padding included.
  constexpr std::int64_t elements_sent(int rank) const { return schedule(rank).elements_sent(); }
  constexpr std::int64_t elements_received(int rank) const { return schedule(rank).elements_received(); }

  constexpr Steps steps() const
    requires detail::is_stepwise<Planner>
  {
    const detail::Move move = move_of(*this);
    return detail::steps_between(move.from, move.to, ShapeType::dims, std::same_as<Planner, Stepwise>);
  }

  friend constexpr detail::Move move_of(const Plan& plan) {
    return detail::move_between(plan.from(), plan.to(), detail::grid_of(plan.mesh()), ShapeType::dims);
  }

 private:
  [[no_unique_address]] detail::Pack<MeshType, ShapeType, From, To> inputs_;
};

template <class From, class To, class Planner = Direct, std::int64_t... M, std::int64_t... E>
constexpr auto make_plan(const Mesh<M...>& mesh, const Shape<E...>& shape,
                         From from = detail::constant_sharding<From>(),
                         To to = detail::constant_sharding<To>()) {
  return Plan<From, To, Mesh<M...>, Shape<E...>, Planner>(mesh, shape, std::move(from), std::move(to));
}

/// A stepwise planner's steps for a tensor of `Dims` dimensions, on any mesh and at any size.
template <class From, class To, int Dims, class Planner = Stepwise>
constexpr Steps steps_of(From from = detail::constant_sharding<From>(),
                         To to = detail::constant_sharding<To>()) {
  static_assert(detail::is_stepwise<Planner>, "steps_of: only Stepwise and GatherThenCut have steps.");
  if constexpr (detail::move_fits<From, To, Planner, detail::roles_of<From>.axes, Dims>()) {
    detail::Grid grid;
    grid.axes = From::axes;
    const detail::Move move = detail::move_between(from, to, grid, Dims);
    return detail::steps_between(move.from, move.to, Dims, std::same_as<Planner, Stepwise>);
  }
  return {};
}

}  // namespace shardwright
