// SPDX-License-Identifier: MIT
// What any rank holds, asked without a tensor or a communicator.
#pragma once

#include <vector>

#include "shardwright/layout/holding.hpp"
#include "shardwright/layout/sharding.hpp"

namespace shardwright {

/// The shape of `rank`'s part of a tensor of global `shape`.
template <class S, std::int64_t... M, std::int64_t... E>
constexpr DynShape<sizeof...(E)> local_shape(const Mesh<M...>& mesh, const Shape<E...>& shape, int rank,
                                             const S& sharding = detail::constant_sharding<S>()) {
  const detail::Layout layout = detail::checked_layout(sharding, mesh, shape);
  layout.grid.check_rank(rank);
  return DynShape<sizeof...(E)>(layout.local_dims(detail::dims_of(shape), rank));
}

/// The indices along `dim` that `rank` holds; its part is the product of these over the dimensions. If it
/// holds none, there is one empty run that starts at the extent, where no other rank's does.
template <class S, std::int64_t... M, std::int64_t... E>
constexpr std::vector<HeldRun> local_runs(const Mesh<M...>& mesh, const Shape<E...>& shape, int rank, int dim,
                                          const S& sharding = detail::constant_sharding<S>()) {
  const detail::Layout layout = detail::checked_layout(sharding, mesh, shape);
  layout.grid.check_rank(rank);
  dim = detail::dim_of("local_runs", detail::dims_of(shape), dim, shape.dims);
  const detail::Holding holding = detail::holding_of(layout, dim, shape.extent(dim), rank);
  if (holding.runs.empty()) return {HeldRun{detail::interval(shape.extent(dim), 0), detail::interval(0, 0)}};
  return {holding.runs.begin(), holding.runs.end()};
}

}  // namespace shardwright
