// SPDX-License-Identifier: MIT
// Each cut through the typed calls, with constant and run-time sizes, and the cases that broke other
// libraries.
#include "support/checks.hpp"
#include "support/typed_move.hpp"

namespace {

using namespace testing;
using sw::Mesh, sw::Segment, sw::Segments, sw::Shape;

/// Cuts 0, 1, 2, ... as `S` says, compares the ranks' parts with `expected`, and gathers them again.
template <class S, class MeshType>
void check_holds(const MeshType& grid, std::int64_t extent, const std::vector<Floats>& expected,
                 const S& sharding = {}) {
  harness::launch(grid, [&](const Device<MeshType>& mesh) {
    auto whole = holding(mesh, Shape{extent}, counting<float>(extent));
    const auto part = sw::distribute(mesh, whole.local(), sharding);
    const Floats& mine = expected[static_cast<std::size_t>(mesh.rank())];
    CHECK(read(mesh, part.local()) == mine);
    for (std::size_t i = 0; i < mine.size(); ++i)
      CHECK(static_cast<float>(part.global_index(0, static_cast<int>(i))) == mine[i]);
    CHECK(read(mesh, sw::full_tensor(part).local()) == counting<float>(extent));
  });
}

TEST_CASE("nested cuts are not one flat cut") {
  check_holds<Sharding<S0, S0>>(Mesh{2, 2}, 5, {{0, 1}, {2}, {3}, {4}});
  check_move<Sharding<S0, S0>, Sharding<R, R>>(Mesh{2, 2}, Shape{5, 3});
}

TEST_CASE("padding never comes back, and empty shards are ordinary") {
  check_holds<Sharding<S0>>(Mesh{4}, 5, {{0, 1}, {2, 3}, {4}, {}});
  check_holds<Sharding<S0>>(Mesh{4}, 6, {{0, 1}, {2, 3}, {4, 5}, {}});
  check_move<Sharding<R>, Sharding<S0>>(Mesh{4}, Shape{5, 10});
  check_move<Sharding<S0>, Sharding<R>, sw::Stepwise>(Mesh{4}, Shape{5, 10});
  check_move<Sharding<S0>, Sharding<S1>>(Mesh{8}, Shape{18, 8});
}

TEST_CASE("axes cut in their stated order") {
  using InnerFirst = Sharding<S0, S0, sw::CutOrder<1, 0>>;
  check_holds<InnerFirst>(Mesh{2, 2}, 5, {{0, 1}, {3}, {2}, {4}});
  check_holds<InnerFirst>(Mesh{2, 2}, 6, {{0, 1}, {3, 4}, {2}, {5}});
  check_both_ways<InnerFirst, Sharding<R, S0>>(Mesh<2, 2>{}, Shape<7, 3>{});
}

TEST_CASE("each cut holds what its name says") {
  check_holds<Sharding<Shard<0, sw::Strided<2>>>>(Mesh{2}, 5, {{0, 1, 3}, {2, 4}});
  check_holds<Sharding<Shard<0, Segments<Segment<4>, Segment<2>, Segment<2>>>>>(Mesh{2}, 8,
                                                                                {{0, 1, 4, 6}, {2, 3, 5, 7}});
  check_holds<Sharding<Shard<0, sw::Repeated<1>>>>(Mesh{4}, 2, {{0}, {0}, {1}, {1}});
  check_holds<Sharding<Shard<0, sw::Sizes<1, 0, 3>>>>(Mesh{3}, 4, {{0}, {}, {1, 2, 3}});
  check_holds(Mesh{3}, 7, {{0, 1, 2, 3}, {4, 5}, {6}}, Sharding{sw::shard<0>(sw::Units{2})});
  check_holds(Mesh{2}, 8, {{0, 1}, {2, 3, 4, 5, 6, 7}}, Sharding{sw::shard<0>(sw::Weights{1, 3})});
  check_holds(Mesh{2}, 7, {{0, 1, 4, 5}, {2, 3, 6}}, Sharding{sw::shard<0>(sw::BlockCyclic{2})});
}

TEST_CASE("local sizes that break the split rule are refused unless they are stated") {
  harness::launch(Mesh{4}, [](const Line& mesh) {
    auto part = filled(mesh, Shape{2, 2 + mesh.rank()}, 1.0F);
    if (mesh.rank() != 2)
      check_mentions(
          error_of<sw::ShapeError>([&] { sw::from_local<Sharding<S1>>(mesh, Shape{2, 14}, part.local()); }),
          {mesh.rank() == 3 ? "has shape (2, 2)" : "has shape (2, 4)", "Sizes"});
    const auto stated =
        sw::from_local(mesh, Shape{2, 14}, part.local(), Sharding{sw::shard<1>(sw::Sizes{2, 3, 4, 5})});
    CHECK(read(mesh, sw::full_tensor(stated).local()) == Floats(28, 1));
  });
}

TEST_CASE("a fused QKV with 32 query and 2 KV heads goes from 4 ranks to whole and back") {
  constexpr int head = 4;
  using Kv = Segment<2 * head, sw::Repeated<head>>;
  using Fused = Sharding<Shard<0, Segments<Segment<32 * head, sw::Units<head>>, Kv, Kv>>>;
  constexpr Shape<36 * head, 3> shape;
  static_assert(sw::local_shape<Fused>(Mesh<4>{}, shape, 3) == Shape{10 * head, 3});
  check_move<Fused, Sharding<R>>(Mesh<4>{}, shape);
  check_move<Sharding<R>, Fused>(Mesh<4>{}, shape);

  const Segment kv{2 * head, sw::Repeated{head}};
  const auto fused = sw::shard<0>(Segments{Segment{32 * head, sw::Units{head}}, kv, kv});
  const Sharding under_fsdp{S0{}, fused, sw::CutOrder<1, 0>{}};
  check_move(Mesh{3, 4}, Shape{36 * head, 3}, under_fsdp, Sharding{R{}, fused});
  check_move(Mesh{3, 4}, Shape{36 * head, 3}, Sharding{Partial{}, S1{}}, under_fsdp);
}

TEST_CASE("a block-cyclic matrix changes its blocks and its grid") {
  using From = Sharding<Shard<0, sw::BlockCyclic<2>>, Shard<1, sw::BlockCyclic<3>>>;
  using To = Sharding<Shard<1, sw::BlockCyclic<4>>, Shard<0, sw::BlockCyclic<1>>>;
  check_move<From, To>(Mesh<2, 3>{}, Shape<41, 83>{});
}

}  // namespace
