// SPDX-License-Identifier: MIT
// Started calls beside other work: testing a request, and progress in the background.
#include "support/checks.hpp"
#include "support/prepared_calls.hpp"

namespace overlap_test {

using namespace testing;
using namespace std::chrono_literals;
using sw::Mesh, sw::Shape;
using Sum = sw::Collective<float, 1, Line, sw::Sum>;

sw::Options in_background(bool wanted = true) {
  sw::Options options = harness::options();
  options.background_progress = wanted;
  return options;
}

/// Without a call of the library's. It gives up after 20 seconds.
bool comes_to(const harness::Counter& counter, int count) {
  for (int naps = 0; counter < count && naps < 20'000; ++naps) std::this_thread::sleep_for(1ms);
  return counter >= count;
}

void test_to_end(auto& request) {
  while (!request.test()) std::this_thread::yield();
}

TEST_CASE("tests alone complete requests, in any order") {
  for (const bool background : {false, true}) {
    const auto body = [](const Line& mesh) {
      const std::int64_t sizes[] = {3, 9000, 3};
      std::vector<Sum> calls;
      std::vector<sw::LocalTensor<float, 1, Line>> values;
      std::vector<Sum::Request> requests;
      for (const std::int64_t size : sizes) {
        calls.push_back(sw::prepare_all_reduce<float>(mesh, Shape{size}));
        values.push_back(filled(mesh, Shape{size}, 2.0F));
      }
      for (std::size_t i = 0; i < 3; ++i)
        requests.push_back(calls[i].start(values[i].local(), values[i].local()));
      for (std::size_t turn = 0; turn < 3; ++turn) {
        const std::size_t i = (turn + static_cast<std::size_t>(mesh.rank())) % 3;
        test_to_end(requests[i]);
        CHECK(requests[i].test());
        CHECK((read(mesh, values[i].local()) == Floats(static_cast<std::size_t>(sizes[i]), 6)));
      }
      calls[0].start(values[0].local(), values[0].local()).wait(mesh.backend().default_stream());
      CHECK(read(mesh, values[0].local()) == Floats(3, 18));
      CHECK(Sum::Request().test());
    };
    harness::launch(Mesh{3}, body, in_background(background));
  }
}

TEST_CASE("a test does not wait, and gives up at the deadline" *
          doctest::skip(!harness::shares_counters() ||
                        !(harness::on_host || harness::Backend::has_peer_kernels))) {
  std::optional<harness::Demand> checked;  // NCCL's checks would wait in `start`
  if (harness::on_host) checked.emplace(harness::demands.checks);
  for (const bool background : {false, true}) {
    harness::Counter ready;
    harness::Counter over;
    const auto body = [&](const Line& mesh) {
      auto x = filled(mesh, Shape{9000}, 1.0F);
      Sum call = sw::prepare_all_reduce<float>(mesh, Shape{9000});
      call.start(x.local(), x.local()).wait();  // NCCL connects on first use
      ++ready;
      if (mesh.rank() == 1) return void(comes_to(over, 1));
      comes_to(ready, 2);
      auto request = call.start(x.local(), x.local(), {.timeout = 300ms});
      CHECK(!request.test());
      check_mentions(error_of<sw::UsageError>([&] { (void)call.start(x.local(), x.local()); }),
                     {"still in flight"});
      check_mentions(error_of<sw::TimeoutError>([&] { test_to_end(request); }), {"all_reduce", "300 ms"});
      ++over;
    };
    harness::launch(Mesh{2}, body, in_background(background));
  }
}

TEST_CASE("in the background, a call goes on while a rank does something else" *
          doctest::skip(!harness::on_host)) {
  harness::Counter done;
  const auto body = [&](const Line& mesh) {
    auto x = filled(mesh, Shape{100'000}, 1.0F);
    auto small = filled(mesh, Shape{2}, 1.0F);
    Sum call = sw::prepare_all_reduce<float>(mesh, Shape{100'000});
    for (int turn = 0; turn < 3; ++turn) {
      auto request = call.start(x.local(), x.local());
      // The others need this rank's share of the sum.
      if (mesh.rank() == turn) CHECK(comes_to(done, 2 * turn + 2));
      request.wait();
      if (mesh.rank() != turn) ++done;
      request = call.start(x.local(), x.local());
      sw::all_reduce(mesh.submesh(0), small.local());
      (void)filled(mesh, Shape{1000}, 0);
    }
    CHECK((read(mesh, x.local()) == Floats(100'000, 729)));
    CHECK(read(mesh, small.local()) == Floats(2, 27));
  };
  harness::launch(Mesh{3}, body, in_background());
}

TEST_CASE("a disagreement that is met in the background is raised on the rank's own thread" *
          doctest::skip(!harness::on_host)) {
  const harness::Demand checked(harness::demands.checks);
  const auto body = [](const Line& mesh) {
    const Shape shape{9000 + mesh.rank()};
    auto x = filled(mesh, shape, 1.0F);
    Sum call = sw::prepare_all_reduce<float>(mesh, shape);
    check_mentions(error_of<sw::MismatchError>([&] {
                     auto request = call.start(x.local(), x.local());
                     for (int naps = 0; naps < 20'000; ++naps, std::this_thread::sleep_for(1ms)) mesh.check();
                   }),
                   {"(9000)", "(9001)"});
    CHECK((read(mesh, x.local()) == Floats(static_cast<std::size_t>(shape.size()), 1)));
  };
  harness::launch(Mesh{2}, body, in_background());
}

TEST_CASE("a router's started steps give the rows of its plain ones, and outlive it") {
  const auto body = [](const Line& mesh) {
    using prepared::Matrix;
    auto router = sw::moe::prepare_router(
        mesh, {.experts = 8, .top_k = 2, .max_tokens = 3, .max_row_bytes = 16, .row_multiple = 4});
    const auto ids = holding(mesh, Matrix{3, 2}, prepared::ids_of(mesh.rank()));
    const auto weights = filled(mesh, Matrix{3, 2}, 2.0F);
    const auto tokens = holding(mesh, Matrix{3, 4}, counting<float>(12, 100 * mesh.rank()));
    auto plain = filled(mesh, Matrix{10, 4}, -1.0F);
    auto rows = filled(mesh, Matrix{10, 4}, -1.0F);
    auto sums = filled(mesh, Matrix{3, 4}, -1.0F);
    const auto tokens_times = [&](float factor) {
      Floats values = read(mesh, tokens.local());
      for (float& value : values) value *= factor;
      return values;
    };
    router.dispatch(tokens.local(), ids.local(), plain.local());
    auto dispatched = router.start_dispatch(tokens.local(), rows.local());
    check_mentions(error_of<sw::UsageError>([&] { router.route(ids.local()); }), {"still in flight"});
    test_to_end(dispatched);
    CHECK(read(mesh, rows.local()) == read(mesh, plain.local()));
    router.start_dispatch_backward(rows.local(), sums.local()).wait();
    CHECK(read(mesh, sums.local()) == tokens_times(2));
    auto combined = router.start_combine(rows.local(), weights.local(), sums.local());
    router = {};
    combined.wait();
    CHECK(read(mesh, sums.local()) == tokens_times(4));
  };
  harness::launch(Mesh{4}, body, in_background());
}

}  // namespace overlap_test
