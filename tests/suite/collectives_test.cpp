// SPDX-License-Identifier: MIT
// The mesh collectives, padding and the token split.
#include "support/allocations.hpp"
#include "support/checks.hpp"
#include "support/typed_move.hpp"

namespace {

using namespace testing;
using sw::Mesh, sw::Shape;
using Ints = std::vector<int>;
using Counts = std::vector<std::int64_t>;

/// Runs a prepared call both ways, and sees that neither allocates.
template <class Call, class... Arguments>
void run_prepared(Call call, const Arguments&... arguments) {
  const long before = allocations;
  call(arguments...);
  call.start(arguments...).wait();
  const long made = allocations - before;
  CHECK(made == 0);
}

/// Expects `expected` in an output of `shape`, from the call made in one go and from the prepared one.
template <class Mesh, class ShapeType>
void check_forms(const Mesh& mesh, const ShapeType& shape, const Ints& expected, const auto& at_once,
                 const auto& prepared) {
  auto first = filled(mesh, shape, -1);
  at_once(first.local());
  CHECK(read(mesh, first.local()) == expected);
  auto second = filled(mesh, shape, -1);
  prepared(second.local());
  CHECK(read(mesh, second.local()) == expected);
}

TEST_CASE("all_gather joins uneven parts along any dimension, in place too") {
  harness::launch(Mesh{3}, [](const Line& mesh) {
    auto whole = holding(mesh, Shape{2, 4}, counting<int>(8));
    const auto part = sw::drop_tokens<1>(mesh, whole.local());
    check_forms(
        mesh, Shape{2, 4}, counting<int>(8), [&](auto out) { sw::all_gather<1>(mesh, part, out); },
        [&](auto out) { run_prepared(sw::prepare_all_gather<int, -1>(mesh, Shape{2, 4}), part, out); });

    auto own = filled(mesh, Shape{3, 2}, mesh.rank());
    sw::all_gather<0>(mesh, own.local().slice(0, mesh.rank(), 1), own.local());
    CHECK(read(mesh, own.local()) == Ints{0, 0, 1, 1, 2, 2});
    check_mentions(error_of<sw::UsageError>([&] {
                     sw::all_gather<0>(mesh, own.local().slice(0, (mesh.rank() + 1) % 3, 1), own.local());
                   }),
                   {"the output and the input overlap"});
  });
}

TEST_CASE("reductions over one axis and over two") {
  harness::launch(Mesh{2, 2, 2}, [](const auto& mesh) {
    auto terms = holding(mesh, Shape{3}, counting<int>(3, 10 * mesh.rank()));
    const auto pair = mesh.template submesh<2>();
    const int base = 20 * (mesh.rank() / 2 * 2) + 10;
    check_forms(
        mesh, Shape{3}, {base, base + 2, base + 4},
        [&](auto out) { sw::all_reduce(pair, terms.local(), out); },
        [&](auto out) { run_prepared(sw::prepare_all_reduce<int>(pair, Shape{3}), terms.local(), out); });

    const auto four = mesh.template submesh<0, 1>();
    const Ints mine = four.rank() < 3 ? Ints{10 * (6 + mesh.coordinate(2)) + four.rank()} : Ints{};
    check_forms(
        mesh, Shape{mine.size()}, mine,
        [&](auto out) { sw::reduce_scatter<0, sw::Max>(four, terms.local(), out); },
        [&](auto out) {
          run_prepared(sw::prepare_reduce_scatter<int, 0, sw::Max>(four, Shape{3}), terms.local(), out);
        });
  });
}

TEST_CASE("reduce_scatter works in place, into the rank's own slice") {
  harness::launch(Mesh{3}, [](const Line& mesh) {
    for (const std::int64_t size : {6, 2, 3000, 3001}) {
      auto terms = holding(mesh, Shape{size}, counting<int>(size, 10 * mesh.rank()));
      const auto own = sw::drop_tokens<0>(mesh, terms.local());
      sw::reduce_scatter<0, sw::Max>(mesh, terms.local(), own);
      Ints expected = counting<int>(size, 10 * mesh.rank());
      const auto first = static_cast<int>(own.data() - terms.local().data());
      for (int i = first; i < first + own.size(); ++i) expected[static_cast<std::size_t>(i)] = 20 + i;
      CHECK((read(mesh, terms.local()) == expected));
    }
    auto terms = holding(mesh, Shape{6}, counting<int>(6, 10 * mesh.rank()));
    const auto slice = [&](int rank) { return terms.local().slice(0, 2 * (rank % 3), 2); };
    sw::reduce_scatter<0>(mesh, terms.local(), slice(mesh.rank()));
    CHECK(read(mesh, slice(mesh.rank())) == Ints{30 + 6 * mesh.rank(), 33 + 6 * mesh.rank()});
    check_mentions(
        error_of<sw::UsageError>([&] { sw::reduce_scatter<0>(mesh, terms.local(), slice(mesh.rank() + 1)); }),
        {"overlap"});
  });
}

TEST_CASE("Min and Max of bool are all and any") {
  harness::launch(Mesh{3}, [](const Line& mesh) {
    using Bytes = std::vector<std::uint8_t>;
    auto terms = holding(mesh, Shape{3}, Bytes{1, mesh.rank() == 1, 0});
    auto result = filled(mesh, Shape{3}, std::uint8_t{7});
    const auto flags = [](auto& bytes) {
      return sw::make_view(reinterpret_cast<bool*>(bytes.local().data()), Shape{3});
    };
    sw::all_reduce<sw::Min>(mesh, flags(terms), flags(result));
    CHECK(read(mesh, result.local()) == Bytes{1, 0, 0});
    sw::all_reduce<sw::Max>(mesh, flags(terms), flags(result));
    CHECK(read(mesh, result.local()) == Bytes{1, 1, 0});
  });
}

TEST_CASE("shard_dim_alltoall and all_to_all") {
  static_assert(sw::shard_dim_alltoall_shape<0, 1>(Shape<2, 8>{}, 4) == Shape{8, 2});
  static_assert(sw::shard_dim_alltoall_shape<1, 1>(Shape<2, 8>{}, 4) == Shape{2, 8});
  static_assert(sw::shard_dim_alltoall_shape<0, 1>(Shape<2, 5>{}, 4, 3) == Shape{8, 0});
  harness::launch(Mesh{2}, [](const Line& mesh) {
    const int r = mesh.rank();
    auto in = holding(mesh, Shape{2, 4}, counting<int>(8, 10 * r));
    check_forms(
        mesh, sw::shard_dim_alltoall_shape<0, 1>(Shape{2, 4}, 2),
        r == 0 ? Ints{0, 1, 4, 5, 10, 11, 14, 15} : Ints{2, 3, 6, 7, 12, 13, 16, 17},
        [&](auto out) { sw::shard_dim_alltoall<0, 1>(mesh, in.local(), out); },
        [&](auto out) {
          run_prepared(sw::prepare_shard_dim_alltoall<int, 0, 1>(mesh, Shape{4, 4}), in.local(), out);
        });
    check_forms(
        mesh, Shape{2, 4}, r == 0 ? Ints{0, 1, 2, 3, 10, 11, 12, 13} : Ints{4, 5, 6, 7, 14, 15, 16, 17},
        [&](auto out) { sw::all_to_all(mesh, in.local(), out); },
        [&](auto out) { run_prepared(sw::prepare_all_to_all<int>(mesh, Shape{4, 4}), in.local(), out); });
    check_forms(
        mesh, Shape{2, 4}, r == 0 ? Ints{0, 1, 10, 11, 4, 5, 14, 15} : Ints{2, 3, 12, 13, 6, 7, 16, 17},
        [&](auto out) { sw::all_to_all<1>(mesh, in.local(), out); },
        [&](auto out) {
          run_prepared(sw::prepare_shard_dim_alltoall<int, 1, 1>(mesh, Shape{2, 8}), in.local(), out);
        });
  });
}

TEST_CASE("broadcast and scatter take a coordinate, not a global rank") {
  harness::launch(Mesh{2, 4}, [](const auto& mesh) {
    const auto row = mesh.template submesh<1>();
    const int base = 1000 * (4 * mesh.coordinate(0) + 2);
    for (const int count : {4, 400}) {
      auto own = holding(mesh, Shape{count}, counting<int>(count, 1000 * mesh.rank()));
      const auto given = row.rank() == 2 ? own.local() : sw::View<int, 1>{};
      check_forms(
          mesh, Shape{count / 4}, counting<int>(count / 4, base + count / 4 * row.rank()),
          [&](auto out) { sw::mesh_scatter(row, given, out, {2}); },
          [&](auto out) { run_prepared(sw::prepare_mesh_scatter<int>(row, Shape{count}, {2}), given, out); });
      auto copy = filled(mesh, Shape{count}, -1);
      run_prepared(sw::prepare_mesh_broadcast<int>(row, Shape{count}, {2}), given, copy.local());
      CHECK(read(mesh, copy.local()) == counting<int>(count, base));
      sw::mesh_broadcast(mesh, own.local(), {1, 3});
      CHECK(read(mesh, own.local()) == counting<int>(count, 7000));
    }
  });
}

/// Rank `from` sends rank `to` this many rows; some pairs send none in one direction only.
std::int64_t rows_between(int from, int to, int step) {
  return std::int64_t{(3 * from + 2 * to + step) % 4} * 3;
}

struct RowCase {
  Counts sent;
  Counts received;
  Ints input;
  Ints expected;

