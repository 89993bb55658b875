// SPDX-License-Identifier: MIT
// One-shot calls keep their plans and the memory of freed results. No result may depend on what a rank has
// kept.
#include <random>

#include "support/allocations.hpp"
#include "support/checks.hpp"
#include "support/typed_move.hpp"

namespace {

using namespace testing;
using sw::Mesh, sw::Shape;
constexpr bool caches = harness::Backend::caches;

Line keeping(const Line& mesh, std::int64_t bytes) {
  sw::Options options = mesh.options();
  options.cache_bytes = bytes;
  return mesh.with_options(options);
}

TEST_CASE("ranks that keep different things agree, whatever the shape, the root and the buffers") {
  harness::launch(Mesh{3}, [](const Line& whole) {
    const Line mesh = keeping(whole, whole.rank() == 0 ? 0 : whole.rank() == 1 ? 100 : 1 << 20);
    std::mt19937 common(1);
    std::mt19937 own(static_cast<unsigned>(mesh.rank()));
    for (int call = 0; call < 400 / std::min(harness::thinning, 8); ++call) {
      if (own() % 40 == 0) mesh.empty_cache();
      const auto length = static_cast<std::int64_t>(1 + common() % (call % 2 == 0 ? 2 : 20));
      const auto root = static_cast<int>(common() % 3);
      auto x = filled(mesh, Shape{length}, call + mesh.rank());
      const auto all = [&](int value) { return std::vector(static_cast<std::size_t>(length), value); };
      const auto sum = sw::full_tensor(sw::from_local<Sharding<Partial>>(mesh, Shape{length}, x.local()));
      sw::mesh_broadcast(mesh, x.local(), {root});
      CHECK(read(mesh, x.local()) == all(call + root));
      sw::all_reduce(mesh, x.local());
      CHECK(read(mesh, x.local()) == all(3 * (call + root)));
      CHECK(read(mesh, sum.local()) == all(3 * call + 3));
    }
  });
}

TEST_CASE("plans of other sub-meshes, and of other stated sizes, are told apart") {
  harness::launch(Mesh{2, 2}, [](const auto& mesh) {
    for (int turn = 0; turn < 4; ++turn) {
      auto x = filled(mesh, Shape{1}, mesh.rank());
      sw::all_reduce(turn % 2 == 0 ? mesh.template submesh<0>() : mesh.template submesh<1>(), x.local());
      CHECK(read(mesh, x.local())[0] ==
            (turn % 2 == 0 ? 2 + 2 * mesh.coordinate(1) : 1 + 4 * mesh.coordinate(0)));
    }
  });
  harness::launch(Mesh{2}, [](const Line& mesh) {
    using Stated = sw::Shard<0, sw::Sizes<sw::dyn>>;
    const auto whole = holding(mesh, Shape{5}, counting<int>(5));
    for (const int first : {1, 4, 1}) {
      const auto part =
          sw::distribute(mesh, whole.local(), Sharding<Stated>(Stated(sw::Sizes<sw::dyn>{first, 5 - first})));
      CHECK(read(mesh, part.local()) ==
            (mesh.rank() == 0 ? counting<int>(first) : counting<int>(5 - first, first)));
      CHECK(part.global_index(0, 0) == (mesh.rank() == 0 ? 0 : first));
      const auto back = sw::full_tensor(part);
      CHECK(read(mesh, back.local()) == counting<int>(5));
    }
  });
}

TEST_CASE("a one-shot call that is repeated plans and allocates no more, until the cache is emptied" *
          doctest::skip(!caches)) {
  harness::launch(Mesh{2}, [](const Line& whole) {
    // It is made once, since a new tensor that finds no shared memory has the kept blocks freed.
    auto rows = filled(whole, Shape{4, 8}, 1.0F);
    const auto allocations_of = [&](const Line& mesh) {
      auto x = sw::from_local<Sharding<S0>>(mesh, Shape{8, 8}, rows.local());
      const long before = allocations;
      sw::redistribute<Sharding<S1>>(x);
      sw::all_reduce(mesh, x.local());
      sw::barrier(mesh);
      return allocations - before;
    };
    CHECK(allocations_of(whole) > 0);
    CHECK(allocations_of(whole) == 0);
    whole.submesh<0>().empty_cache();
    CHECK(allocations_of(whole) > 0);
    for (int turn = 0; turn < 2; ++turn) CHECK(allocations_of(keeping(whole, 0)) > 0);

    for (int length = 1; length <= sw::detail::PlanCache::most_plans; ++length) {
      auto x = filled(whole, Shape{length}, 1);
      sw::all_reduce(whole, x.local());
    }
    CHECK(allocations_of(whole) > 0);
    check_mentions(error_of<sw::UsageError>([&] { keeping(whole, -1); }), {"cache_bytes"});
  });
}

TEST_CASE("freed results are kept up to the limit, and a new tensor is zero all the same" *
          doctest::skip(!caches)) {
  harness::launch(Mesh{1}, [](const Line& whole) {
    const Line mesh = keeping(whole, 1000);
    const auto is_kept = [&](std::int64_t bytes) {
      return mesh.cache().cache->blocks->take(bytes, 1).data() != nullptr;
    };
    for (const int bytes : {400, 401, 402, 1001}) filled(mesh, Shape{bytes}, 'x');
    const auto zeros = sw::make_tensor<char, Sharding<R>>(mesh, Shape{402});
    CHECK(read(mesh, zeros.local()) == std::vector<char>(402));
    CHECK((!is_kept(400) && is_kept(401) && is_kept(402) && !is_kept(1001)));
  });
}

}  // namespace
