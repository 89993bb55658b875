// SPDX-License-Identifier: MIT
// Varied pairs of shardings through the typed calls.
#include "support/typed_move.hpp"

namespace {

using namespace testing;
using sw::Mesh, sw::Shape;

TEST_CASE("typed moves on one axis") {
  constexpr Mesh<3> grid;
  constexpr Shape<5, 4> shape;
  check_both_ways<Sharding<S0>, Sharding<R>>(grid, shape);
  check_both_ways<Sharding<R>, Sharding<S1>>(grid, shape);
  check_both_ways<Sharding<S0>, Sharding<Shard<-1>>>(grid, shape);
  check_both_ways<Sharding<S1>, Sharding<S1>>(grid, shape);
  check_both_ways<Sharding<Partial>, Sharding<R>>(grid, shape);
  check_both_ways<Sharding<PartialOf<sw::Avg>>, Sharding<S1>>(grid, shape);
  check_both_ways<Sharding<PartialOf<sw::Max>>, Sharding<Partial>>(grid, shape);
  check_both_ways<Sharding<S0>, Sharding<PartialOf<sw::Product>>>(grid, shape);
  check_both_ways<Sharding<R>, Sharding<Partial>, sw::Stepwise>(grid, shape);
  check_both_ways<Sharding<S1>, Sharding<S0>, sw::GatherThenCut>(grid, shape);
}

TEST_CASE("typed moves on two axes") {
  constexpr Mesh<2, 2> grid;
  constexpr Shape<5, 4> shape;
  check_both_ways<Sharding<S0, S1>, Sharding<S1, S0>>(grid, shape);
  check_both_ways<Sharding<S0, S0>, Sharding<R, S1>>(grid, shape);
  check_both_ways<Sharding<R, S0>, Sharding<S0, R>>(grid, shape);
  check_both_ways<Sharding<Partial, S0>, Sharding<S1, R>>(grid, shape);
  check_both_ways<Sharding<Partial, PartialOf<sw::Avg>>, Sharding<Partial, S0>>(grid, shape);
  check_both_ways<Sharding<PartialOf<sw::Min>, R>, Sharding<R, R>>(grid, shape);
  check_both_ways<Sharding<S0, S0>, Sharding<Partial, R>>(grid, shape);
  check_both_ways<Sharding<Partial, S1>, Sharding<S1, S0>, sw::Stepwise>(grid, shape);
}

TEST_CASE("typed moves on three axes") {
  constexpr Mesh<2, 1, 3> grid;
  constexpr Shape<3, 2, 4> shape;
  check_both_ways<Sharding<S0, S1, S2>, Sharding<S2, S0, S1>>(grid, shape);
  check_both_ways<Sharding<R, S0, S0>, Sharding<S0, R, S0>>(grid, shape);
  check_both_ways<Sharding<PartialOf<sw::Product>, S2, S1>, Sharding<S0, R, R>>(grid, shape);
}

TEST_CASE("scalars and empty tensors") {
  check_both_ways<Sharding<Partial>, Sharding<R>>(Mesh<3>{}, Shape<>{});
  check_both_ways<Sharding<S0>, Sharding<R>>(Mesh<3>{}, Shape<0, 4>{});
}

}  // namespace