  RowCase(const Line& mesh, int step) {
    const auto add = [&](Ints& values, int from, int to) {
      for (const int value : counting<int>(5 * rows_between(from, to, step), 1000 * from + 100 * to))
        values.push_back(value);
      return rows_between(from, to, step);
    };
    for (int peer = 0; peer < mesh.size(); ++peer) {
      sent.push_back(add(input, mesh.rank(), peer));
      received.push_back(add(expected, peer, mesh.rank()));
    }
  }
};

TEST_CASE("all_to_all with counts that change every call") {
  harness::launch(Mesh{3}, [](const Line& mesh) {
    for (int step = 0; step < 4; ++step) {
      const RowCase rows(mesh, step);
      auto in = holding(mesh, Shape{rows.input.size() / 5, 5}, rows.input);
      check_forms(
          mesh, Shape{rows.expected.size() / 5, 5}, rows.expected,
          [&](auto out) { sw::all_to_all(mesh, in.local(), rows.sent, out, rows.received); },
          [&](auto out) {
            run_prepared(sw::prepare_all_to_all_counts<int>(mesh, Shape{9, 5}), in.local(), rows.sent, out,
                         rows.received);
          });
    }
  });
}

TEST_CASE("a message of no rows is skipped on both sides") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    auto in = holding(mesh, Shape{3}, Ints{7, 8, 9});
    auto out = filled(mesh, Shape{3}, -1);
    sw::all_to_all(mesh, in.local(), Counts{mesh.rank() == 1 ? 3 : 0, 0}, out.local(),
                   Counts{0, mesh.rank() == 0 ? 3 : 0});
    CHECK(read(mesh, out.local()) == (mesh.rank() == 0 ? Ints{7, 8, 9} : Ints{-1, -1, -1}));
  });
}

