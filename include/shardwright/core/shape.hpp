// SPDX-License-Identifier: MIT
// A tensor's extents.
#pragma once

#include "shardwright/core/extents.hpp"

namespace shardwright {
namespace detail {

/// Refuses a negative extent, and a tensor whose elements or bytes do not fit 64-bit offsets.
[[gnu::noinline]] constexpr void check_shape(const Dims& shape, Index element_bytes = 1) {
  Index bytes = element_bytes;
  for (int dim = 0; dim < shape.count; ++dim) {
    if (shape[dim] < 0) fail<ShapeError>({"shape ", shape, " has a negative extent."});
    bytes = saturated_product(bytes, greater(shape[dim], 1));
  }
  if (bytes > max_elements)
    fail<LimitError>({"shape ", shape, " with ", element_bytes,
                      "-byte elements is too large for 64-bit offsets: the limit is 2^62 bytes."});
}

constexpr Index tensor_bytes(const Dims& shape, Index element_bytes) {
  check_shape(shape, element_bytes);
  return shape.product() * element_bytes;
}

}  // namespace detail

/// A tensor's extents, each a constant or `dyn`. `Shape<dyn, 8>{5}` and `Shape<dyn, 8>{5, 8}` are the same,
/// and `Shape{5, 8}` is a `Shape<dyn, dyn>`. `Shape<>` is a scalar's.
template <std::int64_t... E>
class Shape {
  static_assert(sizeof...(E) <= max_dims,
                "Shape: a tensor has at most 8 dimensions. Merge those that no axis cuts.");
  static_assert(((E >= 0 || E == dyn) && ...), "Shape: an extent is 0 or more, or dyn.");
  using Extents = detail::Extents<E...>;

 public:
  static constexpr int dims = sizeof...(E);
  static constexpr bool is_constant = Extents::dynamic_count == 0;

  /// Every `dyn` extent is 0.
  constexpr Shape() = default;

  template <std::integral... Sizes>
    requires(detail::gives_extents<E...>(sizeof...(Sizes)))
  constexpr Shape(Sizes... sizes) : Shape(detail::make_dims(sizes...)) {}

  /// Implicit unless a `dyn` extent has to match a constant.
  template <std::int64_t... Other>
    requires(sizeof...(Other) == dims && ((E == dyn || Other == dyn || E == Other) && ...))
  constexpr explicit(((E != dyn && Other == dyn) || ...)) Shape(const Shape<Other...>& other)
      : Shape(other.extents_.values()) {}

  constexpr explicit Shape(const detail::Dims& extents) : extents_(extents) {
    detail::check_shape(extents_.values());
  }

  /// A negative `dim` counts from the end.
  SHARDWRIGHT_HOST_DEVICE constexpr std::int64_t extent(int dim) const {
    return extents_[detail::existing_dim(dim, dims)];
  }

  /// The number of elements.
  SHARDWRIGHT_HOST_DEVICE constexpr std::int64_t size() const {
    std::int64_t total = 1;
    for (int dim = 0; dim < dims; ++dim) total *= extents_[dim];
    return total;
  }

  template <std::int64_t... Other>
  constexpr bool operator==(const Shape<Other...>& other) const {
    return extents_.values() == other.extents_.values();
  }

 private:
  template <std::int64_t...>
  friend class Shape;

  [[no_unique_address]] Extents extents_;
};

template <std::integral... Sizes>
Shape(Sizes...) -> Shape<detail::always_dyn<Sizes>...>;

/// A shape of `Dims` run-time extents.
template <int Dims>
using DynShape = typename detail::AllDyn<Shape, Dims>::Type;

namespace detail {

/// A shape or a view's extents as a value. A scalar counts as one element along one dimension.
template <class Shaped>
constexpr Dims dims_of(const Shaped& shaped) {
  Dims all{Shaped::dims == 0 ? 1 : Shaped::dims, {1}};
  for (int dim = 0; dim < Shaped::dims; ++dim) all[dim] = shaped.extent(dim);
  return all;
}

template <int Dim, int DimCount>
constexpr int checked_dim() {
  static_assert(dim_exists(Dim, DimCount),
                "the tensor has no such dimension. dim counts tensor dimensions from 0, or from the end if "
                "negative; it is not a mesh axis.");
  return dim_exists(Dim, DimCount) ? wrap_dim(Dim, DimCount) : 0;
}

}  // namespace detail
}  // namespace shardwright
