// SPDX-License-Identifier: MIT
// Finding the rank whose tensor is not like the others'.
#pragma once

#include <vector>

#include "shardwright/ops/line_gather.hpp"

namespace shardwright {
namespace detail {

struct TensorMeta {
  ElementType type;
  bool compares_layout;
  Dims extents;
  Dims strides;
};

/// Holds each rank against the commonest description, so that it is the odd one that is named.
inline void compare_metas(const std::vector<TensorMeta>& metas) {
  bool compares_layout = false;
  for (const TensorMeta& meta : metas) compares_layout = compares_layout || meta.compares_layout;
  for (int aspect = 0; aspect < (compares_layout ? 3 : 1); ++aspect) {
    const auto describe = [&](std::size_t rank) {
      if (aspect == 0) return text({"element type ", to_text(metas[rank].type)});
      return aspect == 1 ? text({"shape ", metas[rank].extents}) : text({"strides ", metas[rank].strides});
    };
    std::size_t common = 0;  // the majority's, if there is one
    int lead = 0;
    for (std::size_t rank = 0; rank < metas.size(); ++rank) {
      if (lead == 0) common = rank;
      lead += describe(rank) == describe(common) ? 1 : -1;
    }
    for (std::size_t rank = 0; rank < metas.size(); ++rank)
      if (describe(rank) != describe(common))
        fail<MismatchError>({"check_tensor_meta: rank ", rank, " has ", describe(rank), ", but rank ", common,
                             " has ", describe(common), "."});
  }
}

}  // namespace detail

/// Compares element types across the mesh, and if asked shapes and strides. Collective; the host waits.
/// @throws MismatchError on every rank, naming a rank that differs and how. The mesh stays usable.
template <class Device, class T, int Dims>
void check_tensor_meta(const Device& mesh, View<T, Dims> tensor, bool check_shape_stride = false,
                       const detail::ResourcesOf<Device>& with = {}) {
  detail::TensorMeta own{detail::element_type<T>, check_shape_stride, detail::dims_of(tensor),
                         detail::buffer_of(tensor).strides};
  own.extents.count = own.strides.count = Dims;
  detail::compare_metas(detail::gather_lines(mesh, "check_tensor_meta", std::vector{own}, with));
}

}  // namespace shardwright
