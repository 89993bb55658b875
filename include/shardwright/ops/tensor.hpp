// SPDX-License-Identifier: MIT
// Tensors: one rank's part of a global tensor, with what it takes to know which part.
#pragma once

#include "shardwright/comm/cache.hpp"
#include "shardwright/layout/local.hpp"
#include "shardwright/ops/call.hpp"

namespace shardwright {

/// One rank's own row-major array in a back end's memory, which is no part of a global tensor. Movable.
template <class T, int Dims, class Device>
class LocalTensor {
 public:
  LocalTensor() = default;

  /// Not collective.
  [[gnu::noinline]] LocalTensor(const Device& mesh, const DynShape<Dims>& shape, bool zeroed = true)
      : memory_(mesh.backend(), mesh.cache().cache.get(), mesh.options().cache_bytes,
                detail::tensor_bytes(detail::dims_of(shape), sizeof(T)), alignof(T), zeroed),
        view_(reinterpret_cast<T*>(memory_.data()), shape) {
    detail::is_element<T>();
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

  View<T, Dims> local() SHARDWRIGHT_LIFETIME_BOUND { return view_; }
  View<const T, Dims> local() const SHARDWRIGHT_LIFETIME_BOUND { return view_; }

 private:
  detail::TensorMemory<typename Device::Backend> memory_;
  View<T, Dims> view_;
};

namespace detail {

/// What one rank holds of a tensor. The results of one plan share it.
struct Holdings {
  Dims extents;
  Holding along[max_dims];
};
using SharedHoldings = std::shared_ptr<const Holdings>;

[[gnu::noinline]] inline SharedHoldings holdings_of(const Layout& layout, const Dims& shape, Index width,
                                                    int rank) {
  check_shape(shape, width);
  auto holdings = std::make_shared<Holdings>();
  holdings->extents = shape;
  for (int dim = 0; dim < shape.count; ++dim) {
    holdings->along[dim] = holding_of(layout, dim, shape[dim], rank);
    holdings->extents[dim] = holdings->along[dim].extent;
  }
  return holdings;
}

/// All of a Tensor that does not depend on its sharding's type, and so is compiled once for all shardings.
template <class T, int DimCount, class Device>
struct TensorPart {
  /// Over `borrowed` if there is one, and else in new memory.
  [[gnu::noinline]] TensorPart(const Device& device, const SharedHoldings& held, const Dims& shape,
                               const View<T, DimCount>* borrowed, bool zeroed)
      : mesh(device),
        holdings(held),
        values(borrowed == nullptr
                   ? LocalTensor<T, DimCount, Device>(mesh, DynShape<DimCount>(held->extents), zeroed)
                   : LocalTensor<T, DimCount, Device>(*borrowed)) {
    if (borrowed != nullptr && dims_of(*borrowed) != held->extents)
      fail<ShapeError>({"from_local, rank ", mesh.rank(), " of ", mesh.size(), ": the view has shape ",
                        dims_of(*borrowed), ", but this rank's part of ", shape, " has shape ", held->extents,
                        ". Size it with local_shape, or state the sizes with Sizes."});
  }
  TensorPart(TensorPart&&) noexcept = default;
  TensorPart& operator=(TensorPart&&) noexcept = default;
  [[gnu::noinline]] ~TensorPart() = default;

  [[gnu::noinline]] Index global_index(int dim, Index index) const {
    if (!dim_exists(dim, DimCount) || index < 0 || index >= values.local().extent(dim))
      fail<ShapeError>({"global_index: rank ", mesh.rank(), " holds shape ", dims_of(values.local()),
                        ", which has no index ", index, " along dimension ", dim, "."});
    return holdings->along[wrap_dim(dim, DimCount)].global_index(index);
  }

  Device mesh;
  SharedHoldings holdings;
  LocalTensor<T, DimCount, Device> values;
};

}  // namespace detail

/// Its views stay valid through a move, and until it is destroyed. It keeps its mesh's connection alive.
template <class T, class S, class ShapeType, class Device>
class Tensor {
 public:
  static constexpr int dims = ShapeType::dims;

  /// For the library's own use; see `make_tensor` and `from_local`.
  Tensor(const Device& mesh, const ShapeType& shape, S sharding, const View<T, dims>* borrowed, bool zeroed)
      : shape_(shape),
        sharding_(std::move(sharding)),
        part_(mesh,
              detail::holdings_of(detail::checked_layout(sharding_, mesh.grid(), shape),
                                  detail::dims_of(shape), sizeof(T), mesh.rank()),
              detail::dims_of(shape), borrowed, zeroed) {}
  /// For the library's own use: a result, whose sharding has been checked.
  Tensor(const Device& mesh, const ShapeType& shape, S sharding, const detail::SharedHoldings& holdings)
      : shape_(shape),
        sharding_(std::move(sharding)),
        part_(mesh, holdings, detail::dims_of(shape), nullptr, false) {}

  /// This rank's part.
  View<T, dims> local() SHARDWRIGHT_LIFETIME_BOUND { return part_.values.local(); }
  View<const T, dims> local() const SHARDWRIGHT_LIFETIME_BOUND { return part_.values.local(); }

  const Device& mesh() const SHARDWRIGHT_LIFETIME_BOUND { return part_.mesh; }
  /// The global shape.
  const ShapeType& shape() const SHARDWRIGHT_LIFETIME_BOUND { return shape_; }
  const S& sharding() const SHARDWRIGHT_LIFETIME_BOUND { return sharding_; }

  /// The global index along `dim` of this rank's `index`.
  std::int64_t global_index(int dim, std::int64_t index) const { return part_.global_index(dim, index); }

 private:
  ShapeType shape_;
  S sharding_;
  detail::TensorPart<T, dims, Device> part_;
};

/// A tensor that owns its part, all zero bytes. Not collective.
template <class T, class S, class Device, std::int64_t... E>
Tensor<T, S, Shape<E...>, Device> make_tensor(const Device& mesh, const Shape<E...>& shape,
                                              S sharding = detail::constant_sharding<S>()) {
  return {mesh, shape, std::move(sharding), nullptr, true};
}

/// A tensor over the caller's memory, which must outlive it. Not collective.
/// @throws ShapeError if `local` is not this rank's part of `shape`.
template <class S, class T, class Device, std::int64_t... E>
Tensor<T, S, Shape<E...>, Device> from_local(const Device& mesh, const Shape<E...>& shape,
                                             View<T, int{sizeof...(E)}> local,
                                             S sharding = detail::constant_sharding<S>()) {
  return {mesh, shape, std::move(sharding), &local, false};
}

}  // namespace shardwright
