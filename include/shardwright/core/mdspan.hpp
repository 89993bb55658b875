// SPDX-License-Identifier: MIT
// Views from and to anything shaped like std::mdspan. No mdspan header is needed, and nothing is copied.
#pragma once

#include <utility>

#include "shardwright/core/buffer.hpp"

namespace shardwright {
namespace detail {

template <class M>
concept MdspanLike = requires(const M& span) {
  typename M::element_type;
  M::rank();
  span.data_handle();
  span.extent(0);
};

/// Whether a pointer and strides say all that there is to say of `M`'s elements. If not, it says why.
template <class M>
constexpr bool is_plain_mdspan() {
  using T = typename M::element_type;
  using Handle = typename M::data_handle_type;  // it may be a restrict pointer
  constexpr bool in_memory = std::is_convertible_v<Handle, T*> && std::is_convertible_v<T*, Handle> &&
                             std::same_as<typename M::reference, T&>;
  static_assert(in_memory,
                "this mdspan's accessor does not give plain references through a plain pointer, so a "
                "View would see other values. Convert the mdspan that it wraps.");
  static_assert(M::is_always_strided(), "this mdspan's layout has no strides, so no View can describe it.");
  return in_memory && M::is_always_strided();
}

template <class M, std::size_t... Dim>
constexpr auto view_of_mdspan(const M& span, std::index_sequence<Dim...>) {
  const DynShape<sizeof...(Dim)> shape(Dims{sizeof...(Dim), {static_cast<Index>(span.extent(Dim))...}});
  typename M::element_type* first = span.data_handle();
  if constexpr (requires { span.mapping(); })  // a layout of the caller's own may start at an offset
    if (shape.size() > 0) first += span.mapping()((static_cast<void>(Dim), 0)...);
  return make_view(first, shape, {static_cast<Index>(span.stride(Dim))...});
}

/// Refuses a view whose offsets are not all different and within [0, most].
inline void check_mdspan_offsets(const Buffer& view, Index most) {
  const bool empty = view.extents.product() == 0;
  Index span = empty ? 0 : 1;
  for (int dim = 0; dim < view.extents.count; ++dim) {
    const Index steps = empty ? 0 : view.extents[dim] - 1;
    if (steps > 0 && view.strides[dim] < 0)
      fail<ShapeError>(
          {"to_mdspan: the view has strides ", view.strides, ", but an mdspan has no negative ones."});
    const Index reach = steps > 0 ? saturated_product(steps, view.strides[dim]) : 0;
    if (view.extents[dim] > most || reach > most - span)
      fail<LimitError>({"to_mdspan: a view of shape ", view.extents, " with strides ", view.strides,
                        " does not fit an index type that ends at ", most, ". Use 64-bit extents."});
    span += reach;
  }
  if (Footprint(view, 1).overlaps_itself())
    fail<ShapeError>({"to_mdspan: a view of shape ", view.extents, " with strides ", view.strides,
                      " may name one element twice, which an mdspan must not."});
}

template <class M, class T, std::size_t... Dim>
M mdspan_of(const View<T, sizeof...(Dim)>& view, std::index_sequence<Dim...>) {
  using Size = typename M::index_type;
  using Mapping = typename M::mapping_type;
  constexpr Index most =
      sizeof(Size) >= 8 ? INT64_MAX : (Index{1} << (8 * sizeof(Size) - std::is_signed_v<Size>) % 64) - 1;
  constexpr Dims stated{sizeof...(Dim), {static_cast<Index>(M::static_extent(Dim))...}};  // -1 if dynamic

  const Buffer buffer = buffer_of(view);
  for (int dim = 0; dim < stated.count; ++dim)
    if (stated[dim] >= 0 && stated[dim] != buffer.extents[dim])
      fail<ShapeError>({"to_mdspan: the view has shape ", buffer.extents,
                        ", but the mdspan's type fixes extent ", dim, " at ", stated[dim], "."});
  check_mdspan_offsets(buffer, most);

  // A stride that is never stepped along may be anything in a View, but must be positive in an mdspan.
  [[maybe_unused]] const auto matters = [&](int dim) { return view.size() > 0 && view.extent(dim) > 1; };
  const typename M::extents_type extents(static_cast<Size>(view.extent(Dim))...);
  if constexpr (requires(const Mapping& any) { Mapping(any.extents(), any.strides()); }) {
    using Strides = std::remove_cvref_t<decltype(std::declval<Mapping>().strides())>;  // its library's array
    const Strides strides{static_cast<Size>(matters(Dim) ? view.stride(Dim) : 1)...};
    return M(view.data(), Mapping(extents, strides));
  } else {
    const Mapping mapping(extents);
    const Dims fixed{sizeof...(Dim), {static_cast<Index>(mapping.stride(Dim))...}};
    if (((matters(Dim) && fixed[Dim] != view.stride(Dim)) || ...))
      fail<ShapeError>({"to_mdspan: the view has strides ", buffer.strides, ", but the mdspan's layout has ",
                        fixed, " for shape ", buffer.extents, ". Use layout_stride."});
    return M(view.data(), mapping);
  }
}

}  // namespace detail

/// A view of the same elements as `span`: a `std::mdspan`, `cuda::std::mdspan` or the like.
template <detail::MdspanLike M>
constexpr View<typename M::element_type, int{M::rank()}> make_view(const M& span) {
  if constexpr (detail::is_plain_mdspan<M>()) {
    return detail::view_of_mdspan(span, std::make_index_sequence<M::rank()>{});
  } else {
    return {};
  }
}

/// An `M` over the same elements as `view`.
/// @throws ShapeError if `M`'s constant extents or its layout cannot describe the view.
/// @throws LimitError if its index type is too small.
template <detail::MdspanLike M, class T, int Dims>
M to_mdspan(const View<T, Dims>& view) {
  constexpr bool same_rank = M::rank() == Dims;
  static_assert(same_rank, "to_mdspan: the mdspan's rank must be the view's number of dimensions.");
  constexpr bool same_element =
      std::same_as<typename M::element_type, T> || std::same_as<typename M::element_type, const T>;
  static_assert(same_element,
                "to_mdspan: the mdspan's element type must be the view's, and const if that is.");
  if constexpr (same_rank && same_element && detail::is_plain_mdspan<M>()) {
    return detail::mdspan_of<M>(view, std::make_index_sequence<Dims>{});
  } else {
    std::abort();
  }
}

}  // namespace shardwright
