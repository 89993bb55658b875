// SPDX-License-Identifier: MIT
// Moving a tensor from one sharding to another: prepared for a hot loop, or in one go.
#pragma once

#include "shardwright/ops/prepared.hpp"
#include "shardwright/ops/tensor.hpp"
#include "shardwright/plan/backward.hpp"
#include "shardwright/plan/constant.hpp"
#include "shardwright/plan/text.hpp"

namespace shardwright {
namespace detail {

template <class T, class From, class To, class Planner>
struct MoveArithmetic {
  static constexpr Needs most = needs_between(roles_of<From>.on, roles_of<To>.on, true);
  static constexpr Op hardest = most.reduction == Op::none && most.any() ? Op::sum : most.reduction;
  static constexpr bool valid = is_reducible<T, hardest>();
  static constexpr Needs needs =
      valid ? needs_between(roles_of<From>.on, roles_of<To>.on, is_stepwise<Planner>&& divides_evenly<T>)
            : Needs{};
  using Type = Arithmetic<T, needs.reduction, needs.averages, needs.splits, needs.fills>;
};

}  // namespace detail

/// What `prepare` returns: `call(in, out)`, `call(in, out, shape)`, `call.start(...)` and
/// `call.workspace_bytes()`.
template <class T, class From, class To, class ShapeType, class Device, class Planner = Direct>
using Redistribution = detail::Prepared<T, ShapeType, typename Device::Backend, Planner,
                                        typename detail::MoveArithmetic<T, From, To, Planner>::Type>;

namespace detail {

template <class Planner>
[[gnu::noinline]] Recipe redistribution_recipe(Move&& move, const Dims& shape, bool resizable) {
  Signature signature(std::same_as<Planner, Direct>     ? "redistribute #"
                      : std::same_as<Planner, Stepwise> ? "redistribute # by Stepwise"
                                                        : "redistribute # by GatherThenCut");
  signature.add_layouts(move.from, move.to);
  return {signature, std::move(move), shape, resizable};
}

/// Those of a sharding that has any beside its type.
template <class S, class MeshType>
void add_values(CallKey& key, [[maybe_unused]] const S& sharding, [[maybe_unused]] const MeshType& mesh) {
  if constexpr (!std::is_default_constructible_v<S>)
    for_each_value(layout_of(sharding, grid_of(mesh), key.shape.count),
                   [&](Index value) { key.layouts.push_back(value); });
}

template <class T, class Planner, class From, class To, class ShapeType, class Device>
auto plan_redistribution(const Device& mesh, const Options& options, const ShapeType& shape, const From& from,
                         const To& to, bool resizable) {
  using Constant = ConstantPlan<From, To, typename Device::Grid, ShapeType, Planner, divides_evenly<T>>;
  if constexpr (!move_fits<From, To, Planner, Device::axes, ShapeType::dims>()) {
    return std::shared_ptr<MoveCall<typename Device::Backend>>();
  } else {
    Recipe recipe = redistribution_recipe<Planner>(
        move_between(from, to, grid_of(mesh.grid()), ShapeType::dims, divides_evenly<T>), dims_of(shape),
        resizable);
    using Stored = std::conditional_t<Constant::is_stored(), Constant, void>;
    return prepare_move<Planner, Stored>(mesh.backend(), options, std::move(recipe), element_type<T>);
  }
}

}  // namespace detail

/// Plans a redistribution and allocates all that it needs. Calls may then bring any shape that is nowhere
/// larger than `shape`, as far as its extents are `dyn`. Collective: ranks prepare in the same order.
template <class T, class From, class To, class Planner = Direct, class Device, std::int64_t... E>
Redistribution<T, From, To, Shape<E...>, Device, Planner> prepare(
    const Device& mesh, const Shape<E...>& shape, const From& from = detail::constant_sharding<From>(),
    const To& to = detail::constant_sharding<To>()) {
  return Redistribution<T, From, To, Shape<E...>, Device, Planner>(detail::plan_redistribution<T, Planner>(
      mesh, mesh.options(), shape, from, to, !Shape<E...>::is_constant));
}

/// The same from a plan, such as `make_backward_plan`'s.
template <class T, class Device, class From, class To, class MeshType, class ShapeType, class Planner>
Redistribution<T, From, To, ShapeType, Device, Planner> prepare(
    const Device& mesh, const Plan<From, To, MeshType, ShapeType, Planner>& plan) {
  const detail::Dims planned = detail::grid_of(plan.mesh()).extents();
  const detail::Dims given = detail::grid_of(mesh.grid()).extents();
  if (planned != given)
    detail::fail<UsageError>({"prepare: the plan is for mesh ", planned, ", not for mesh ", given, "."});
  return prepare<T, From, To, Planner>(mesh, plan.shape(), plan.from(), plan.to());
}

/// `x` with sharding `To`, in new memory. Collective, and complete on return on every back end.
template <class To, class Planner = Direct, class T, class From, class ShapeType, class Device>
Tensor<std::remove_const_t<T>, To, ShapeType, Device> redistribute(
    const Tensor<T, From, ShapeType, Device>& x, To to = detail::constant_sharding<To>(),
    const detail::ResourcesOf<Device>& with = {}) {
  using Element = std::remove_const_t<T>;
  detail::Refusal refusal(x.mesh().backend());
  using Call = Redistribution<Element, From, To, ShapeType, Device, Planner>;
  detail::CallKey key{&detail::call_kind<Element, From, To, ShapeType, Device, Planner>,
                      detail::dims_of(x.shape())};
  if constexpr (detail::move_fits<From, To, Planner, Device::axes, ShapeType::dims>()) {
    detail::add_values(key, x.sharding(), x.mesh().grid());
    detail::add_values(key, to, x.mesh().grid());
  }
  auto planned = detail::one_shot_call(x.mesh(), key, with.workspace, [&](const Options& options) {
    return detail::plan_redistribution<Element, Planner>(x.mesh(), options, x.shape(), x.sharding(), to,
                                                         false);
  });
  Tensor<Element, To, ShapeType, Device> y(x.mesh(), x.shape(), std::move(to), planned->result_holdings());
  refusal.dismiss();
  detail::run_to_end<typename Device::Backend>(Call(std::move(planned)), x.local(), y.local(), with);
  return y;
}

/// Carries `gradient` back through a redistribution whose input had sharding `From`; see
/// `make_backward_plan`.
template <class From, class Planner = Direct, class T, class Gradient, class ShapeType, class Device>
auto redistribute_backward(const Tensor<T, Gradient, ShapeType, Device>& gradient,
                           const From& from = detail::constant_sharding<From>(),
                           const detail::ResourcesOf<Device>& with = {}) {
  auto target = detail::gradient_sharding<Gradient>(from);
  return redistribute<decltype(target), Planner>(gradient, std::move(target), with);
}

/// The whole tensor, reduced, on every rank. Collective.
template <class T, class S, class ShapeType, class Device>
Tensor<std::remove_const_t<T>, Replicated<Device::axes>, ShapeType, Device> full_tensor(
    const Tensor<T, S, ShapeType, Device>& x, const detail::ResourcesOf<Device>& with = {}) {
  return redistribute<Replicated<Device::axes>>(x, Replicated<Device::axes>(), with);
}

/// Each rank cuts its part from its own copy of the `whole` tensor; nothing travels. Collective.
template <class S, class T, int Dims, class Device>
Tensor<std::remove_const_t<T>, S, DynShape<Dims>, Device> distribute(
    const Device& mesh, View<T, Dims> whole, S sharding = detail::constant_sharding<S>(),
    const detail::ResourcesOf<Device>& with = {}) {
  return redistribute<S>(from_local<Replicated<Device::axes>>(mesh, whole.shape(), whole),
                         std::move(sharding), with);
}

/// Sends each rank its part of `whole`, which is read only on the rank at `source`; the others may pass an
/// empty view. Collective.
template <class S, class T, class Device, std::int64_t... E>
Tensor<std::remove_const_t<T>, S, Shape<E...>, Device> distribute(
    const Device& mesh, const Shape<E...>& shape, View<T, int{sizeof...(E)}> whole,
    const typename Device::Grid::Coordinates& source, S sharding = detail::constant_sharding<S>(),
    const detail::ResourcesOf<Device>& with = {}) {
  using namespace detail;
  using Element = std::remove_const_t<T>;
  Refusal refusal(mesh.backend());
  Tensor<Element, S, Shape<E...>, Device> y(mesh, shape, std::move(sharding), nullptr, false);
  Move move{Layout(grid_of(mesh.grid())), checked_layout(y.sharding(), mesh.grid(), shape)};
  const int root = mesh.grid().rank_at(source);
  for (int axis = 0; axis < Device::axes; ++axis)
    move.from.on[axis] = Placement::only_at(mesh.grid().coordinate(root, axis));
  Redistribution<Element, Replicated<Device::axes>, S, Shape<E...>, Device> call(prepare_move<Direct>(
      mesh.backend(), one_shot(mesh.options(), with.workspace),
      redistribution_recipe<Direct>(std::move(move), dims_of(shape), false), element_type<T>));
  refusal.dismiss();
  call.start(whole, y.local(), with).wait();
  return y;
}

// The same with resources, for a sharding that has no run-time values.

template <class To, class Planner = Direct, class T, class From, class ShapeType, class Device>
auto redistribute(const Tensor<T, From, ShapeType, Device>& x, const detail::ResourcesOf<Device>& with) {
  return redistribute<To, Planner>(x, detail::constant_sharding<To>(), with);
}
template <class From, class Planner = Direct, class T, class Gradient, class ShapeType, class Device>
auto redistribute_backward(const Tensor<T, Gradient, ShapeType, Device>& gradient,
                           const detail::ResourcesOf<Device>& with) {
  return redistribute_backward<From, Planner>(gradient, detail::constant_sharding<From>(), with);
}
template <class S, class T, int Dims, class Device>
auto distribute(const Device& mesh, View<T, Dims> whole, const detail::ResourcesOf<Device>& with) {
  return distribute<S>(mesh, whole, detail::constant_sharding<S>(), with);
}
template <class S, class T, class Device, std::int64_t... E>
auto distribute(const Device& mesh, const Shape<E...>& shape, View<T, int{sizeof...(E)}> whole,
                const typename Device::Grid::Coordinates& source, const detail::ResourcesOf<Device>& with) {
  return distribute<S>(mesh, shape, whole, source, detail::constant_sharding<S>(), with);
}

}  // namespace shardwright
