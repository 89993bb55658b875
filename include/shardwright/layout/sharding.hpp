// SPDX-License-Identifier: MIT
// Placements and shardings as types, and their way down to a Layout.
#pragma once

#include "shardwright/layout/cuts.hpp"
#include "shardwright/layout/layout.hpp"

namespace shardwright {

/// Every rank along the axis holds the same.
struct Replicate {};

/// Every rank along the axis holds one term; the tensor is their reduction.
template <class Reduction>
struct PartialOf {
  static_assert(detail::op_of<Reduction> != detail::Op::none,
                "PartialOf: the reduction is Sum, Avg, Max, Min or Product.");
};
using Partial = PartialOf<Sum>;

/// The axis cuts tensor dimension `Dim`, which counts from the end if negative.
template <int Dim, class Cut = Chunks>
struct Shard {
  static_assert(
      detail::AnyCut<Cut>,
      "Shard: the cut is Chunks, Units, Repeated, Sizes, Weights, BlockCyclic, Strided or Segments.");
  constexpr Shard() = default;
  constexpr Shard(Cut how) : cut(std::move(how)) {}

  [[no_unique_address]] Cut cut;
};

/// A Shard whose cut has run-time sizes: `shard<0>(Units{head_size})`.
template <int Dim, class Cut>
constexpr Shard<Dim, Cut> shard(Cut cut) {
  return {std::move(cut)};
}

/// As the last argument of a Sharding: all the mesh's axes, in the order in which they cut. FSDP over tensor
/// parallelism is `Sharding<Shard<0>, Shard<0>, CutOrder<1, 0>>`. Without it, lower axes cut first.
template <int... Axis>
struct CutOrder {};

namespace detail {

template <class Entry>
inline constexpr Role role_of = {};
template <class Reduction>
inline constexpr Role role_of<PartialOf<Reduction>> = {Kind::partial, 0, op_of<Reduction>};
template <int Dim, class C>
inline constexpr Role role_of<Shard<Dim, C>> = {Kind::shard, Dim};

template <class Entry>
inline constexpr bool is_placement = std::same_as<Entry, Replicate> || role_of<Entry>.kind != Kind::replicate;

template <class Entry, int Axes>
inline constexpr bool orders_axes = false;
template <int... Axis, int Axes>
inline constexpr bool orders_axes<CutOrder<Axis...>, Axes> =
    sizeof...(Axis) == Axes && ((Axis >= 0 && Axis < Axes) && ...) &&
    (0U | ... | (1U << (Axis & 31))) == (1U << Axes) - 1;

/// What the types of a sharding say, as a value.
struct Roles {
  int axes = 0;
  Role on[max_axes + 1] = {};
};

template <class... Entry>
constexpr bool entries_are_well_formed() {
  constexpr int axes = (0 + ... + (is_placement<Entry> ? 1 : 0));
  const bool orders[] = {false, orders_axes<Entry, axes>...};
  return axes >= 1 && axes <= max_axes && axes + (orders[sizeof...(Entry)] ? 1 : 0) == sizeof...(Entry);
}

}  // namespace detail

/// One placement per mesh axis, and then perhaps a CutOrder. It is an empty value unless a cut has run-time
/// sizes: `Sharding{Replicate{}, shard<0>(Units{head_size})}`.
template <class... Entry>
class Sharding {
  static_assert(
      detail::entries_are_well_formed<Entry...>(),
      "Sharding: it takes 1 to 8 placements (Shard<dim>, Replicate, Partial, PartialOf<op>), one per mesh "
      "axis, and then perhaps a CutOrder that names each axis once.");
  static_assert(
      detail::partials_commute(std::initializer_list<detail::Role>{detail::role_of<Entry>...}),
      "Sharding: these Partial ops do not commute, so the tensor's value would depend on the order of the "
      "axes. Only Sum and Avg go together.");

 public:
  static constexpr int axes = (0 + ... + (detail::is_placement<Entry> ? 1 : 0));

  constexpr Sharding() = default;
  constexpr Sharding(Entry... entries) : entries_(std::move(entries)...) {}

  /// The placement on mesh axis `Axis`.
  template <std::size_t Axis>
  constexpr decltype(auto) placement() const {
    return entries_.template get<Axis>();
  }

