// SPDX-License-Identifier: MIT
// What a reshard's call is given for each tensor: its memory, with the element type as a value.
#pragma once

#include "shardwright/layout/dynamic.hpp"
#include "shardwright/ops/call.hpp"

namespace shardwright {

/// An element type as a value.
class DynElement {
 public:
  template <class T>
  static DynElement of() {
    detail::is_element<T>();
    return DynElement(detail::element_type<T>);
  }
  /// Of which only the size is known, so it can be moved but not reduced or converted.
  static DynElement bytes(std::int64_t size) {
    if (size < 1) detail::fail<UsageError>({"DynElement: an element has 1 byte or more, not ", size, "."});
    return DynElement({detail::Family::opaque, size});
  }

  std::int64_t size() const { return inside_.bytes; }

 private:
  explicit DynElement(const detail::ElementType& type) : inside_(type) {}

  friend detail::Inside;
  detail::ElementType inside_;
};

/// A rank's part of one tensor: a View, or bytes that hold it in row-major order. An empty one will do where
/// the rank holds nothing.
class DynView {
 public:
  DynView() = default;
  template <class T, int Dims>
  DynView(const View<T, Dims>& view)
      : inside_{detail::buffer_of(view), detail::element_type<T>, -1, std::is_const_v<T>} {}
  /// Such as a span or a vector of std::byte.
  template <class Bytes>
    requires std::convertible_to<Bytes, std::span<const std::byte>> && std::ranges::borrowed_range<Bytes>
  DynView(Bytes&& bytes)  // NOLINT(bugprone-forwarding-reference-overload): a DynView is no range
      : inside_{{const_cast<std::byte*>(std::data(bytes))},
                {},
                std::ssize(bytes),
                std::is_const_v<std::remove_pointer_t<decltype(std::data(bytes))>>} {}
  /// Strides count elements; by default it is row-major.
  template <class Data>
  DynView(Data* data, const DynElement& element, const std::vector<std::int64_t>& shape,
          const std::vector<std::int64_t>& strides = {})
      : inside_{{static_cast<std::byte*>(const_cast<void*>(static_cast<const void*>(data))),
                 detail::dims_from(shape, "a view")},
                detail::Inside::of(element),
                -1,
                std::is_const_v<Data>} {
    if (!strides.empty() && strides.size() != shape.size())
      detail::fail<ShapeError>(
          {"DynView: there are ", strides.size(), " strides for ", shape.size(), " dimensions."});
    inside_.buffer.strides = inside_.buffer.extents.dense_strides();
    std::ranges::copy(strides, inside_.buffer.strides.at);
  }

  /// A part whose dimension `dim` is paged. The `pool` has two dimensions in its place, for the blocks and
  /// for the indices in a block, and the part lies in the blocks that the `table` names, in that order. The
  /// table is in the host's memory. Each call reads it before it returns, and no further than the part needs.
  static DynView paged(const DynView& pool, int dim, std::span<const std::int32_t> table) {
    const detail::Dims& extents = pool.inside_.buffer.extents;
    if (pool.inside_.bytes >= 0 || pool.inside_.paged_dim >= 0 || !detail::dim_exists(dim, extents.count - 1))
      detail::fail<ShapeError>(
          {"DynView::paged: the pool must be a plain view with a shape, whose dimensions ", dim,
           " and the next are its blocks and their indices. It has shape ", extents, "."});
    DynView view = pool;
    view.inside_.paged_dim = detail::wrap_dim(dim, extents.count - 1);
    view.inside_.table = table.data();
    view.inside_.table_size = std::ssize(table);
    return view;
  }

  friend bool operator==(const DynView&, const DynView&) = default;

 private:
  struct Memory {
    detail::Buffer buffer;
    detail::ElementType type;
    std::int64_t bytes = 0;  ///< -1 for a View
    bool is_const = false;
    int paged_dim = -1;
    const std::int32_t* table = nullptr;
    std::int64_t table_size = 0;

    friend bool operator==(const Memory&, const Memory&) = default;
  };

  friend detail::Inside;
  Memory inside_;
};

}  // namespace shardwright
