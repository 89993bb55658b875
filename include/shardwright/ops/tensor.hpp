// SPDX-License-Identifier: MIT
// Tensors: one rank's part of a global tensor, with what it takes to know which part.
#pragma once

#include "shardwright/layout/local.hpp"
#include "shardwright/ops/call.hpp"

namespace shardwright {

/// A row-major array in a back end's memory that belongs to one rank and is no part of a global tensor.
/// Movable.
template <class T, int Dims, class Device>
class LocalTensor {
 public:
  LocalTensor() = default;

  /// Not collective.
  LocalTensor(const Device& mesh, const DynShape<Dims>& shape, bool zeroed = true) {
    detail::is_element<T>();
    memory_ =
        mesh.backend().allocate(detail::tensor_bytes(detail::dims_of(shape), sizeof(T)), alignof(T), zeroed);
    view_ = {reinterpret_cast<T*>(memory_.data()), shape};
  }

  /// Owns nothing.
  explicit LocalTensor(View<T, Dims> borrowed) : view_(borrowed) {}

  LocalTensor(LocalTensor&& other) noexcept
      : memory_(std::move(other.memory_)), view_(std::exchange(other.view_, {})) {}
  LocalTensor& operator=(LocalTensor&& other) noexcept {
    memory_ = std::move(other.memory_);
    view_ = std::exchange(other.view_, {});
    return *this;
  }

  View<T, Dims> local() { return view_; }
  View<const T, Dims> local() const { return view_; }

 private:
  typename Device::Backend::Memory memory_;
  View<T, Dims> view_;
};

/// Movable; its views stay valid through a move, and until it is destroyed. It keeps its mesh's connection
/// alive.
template <class T, class S, class ShapeType, class Device>
class Tensor {
 public:
  static constexpr int dims = ShapeType::dims;

  /// For the library's own use; see `make_tensor` and `from_local`.
  Tensor(Device mesh, const ShapeType& shape, S sharding, LocalTensor<T, dims, Device> part)
      : mesh_(std::move(mesh)), shape_(shape), sharding_(std::move(sharding)), part_(std::move(part)) {
    const detail::Layout layout = detail::checked_layout(sharding_, mesh_.grid(), shape);
    for (int dim = 0; dim < dims; ++dim)
      holdings_[dim] = detail::holding_of(layout, dim, shape.extent(dim), mesh_.rank());
  }

  /// This rank's part.
  View<T, dims> local() { return part_.local(); }
  View<const T, dims> local() const { return part_.local(); }

  const Device& mesh() const { return mesh_; }
  /// The global shape.
  const ShapeType& shape() const { return shape_; }
  const S& sharding() const { return sharding_; }

  /// The global index along `dim` of this rank's `index`.
  std::int64_t global_index(int dim, std::int64_t index) const {
    if (dim < 0 || dim >= dims || index < 0 || index >= holdings_[dim].extent)
      detail::fail<ShapeError>({"global_index: rank ", mesh_.rank(), " holds shape ",
                                detail::dims_of(local()), ", which has no index ", index, " along dimension ",
                                dim, "."});
    return holdings_[dim].global_index(index);
  }

 private:
  Device mesh_;
  ShapeType shape_;
  S sharding_;
  LocalTensor<T, dims, Device> part_;
  detail::Holding holdings_[dims == 0 ? 1 : dims];
};

namespace detail {

template <class T, class S, class ShapeType, class Device>
Tensor<T, S, ShapeType, Device> allocate_tensor(const Device& mesh, const ShapeType& shape, S sharding,
                                                bool zeroed) {
  check_shape(dims_of(shape), sizeof(T));
  LocalTensor<T, ShapeType::dims, Device> part(mesh, local_shape(mesh.grid(), shape, mesh.rank(), sharding),
                                               zeroed);
  return {mesh, shape, std::move(sharding), std::move(part)};
}

}  // namespace detail

/// A tensor that owns its part, all zero bytes. Not collective.
template <class T, class S, class Device, std::int64_t... E>
Tensor<T, S, Shape<E...>, Device> make_tensor(const Device& mesh, const Shape<E...>& shape,
                                              S sharding = detail::constant_sharding<S>()) {
  return detail::allocate_tensor<T>(mesh, shape, std::move(sharding), true);
}

/// A tensor over the caller's memory, which must outlive it. Not collective.
/// @throws ShapeError if `local` is not this rank's part of `shape`.
template <class S, class T, class Device, std::int64_t... E>
Tensor<T, S, Shape<E...>, Device> from_local(const Device& mesh, const Shape<E...>& shape,
                                             View<T, int{sizeof...(E)}> local,
                                             S sharding = detail::constant_sharding<S>()) {
  detail::check_shape(detail::dims_of(shape), sizeof(T));
  const detail::Dims expected = detail::dims_of(local_shape(mesh.grid(), shape, mesh.rank(), sharding));
  if (detail::dims_of(local) != expected)
    detail::fail<ShapeError>({"from_local, rank ", mesh.rank(), " of ", mesh.size(), ": the view has shape ",
                              detail::dims_of(local), ", but this rank's part of ", detail::dims_of(shape),
                              " has shape ", expected,
                              ". Size it with local_shape, or state the sizes with Sizes."});
  return {mesh, shape, std::move(sharding), LocalTensor<T, sizeof...(E), Device>(local)};
}

}  // namespace shardwright
