// SPDX-License-Identifier: MIT
// Extents as a plain value: the form in which every rule of the library sees a shape.
#pragma once

#include "shardwright/core/config.hpp"

namespace shardwright::detail {

struct Dims {
  int count = 0;
  Index at[max_dims] = {};

  constexpr Index& operator[](int dim) { return at[dim]; }
  constexpr Index operator[](int dim) const { return at[dim]; }

  constexpr Index product() const {
    Index total = 1;
    for (int dim = 0; dim < count; ++dim) total *= at[dim];
    return total;
  }

  constexpr Dims with(int dim, Index value) const {
    Dims changed = *this;
    changed.at[dim] = value;
    return changed;
  }

  /// The strides of a row-major array of these extents.
  constexpr Dims dense_strides() const {
    Dims strides{count};
    Index stride = 1;
    for (int dim = count - 1; dim >= 0; --dim) {
      strides.at[dim] = stride;
      stride *= greater(at[dim], 1);
    }
    return strides;
  }

  friend constexpr bool operator==(const Dims& a, const Dims& b) {
    for (int dim = 0; dim < a.count; ++dim)
      if (a.at[dim] != b.at[dim]) return false;
    return a.count == b.count;
  }
};

/// Steps `position` through `extents` in row-major order; false once it has wrapped round to the origin.
constexpr bool next_position(Dims& position, const Dims& extents) {
  for (int dim = extents.count - 1; dim >= 0; --dim) {
    if (++position.at[dim] < extents.at[dim]) return true;
    position.at[dim] = 0;
  }
  return false;
}

}  // namespace shardwright::detail
