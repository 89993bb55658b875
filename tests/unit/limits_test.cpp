// SPDX-License-Identifier: MIT
// The edges of the host's calls: memory that runs out, dimensions from the end, and costs that must stay
// linear.
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <fstream>
#include <numeric>
#include <random>
#include <shardwright/moe.hpp>
#include <shardwright/reshard.hpp>
#include <shardwright/token_drop.hpp>

#include "support/checks.hpp"

namespace {

namespace sw = shardwright;
using sw::make_view, sw::Mesh, sw::Shape, sw::detail::Index;
using testing::check_mentions, testing::error_of;

auto one_rank() { return sw::threads::Group(Mesh{1}).join(0); }

/// Leaves the process 64 MiB of address space beyond what it has.
class LittleMemory {
 public:
  LittleMemory() {
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    REQUIRE(getrlimit(RLIMIT_AS, &before_) == 0);
    const rlimit little{pages * static_cast<rlim_t>(getpagesize()) + (64 << 20), before_.rlim_max};
    REQUIRE(setrlimit(RLIMIT_AS, &little) == 0);
  }
  LittleMemory(const LittleMemory&) = delete;
  LittleMemory& operator=(const LittleMemory&) = delete;
  ~LittleMemory() { setrlimit(RLIMIT_AS, &before_); }

 private:
  rlimit before_{};
};

TEST_CASE("memory that runs out while planning is a LimitError") {
  // Two block sizes with no common factor make a plan of very many pieces.
  using Fine = sw::Shard<0, sw::BlockCyclic<1000003>>;
  using Coarse = sw::Shard<0, sw::BlockCyclic<1000033>>;
  using From = sw::Sharding<Fine>;
  using To = sw::Sharding<Coarse>;
  const Shape shape{Index{1} << 50};
  const auto check = [](const auto& work) {
    check_mentions(error_of<sw::LimitError>(work), {"out of memory"});
  };
  const LittleMemory limit;  // the barriers below let both threads start before one takes it all
  check([&] { (void)sw::make_plan<From, To>(Mesh{2}, shape).elements_sent(0); });
  check([&] {
    sw::threads::launch(Mesh{2}, [&](auto& mesh) {
      sw::barrier(mesh);
      (void)sw::prepare<float, From, To>(mesh, shape);
    });
  });
  check([&] {
    sw::ReshardList list;
    list.add("x", {shape.size()}, sw::DynElement::of<float>(), {{2}, {Fine{}}, {0, 1}},
             {{2}, {Coarse{}}, {0, 1}});
    sw::threads::launch(Mesh{2}, [&](auto& mesh) {
      sw::barrier(mesh);
      (void)sw::prepare_reshard(mesh, list);
    });
  });
  check([] { sw::detail::Arena().take(std::size_t{1} << 40); });
  check([] { return sw::detail::with_memory_limit([] { return std::vector<char>(std::size_t{1} << 40); }); });
}

TEST_CASE("a negative dimension counts from the end, and one that does not exist is refused") {
  float data[24] = {};
  const Shape<2, sw::dyn, 4> shape{3};
  const auto view = make_view(data, shape);
  const Mesh grid{2, 3, 4};
  for (int dim = 0; dim < 3; ++dim) {
    CHECK(shape.extent(dim - 3) == dim + 2);
    CHECK(view.extent(dim - 3) == dim + 2);
    CHECK(view.stride(dim - 3) == std::array{12, 4, 1}[static_cast<std::size_t>(dim)]);
    CHECK(grid.extent(dim - 3) == dim + 2);
    CHECK(grid.coordinate(23, dim - 3) == dim + 1);
  }
  static_assert(Shape<2, 3>{}.extent(-1) == 3);
  CHECK(view.permute({-1, 0, -2}).shape() == Shape{4, 2, 3});
  CHECK_THROWS_AS(view.permute({-1, 0, 2}), sw::ShapeError);
  const auto tensor = sw::make_tensor<float, sw::Replicated<1>>(one_rank(), shape);
  CHECK(tensor.global_index(-1, 3) == 3);
  CHECK_THROWS_AS(tensor.global_index(-2, 3), sw::ShapeError);
  for (const int dim : {-4, 3}) {
    CHECK_THROWS_AS(shape.extent(dim), sw::ShapeError);
    CHECK_THROWS_AS(view.extent(dim), sw::ShapeError);
    CHECK_THROWS_AS(view.stride(dim), sw::ShapeError);
    CHECK_THROWS_AS(tensor.global_index(dim, 0), sw::ShapeError);
    CHECK_THROWS_AS(grid.extent(dim), sw::UsageError);
  }
}

TEST_CASE("a message spells out any number") {
  CHECK(sw::detail::text({0, " ", -7, " ", INT64_MAX, " ", INT64_MIN, " ", sw::detail::make_dims(10, 0)}) ==
        "0 -7 9223372036854775807 -9223372036854775808 (10, 0)");
}

/// Counts the reads of an index.
struct CountedIndex {
  static inline Index reads = 0;
  Index value;