TEST_CASE("no rank leaves a barrier before all have entered" * doctest::skip(!harness::shares_counters())) {
  harness::Counter entered;
  harness::launch(Mesh{4}, [&](const Line& mesh) {
    for (int step = 1; step <= 4; ++step) {
      if (mesh.rank() == step - 1) std::this_thread::sleep_for(std::chrono::milliseconds(5));
      ++entered;
      if (step % 2 == 0) {
        sw::barrier(mesh);
      } else {
        run_prepared(sw::prepare_barrier(mesh));
      }
      CHECK(entered >= 4 * step);
    }
  });
}

TEST_CASE("pad_tensor and unpad_tensor") {
  harness::launch(Mesh{1}, [](const Line& mesh) {
    auto x = holding(mesh, Shape{2, 2}, Ints{1, 2, 3, 4});
    CHECK(read(mesh, sw::pad_tensor<0>(mesh, x.local(), 1).local()) == Ints{1, 2, 3, 4, 0, 0});
    CHECK(read(mesh, sw::pad_tensor<0>(mesh, x.local(), 0).local()) == Ints{1, 2, 3, 4});
    CHECK(read(mesh, sw::pad_tensor<1>(mesh, x.local().slice(1, 0, 0), 1).local()) == Ints{0, 0});
    auto wide = filled(mesh, Shape{2, 3}, -1);
    sw::pad_tensor<-1>(mesh, x.local().permute({1, 0}), wide.local());
    CHECK(read(mesh, wide.local()) == Ints{1, 3, 0, 2, 4, 0});

    const auto trimmed = sw::unpad_tensor<1>(wide.local(), 1);
    CHECK(
        (trimmed.data() == wide.local().data() && trimmed.shape() == Shape{2, 2} && trimmed.stride(0) == 3));
    const auto shards = sw::fill_empty_tensor_to_shards<1>(std::vector{trimmed}, 2);
    CHECK((shards.size() == 3 && shards[2].shape() == Shape{2, 0}));

    CHECK_THROWS_AS(sw::pad_tensor<0>(mesh, x.local(), -1), sw::ShapeError);
    CHECK_THROWS_AS(sw::pad_tensor<0>(mesh, x.local(), INT64_MAX), sw::LimitError);
    CHECK_THROWS_AS(sw::pad_tensor<0>(mesh, x.local(), wide.local()), sw::ShapeError);
    CHECK_THROWS_AS(sw::pad_tensor<1>(mesh, trimmed, wide.local()), sw::UsageError);
    CHECK_THROWS_AS(sw::unpad_tensor<0>(x.local(), 3), sw::ShapeError);
  });
}

