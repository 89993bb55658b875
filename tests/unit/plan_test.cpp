// SPDX-License-Identifier: MIT
// Plans: what the compiler can read of them, their marks, their text, their cost and their gradients.
#include <shardwright/shardwright.hpp>
#include <sstream>

#include "support/checks.hpp"
#include "support/random_layouts.hpp"

namespace {

namespace sw = shardwright;
using namespace sw::detail;
using namespace testing;
using sw::Mesh, sw::Partial, sw::Shape, sw::Shard, sw::Sharding, sw::Step;
using R = sw::Replicate;
using S0 = Shard<0>;
using S1 = Shard<1>;

// One rank's schedule on 128 ranks, within the compilers' default limits.
constexpr auto wide = sw::make_plan<Sharding<S0>, Sharding<S1>>(Mesh<128>{}, Shape<1024, 512>{});
static_assert(std::is_empty_v<decltype(wide)>);
static_assert(wide.schedule(77).sends(0).size() == 127);
static_assert(wide.schedule(77).sends(0)[77].peer == 78 && wide.schedule(77).receives(0)[0].elements == 32);
constexpr auto summed =
    sw::make_plan<Sharding<Partial, S0>, Sharding<R, R>>(Mesh<16, 8>{}, Shape<1024, 512>{});
static_assert(summed.rounds() == 2);
static_assert(summed.elements_received(127) == (15 + 127) * 4096);
static_assert(sw::make_plan<Sharding<Partial>, Sharding<R>>(Mesh<128>{}, Shape<256>{}).elements_sent(9) ==
              2 * 127 * 2);

constexpr auto swapped = sw::make_plan<Sharding<S0, S1>, Sharding<S1, S0>>(Mesh<2, 2>{}, Shape<4, 4>{});
static_assert(swapped.elements_received(0) == 0 && swapped.elements_received(1) == 4 &&
              swapped.elements_received(2) == 4 && swapped.elements_received(3) == 0);

static_assert(
    ConstantPlan<Sharding<S0, S1>, Sharding<S1, S0>, Mesh<2, 2>, Shape<4, 4>, sw::Direct, true>::is_stored());
static_assert(std::is_empty_v<Sharding<Shard<0, sw::Segments<sw::Segment<4>, sw::Segment<4, sw::Units<2>>>>,
                                       S0, sw::CutOrder<1, 0>>>);

// Steps.
using enum Step::Kind;
constexpr bool are(const sw::Steps& steps, std::initializer_list<Step> expected) {
  return std::ranges::equal(steps, expected);
}
static_assert(are(sw::steps_of<Sharding<S1, S1>, Sharding<S1, Shard<2>>, 3>(), {{all_to_all, 1, 1, 2}}));
static_assert(are(sw::steps_of<Sharding<S0>, Sharding<S1>, 2, sw::GatherThenCut>(),
                  {{all_gather, 0, 0}, {cut, 0, -1, 1}}));
static_assert(are(sw::steps_of<Sharding<R, S0, S0>, Sharding<S0, R, S0>, 1>(),
                  {{all_gather, 2, 0}, {all_gather, 1, 0}, {cut, 0, -1, 0}, {cut, 2, -1, 0}}));
constexpr auto padded = sw::make_plan<Sharding<Partial, S0, R>, Sharding<S1, R, Partial>, sw::Stepwise>(
    Mesh<2, 4, 2>{}, Shape<5, 2>{});
static_assert(are(padded.steps(), {{all_gather, 1, 0}, {reduce_scatter, 0, -1, 1}, {make_partial, 2}}));
static_assert(padded.elements_received(0) == 3 * 4 + 5);

// Gradients.
template <class Plan, class From, class To>
constexpr bool goes = std::is_same_v<decltype(std::declval<Plan>().from()), From> &&
                      std::is_same_v<decltype(std::declval<Plan>().to()), To>;
constexpr auto forward =
    sw::make_plan<Sharding<Partial, S0>, Sharding<S1, Partial>>(Mesh<2, 2>{}, Shape<4, 4>{});
static_assert(goes<decltype(sw::make_backward_plan(forward)), Sharding<S1, R>, Sharding<R, S0>>);
static_assert(goes<decltype(sw::make_backward_plan<Sharding<Partial, R>>(forward)), Sharding<Partial, R>,
                   Sharding<Partial, S0>>);

// Costs.
constexpr sw::MeshTopoInfo topology(Mesh<4, 8>{}, 8);
static_assert(topology.latency[0] == 2.7 && topology.latency[1] == 0.6 &&
              sw::spec_to_bytes<double>(Shape<3, 5>{}) == 120);
static_assert(sw::redistribute_cost<float, Sharding<R, S0>, Sharding<R, R>>(Mesh<4, 8>{}, Shape<(1 << 28)>{},
                                                                            topology) ==
              sw::allgather_cost(1, topology, 1));
static_assert(sw::plan_cost<float>(swapped, sw::MeshTopoInfo(Mesh<2, 2>{}, 4)) > 7.2);

TEST_CASE("a plan's cost agrees with the formulas, and follows the user's constants") {
  const Mesh<4, 8> grid;
  const Shape<1 << 14, 1 << 14> shape;
  const auto gather = sw::make_plan<Sharding<S0, R>, Sharding<R, R>>(grid, shape);
  CHECK(sw::plan_cost<float>(gather, topology) == doctest::Approx(sw::allgather_cost(1, topology, 0)));
  const auto scatter = sw::make_plan<Sharding<R, Partial>, Sharding<R, S0>, sw::Stepwise>(grid, shape);
  CHECK(sw::plan_cost<float>(scatter, topology) == doctest::Approx(sw::reduce_scatter_cost(1, topology, 1)));
  CHECK(sw::plan_cost<float>(sw::make_plan<Sharding<R, R>, Sharding<S0, S1>>(grid, shape), topology) == 0);
  const sw::MeshTopoInfo own(grid, 8, {.base_latency = 0, .remote_bandwidth = 0.75, .remote_latency = 0});
  CHECK(sw::plan_cost<float>(gather, own) == doctest::Approx(1e6));
  CHECK_THROWS_AS(sw::plan_cost<float>(swapped, topology), sw::UsageError);
}

TEST_CASE("any rank's runs can be asked for") {
  const auto runs = sw::local_runs<Sharding<S0>>(Mesh{4}, Shape{6}, 2, 0);
  CHECK(runs == std::vector<sw::HeldRun>{{{4, 2, 2, 1}, {0, 2, 2, 1}}});
  for (int rank = 0; rank < 4; ++rank) {
    const sw::Run held = sw::local_runs<Sharding<S0>>(Mesh{4}, Shape{6}, rank, 0).at(0).global;
    CHECK((held.start == 2 * std::int64_t{rank} && held.size() == (rank < 3 ? 2 : 0)));
  }
  CHECK(sw::local_shape<Sharding<S0>>(Mesh{4}, Shape{6, 2}, 3) == Shape{0, 2});
  for (int rank = 0; rank < 5; ++rank)
    CHECK(sw::local_shape<Sharding<Shard<0, sw::Units<64>>>>(Mesh{5}, Shape{768}, rank).size() ==
          (rank < 2 ? 192 : 128));
}

TEST_CASE("cuts that do not fit say why") {
  const auto complaint = [](auto cut, int ranks, int extent) {
    return error_of<sw::ShapeError>(
        [&] { sw::local_shape(Mesh{ranks}, Shape{extent}, 0, Sharding{sw::shard<0>(cut)}); });
  };
  check_mentions(complaint(sw::Sizes{1, 2}, 2, 4), {"add up to 3", "4 indices"});
  check_mentions(complaint(sw::Sizes{1, 2}, 3, 3), {"states 2", "3 ranks"});
  check_mentions(complaint(sw::Sizes{5, -1}, 2, 4), {"not -1"});
  check_mentions(complaint(sw::Weights{0, 0}, 2, 4), {"above 0"});
  check_mentions(complaint(sw::Units{0}, 2, 4), {"1 or more"});
  check_mentions(complaint(sw::Segments{sw::Segment{3}, sw::Segment{2}}, 1, 4), {"add up to 5"});
  // Rank 0's extent fits and rank 2's does not; both must refuse.
  CHECK_THROWS_AS((sw::local_shape<Sharding<S0, Shard<0, sw::Sizes<1, 2>>>>(Mesh{2, 2}, Shape{5}, 0)),
                  sw::ShapeError);
}

TEST_CASE("a long block-cyclic dimension costs no memory per block") {
  using From = Sharding<Shard<0, sw::BlockCyclic<6>>>;
  using To = Sharding<Shard<0, sw::BlockCyclic<4>>>;
  const auto runs = [](std::int64_t periods) {
    return sw::make_plan<From, To>(Mesh{3}, Shape{36 * periods + 7}).schedule(1).runs.size();
  };
  CHECK(runs(std::int64_t{1} << 50) == runs(100));
  CHECK(runs(100) < 40);
  CHECK(sw::make_plan<From, Sharding<R>>(Mesh{3}, Shape{std::int64_t{18} << 50}).elements_received(0) ==
        std::int64_t{12} << 50);
}

TEST_CASE("replicas share the sending") {
  const auto plan = sw::make_plan<Sharding<R, S0>, Sharding<S0, R>>(Mesh{4, 4}, Shape{8});
  for (int rank = 0; rank < 16; ++rank) CHECK(plan.elements_sent(rank) <= 2);
}

TEST_CASE("an inner axis changes its dimension with one exchange") {
  const auto plan = sw::make_plan<Sharding<S1, S1>, Sharding<S1, Shard<2>>>(Mesh{2, 2}, Shape{1, 4, 2});
  const Schedule schedule = plan.schedule(2);
  CHECK((schedule.rounds() == 1 && schedule.sends(0).size() == 1 && schedule.sends(0)[0].peer == 3));
}

template <class From, class To>
NativeKind mark(int rows) {
  return sw::make_plan<From, To>(Mesh{2, 2}, Shape{rows, 4}).schedule(1).all_rounds[0].native.kind;
}

TEST_CASE("only exact collectives are marked") {
  CHECK(mark<Sharding<S0, S0>, Sharding<R, R>>(8) == NativeKind::all_gather);
  CHECK(mark<Sharding<S0, S0>, Sharding<R, R>>(5) == NativeKind::none);
  CHECK(mark<Sharding<S0, S0>, Sharding<R, S0>>(8) == NativeKind::none);
  CHECK(mark<Sharding<S0, S0, sw::CutOrder<1, 0>>, Sharding<R, R>>(8) == NativeKind::none);
  CHECK(mark<Sharding<S0, S0>, Sharding<S0, S1>>(8) == NativeKind::all_to_all);
  CHECK(mark<Sharding<R, S0>, Sharding<R, Shard<0, sw::Strided<2>>>>(8) == NativeKind::all_to_all);
  CHECK(mark<Sharding<Partial, Partial>, Sharding<S1, S1>>(5) == NativeKind::reduce_scatter);
  CHECK(mark<Sharding<S0, Partial>, Sharding<S0, R>>(5) == NativeKind::all_reduce);
  CHECK(mark<Sharding<Partial, S0>, Sharding<R, R>>(8) == NativeKind::none);
  CHECK(mark<Sharding<Partial, R>, Sharding<R, Partial>>(8) == NativeKind::none);
}

TEST_CASE("under random cuts, sends match receives and a rank gets just what it lacks") {
  Dice dice(6);
  const Grid grid(make_dims(2, 3, 2));
  for (int i = 0; i < 400; ++i) {
    const Dims shape = dice.shape(2, 900);
    const Move move{dice.layout(grid, shape), dice.layout(grid, shape)};
    CAPTURE(to_text(move));
    std::map<std::array<int, 3>, std::vector<Index>> sent;
    std::map<std::array<int, 3>, std::vector<Index>> received;
    for (int rank = 0; rank < grid.size; ++rank) {
      const Schedule schedule = schedule_of<sw::Direct>(move, shape, rank);
      for (int round = 0; round < schedule.rounds(); ++round) {
        for (const Send& send : schedule.sends(round))
          sent[{round, rank, send.peer}].push_back(send.elements);
        for (const Receive& receive : schedule.receives(round))
          for (const Source& source : schedule.sources(receive))
            if (source.peer != rank) received[{round, source.peer, rank}].push_back(receive.elements);
      }
      if (reference::partial_op(move.from) != Op::none || reference::partial_op(move.to) != Op::none)
        continue;
      reference::Indices lacking;
      std::ranges::set_difference(reference::positions(move.to, shape, rank),
                                  reference::positions(move.from, shape, rank), std::back_inserter(lacking));
      REQUIRE(schedule.elements_received() == std::ssize(lacking));
    }
    REQUIRE(sent == received);
  }
}

TEST_CASE("a plan prints") {
  std::ostringstream out;
  out << sw::make_plan<Sharding<Partial>, Sharding<Shard<0, sw::BlockCyclic<2>>>>(Mesh{2}, Shape{8});
  CHECK(out.str() ==
        "[Partial] -> [Shard<0, BlockCyclic<2>>] on mesh (2), shape (8), by Direct\n"
        "rank 0 sends 4 and receives 4 elements\n"
        "  round 0\n"
        "    input[2:4 x2 every 4] -> rank 1\n"
        "    output[0:2 x2 every 2] <- reduce input[0:2 x2 every 4], rank 1\n"
        "rank 1 sends 4 and receives 4 elements\n"
        "  round 0\n"
        "    input[0:2 x2 every 4] -> rank 0\n"
        "    output[0:2 x2 every 2] <- reduce rank 0, input[2:4 x2 every 4]\n");
}

}  // namespace
