// SPDX-License-Identifier: MIT
// A row-major grid of ranks.
#pragma once

#include <array>

#include "shardwright/core/extents.hpp"
#include "shardwright/core/list.hpp"

namespace shardwright {
namespace detail {

static_assert(max_axes <= max_dims, "a mesh's extents are kept in a Dims");

/// A set of mesh axes, one bit each.
using Axes = unsigned;
constexpr bool has_axis(Axes axes, int axis) { return (axes >> axis & 1U) != 0; }

/// A mesh as a plain value. A rank is the sum, over the axes, of its coordinate times the axis's stride; a
/// part of that sum is called an offset.
struct Grid {
  int axes = 0;
  int size = 1;
  int extent[max_axes] = {};
  int stride[max_axes] = {};

  constexpr Grid() = default;
  [[gnu::noinline]] constexpr explicit Grid(const Dims& extents) : axes(extents.count) {
    for (int axis = axes - 1; axis >= 0; --axis) {
      if (extents[axis] < 1) fail<ShapeError>({"mesh ", extents, ": every axis needs at least one rank."});
      if (saturated_product(size, extents[axis]) > max_ranks)
        fail<LimitError>({"mesh ", extents, " has more than the limit of ", max_ranks, " ranks."});
      stride[axis] = size;
      extent[axis] = static_cast<int>(extents[axis]);
      size *= extent[axis];
    }
  }

  constexpr Dims extents() const {
    Dims all{axes};
    for (int axis = 0; axis < axes; ++axis) all[axis] = extent[axis];
    return all;
  }

  constexpr int coordinate(int rank, int axis) const { return rank / stride[axis] % extent[axis]; }

  /// The part of `rank` that its coordinates on `some` make up.
  [[gnu::noinline]] constexpr int offset(int rank, Axes some) const {
    int total = 0;
    for (int axis = 0; some >> axis != 0; ++axis)
      if (has_axis(some, axis)) total += coordinate(rank, axis) * stride[axis];
    return total;
  }

  [[gnu::noinline]] constexpr int count(Axes some) const {
    int total = 1;
    for (int axis = 0; some >> axis != 0; ++axis)
      if (has_axis(some, axis)) total *= extent[axis];
    return total;
  }

  /// The offset of position `index`, in row-major order, of the grid that `some` span.
  [[gnu::noinline]] constexpr int nth_offset(Index index, Axes some) const {
    int total = 0;
    for (int axis = axes - 1; axis >= 0; --axis) {
      if (!has_axis(some, axis)) continue;
      total += static_cast<int>(index % extent[axis]) * stride[axis];
      index /= extent[axis];
    }
    return total;
  }

  /// Appends the ranks that differ from `rank` only on `some`, in ascending order.
  [[gnu::noinline]] constexpr void append_line(int rank, Axes some, List<int>& out) const {
    const int first = rank - offset(rank, some);
    for (int i = 0, n = count(some); i < n; ++i) out.push_back(first + nth_offset(i, some));
  }

  [[gnu::noinline]] constexpr void check_rank(int rank) const {
    if (rank < 0 || rank >= size)
      fail<UsageError>({"mesh ", extents(), " has no rank ", rank, ": its ranks are 0 to ", size - 1, "."});
  }
  [[gnu::cold, gnu::noinline]] constexpr void check_axis(int axis) const {
    if (axis < 0 || axis >= axes) fail<UsageError>({"mesh ", extents(), " has no axis ", axis, "."});
  }
};

}  // namespace detail

/// The sizes of a mesh's axes, each a constant or `dyn`. Ranks are numbered in row-major order.
/// `Mesh<2, dyn>{3}` and `Mesh<2, dyn>{2, 3}` are the same, and `Mesh{2, 3}` is a `Mesh<dyn, dyn>`.
template <std::int64_t... E>
class Mesh {
  static_assert(sizeof...(E) >= 1 && sizeof...(E) <= max_axes, "Mesh: a mesh has from 1 to 8 axes.");
  static_assert(((E >= 1 || E == dyn) && ...), "Mesh: an axis has at least one rank, or is dyn.");
  static_assert((1.0 * ... * static_cast<double>(E < 1 ? 1 : E)) <= max_ranks,
                "Mesh: a mesh has at most 2^20 ranks.");
  using Extents = detail::Extents<E...>;

 public:
  static constexpr int axes = sizeof...(E);
  static constexpr bool is_constant = Extents::dynamic_count == 0;
  using Coordinates = std::array<int, sizeof...(E)>;

  constexpr Mesh()
    requires is_constant
  = default;

  template <std::integral... Sizes>
    requires(detail::gives_extents<E...>(sizeof...(Sizes)))
  constexpr Mesh(Sizes... sizes) : Mesh(detail::make_dims(sizes...)) {}

  constexpr explicit Mesh(const detail::Dims& extents) : extents_(extents) { (void)grid(); }

  /// The number of ranks.
  constexpr int size() const { return static_cast<int>(extents_.values().product()); }

  /// A negative `axis` counts from the end, here and in `coordinate`.
  constexpr int extent(int axis) const {
    if (!detail::dim_exists(axis, axes)) grid().check_axis(axis);
    return static_cast<int>(extents_[detail::wrap_dim(axis, axes)]);
  }

  constexpr int coordinate(int rank, int axis) const {
    const detail::Grid all = grid();
    all.check_rank(rank);
    const int ranks = extent(axis);
    return rank / all.stride[detail::wrap_dim(axis, axes)] % ranks;
  }

  constexpr int rank_at(const Coordinates& coordinates) const {
    int rank = 0;
    int axis = 0;
    for (const int coordinate : coordinates) {
      if (coordinate < 0 || coordinate >= extent(axis))
        detail::fail<UsageError>(
            {"mesh ", extents_.values(), " has no coordinate ", coordinate, " on axis ", axis, "."});
      rank = rank * extent(axis++) + coordinate;
    }
    return rank;
  }

  friend constexpr bool operator==(const Mesh& a, const Mesh& b) {
    return a.extents_.values() == b.extents_.values();
  }

 private:
  constexpr detail::Grid grid() const { return detail::Grid(extents_.values()); }

  [[no_unique_address]] Extents extents_;
};

template <std::integral... Sizes>
Mesh(Sizes...) -> Mesh<detail::always_dyn<Sizes>...>;

/// A mesh of `Axes` run-time extents.
template <int Axes>
using DynMesh = typename detail::AllDyn<Mesh, Axes>::Type;

namespace detail {

template <Index... E>
[[gnu::noinline]] constexpr Grid grid_of(const Mesh<E...>& mesh) {
  Dims extents{Mesh<E...>::axes};
  for (int axis = 0; axis < extents.count; ++axis) extents[axis] = mesh.extent(axis);
  return Grid(extents);
}

/// The mesh that some axes of another span, in the order given.
template <class Whole, int... Axis>
struct SubMeshOf;
template <Index... E, int... Axis>
struct SubMeshOf<Mesh<E...>, Axis...> {
  using Type = Mesh<Extents<E...>::stated(Axis)...>;
};

}  // namespace detail
}  // namespace shardwright
