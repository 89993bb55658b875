// SPDX-License-Identifier: MIT
// Checks one typed redistribution against the plain reference.
#pragma once

#include <doctest/doctest.h>

#include "support/device_data.hpp"
#include "support/reference.hpp"

namespace testing {

using sw::Partial, sw::PartialOf, sw::Shard, sw::Sharding;
using R = sw::Replicate;
using S0 = Shard<0>;
using S1 = Shard<1>;
using S2 = Shard<2>;
using Floats = std::vector<float>;

inline Floats floats_of(const reference::Values& values) {
  Floats narrow;
  for (const double value : values) narrow.push_back(static_cast<float>(value));
  return narrow;
}

template <class From, class To, class Planner = sw::Direct, class MeshType, class ShapeType>
void check_move(const MeshType& grid, const ShapeType& shape, const From& from = {}, const To& to = {}) {
  const sw::detail::Move move = move_of(sw::make_plan(grid, shape, from, to));
  const sw::detail::Dims extents = sw::detail::dims_of(shape);
  std::vector<reference::Values> outputs(static_cast<std::size_t>(grid.size()));
  harness::launch(grid, [&](const Device<MeshType>& mesh) {
    auto x = sw::make_tensor<float>(mesh, shape, from);
    write(mesh, x.local(), floats_of(reference::input(move.from, extents, mesh.rank())));
    const Floats y = read(mesh, sw::redistribute<To, Planner>(x, to).local());
    outputs[static_cast<std::size_t>(mesh.rank())] = {y.begin(), y.end()};
  });
  harness::share(outputs);
  CHECK_MESSAGE(reference::is_right(move, extents, outputs), to_text(move));
}

/// With constant sizes, whose schedules the compiler stores, and with the same sizes given at run time.
template <class From, class To, class Planner = sw::Direct, std::int64_t... M, std::int64_t... E>
void check_both_ways(const sw::Mesh<M...>& grid, const sw::Shape<E...>& shape) {
  check_move<From, To, Planner>(grid, shape);
  check_move<From, To, Planner>(sw::Mesh{M...}, sw::DynShape<sizeof...(E)>(shape));
}

}  // namespace testing
