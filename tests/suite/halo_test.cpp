// SPDX-License-Identifier: MIT
// Ghost layers, against a loop over every element of every rank's array.
#include <shardwright/halo.hpp>

#include "support/checks.hpp"
#include "support/random_layouts.hpp"
#include "support/thinning.hpp"
#include "support/typed_move.hpp"

namespace halo_test {

using namespace testing;
using sw::Mesh, sw::Shape;
using sw::detail::Dims, sw::detail::Index;
using Plane = Device<sw::DynMesh<2>>;
using Cube = sw::DynShape<3>;

/// For each element of a rank's array: the global element that it stands for, or -1, and whether it is a
/// ghost.
std::vector<std::pair<Index, bool>> meanings(const Layout& layout, const Dims& shape, const sw::Halo<3>& halo,
                                             int rank) {
  std::vector<std::pair<Index, bool>> all{{0, false}};
  for (int dim = 0; dim < 3; ++dim) {
    const auto which = static_cast<std::size_t>(dim);
    const reference::Indices held = reference::held(layout, dim, shape[dim], rank);
    std::vector<std::pair<Index, bool>> longer;
    for (const auto& [outer, is_ghost] : all) {
      for (Index i = -halo.before[which]; i < std::ssize(held) + halo.after[which]; ++i) {
        const bool is_own = i >= 0 && i < std::ssize(held);
        Index index = held.empty() ? -1 : is_own ? held[static_cast<std::size_t>(i)] : held[0] + i;
        if (!held.empty() && halo.periodic[which]) index = (index + 100 * shape[dim]) % shape[dim];
        longer.emplace_back(outer < 0 || index < 0 || index >= shape[dim] ? -1 : outer * shape[dim] + index,
                            is_ghost || !is_own);
      }
    }
    all = longer;
  }
  return all;
}

template <class S>
void check_halo(const sw::DynMesh<2>& grid, const Cube& shape, const sw::Halo<3>& halo, const S& sharding,
                bool is_transposed) {
  const Layout layout = sw::detail::checked_layout(sharding, grid, shape);
  const auto of = [&](int rank) { return meanings(layout, sw::detail::dims_of(shape), halo, rank); };
  const auto initial = [](int rank, std::size_t i) {
    return static_cast<float>((i * 7 + static_cast<std::size_t>(rank) * 31) % 97 + 1);
  };
  harness::launch(grid, [&](const Plane& mesh) {
    const auto replica = [&](int rank) {
      return reference::number_on(layout.grid, rank,
                                  [&](int axis) { return layout.on[axis].kind != sw::detail::Kind::shard; });
    };
    Floats owned(static_cast<std::size_t>(shape.size()));
    Floats totals = owned;
    for (int rank = 0; rank < grid.size(); ++rank) {
      std::size_t i = 0;
      for (const auto& [element, is_ghost] :
           replica(rank) == replica(mesh.rank()) ? of(rank) : decltype(of(rank))()) {
        if (element >= 0) totals[static_cast<std::size_t>(element)] += initial(rank, i);
        if (element >= 0 && !is_ghost) owned[static_cast<std::size_t>(element)] = initial(rank, i);
        ++i;
      }
    }
    auto forward = sw::prepare_halo<float>(mesh, shape, halo, sharding);
    auto backward = sw::prepare_halo_backward<float>(mesh, shape, halo, sharding);
    const Cube padded = forward.padded_shape();
    const auto own = of(mesh.rank());
    REQUIRE(padded.size() == std::ssize(own));
    auto memory = filled(mesh, Shape{padded.size()}, 0.0F);
    const auto array = is_transposed
                           ? sw::make_view(memory.local().data(), padded,
                                           {1, padded.extent(0) * padded.extent(2), padded.extent(0)})
                           : sw::make_view(memory.local().data(), padded);
    const auto place = [&](std::size_t i) {
      const auto plane = static_cast<std::size_t>(padded.extent(1) * padded.extent(2));
      return is_transposed ? i % plane * static_cast<std::size_t>(padded.extent(0)) + i / plane : i;
    };
    for (const bool adds : {false, true, false, false}) {
      Floats values(own.size());
      Floats expected(own.size());
      for (std::size_t i = 0; i < own.size(); ++i) {
        const auto element = static_cast<std::size_t>(own[i].first);
        values[place(i)] = initial(mesh.rank(), i);
        expected[place(i)] = own[i].first < 0 ? values[place(i)]
                             : !adds          ? owned[element]
                             : own[i].second  ? 0
                                              : totals[element];
      }
      write(mesh, memory.local(), values);
      adds ? backward.start(array).wait() : forward(array);
      CHECK_MESSAGE((read(mesh, memory.local()) == expected), adds);
    }
  });
}

TEST_CASE("ghosts and corners are filled and added back, on uneven, thin and empty shards") {
  for (const unsigned seed : sweep_cases(180, harness::thinning * sweep_thinning(), 6)) {
    CAPTURE(seed);
    Dice dice(seed);
    const sw::DynMesh<2> grid{dice.roll(1, 3), dice.roll(1, 3)};
    const Cube shape{dice.roll(1, 7), dice.roll(1, 6), seed % 5 == 0 ? 150 : dice.roll(1, 9)};
    sw::Halo<3> halo;
    for (std::size_t dim = seed % 3 == 2 ? 1 : 0; dim < 3; ++dim) {
      halo.before[dim] = dice.roll(0, 3);
      halo.after[dim] = dice.roll(0, 1) == 0 ? halo.before[dim] : dice.roll(0, 5);
      halo.periodic[dim] = dice.roll(0, 1) == 0;
    }
    const bool is_transposed = dice.roll(0, 3) == 0;
    if (seed % 3 == 0) check_halo(grid, shape, halo, Sharding<S0, S2>(), is_transposed);
    if (seed % 6 == 1) check_halo(grid, shape, halo, Sharding<S1, S1, sw::CutOrder<1, 0>>(), is_transposed);
    if (seed % 6 == 4) check_halo(grid, shape, halo, Sharding<R, Shard<2, sw::Units<2>>>(), is_transposed);
    if (seed % 3 == 2)
      check_halo(grid, shape, halo, Sharding<Shard<0, sw::BlockCyclic<1>>, S1>(), is_transposed);
  }
}

TEST_CASE("a halo that cannot be is refused, and ranks compare theirs") {
  const harness::Demand checked(harness::demands.checks);
  harness::launch(Mesh{2}, [](const Line& mesh) {
    const auto prepare = [&](const sw::Halo<1>& halo) {
      return sw::prepare_halo<float, Sharding<S0>>(mesh, Shape{8}, halo);
    };
    check_mentions(error_of<sw::ShapeError>([&] { prepare({{-1}, {1}}); }), {"0 or more"});
    check_mentions(error_of<sw::LimitError>([&] { prepare({{1 << 30}, {1}, {true}}); }),
                   {"crosses more than"});
    check_mentions(error_of<sw::LimitError>([&] { prepare({{1}, {INT64_MAX}}); }), {"2^60"});
    check_mentions(error_of<sw::UsageError>([&] {
                     sw::prepare_halo<float, Sharding<Shard<0, sw::BlockCyclic<1>>>>(mesh, Shape{8},
                                                                                     {{1}, {1}});
                   }),
                   {"dimension 0", "one range", "BlockCyclic<1>"});
    auto array = filled(mesh, Shape{6}, static_cast<float>(mesh.rank()));
    auto call = prepare({{1}, {1}, {mesh.rank() == 0}});
    check_mentions(error_of<sw::ShapeError>([&] { call(array.local().slice(0, 0, 4)); }),
                   {"(4)", "(6)", "padded_shape"});
    check_mentions(error_of<sw::MismatchError>([&] { call.start(array.local()).wait(); }), {"halo"});
  });
}

}  // namespace halo_test
