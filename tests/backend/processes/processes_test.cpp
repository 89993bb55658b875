// SPDX-License-Identifier: MIT
// The processes back end without MPI. Its ranks are threads here, so that ASan and TSan see both sides of its
// rings and of its copies between ranks.
#include <ctime>
#include <numeric>

#include "backend/blame.hpp"
#include "backend/processes/memory_channel.hpp"
#include "backend/processes/one_mapping.hpp"
#include "support/random_layouts.hpp"

namespace {

namespace sw = shardwright;
using namespace testing;
using namespace std::chrono_literals;
using sw::Mesh, sw::Shape;
using Backend = sw::detail::processes::Backend<MemoryChannel>;
using Line = sw::DeviceMesh<Backend, sw::DynMesh<1>>;
static_assert(sw::detail::Backend<Backend>);
static_assert(!sw::detail::processes::Channel<MemoryChannel::Network>);

/// The ranks from `sharing` on have no shared memory, as if each had a host of its own. Rethrows the error of
/// the lowest rank that has one.
template <class Grid, class Body>
void launch(const Grid& grid, const Body& body, int sharing = 4) {
  MemoryChannel::Network network(grid.size());
  std::vector<std::exception_ptr> errors(static_cast<std::size_t>(grid.size()));
  std::vector<std::thread> threads;
  for (int rank = 0; rank < grid.size(); ++rank)
    threads.emplace_back([&, rank] {
      try {
        const Backend backend(std::make_shared<MemoryChannel>(network, rank), rank < sharing ? 64 << 20 : 0,
                              8 << 10);
        body(sw::DeviceMesh<Backend, Grid>(backend, grid));
      } catch (...) {
        errors[static_cast<std::size_t>(rank)] = std::current_exception();
      }
    });
  for (std::thread& thread : threads) thread.join();
  CHECK(mappings.empty());
  for (const std::exception_ptr& error : errors)
    if (error) std::rethrow_exception(error);
}

std::int64_t bytes_on_channel(const Line& mesh) { return mesh.backend().connection()->channel().bytes_sent; }

/// `count` integers of the library's memory, which it shares if it can, or of the caller's.
class Integers {
  sw::LocalTensor<int, 1, Line> tensor_;
  std::vector<int> own_;

 public:
  const sw::View<int, 1> view;

  Integers(const Line& mesh, std::int64_t count, bool library)
      : tensor_(mesh, Shape{library ? count : 0}),
        own_(static_cast<std::size_t>(library ? 0 : count)),
        view(library ? tensor_.local() : sw::make_view(own_.data(), Shape{count})) {}

