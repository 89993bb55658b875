// SPDX-License-Identifier: MIT
// A strided window on memory that someone else owns.
#pragma once

#include <array>

#include "shardwright/core/shape.hpp"

namespace shardwright {

/// Strides count elements and may be negative; an input's may also be 0. A negative dimension counts from the
/// end. Element access is unchecked.
template <class T, int Dims>
class View {
  static_assert(Dims >= 0 && Dims <= max_dims, "View: a tensor has at most 8 dimensions.");

 public:
  using Element = T;
  static constexpr int dims = Dims;

  constexpr View() = default;

  constexpr View(T* data, const DynShape<Dims>& shape, const std::array<std::int64_t, Dims>& strides)
      : data_(data) {
    for (int dim = 0; dim < Dims; ++dim) {
      extent_[dim] = shape.extent(dim);
      stride_[dim] = strides[static_cast<std::size_t>(dim)];
    }
  }

  /// Row-major.
  constexpr View(T* data, const DynShape<Dims>& shape) : View(data, shape, {}) {
    const detail::Dims strides = detail::dims_of(shape).dense_strides();
    for (int dim = 0; dim < Dims; ++dim) stride_[dim] = strides[dim];
  }

  template <class Mutable>
    requires(std::same_as<const Mutable, T> && !std::same_as<Mutable, T>)
  SHARDWRIGHT_HOST_DEVICE constexpr View(const View<Mutable, Dims>& other) : data_(other.data()) {
    for (int dim = 0; dim < Dims; ++dim) {
      extent_[dim] = other.extent(dim);
      stride_[dim] = other.stride(dim);
    }
  }

  SHARDWRIGHT_HOST_DEVICE constexpr T* data() const { return data_; }
  SHARDWRIGHT_HOST_DEVICE constexpr std::int64_t extent(int dim) const {
    return extent_[detail::existing_dim(dim, Dims)];
  }
  SHARDWRIGHT_HOST_DEVICE constexpr std::int64_t stride(int dim) const {
    return stride_[detail::existing_dim(dim, Dims)];
  }
  constexpr DynShape<Dims> shape() const { return DynShape<Dims>(detail::dims_of(*this)); }

  SHARDWRIGHT_HOST_DEVICE constexpr std::int64_t size() const {
    std::int64_t total = 1;
    for (int dim = 0; dim < Dims; ++dim) total *= extent_[dim];
    return total;
  }

  template <std::integral... Indices>
    requires(sizeof...(Indices) == Dims)
  SHARDWRIGHT_HOST_DEVICE constexpr T& operator()(Indices... indices) const {
    const std::int64_t at[] = {static_cast<std::int64_t>(indices)..., 0};
    std::int64_t offset = 0;
    for (int dim = 0; dim < Dims; ++dim) offset += at[dim] * stride_[dim];
    return data_[offset];
  }

  /// `length` indices along `dim`, from `start`, `step` apart.
  constexpr View slice(int dim, std::int64_t start, std::int64_t length, std::int64_t step = 1) const {
    dim = detail::dim_of("slice", detail::dims_of(*this), dim, Dims);
    const std::int64_t extent = extent_[dim];
    if (start < 0 || length < 0 || step < 1 || start > extent ||
        (length > 0 && detail::saturated_product(length - 1, step) >= extent - start))
      detail::fail<ShapeError>({"slice: ", length, " indices from ", start, " in steps of ", step,
                                " do not fit dimension ", dim, " of shape ", detail::dims_of(*this), "."});
    View part = *this;
    part.extent_[dim] = length;
    if (length > 1) part.stride_[dim] *= step;
    if (part.size() > 0) part.data_ += start * stride_[dim];
    return part;
  }

  /// What lies at `index` along `dim`, without that dimension.
  constexpr auto select(int dim, std::int64_t index) const
    requires(Dims > 0)
  {
    View<T, Dims - 1> rest;
    rest.data_ = slice(dim, index, 1).data_;
    for (int from = 0, to = 0; from < Dims; ++from) {
      if (from == detail::wrap_dim(dim, Dims)) continue;
      rest.extent_[to] = extent_[from];
      rest.stride_[to++] = stride_[from];
    }
    return rest;
  }

  /// Dimension `d` of the result is dimension `order[d]` of this view.
  constexpr View permute(const std::array<int, Dims>& order) const {
    View turned = *this;
    unsigned seen = 0;
    int to = 0;
    for (const int named : order) {
      const int dim = detail::wrap_dim(named, Dims);
      if (!detail::dim_exists(named, Dims) || (seen >> dim & 1U) != 0)
        detail::fail<ShapeError>({"permute: the order must name each of ", Dims, " dimensions once; ", named,
                                  " is repeated or out of range."});
      seen |= 1U << dim;
      turned.extent_[to] = extent_[dim];
      turned.stride_[to++] = stride_[dim];
    }
    return turned;
  }

 private:
  template <class, int>
  friend class View;

  T* data_ = nullptr;
  std::int64_t extent_[Dims == 0 ? 1 : Dims] = {};
  std::int64_t stride_[Dims == 0 ? 1 : Dims] = {};
};

/// A row-major view of `data`.
template <class T, std::int64_t... E>
constexpr View<T, sizeof...(E)> make_view(T* data, const Shape<E...>& shape) {
  return {data, shape};
}

template <class T, std::int64_t... E>
constexpr View<T, sizeof...(E)> make_view(T* data, const Shape<E...>& shape,
                                          const std::array<std::int64_t, sizeof...(E)>& strides) {
  return {data, shape, strides};
}

}  // namespace shardwright
