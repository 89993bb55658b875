// SPDX-License-Identifier: MIT
// The plan that carries a gradient back through a redistribution.
#pragma once

#include "shardwright/plan/plan.hpp"

namespace shardwright {
namespace detail {

/// Every term of a Partial tensor gets the whole gradient, so Partial becomes Replicate, unless `Keep`.
template <bool Keep, class Entry>
constexpr auto gradient_entry(const Entry& entry) {
  if constexpr (role_of<Entry>.kind == Kind::partial && !Keep) {
    return Replicate{};
  } else {
    return entry;
  }
}

/// The sharding of the gradient of a tensor that is sharded as given, if it arrives sharded as `Arriving`.
template <class Arriving = void, class... Entry>
constexpr auto gradient_sharding(const Sharding<Entry...>& sharding) {
  return [&]<std::size_t... I>(std::index_sequence<I...>) {
    return Sharding{gradient_entry<(roles_of<Arriving>.on[I].kind == Kind::partial)>(
        sharding.template placement<I>())...};
  }(std::index_sequence_for<Entry...>{});
}

}  // namespace detail

/// The plan from `gradient`, the sharding in which the gradient of `forward`'s output arrives, to the
/// sharding of its input; there, Partial becomes Replicate unless the gradient is Partial on that axis too.
/// It carries the gradient of the whole tensor: nothing is divided for Avg or masked for Max.
template <class Gradient, class From, class To, class MeshType, class ShapeType, class Planner>
constexpr auto make_backward_plan(const Plan<From, To, MeshType, ShapeType, Planner>& forward,
                                  Gradient gradient = detail::constant_sharding<Gradient>()) {
  auto target = detail::gradient_sharding<Gradient>(forward.from());
  return make_plan<Gradient, decltype(target), Planner>(forward.mesh(), forward.shape(), std::move(gradient),
                                                        std::move(target));
}

/// The same for a gradient that is sharded like the output, with Replicate for Partial.
template <class From, class To, class MeshType, class ShapeType, class Planner>
constexpr auto make_backward_plan(const Plan<From, To, MeshType, ShapeType, Planner>& forward) {
  return make_backward_plan(forward, detail::gradient_sharding(forward.to()));
}

}  // namespace shardwright