  void count_from(std::int64_t first) const {
    std::iota(view.data(), view.data() + view.size(), static_cast<int>(first));
  }
  bool counts_from(std::int64_t first, std::int64_t step = 1) const {
    const int* const values = view.data();
    for (std::int64_t i = 0, count = view.size(); i < count; ++i)
      if (values[i] != first + i * step) return false;
    return true;
  }
};

/// A gather, a sum and a broadcast, twice on the same buffers. `kinds` has a bit for whether inputs are the
/// library's, and one for outputs.
void check_calls(const Line& mesh, std::int64_t each, int kinds) {
  const int ranks = mesh.size();
  const Integers part(mesh, each, kinds % 2 == 1);
  const Integers whole(mesh, each * ranks, kinds / 2 == 1);
  const Integers sums(mesh, each, kinds / 2 == 1);
  auto gather = sw::prepare_all_gather<int, 0>(mesh, whole.view.shape());
  auto sum = sw::prepare_all_reduce<int>(mesh, part.view.shape());
  for (const int first : {7, 100}) {
    part.count_from(first + each * mesh.rank());
    auto gathered = gather.start(part.view, whole.view);
    auto summed = sum.start(part.view, sums.view);
    if (mesh.options().background_progress) std::this_thread::sleep_for(200us);
    if (mesh.rank() == 1) (void)gathered.test();
    if (mesh.rank() % 2 == 0) summed.wait();
    gathered.wait();
    summed.wait();
    CHECK(whole.counts_from(first));
    CHECK(sums.counts_from(ranks * first + each * ranks * (ranks - 1) / 2, ranks));
    sw::mesh_broadcast(mesh, part.view, {ranks - 1});
    CHECK(part.counts_from(first + each * (ranks - 1)));
  }
}

TEST_CASE("values arrive through shared buffers, rings and the channel") {
  for (const int sharing : {3, 2, 0})
    launch(
        Mesh{3},
        [&](const Line& mesh) {
          const std::int64_t before = bytes_on_channel(mesh);
          // The longest goes round a ring more than once.
          for (const std::int64_t each : {0, 5, 3000, 30'001}) {
            for (const int kinds : {0, 1, 2, 3}) check_calls(mesh, each, kinds);
            check_calls(mesh, each, 1 + mesh.rank());
          }
          CHECK((bytes_on_channel(mesh) == before) == (sharing == 3));
        },
        sharing);
}

TEST_CASE(
    "calls on a mesh and its sub-meshes, with random delays and some in the background, give no wrong "
    "value") {
  for (const int sharing : {4, 3})
    launch(
        Mesh{2, 2},
        [](const auto& mesh) {
          const sw::Options options{.background_progress = mesh.rank() % 3 != 0};
          const Line groups[] = {Line(mesh.backend(), Mesh{4}, options),
                                 mesh.template submesh<0>().with_options(options),
                                 mesh.template submesh<1>()};
          Dice shared(9);
          Dice own(static_cast<unsigned>(mesh.rank()));
          for (int step = 0; step < 60; ++step) {
            if (own.roll(0, 9) == 0) std::this_thread::sleep_for(own.roll(0, 3000) * 1us);
            const Line& group = groups[shared.roll(0, 2)];
            const int each = shared.roll(0, 1 << shared.roll(0, 13));
            const int kinds = shared.roll(0, 4);
            check_calls(group, each, kinds == 4 ? own.roll(0, 3) : kinds);
          }
        },
        sharing);
}

TEST_CASE("errors name the rank that is at fault, as the whole mesh numbers it") {
  check_blame([](const auto& grid, const auto& body) { launch(grid, body); });
}

TEST_CASE("a disagreement, a departure and an exception reach the peer, and the mesh then refuses calls") {
  for (const int sharing : {2, 0}) {
    const auto error = [&](const auto& second_rank) {
      std::string message;
      error_of<sw::Error>([&] {
        launch(
            Mesh{2},
            [&](const Line& mesh) {
              if (mesh.rank() == 1) return second_rank(mesh);
              message = error_of<sw::Error>([&] { sw::barrier(mesh); });
              CHECK(error_of<sw::Error>([&] { mesh.check(); }) == message);
            },
            sharing);
      });
      return message;
    };
    check_mentions(error([](const Line& mesh) { check_calls(mesh, 5, 3); }), {"disagree", "barrier"});
    check_mentions(error([](const Line&) {}), {"rank 1, which has left"});
    check_mentions(error([](const Line&) { throw sw::Error("gave up"); }), {"rank 1, which threw"});
  }
}

TEST_CASE("once a rank has unwound, no peer touches its tensors") {
  constexpr std::int64_t count = 1 << 16;
  for (int attempt = 0; attempt < 20; ++attempt)
    launch(Mesh{2}, [&](const Line& mesh) {
      const Integers part(mesh, count, true);
      const Integers whole(mesh, 2 * count, true);
      auto call = sw::prepare_all_gather<int, 0>(mesh, whole.view.shape());
      const auto both = [&] { sw::barrier(mesh), call(part.view, whole.view); };
      if (mesh.rank() == 1) return check_mentions(error_of<sw::PeerError>(both), {"rank 0 threw"});
      sw::barrier(mesh);
      try {
        const auto request = call.start(part.view, whole.view);
        std::this_thread::sleep_for(attempt * 20us);
        throw std::range_error("gave up");
      } catch (const std::range_error&) {
        part.count_from(1);
        whole.count_from(1);
        std::this_thread::sleep_for(2ms);
        CHECK(whole.counts_from(1));
      }
    });
}

TEST_CASE("blocks of a segment are aligned and apart, and their gaps join again") {
  constexpr std::int64_t total = 1 << 20;
  sw::detail::Gaps gaps;
  gaps.give(0, total);
  std::map<std::int64_t, std::int64_t> ends{{-1, 0}, {total, total}};  // by their starts
  std::vector<std::int64_t> starts(50, -1);
  Dice dice(3);
  const auto give_back = [&](std::int64_t start) {
    if (start >= 0) gaps.give(start, ends.extract(start).mapped() - start);
  };
  for (int step = 0; step < 5000; ++step) {
    std::int64_t& start = starts[static_cast<std::size_t>(dice.roll(0, 49))];
    give_back(start);
    const int bytes = dice.roll(1, 1 << dice.roll(0, 12));
    const int alignment = 1 << dice.roll(0, 12);
    start = gaps.take(bytes, alignment);
    REQUIRE((start >= 0 && start % alignment == 0));
    const auto [block, is_new] = ends.emplace(start, start + bytes);
    REQUIRE((is_new && std::prev(block)->second <= start && block->second <= std::next(block)->first));
  }
  for (const std::int64_t start : starts) give_back(start);
  CHECK(gaps.take(total, 1) == 0);
  CHECK(gaps.take(1, 1) == -1);
}

TEST_CASE("taking a block costs about the same however many gaps do not fit it") {
  const auto processor_time = [](std::int64_t count) {
    sw::detail::Gaps gaps;
    for (std::int64_t i = 0; i < count; ++i) gaps.give(1024 * i + 128, 256);
    gaps.give(1024 * count, 1 << 30);
    const std::clock_t start = std::clock();
    for (int i = 0; i < 2000; ++i) {
      gaps.give(gaps.take(512, 128), 512);  // the gaps are too short
      gaps.give(gaps.take(256, 256), 256);  // and badly aligned
    }
    return std::clock() - start;
  };
  CHECK(processor_time(25'600) < 20 * processor_time(100));
}

TEST_CASE("the digest that ranks compare is FNV-1a, whatever the standard library") {
  using sw::detail::digest_of;
  CHECK(digest_of("a") == 0xaf63dc4c8601ec8cU);
  CHECK(digest_of("bar", digest_of("foo")) == 0x85944171f73967e8U);
}

TEST_CASE("a rank that is slow to end one call gets its peers' later failure from its next") {
  std::atomic<bool> is_stalled = false;
  std::atomic<bool> has_ended = false;
  const auto body = [&](const auto& mesh) {
    auto& connection = *mesh.backend().connection();
    if (mesh.rank() == 1) {
      connection.channel().after_miss = [&, misses = 0]() mutable {
        if (++misses < 300) return;  // until then it may only spin
        for (is_stalled = true; !connection.host.has_failed();) std::this_thread::yield();
      };
    }
    while (mesh.rank() != 1 && !is_stalled) std::this_thread::yield();
    const auto pair = mesh.template submesh<1>();
    if (mesh.rank() == 1) has_ended = true;
    int value = 0;
    mesh.rank() == 0 ? sw::all_reduce(mesh, sw::make_view(&value, Shape{1})) : sw::barrier(mesh);
  };
  CHECK_THROWS_AS(launch(Mesh{2, 2}, body), sw::MismatchError);
  CHECK(has_ended);
}

}  // namespace
