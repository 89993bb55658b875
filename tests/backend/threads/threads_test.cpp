// SPDX-License-Identifier: MIT
// What is particular to the threads back end.
#include <atomic>
#include <ctime>
#include <shardwright/shardwright.hpp>

#include "backend/blame.hpp"
#include "support/checks.hpp"
#include "support/random_layouts.hpp"

namespace {

namespace sw = shardwright;
using namespace testing;
using namespace std::chrono_literals;
using sw::Mesh, sw::Shape, sw::Shard, sw::Sharding;

int sum_of_ranks(const auto& mesh) {
  int value = mesh.rank();
  sw::all_reduce(mesh, sw::make_view(&value, Shape<>{}));
  return value;
}

TEST_CASE("a program brings its own threads") {
  std::vector<std::thread> threads;
  const sw::threads::Group group(Mesh{3});
  for (int rank = 0; rank < 3; ++rank)
    threads.emplace_back([mesh = group.join(rank)] { CHECK(sum_of_ranks(mesh) == 3); });
  check_mentions(error_of<sw::UsageError>([&] { group.join(1); }), {"already joined"});
  check_mentions(error_of<sw::UsageError>([&] { group.join(3); }), {"no rank 3"});
  for (std::thread& thread : threads) thread.join();
}

TEST_CASE("a rank whose mesh is gone has left") {
  const sw::threads::Group group(Mesh{2});
  const auto stays = group.join(0);
  (void)group.join(1);
  check_mentions(error_of<sw::PeerError>([&] { sw::barrier(stays); }), {"rank 1, which has left"});
}

TEST_CASE("errors name the rank that is at fault, as the whole mesh numbers it") {
  check_blame([](const auto& grid, const auto& body) { sw::threads::launch(grid, body); });
}

TEST_CASE("many more ranks than cores") {
  sw::threads::launch(Mesh{8, 16}, [](const auto& mesh) {
    for (int step = 0; step < 3; ++step) CHECK(sum_of_ranks(mesh) == 127 * 64);
  });
  check_mentions(error_of<sw::LimitError>([] { sw::threads::launch(Mesh{1025}, [](auto&) {}); }), {"1024"});
}

TEST_CASE("every rank runs, however early another throws") {
  std::atomic<int> ran = 0;
  const auto body = [&](const auto&) {
    ++ran;
    throw std::range_error("at once");
  };
  CHECK_THROWS_AS(sw::threads::launch(Mesh{100}, body), std::range_error);
  CHECK(ran == 100);
}

TEST_CASE("a rank that waits long sleeps") {
  sw::threads::launch(Mesh{2},
                      [](const auto& mesh) {
                        const auto thread_seconds = [] {
                          timespec now{};
                          clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
                          return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
                        };
                        if (mesh.rank() == 1) std::this_thread::sleep_for(500ms);
                        const double before = thread_seconds();
                        sw::barrier(mesh);
                        CHECK(thread_seconds() - before < 0.1);
                      },
                      {.timeout = std::chrono::milliseconds::max()});
}

TEST_CASE("a call that needs no peers does not wait, and one that meets it is told") {
  std::atomic<bool> done{false};
  check_mentions(error_of<sw::MismatchError>([&] {
                   sw::threads::launch(Mesh{2}, [&](const auto& mesh) {
                     std::vector<int> whole(4);
                     if (mesh.rank() == 0) {
                       for (int i = 0; i < 20; ++i)
                         sw::distribute<Sharding<Shard<0>>>(mesh, sw::make_view(whole.data(), Shape{4}));
                       done = true;
                     }
                     while (!done) std::this_thread::yield();
                     sw::barrier(mesh);
                   });
                 }),
                 {"needs no peers"});
}

TEST_CASE("ranks that are given the same output are told") {
  std::vector<int> shared(4);
  check_mentions(error_of<sw::UsageError>([&] {
                   sw::threads::launch(Mesh{2}, [&](const auto& mesh) {
                     const int part[2] = {1, 1};
                     sw::all_gather<0>(mesh, sw::make_view(part, Shape{2}),
                                       sw::make_view(shared.data(), Shape{4}));
                   });
                 }),
                 {"overlap"});
  CHECK(shared == std::vector<int>(4));
}

TEST_CASE("a failure in a dropped request comes out of launch") {
  CHECK_THROWS_AS(sw::threads::launch(Mesh{2},
                                      [](const auto& mesh) {
                                        if (mesh.rank() == 0) (void)sw::prepare_barrier(mesh).start();
                                      }),
                  sw::PeerError);
}

TEST_CASE("once a rank has unwound, no peer writes to its buffers") {
  constexpr std::int64_t count = 1 << 20;
  for (int attempt = 0; attempt < 30; ++attempt) {
    std::vector<int> output(2 * count, 0);
    std::vector<int> when_unwound;
    CHECK_THROWS(sw::threads::launch(Mesh{2}, [&](const auto& mesh) {
      const std::vector<int> input(count, 1);
      std::vector<int> own(2 * count);
      auto call = sw::prepare_all_gather<int, 0>(mesh, Shape{2 * count});
      sw::barrier(mesh);
      try {
        auto request = call.start(sw::make_view(input.data(), Shape{count}),
                                  sw::make_view((mesh.rank() == 0 ? output : own).data(), Shape{2 * count}));
        if (mesh.rank() == 1) return request.wait();
        std::this_thread::sleep_for(attempt * 10us);
        throw std::range_error("gave up");
      } catch (const std::range_error&) {
        when_unwound.assign(output.rbegin(), output.rbegin() + 16);  // the last that rank 1 would write
        throw;
      }
    }));
    CHECK(when_unwound == std::vector(output.rbegin(), output.rbegin() + 16));
  }
}

TEST_CASE("mixed calls with random delays give no wrong value") {
  sw::threads::launch(Mesh{2, 2}, [](const auto& mesh) {
    const auto row = mesh.template submesh<1>();
    Dice shared(9);
    Dice own(static_cast<unsigned>(mesh.rank()));
    auto everyone = sw::prepare_all_reduce<int>(mesh, Shape{64});
    auto pair = sw::prepare_all_reduce<int>(row, Shape{64});
    int wrong = 0;
    for (int step = 0; step < 20000 / sweep_thinning(); ++step) {
      const Shape shape{shared.roll(0, 64)};
      std::vector<int> a(64, step);
      std::vector<int> b(64, step);
      if (own.roll(0, 299) == 0) std::this_thread::sleep_for(own.roll(0, 800) * 1us);
      auto first = everyone.start(sw::make_view(a.data(), shape), sw::make_view(a.data(), shape), shape);
      auto second = pair.start(sw::make_view(b.data(), shape), sw::make_view(b.data(), shape), shape);
      (own.roll(0, 1) == 0 ? first : second).wait();
      first.wait();
      second.wait();
      for (std::size_t i = 0; i < 64; ++i)
        wrong += (static_cast<std::int64_t>(i) < shape.size() ? a[i] == 4 * step && b[i] == 2 * step
                                                              : a[i] == step)
                     ? 0
                     : 1;
    }
    CHECK(wrong == 0);
  });
}

TEST_CASE("a progress thread polls only from a start until no request is left") {
  using sw::detail::ProgressThread;
  std::atomic<int> steps = 0;
  ProgressThread thread(
      [](void* count) {
        return ++*static_cast<std::atomic<int>*>(count) % 5 == 0 ? ProgressThread::Outcome::none_left
                                                                 : ProgressThread::Outcome::waiting;
      },
      &steps);
  for (const int expected : {0, 5, 10}) {
    REQUIRE(sw::detail::poll_for(std::chrono::seconds(20), [&] { return steps >= expected; }));
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    const sw::detail::ProgressLock lock(&thread);
    CHECK(steps == expected);
    thread.wake();
  }
}

}  // namespace
