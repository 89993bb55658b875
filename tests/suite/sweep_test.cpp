// SPDX-License-Identifier: MIT
// Whole families of moves, with placements read at run time, against the plain reference.
#include <doctest/doctest.h>

#include "support/allocations.hpp"
#include "support/random_layouts.hpp"
#include "support/value_move.hpp"

namespace {

using namespace testing;

struct Case {
  Move move;
  Dims shape;
  std::vector<int> hosts = {};
};

template <class T, class Planner>
void check_all(const Grid& grid, const std::vector<Case>& cases) {
  std::vector outputs(cases.size(), std::vector<reference::Values>(static_cast<std::size_t>(grid.size)));
  harness::launch(sw::Mesh{grid.size}, [&](const Line& mesh) {
    for (std::size_t i = 0; i < cases.size(); ++i) {
      Move move = cases[i].move;
      move.floats = std::is_floating_point_v<T>;
      const reference::Values input = reference::input(move.from, cases[i].shape, mesh.rank());
      std::vector<T> part;
      for (const double value : input) part.push_back(static_cast<T>(value));
      for (const T value : run_move<T, Planner>(mesh, move, cases[i].shape, part, cases[i].hosts))
        outputs[i][static_cast<std::size_t>(mesh.rank())].push_back(static_cast<double>(value));
    }
  });
  for (auto& output : outputs) harness::share(output);
  for (std::size_t i = 0; i < cases.size(); ++i)
    REQUIRE_MESSAGE(reference::is_right(cases[i].move, cases[i].shape, outputs[i]),
                    sw::detail::text({sw::detail::planner_name<Planner>, " ", to_text(cases[i].move),
                                      ", shape ", cases[i].shape}));
}

/// Runs one pair in `thinning`.
template <class Planner>
void check_every_pair(const Grid& grid, const std::vector<Dims>& shapes, int thinning) {
  const std::vector<Layout> layouts = all_layouts(grid, 2);
  Dice dice(sweep_seed());
  std::vector<Case> cases;
  for (const Layout& from : layouts) {
    for (const Layout& to : layouts)
      if (dice.roll(1, thinning) == 1) cases.push_back({{from, to}, shapes[cases.size() % shapes.size()]});
    if (cases.size() < 2000 && &from != &layouts.back()) continue;
    check_all<float, Planner>(grid, cases);
    cases.clear();
  }
}

const int thinning = harness::thinning * sweep_thinning();

TEST_CASE_TEMPLATE("every pair of shardings on one and two axes", Planner, sw::Direct, sw::Stepwise) {
  for (const Dims& shape : {make_dims(6, 12), make_dims(5, 3), make_dims(1, 7), make_dims(0, 2)}) {
    for (const int ranks : {1, 2, 3, 4}) check_every_pair<Planner>(Grid(make_dims(ranks)), {shape}, 1);
    for (const Dims& mesh : {make_dims(2, 2), make_dims(3, 2), make_dims(1, 3)})
      check_every_pair<Planner>(Grid(mesh), {shape}, thinning);
  }
}

TEST_CASE("every pair of shardings on three axes") {
  check_every_pair<sw::Direct>(Grid(make_dims(2, 2, 2)), {make_dims(5, 3), make_dims(4, 8), make_dims(1, 9)},
                               thinning);
  check_every_pair<sw::Direct>(Grid(make_dims(2, 3, 2)), {make_dims(7, 5), make_dims(12, 2)}, 16 * thinning);
  check_every_pair<sw::Stepwise>(Grid(make_dims(2, 3, 2)), {make_dims(7, 5), make_dims(12, 2)},
                                 32 * thinning);
}

TEST_CASE("all planners give the same tensor for random cuts") {
  Dice dice(2 + 10 * sweep_turn(thinning));
  for (const Dims& mesh :
       {make_dims(4), make_dims(5), make_dims(2, 2), make_dims(4, 2), make_dims(3, 2), make_dims(2, 2, 2)}) {
    const Grid grid(mesh);
    std::vector<Case> cases;
    for (int i = 0; i < 400 / thinning + 4; ++i) {
      const Dims shape = dice.shape(3, 600);
      cases.push_back({{dice.layout(grid, shape), dice.layout(grid, shape)}, shape});
    }
    check_all<float, sw::Direct>(grid, cases);
    check_all<float, sw::Stepwise>(grid, cases);
    check_all<float, sw::GatherThenCut>(grid, cases);
  }
}

TEST_CASE("a host map changes no value") {
  Dice dice(5 + 10 * sweep_turn(thinning));
  for (const Dims& mesh : {make_dims(5), make_dims(3, 2), make_dims(2, 2, 2)}) {
    const Grid grid(mesh);
    const std::vector<Layout> plain = all_layouts(grid, 1);
    std::vector<Case> cases;
    for (int i = 0; i < 240 / thinning + 4; ++i) {
      const Dims shape = dice.shape(2, 6000);
      const auto any_layout = [&]() -> Layout {
        if (i % 2 == 1) return dice.layout(grid, shape);
        return plain[static_cast<std::size_t>(dice.roll(0, static_cast<int>(plain.size()) - 1))];
      };
      cases.push_back({{any_layout(), any_layout()}, shape});
      for (int rank = 0; rank < grid.size; ++rank) cases.back().hosts.push_back(dice.roll(0, 2));
    }
    check_all<float, sw::Direct>(grid, cases);
  }
}

TEST_CASE("a tensor that one rank holds is spread before it is shared") {
  const Grid grid(make_dims(3, 2));
  std::vector<Case> cases;
  for (const Layout& from : all_layouts(grid, 2))
    for (const Layout& to : all_layouts(grid, 2))
      if (from.on[0].kind == sw::detail::Kind::shard && from.on[0].dim == 0 &&
          to.on[0].kind == sw::detail::Kind::replicate)
        cases.push_back({{from, to}, make_dims(1, 803)});
  CHECK(sw::detail::schedule_of<sw::Direct>(cases[0].move, cases[0].shape, 0).rounds() == 2);
  check_all<float, sw::Direct>(grid, cases);
}

TEST_CASE("a sum that few ranks want is reduced by the holders of its terms") {
  using namespace sw::detail;
  Dice dice(4 + 10 * sweep_turn(thinning));
  int by_rounds[4] = {};
  for (const Dims& mesh : {make_dims(5), make_dims(4, 2), make_dims(3, 2, 2)}) {
    const Grid grid(mesh);
    std::vector<Case> cases;
    while (std::ssize(cases) < 40 / thinning + 3) {
      const Dims shape = make_dims(dice.roll(1, 2), dice.roll(400, 900));
      Move move{dice.layout(grid, shape), dice.layout(grid, shape)};
      move.owners = cases.size() % 2 == 0 ? Owners::lighter : Owners::holders;
      const Schedule schedule = schedule_of<sw::Direct>(move, shape, 0);
      if (!schedule.only_relays_scratch || (cases.size() == 1 && mesh.count > 1 && schedule.rounds() < 3))
        continue;
      ++by_rounds[schedule.rounds()];
      cases.push_back({move, shape});
    }
    check_all<float, sw::Direct>(grid, cases);
  }
  CHECK((by_rounds[2] > 0 && by_rounds[3] > 0));
}

TEST_CASE("a copy is spread if one rank would send more than any receives") {
  using namespace sw::detail;
  const Grid grid(make_dims(3, 4));
  Move move{Layout(grid), Layout(grid)};
  move.from.on[0] = Placement::shard(1);
  move.from.on[1] = Placement::shard(0);
  move.to.on[1] = Placement::shard(2);
  CHECK(schedule_of<sw::Direct>(move, make_dims(8, 9, 40), 0).rounds() == 1);
  CHECK(schedule_of<sw::Direct>(move, make_dims(6, 9, 40), 0).rounds() == 2);
  check_all<float, sw::Direct>(grid, {{move, make_dims(6, 9, 40)}});
}

TEST_CASE_TEMPLATE("planning for a smaller shape allocates nothing, under any cut", Planner, sw::Direct,
                   sw::Stepwise) {
  using namespace sw::detail;
  for (const Dims& extents : {make_dims(7), make_dims(3, 2), make_dims(2, 2, 2)}) {
    const Grid grid(extents);
    harness::launch(sw::Mesh{grid.size}, [&](const Line& mesh) {
      Dice dice(3 + 10 * sweep_turn(thinning));
      for (int i = 0; i < 200 / thinning + 2; ++i) {
        const Dims largest = dice.shape(3, 20000);
        const Move move{dice.layout(grid, largest, true), dice.layout(grid, largest, true)};
        MoveCall<harness::Backend> call(mesh.backend(), mesh.options(), {"move", move, largest, true},
                                        element_type<float>,
                                        schedule_of<Planner>(move, largest, mesh.rank()));
        for (int step = 0; step < 6; ++step) {
          Dims shape = largest;
          for (int dim = 0; dim < shape.count; ++dim)
            shape[dim] = dice.roll(0, static_cast<int>(largest[dim]));
          const long before = allocations;
          call.template resize<Planner>(shape);
          const long made = allocations - before;
          REQUIRE_MESSAGE(made == 0, text({to_text(move), " from ", largest, " to ", shape}));
          REQUIRE(call.execution.workspace_bytes(0) <= call.workspace_bytes);
        }
      }
    });
  }
}

}  // namespace
