// SPDX-License-Identifier: MIT
// Splitting tokens over a tensor-parallel group, and joining them again. Pass `mesh.submesh<axis>()` for the
// group. Parts follow Shard's rule, so extents need not divide. Each operation is the other's backward pass,
// which is right when the gradient of the joined tensor is the same on all ranks of the group.
#pragma once

#include "shardwright/ops/collectives.hpp"

namespace shardwright {

/// A view of this rank's part of `tokens`. Nothing is copied, and it is not collective.
template <int Dim = 0, class Device, class T, int Dims>
View<T, Dims> drop_tokens(const Device& group, View<T, Dims> tokens) {
  constexpr int dim = detail::checked_dim<Dim, Dims>();
  const Run part = detail::chunk(tokens.extent(dim), group.size(), group.rank());
  return tokens.slice(dim, part.start, part.length);
}

/// Joins the ranks' parts into `tokens`; `part` may be `drop_tokens(group, tokens)`. It is `all_gather`, so
/// `prepare_all_gather` prepares it.
template <int Dim = 0, class Device, class T, int Dims>
void gather_tokens(const Device& group, detail::Input<T, Dims> part, View<T, Dims> tokens,
                   const detail::ResourcesOf<Device>& with = {}) {
  all_gather<Dim>(group, part, tokens, with);
}

template <int Dim = 0, class Device, class T, int Dims>
void drop_tokens_backward(const Device& group, detail::Input<T, Dims> part_gradient, View<T, Dims> gradient,
                          const detail::ResourcesOf<Device>& with = {}) {
  gather_tokens<Dim>(group, part_gradient, gradient, with);
}

template <int Dim = 0, class Device, class T, int Dims>
View<T, Dims> gather_tokens_backward(const Device& group, View<T, Dims> gradient) {
  return drop_tokens<Dim>(group, gradient);
}

}  // namespace shardwright