 private:
  [[no_unique_address]] detail::Pack<Entry...> entries_;
};

namespace detail {

template <class S>
inline constexpr bool is_sharding = false;
template <class... Entry>
inline constexpr bool is_sharding<Sharding<Entry...>> = true;

template <class S>
inline constexpr Roles roles_of = {};
template <class... Entry>
inline constexpr Roles roles_of<Sharding<Entry...>> = {Sharding<Entry...>::axes, {role_of<Entry>...}};

template <int Axes, class... Entry>
struct Replicas : Replicas<Axes - 1, Replicate, Entry...> {};
template <class... Entry>
struct Replicas<0, Entry...> {
  using Type = Sharding<Entry...>;
};

/// The default argument wherever a sharding can be passed as a value.
template <class S>
constexpr S constant_sharding() {
  static_assert(
      std::is_default_constructible_v<S>,
      "this sharding has a cut with dyn sizes, so its type is not enough. Pass it as an argument too.");
  if constexpr (std::is_default_constructible_v<S>) {
    return S{};
  } else {
    std::abort();
  }
}

constexpr bool dims_exist(const Roles& roles, int dims) {
  for (const Role& role : roles.on)
    if (role.kind == Kind::shard && !dim_exists(role.dim, dims)) return false;
  return true;
}

/// Whether `S` can place a tensor of `DimCount` dimensions on a mesh of `AxisCount` axes, or why not.
template <class S, int AxisCount, int DimCount>
constexpr bool sharding_fits() {
  static_assert(is_sharding<S>,
                "expected a Sharding<...>. Wrap even a single placement: Sharding<Shard<0>>.");
  constexpr bool axes_match = roles_of<S>.axes == AxisCount;
  static_assert(
      !is_sharding<S> || axes_match,
      "a Sharding needs exactly one placement for each axis of the mesh. Use Replicate on the others.");
  constexpr bool shards_exist = dims_exist(roles_of<S>, DimCount);
  static_assert(
      shards_exist,
      "a Shard<dim> names a dimension that the tensor does not have. dim counts tensor dimensions from 0; "
      "it is not a mesh axis.");
  return axes_match && shards_exist;
}

/// Compiled once for each kind of cut, and not for each sharding.
template <class C>
[[gnu::noinline]] constexpr void place_shard(Placement& placement, int dim, const C& cut) {
  placement.kind = Kind::shard;
  placement.dim = dim;
  placement.cut = cut_of(cut);
}

template <class Entry>
constexpr void apply_entry(Layout& layout, int axis, const Entry&, int) {
  static_cast<Role&>(layout.on[axis]) = role_of<Entry>;
}
template <int Dim, class C>
constexpr void apply_entry(Layout& layout, int axis, const Shard<Dim, C>& entry, int dims) {
  place_shard(layout.on[axis], wrap_dim(Dim, dims), entry.cut);
}
template <int... Axis>
constexpr void apply_entry(Layout& layout, int, const CutOrder<Axis...>&, int) {
  int turn = 0;
  ((layout.order[turn++] = Axis), ...);
}

template <class... Entry>
[[gnu::noinline]] constexpr Layout layout_of(const Sharding<Entry...>& sharding, const Grid& grid, int dims) {
  Layout layout{grid};
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    (apply_entry(layout, static_cast<int>(I), sharding.template placement<I>(), dims), ...);
  }(std::index_sequence_for<Entry...>{});
  return layout;
}

/// The layout of a tensor of `shape`, checked at compile time as far as the types tell, and then by value.
template <class S, class M, class ShapeType>
constexpr Layout checked_layout(const S& sharding, const M& mesh, const ShapeType& shape) {
  if constexpr (sharding_fits<S, M::axes, ShapeType::dims>()) {
    Layout layout = layout_of(sharding, grid_of(mesh), ShapeType::dims);
    check_layout(layout, dims_of(shape));
    return layout;
  } else {
    return Layout();
  }
}

}  // namespace detail

/// Replicate on each of `Axes` axes.
template <int Axes>
using Replicated = typename detail::Replicas<Axes>::Type;

}  // namespace shardwright
