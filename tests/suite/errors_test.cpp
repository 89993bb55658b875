// SPDX-License-Identifier: MIT
// Bad calls: a clear error, no hang and no stray write.
#include "support/checks.hpp"
#include "support/typed_move.hpp"

namespace {

using namespace testing;
using sw::Mesh, sw::Shape;
using Rows = Sharding<S0>;
using Whole = Sharding<R>;

template <class MeshType, class Body>
void launch(const MeshType& grid, const Body& body, const sw::Options& options = harness::options()) {
  const harness::Demand checked(harness::demands.checks);
  harness::launch(grid, body, options);
}

sw::Options impatient() {
  sw::Options options = harness::options();
  options.timeout = std::chrono::milliseconds(harness::short_timeout_ms);
  return options;
}

TEST_CASE("bad arguments are refused before anything is written, and the mesh goes on") {
  launch(Mesh{2}, [](const Line& mesh) {
    auto call = sw::prepare<float, Rows, Whole>(mesh, Shape{4, 4});
    auto in = filled(mesh, Shape{2, 4}, 1.0F);
    auto memory = filled(mesh, Shape{4, 8}, -1.0F);
    const auto out = memory.local().slice(1, 0, 4);
    check_mentions(error_of<sw::ShapeError>([&] { call(in.local(), out.slice(0, 0, 3)); }),
                   {"[Shard<0>] -> [Replicate]", mesh.rank() == 0 ? "rank 0 of 2" : "rank 1 of 2",
                    "output has shape (3, 4)", "(4, 4)", "local_shape"});
    check_mentions(error_of<sw::ShapeError>([&] { call(in.local().permute({1, 0}), out); }),
                   {"input has shape (4, 2)"});
    check_mentions(error_of<sw::UsageError>([&] { call(memory.local().slice(0, 0, 2).slice(1, 3, 4), out); }),
                   {"the output and the input overlap"});
    check_mentions(
        error_of<sw::UsageError>([&] { call(in.local(), sw::make_view(out.data(), Shape{4, 4}, {2, 1})); }),
        {"two elements in one place"});
    check_mentions(
        error_of<sw::UsageError>([&] { call(in.local(), sw::make_view<float>(nullptr, Shape{4, 4})); }),
        {"null pointer"});
    check_mentions(error_of<sw::LimitError>(
                       [&] { call(in.local(), sw::make_view(out.data(), Shape{4, 4}, {INT64_MAX, 1})); }),
                   {"64-bit"});
    CHECK(read(mesh, memory.local()) == Floats(32, -1));

    call(memory.local().slice(0, 0, 2).slice(1, 4, 4), out);  // interleaved, but apart
    call(in.local(), out);
    CHECK(read(mesh, memory.local()).front() == 1);
  });
}

TEST_CASE("sizes past 64 bits are refused at once") {
  launch(Mesh{1}, [](const Line& mesh) {
    constexpr std::int64_t large = std::int64_t{1} << 31;
    check_mentions(error_of<sw::LimitError>([&] { (void)Shape{large, large, 4}; }), {"64-bit"});
    check_mentions(
        error_of<sw::LimitError>([&] { sw::prepare<float, Rows, Whole>(mesh, Shape{large, large}); }),
        {"4-byte elements"});
    check_mentions(error_of<sw::LimitError>([&] { sw::make_tensor<float, Rows>(mesh, Shape{large, large}); }),
                   {"4-byte elements"});
  });
}

/// Rank 2 makes the call that `odd` describes. Every rank must throw, and no output may change.
void check_disagreement(const auto& odd, std::initializer_list<const char*> mentions) {
  launch(Mesh{3}, [&](const Line& mesh) {
    auto in = filled(mesh, Shape{6, 6}, 1.0F);
    auto out = filled(mesh, Shape{6, 6}, -1.0F);
    const auto usual = [&] { sw::all_reduce(mesh, in.local(), out.local()); };
    const std::string message =
        error_of<sw::MismatchError>([&] { mesh.rank() == 2 ? odd(mesh, in.local(), out.local()) : usual(); });
    check_mentions(message, mentions);
    check_mentions(message, {"rank 2 calls"});
    CHECK(read(mesh, out.local()) == Floats(36, -1));
    CHECK(read(mesh, in.local()) == Floats(36, 1));
    CHECK_THROWS_AS(usual(), sw::MismatchError);
    CHECK_THROWS_AS(mesh.check(), sw::MismatchError);
  });
}

TEST_CASE("ranks that disagree on a call are all told how") {
  check_disagreement([](auto& mesh, auto in, auto out) { sw::all_reduce<sw::Max>(mesh, in, out); },
                     {"all_reduce<Max>", "all_reduce<Sum>"});
  check_disagreement(
      [](auto& mesh, auto in, auto out) { sw::all_reduce(mesh, in.slice(0, 0, 5), out.slice(0, 0, 5)); },
      {"(5, 6)", "(6, 6)"});
  check_disagreement([](auto& mesh, auto, auto) { sw::barrier(mesh); }, {"barrier"});
  check_disagreement(
      [](auto& mesh, auto, auto) {
        auto numbers = filled(mesh, Shape{6, 6}, 0);
        sw::all_reduce(mesh, numbers.local());
      },
      {"int32", "float32"});
}

TEST_CASE("ranks that disagree on a run-time cut are told so") {
  check_mentions(error_of<sw::MismatchError>([] {
                   launch(Mesh{2}, [](const Line& mesh) {
                     sw::full_tensor(sw::make_tensor<float>(
                         mesh, Shape{8}, Sharding{sw::shard<0>(sw::BlockCyclic{1 + mesh.rank()})}));
                   });
                 }),
                 {"BlockCyclic<1>", "BlockCyclic<2>"});
}

TEST_CASE("a send and a receive of different sizes are an error on both ranks") {
  for (const std::int64_t expected : {0, 2, 6}) {
    launch(Mesh{2}, [&](const Line& mesh) {
      using Counts = std::vector<std::int64_t>;
      auto in = filled(mesh, Shape{6}, 1.0F);
      auto out = filled(mesh, Shape{6}, -1.0F);
      const Counts sent{0, mesh.rank() == 0 ? 4 : 0};
      const Counts received{mesh.rank() == 1 ? expected : 0, 0};
      check_mentions(
          error_of<sw::MismatchError>([&] { sw::all_to_all(mesh, in.local(), sent, out.local(), received); }),
          {"rank 0 sends 4", "to rank 1"});
      CHECK(read(mesh, out.local()) == Floats(6, -1));
    });
  }
}

TEST_CASE("counts that do not fit their buffers are refused") {
  launch(Mesh{1}, [](const Line& mesh) {
    using Counts = std::vector<std::int64_t>;
    auto in = filled(mesh, Shape{6, 2}, 1.0F);
    auto out = filled(mesh, Shape{3, 2}, -1.0F);
    auto call = sw::prepare_all_to_all_counts<float>(mesh, Shape{5, 2});
    const auto complaint = [&](const Counts& sent, const Counts& received) {
      return error_of<sw::ShapeError>([&] { call(in.local(), sent, out.local(), received); });
    };
    check_mentions(complaint({4}, {4}), {"more than its 3 rows"});
    check_mentions(complaint({6}, {3}), {"from 0 to 5"});
    check_mentions(complaint({-1}, {-1}), {"is -1"});
    check_mentions(complaint({1, 1}, {1}), {"one for each rank"});
    check_mentions(complaint({1}, {2}), {"sends itself 1"});
  });
}

TEST_CASE("a rank that refuses a call does not meet its peer's call with its next") {
  harness::Counter told;
  launch(Mesh{2}, [&](const Line& mesh) {
    auto call = sw::prepare_all_reduce<float>(mesh, Shape{4});
    auto in = filled(mesh, Shape{4}, 1.0F);
    auto out = filled(mesh, Shape{4}, -1.0F);
    if (mesh.rank() == 1) CHECK_THROWS_AS(call(in.local().slice(0, 0, 3), out.local()), sw::ShapeError);
    if (error_of<sw::MismatchError>([&] { call.start(in.local(), out.local()).wait(); }) !=
        "nothing was thrown")
      ++told;
    CHECK(read(mesh, out.local()) == Floats(4, -1));
  });
  CHECK(told == 2);
}

TEST_CASE("a rank that throws ends the others' wait, and is the cause that comes out") {
  harness::Counter told;
  const auto run = [&] {
    launch(
        Mesh{3},
        [&](const Line& mesh) {
          if (mesh.rank() == 1) throw std::range_error("the disk is full");
          try {
            sw::barrier(mesh);
          } catch (const sw::PeerError& error) {
            check_mentions(error.what(), {"rank 1"});
            ++told;
            throw;
          }
        },
        impatient());
  };
  CHECK(error_of<std::range_error>(run) == "the disk is full");
  CHECK(told == 2);
}

TEST_CASE("a rank that has left is named") {
  check_mentions(error_of<sw::PeerError>([] {
                   launch(
                       Mesh{3},
                       [](const Line& mesh) {
                         if (mesh.rank() != 2) sw::barrier(mesh);
                       },
                       impatient());
                 }),
                 {"rank 2"});
}

TEST_CASE("a rank that never arrives is named by the deadline, and sub-meshes then refuse calls") {
  harness::Counter over;
  launch(
      Mesh{1, 2},
      [&](const auto& mesh) {
        const auto alone = mesh.template submesh<0>();
        if (mesh.rank() == 1) {
          while (over == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
          return;
        }
        const std::string message = error_of<sw::TimeoutError>([&] { sw::barrier(mesh); });
        ++over;
        check_mentions(message, {"rank 1"});
        CHECK_THROWS_AS(sw::barrier(alone), sw::TimeoutError);
      },
      impatient());
}

TEST_CASE("a rank may throw while its request is in flight") {
  for (int attempt = 0; attempt < 20 / harness::thinning + 2; ++attempt) {
    CHECK_THROWS_AS(launch(
                        Mesh{3},
                        [&](const Line& mesh) {
                          auto x = filled(mesh, Shape{20000 / harness::thinning}, 1.0F);
                          auto call = sw::prepare_all_reduce<float>(mesh, x.local().shape());
                          auto request = call.start(x.local(), x.local());
                          if (mesh.rank() != attempt % 3) return request.wait();
                          std::this_thread::sleep_for(std::chrono::microseconds(20 * attempt));
                          throw std::range_error("gave up");
                        },
                        impatient()),
                    std::range_error);
  }
}

}  // namespace