  operator Index() const { return ++reads, value; }
};

TEST_CASE("the check for repeats reads each index a few times, however long the sequence") {
  for (const Index length : {Index{1} << 12, Index{1} << 18, Index{1} << 25}) {
    std::vector<CountedIndex> indices(1000);
    for (std::size_t i = 0; i < indices.size(); ++i)
      indices[i].value = length - 1 - static_cast<Index>(i) * (length / 1000);
    const sw::detail::KeptIndices<CountedIndex> task{
        indices.data(), 1, 1, 1000, 0, 0, 1, length, sw::detail::IndexRule::distinct, "outside", "repeated"};
    CountedIndex::reads = 0;
    sw::detail::host::perform_now(task, 0);
    CHECK(CountedIndex::reads <= 5 * 1000);
  }
}

TEST_CASE("in long sequences a repeat is found within a row, and not between rows") {
  constexpr int length = (1 << 18) + 1;
  std::vector<char> tokens(std::size_t{2} * length);
  const char kept[] = {1, 2, 3, 4, 5, 6};
  int indices[] = {length - 1, 5, 70, 70, length - 1, 5};
  const auto scatter = [&] {
    sw::scatter_kept_tokens(one_rank(), make_view(kept, Shape{2, 3, 1}), make_view(indices, Shape{2, 3}),
                            make_view(tokens.data(), Shape{2, length, 1}));
  };
  scatter();
  CHECK(tokens.back() == 5);
  indices[5] = length - 1;
  check_mentions(error_of<sw::UsageError>(scatter), {"index 262144 occurs twice in row 1"});
}

TEST_CASE("the host's selection drops the slots that a stable sort puts past the capacity") {
  using sw::detail::WeightKey;
  std::mt19937 random(1);
  const auto below = [&](Index limit) { return static_cast<Index>(random() % static_cast<unsigned>(limit)); };
  for (int trial = 0; trial < 300; ++trial) {
    sw::detail::DropLightSlots task;
    task.ranks = static_cast<int>(1 + below(3));
    task.own = static_cast<int>(below(task.ranks));
    task.slots = task.line = 1 + below(500);
    task.experts = static_cast<int>(1 + below(3));
    task.capacity = below(1 + task.ranks * task.line / task.experts);
    // Few bits that differ make many ties, at any of the four bytes.
    std::uint32_t bits = trial % 3 == 0 ? UINT32_MAX : 0;
    for (int bit = 0; bit < 2; ++bit) bits |= 1U << below(32);
    std::vector<WeightKey> keys(static_cast<std::size_t>(task.ranks * task.line));
    for (WeightKey& key : keys)
      key = below(9) == 0 ? sw::detail::no_key
                          : static_cast<WeightKey>(below(task.experts)) << 32 | (random() & bits);

    std::vector<Index> expected(keys.size());
    std::vector<std::size_t> order(keys.size());
    std::iota(order.begin(), order.end(), 0U);
    std::ranges::sort(order, {}, [&](std::size_t slot) { return std::pair(keys[slot], slot); });
    Index taken[3] = {};
    for (const std::size_t slot : order)
      if (keys[slot] != sw::detail::no_key && taken[keys[slot] >> 32]++ >= task.capacity) expected[slot] = -1;

    std::vector<Index> kept(static_cast<std::size_t>(task.line));
    std::vector<std::uint32_t> weights(keys.size());
    Index per_expert[6];
    task.lines = keys.data();
    task.kept_ids = kept.data();
    task.weights = weights.data();
    task.per_expert = per_expert;
    sw::detail::host::perform_now(task, 0);
    REQUIRE(std::equal(kept.begin(), kept.end(), expected.begin() + task.own * task.line));
  }
}

/// The least processor time of routing 2^20 tokens to 2 of 64 experts, half of which fit.
double routing_time(sw::moe::Keep keep) {
  constexpr int tokens = 1 << 20;
  std::mt19937 random(2);
  std::vector<int> ids(std::size_t{2} * tokens);
  std::vector<float> weights(ids.size());
  for (int& id : ids) id = static_cast<int>(random() % 64);
  for (float& weight : weights) weight = std::generate_canonical<float, 24>(random);
  auto router = sw::moe::prepare_router(
      one_rank(), {64, 2, tokens, 4, keep, keep == sw::moe::Keep::all ? 0 : tokens / 64});
  double least = 1e30;
  for (int turn = 0; turn < 5; ++turn) {
    const std::clock_t start = std::clock();
    router.route(make_view(ids.data(), Shape{tokens, 2}), make_view(weights.data(), Shape{tokens, 2}));
    least = std::min(least, static_cast<double>(std::clock() - start));
  }
  return least;
}

TEST_CASE("keeping the heaviest slots costs a few passes over them") {
  const double ratio = routing_time(sw::moe::Keep::heaviest) / routing_time(sw::moe::Keep::all);
  MESSAGE("Keep::heaviest over Keep::all: ", ratio);
  CHECK(ratio < 30);
}

}  // namespace