TEST_CASE("check_tensor_meta names the odd rank and what differs, on every rank") {
  harness::launch(Mesh{3}, [](const Line& mesh) {
    const bool odd = mesh.rank() == 0;
    auto x = filled(mesh, Shape{4, 4}, 0);
    auto y = filled(mesh, Shape{4}, 0.0F);
    const auto complaint = [&](const auto& view, bool layout) {
      return error_of<sw::MismatchError>([&] { sw::check_tensor_meta(mesh, view, layout); });
    };
    CHECK(complaint(x.local().slice(0, 0, 1 + mesh.rank()), false) == "nothing was thrown");
    CHECK(complaint(x.local(), true) == "nothing was thrown");
    check_mentions(odd ? complaint(y.local(), false) : complaint(x.local(), false),
                   {"rank 0 has element type float32", "int32"});
    check_mentions(complaint(x.local().slice(0, 0, odd ? 3 : 4), true),
                   {"rank 0 has shape (3, 4)", "(4, 4)"});
    check_mentions(complaint(odd ? x.local().permute({1, 0}) : x.local(), true),
                   {"rank 0 has strides (1, 4)"});
  });
}

TEST_CASE("tokens are dropped along the stated dimension, unevenly if need be") {
  harness::launch(Mesh{1, 2}, [](const auto& mesh) {
    const auto group = mesh.template submesh<1>();
    auto slots = filled(mesh, Shape{2, 2, 4}, 0);
    CHECK(sw::drop_tokens<1>(group, slots.local()).shape() == Shape{2, 1, 4});

    auto tokens = holding(mesh, Shape{3}, Ints{5, 6, 7});
    const auto part = sw::drop_tokens(group, tokens.local());
    CHECK(read(mesh, part) == (group.rank() == 0 ? Ints{5, 6} : Ints{7}));
    CHECK(read(mesh, sw::gather_tokens_backward(group, tokens.local())) == read(mesh, part));
    check_forms(
        mesh, Shape{3}, {5, 6, 7}, [&](auto out) { sw::gather_tokens(group, part, out); },
        [&](auto out) { sw::drop_tokens_backward(group, part, out); });

    const auto alone = mesh.template submesh<0>();
    const auto all = sw::drop_tokens(alone, tokens.local());
    CHECK((all.data() == tokens.local().data() && all.size() == 3));
    sw::gather_tokens(alone, all, tokens.local());
    CHECK(read(mesh, tokens.local()) == Ints{5, 6, 7});
  });
}

}  // namespace
