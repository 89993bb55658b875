// SPDX-License-Identifier: MIT
// What a shape and a mesh have in common: extents that are constants or `dyn`.
#pragma once

#include <concepts>

#include "shardwright/core/error.hpp"

namespace shardwright::detail {

/// Counts a negative dimension from the end.
SHARDWRIGHT_HOST_DEVICE constexpr int wrap_dim(int dim, int dims) { return dim < 0 ? dim + dims : dim; }
constexpr bool dim_exists(int dim, int dims) { return -dims <= dim && dim < dims; }

[[noreturn, gnu::cold, gnu::noinline]] inline void fail_dim(int dim, int dims) {
  fail<ShapeError>(
      {"there is no dimension ", dim, " among ", dims, ". They count from 0, or from the end if negative."});
}

/// `wrap_dim`, which on the host refuses a dimension that does not exist.
SHARDWRIGHT_HOST_DEVICE constexpr int existing_dim(int dim, int dims) {
#if !defined(__CUDA_ARCH__)
  if (!dim_exists(dim, dims)) fail_dim(dim, dims);
#endif
  return wrap_dim(dim, dims);
}

/// The same for a call that is given a `shape` of `dims` dimensions.
constexpr int dim_of(const char* call, const Dims& shape, int dim, int dims) {
  if (!dim_exists(dim, dims)) fail<ShapeError>({call, ": shape ", shape, " has no dimension ", dim, "."});
  return wrap_dim(dim, dims);
}

template <int Count>
struct StoredExtents {
  Index at[Count] = {};
};
template <>
struct StoredExtents<0> {};

/// Stores nothing if all extents are constants.
template <Index... E>
class Extents {
 public:
  static constexpr int count = sizeof...(E);
  static constexpr int dynamic_count = (0 + ... + (E == dyn ? 1 : 0));

  constexpr Extents() = default;

  /// Takes every extent, or just the `dyn` ones.
  constexpr explicit Extents(const Dims& given) {
    for (int i = 0, next = 0; i < count; ++i) {
      if (stated(i) != dyn && given.count != count) continue;
      const Index extent = given[next++];
      if (stated(i) != dyn && extent != stated(i))
        fail<ShapeError>(
            {"extent ", i, " of ", given, " must be ", stated(i), ", as its type says. Declare it dyn."});
      if constexpr (dynamic_count > 0)
        if (stated(i) == dyn) stored_.at[i] = extent;
    }
  }

  SHARDWRIGHT_HOST_DEVICE constexpr Index operator[](int i) const {
    if constexpr (dynamic_count > 0)
      if (stated(i) == dyn) return stored_.at[i];
    return stated(i);
  }

  constexpr Dims values() const {
    Dims all{count};
    for (int i = 0; i < count; ++i) all[i] = (*this)[i];
    return all;
  }

  SHARDWRIGHT_HOST_DEVICE static constexpr Index stated(int i) {
    const Index all[] = {E..., 0};
    return all[i];
  }

 private:
  [[no_unique_address]] StoredExtents<dynamic_count == 0 ? 0 : count> stored_;
};

/// Whether `given` values are all the extents, or all the `dyn` ones.
template <Index... E>
constexpr bool gives_extents(int given) {
  // NOLINTNEXTLINE(misc-redundant-expression): the two counts may be equal
  return given > 0 && (given == Extents<E...>::count || given == Extents<E...>::dynamic_count);
}

template <std::integral... Sizes>
constexpr Dims make_dims(Sizes... sizes) {
  return {static_cast<int>(sizeof...(Sizes)), {static_cast<Index>(sizes)...}};
}

template <class>
inline constexpr Index always_dyn = dyn;

template <template <Index...> class Kind, int Count, Index... E>
struct AllDyn : AllDyn<Kind, Count - 1, dyn, E...> {};
template <template <Index...> class Kind, Index... E>
struct AllDyn<Kind, 0, E...> {
  using Type = Kind<E...>;
};

}  // namespace shardwright::detail
