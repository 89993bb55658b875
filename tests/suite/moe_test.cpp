// SPDX-License-Identifier: MIT
// The router and Paddle's pieces: against a sequential reference, and on the inputs that broke other
// libraries.
#include <random>

#include "support/allocations.hpp"
#include "support/checks.hpp"
#include "support/device_data.hpp"
#include "support/float_types.hpp"
#include "support/moe_reference.hpp"
#include "support/thinning.hpp"

namespace moe_test {

using namespace testing;
namespace moe = sw::moe;
using sw::Mesh, sw::Shape;
using Floats = std::vector<float>;
using Numbers = std::vector<std::int32_t>;

/// A matrix with gaps between its rows. Host back ends get it in the caller's own memory half of the time.
template <class T>
class Matrix {
 public:
  static constexpr float gap_value = -77;

  Matrix(const Line& mesh, std::int64_t rows, std::int64_t columns, std::int64_t gap, bool own_memory,
         const auto& value)
      : mesh_(mesh), columns_(columns) {
    for (std::int64_t i = 0; i < rows; ++i)
      for (std::int64_t j = 0; j < columns + gap; ++j)
        values_.push_back(static_cast<T>(j < columns ? value(i, j) : gap_value));
    const Shape shape{rows, columns + gap};
    if (own_memory && harness::on_host) {
      whole_ = sw::make_view(values_.data(), shape);
    } else {
      tensor_ = holding(mesh, shape, values_);
      whole_ = tensor_.local();
    }
  }

  sw::View<T, 2> view() const { return whole_.slice(1, 0, columns_); }

  /// How many elements differ from `expected`, or have been written in the gaps.
  std::int64_t errors(const auto& expected) const {
    const std::vector<T> all = read(mesh_, whole_);
    std::int64_t wrong = 0;
    for (std::int64_t i = 0; i < whole_.size(); ++i) {
      const std::int64_t j = i % whole_.extent(1);
      wrong += all[static_cast<std::size_t>(i)] !=
                       static_cast<T>(j < columns_ ? expected(i / whole_.extent(1), j) : gap_value)
                   ? 1
                   : 0;
    }
    return wrong;
  }

 private:
  const Line& mesh_;
  std::int64_t columns_;
  std::vector<T> values_;
  sw::LocalTensor<T, 2, Line> tensor_;
  sw::View<T, 2> whole_;
};

/// Values that round in every product and sum, so that only the stated order gives the expected bits.
template <class T>
sw::detail::Accumulator<T> rough(std::int64_t a, std::int64_t b, std::int64_t c) {
  return static_cast<T>(static_cast<float>((a * 131 + b * 37 + c * 11) % 199 - 99) / 7);
}

template <class Real>
Real plus_product(Real sum, Real a, Real b) {
  const volatile Real product = a * b;
  return sum + product;
}

struct Case {
  int ranks;
  moe::Config config;
  std::int64_t columns;
  std::int64_t gap = 0;
  std::vector<Ids> ids = {};
  std::vector<Floats> weights = {};

  void draw_gate(std::mt19937& random) {
    ids.assign(static_cast<std::size_t>(ranks), {});
    weights.assign(ids.size(), {});
    for (std::size_t rank = 0; rank < ids.size(); ++rank) {
      const auto tokens =
          random() % 4 == 0
              ? config.max_tokens
              : static_cast<std::int64_t>(random() % static_cast<unsigned>(config.max_tokens + 1));
      const auto popular =
          static_cast<unsigned>(random() % 2 == 0 ? config.experts : std::min(config.experts, 2));
      for (std::int64_t slot = 0; slot < tokens * config.top_k; ++slot) {
        ids[rank].push_back(static_cast<std::int64_t>(random() % (popular + 1)) - 1);
        weights[rank].push_back(static_cast<float>(static_cast<int>(random() % 9) - 2) / 3);
      }
    }
  }
};

Case random_case(std::mt19937& random) {
  const auto draw = [&](int least, int most) {
    return least + static_cast<int>(random() % static_cast<unsigned>(most - least + 1));
  };
  const std::int64_t widths[] = {1, 3, 8, 21, 64, 300};
  Case drawn{draw(1, 4), {draw(1, 7), draw(1, 4), draw(0, 9)}, widths[draw(0, 5)], draw(0, 2) * draw(0, 4)};
  drawn.config.max_row_bytes = drawn.columns * 8;
  drawn.config.keep = static_cast<Keep>(draw(0, 2));
  drawn.config.capacity = drawn.config.keep == Keep::all ? 0 : draw(1, 6);
  drawn.config.fixed = draw(0, 2) == 0;
  drawn.config.row_multiple = draw(0, 1) == 0 ? 1 : draw(2, 5);
  for (int expert = 0; expert < drawn.config.experts; ++expert)
    drawn.config.owners.push_back(draw(0, drawn.ranks - 1));
  if (draw(0, 1) == 0) return drawn;
  for (const int owner : std::exchange(drawn.config.owners, {})) {
    std::vector<int>& holders = drawn.config.holders.emplace_back();
    for (int rank = 0; rank < drawn.ranks; ++rank)
      if (rank == owner || draw(0, 2) == 0) holders.push_back(rank);
  }
  return drawn;
}

/// All the calls on one gate.
template <class T, class Id>
void check_layer(const Line& mesh, moe::Router<Line>& router, const Case& test, bool own_memory,
                 bool starts = false) {
  using Real = sw::detail::Accumulator<T>;
  const ReferenceRouting expected(test.config, test.ids, test.weights);
  const int me = mesh.rank();
  const auto own = static_cast<std::size_t>(me);
  const std::int64_t k = test.config.top_k;
  const Shape gate{std::ssize(test.ids[own]) / k, k};
  const std::int64_t tokens = gate.extent(0);
  const std::int64_t used = std::ssize(expected.rows[own]);
  const std::int64_t room = starts && test.config.fixed ? router.max_rows() : used + 2;
  const auto matrix = [&](std::int64_t rows, const auto& value) {
    return Matrix<T>(mesh, rows, test.columns, test.gap, own_memory, value);
  };
  const auto untouched = [](auto, auto) { return -5.0F; };
  const auto weight = [&](const Slot& slot) {
    return static_cast<Real>(test.weights[static_cast<std::size_t>(slot.rank)][slot.number]);
  };
  const auto for_row = [&](const auto& value) {
    return [&, value](std::int64_t row, std::int64_t c) -> Real {
      if (row >= used) return -5;
      const Slot& slot = expected.rows[own][static_cast<std::size_t>(row)];
      return slot.rank < 0 ? 0 : value(slot, static_cast<std::int64_t>(slot.number) / k, c);
    };
  };
  const auto summed = [&](bool weighted, bool shared = false) {
    return [&, weighted, shared](std::int64_t token, std::int64_t c) {
      Real sum = shared ? rough<T>(me, token, c) : 0;
      for (auto slot = static_cast<std::size_t>(token * k); slot < static_cast<std::size_t>((token + 1) * k);
           ++slot)
        if (const Place place = expected.places[own][slot]; place.rank >= 0)
          sum = plus_product(sum, rough<T>(place.rank + 9, place.row, c), weighted ? weight({me, slot}) : 1);
      return sum;
    };
  };

  const auto ids = holding(mesh, gate, std::vector<Id>(test.ids[own].begin(), test.ids[own].end()));
  const auto weights =
      holding(mesh, gate, std::vector<Real>(test.weights[own].begin(), test.weights[own].end()));
  auto weight_gradient = filled(mesh, gate, Real{-5});
  const auto x = matrix(tokens, [&](auto t, auto c) { return rough<T>(me, t, c); });
  const auto rows = matrix(room, untouched);
  const auto results = matrix(room, [&](auto row, auto c) { return rough<T>(me + 9, row, c); });
  const auto y = matrix(tokens, untouched);
  const auto x_gradient = matrix(tokens, untouched);
  const auto row_gradient = matrix(room, untouched);

  const auto with_shared = matrix(tokens, [&](auto t, auto c) { return starts ? rough<T>(me, t, c) : -5; });

  const long before = allocations;
  if (starts) {
    for (auto routing = router.start_route(ids.local(), weights.local()); !routing.test();)
      std::this_thread::yield();
    router.start_dispatch(x.view(), rows.view()).wait();
    (void)router.start_combine_backward(x.view(), results.view(), weights.local(), row_gradient.view());
    router.start_combine(results.view(), weights.local(), with_shared.view(), with_shared.view()).wait();
    router.start_weights_backward(weight_gradient.local()).wait();
  } else {
    router.dispatch(x.view(), ids.local(), weights.local(), rows.view());
    router.combine(results.view(), weights.local(), x.view(), with_shared.view());
    router.combine_backward(x.view(), results.view(), weights.local(), row_gradient.view(),
                            weight_gradient.local());
  }
  router.combine(results.view(), weights.local(), y.view());
  router.dispatch_backward(results.view(), x_gradient.view());
  if (!harness::demands.checks) CHECK(allocations - before == 0);

  CHECK(read(mesh, router.places()) == expected.places[own]);
  CHECK(read(mesh, router.offsets()) == expected.offsets[own]);
  CHECK(read(mesh, router.counts()) == expected.counts[own]);
  if (!test.config.fixed) {
    CHECK(router.rows() == used);
    CHECK(std::ranges::equal(router.host_offsets(), expected.offsets[own]));
    CHECK(std::ranges::equal(router.host_counts(), expected.counts[own]));
  }
  CHECK(rows.errors(for_row([&](const Slot& slot, auto t, auto c) { return rough<T>(slot.rank, t, c); })) ==
        0);
  CHECK(y.errors(summed(true)) == 0);
  CHECK(with_shared.errors(summed(true, true)) == 0);
  CHECK(x_gradient.errors(summed(false)) == 0);
  CHECK(row_gradient.errors(for_row([&](const Slot& slot, auto t, auto c) {
    return plus_product<Real>(0, rough<T>(slot.rank, t, c), weight(slot));
  })) == 0);

  std::vector<Real> dots;
  for (const Place& place : expected.places[own]) {
    Real sums[256] = {};
    for (std::int64_t c = 0; place.rank >= 0 && c < test.columns; ++c)
      sums[c % 256] = plus_product(sums[c % 256], rough<T>(me, std::ssize(dots) / k, c),
                                   rough<T>(place.rank + 9, place.row, c));
    for (int half = 128; half > 0; half /= 2)
      for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
    dots.push_back(sums[0]);
  }
  CHECK(read(mesh, weight_gradient.local()) == dots);
  mesh.check();
}

TEST_CASE("every policy and form gives the reference's rows and bits, and allocates nothing") {
  for (const unsigned seed : sweep_cases(160, harness::thinning)) {
    std::mt19937 random(seed);
    Case first = random_case(random);
    first.draw_gate(random);
    Case second = first;
    second.draw_gate(random);
    harness::launch(Mesh{first.ranks}, [&](const Line& mesh) {
      CAPTURE(seed);
      auto router = moe::prepare_router(mesh, first.config);
      const bool own_memory = seed % 4 == 3 || (seed % 4 == 2 && mesh.rank() == 0);
      seed % 3 == 0 ? check_layer<double, std::int64_t>(mesh, router, first, own_memory)
                    : check_layer<float, std::int64_t>(mesh, router, first, own_memory);
      seed % 2 == 0 ? check_layer<sw::Half, std::int32_t>(mesh, router, second, own_memory, seed % 5 < 3)
                    : check_layer<sw::BFloat16, std::int32_t>(mesh, router, second, own_memory, seed % 5 < 3);
    });
  }
}

TEST_CASE("quantized rows arrive as 8-bit floats, with a scale for each block of columns") {
  for (const unsigned seed : sweep_cases(32, harness::thinning)) {
    std::mt19937 random(seed + 900);
    Case test = random_case(random);
    test.draw_gate(random);
    const std::int64_t block = test.config.scale_block = seed % 2 == 0 ? 128 : 5;
    const ReferenceRouting expected(test.config, test.ids, test.weights);
    harness::launch(Mesh{test.ranks}, [&](const Line& mesh) {
      CAPTURE(seed);
      const auto own = static_cast<std::size_t>(mesh.rank());
      const Shape gate{std::ssize(test.ids[own]) / test.config.top_k, test.config.top_k};
      const auto token = [](int rank, std::int64_t t, std::int64_t c) {
        return rough<sw::BFloat16>(rank, t, c);
      };
      const auto scale = [&](int rank, std::int64_t t, std::int64_t b) {
        double largest = 0;
        for (std::int64_t c = b * block; c < std::min(b * block + block, test.columns); ++c)
          largest = std::fmax(largest, std::abs(token(rank, t, c)));
        return static_cast<float>(scale_of(e4m3, largest));
      };
      const auto for_row = [&](const auto& value) {
        return [&, value](std::int64_t row, std::int64_t c) -> float {
          const Slot& slot = expected.rows[own][static_cast<std::size_t>(row)];
          return slot.rank < 0 ? 0
                               : value(slot.rank, static_cast<std::int64_t>(slot.number) / gate.extent(1), c);
        };
      };
      const auto untouched = [](auto, auto) { return -5.0F; };
      const std::int64_t used = std::ssize(expected.rows[own]);
      const Matrix<sw::BFloat16> x(mesh, gate.extent(0), test.columns, test.gap, false,
                                   [&](auto t, auto c) { return token(mesh.rank(), t, c); });
      auto router = moe::prepare_router(mesh, test.config);
      const Matrix<sw::Float8E4M3> rows(mesh, test.config.fixed ? router.max_rows() : used, test.columns,
                                        test.gap, seed % 3 == 0, untouched);
      const Matrix<float> scales(mesh, rows.view().extent(0), (test.columns + block - 1) / block, 1, false,
                                 untouched);
      const auto ids =
          holding(mesh, gate, std::vector<std::int32_t>(test.ids[own].begin(), test.ids[own].end()));
      const auto weights = holding(mesh, gate, test.weights[own]);
      router.route(ids.local(), weights.local());
      seed % 4 < 2 ? router.dispatch_quantized(x.view(), rows.view(), scales.view())
                   : router.start_dispatch_quantized(x.view(), rows.view(), scales.view()).wait();
      const auto or_untouched = [&](const auto& value) {
        return
            [&, value](std::int64_t row, std::int64_t c) { return row < used ? for_row(value)(row, c) : -5; };
      };
      CHECK(scales.errors(or_untouched(scale)) == 0);
      CHECK(rows.errors(or_untouched([&](int rank, auto t, auto c) {
        return static_cast<float>(e4m3.round(token(rank, t, c) / scale(rank, t, c / block)));
      })) == 0);
      check_mentions(error_of<sw::ShapeError>([&] {
                       router.dispatch_quantized(x.view(), rows.view(), scales.view().slice(1, 0, 0));
                     }),
                     {"the scales have 0 columns"});
      check_mentions(error_of<sw::UsageError>([&] { (void)router.start_weights_backward(scales.view()); }),
                     {"follow a start_combine_backward"});
    });
  }
}

TEST_CASE("nothing in the workspace outlasts a started routing") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    auto router = moe::prepare_router(mesh, {.experts = 2, .max_tokens = 2, .max_row_bytes = 4});
    auto workspace = filled(mesh, Shape{router.workspace_bytes()}, std::byte{});
    const std::span bytes(workspace.local().data(), static_cast<std::size_t>(router.workspace_bytes()));
    const auto ids = holding(mesh, Shape{2, 1}, Numbers{1, 0});
    const auto tokens = holding(mesh, Shape{2, 1}, counting<float>(2, 10 * mesh.rank()));
    auto rows = filled(mesh, Shape{2, 1}, -1.0F);
    router.start_route(ids.local(), {.workspace = bytes}).wait();
    write(mesh, workspace.local(), std::vector(bytes.size(), std::byte{0xff}));
    router.dispatch(tokens.local(), rows.local(), {.workspace = bytes});
    CHECK(read(mesh, rows.local()) == (mesh.rank() == 0 ? Floats{1, 11} : Floats{0, 10}));
  });
}

TEST_CASE("a bad map of holders is refused, and a bad id in a started routing is raised by its wait") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    moe::Config config{.experts = 2, .max_tokens = 1, .max_row_bytes = 4};
    const auto complaint = [&](const std::vector<std::vector<int>>& holders) {
      config.holders = holders;
      return error_of<sw::Error>([&] { moe::prepare_router(mesh, config); });
    };
    check_mentions(complaint({{0}, {}}), {"one rank or more for expert 1"});
    check_mentions(complaint({{0, 0}, {1}}), {"expert 0, each once"});
    check_mentions(complaint({{0}, {2}}), {"holders names rank 2"});
    check_mentions(complaint({{0, 1}, {mesh.rank()}}), {"ranks disagree", "owners 0+1 "});
    config.holders = {{1, 0}, {1}};
    auto router = moe::prepare_router(mesh, config);
    const auto ids = filled(mesh, Shape{1, 1}, mesh.rank() == 0 ? 0 : 2);
    auto request = router.start_route(ids.local());
    check_mentions(error_of<sw::UsageError>([&] { router.route(ids.local()); }), {"still in flight"});
    check_mentions(error_of<sw::UsageError>([&] { request.wait(); }), {"rank 1 has the expert id 2"});
    check_mentions(error_of<sw::UsageError>([&] { router.rows(); }), {"no routing"});
    (void)(request = router.start_route(ids.local()));
    check_mentions(error_of<sw::UsageError>([&] { router.rows(); }), {"still in flight"});
    (void)(request = {});
    check_mentions(error_of<sw::UsageError>([&] { router.rows(); }),
                   {"no routing", "rank 1 has the expert id 2"});
  });
}

TEST_CASE("many tokens, in several chunks and several tiles of the sort") {
  using harness::on_host;
  Case test{3, {5, 3, on_host ? 700 : 1700, 4096}, on_host ? 500 : 1};
  test.config.owners = {0, 0, 1, 1, 2};
  std::mt19937 random(5);
  do test.draw_gate(random);
  while (std::ssize(test.ids[1]) != 3 * test.config.max_tokens);
  harness::launch(
      Mesh{3},
      [&](const Line& mesh) {
        auto router = moe::prepare_router(mesh, test.config);
        for (const bool starts : {false, true})
          check_layer<float, std::int32_t>(mesh, router, test, true, starts);
      },
      sw::Options{});
}

/// Rank 0 has all the tokens that it may.
void check_full_gate(Case test, unsigned seed) {
  std::mt19937 random(seed);
  test.config.max_row_bytes = test.columns * 8;
  for (int expert = 0; expert < test.config.experts; ++expert)
    test.config.owners.push_back(expert % test.ranks);
  do test.draw_gate(random);
  while (std::ssize(test.ids[0]) != test.config.top_k * test.config.max_tokens);
  harness::launch(
      Mesh{test.ranks},
      [&](const Line& mesh) {
        CAPTURE(seed);
        auto router = moe::prepare_router(mesh, test.config);
        check_layer<sw::Half, std::int32_t>(mesh, router, test, true);
      },
      sw::Options{});
}

TEST_CASE("one rank routes many slots, to few experts or to thousands, and moves long rows") {
  check_full_gate({1, {3, 2, 4500, 0, Keep::heaviest, 700}, 1}, 1);
  check_full_gate({1, {3000, 4, 600, 0, Keep::first, 1}, 1}, 2);
  check_full_gate({1, {4, 3, 5, 0, Keep::all, 0, true, 4}, 1541, 2}, 3);
  check_full_gate({1, {4, 3, 5}, 1544}, 4);
}

TEST_CASE("the heaviest of hundreds of slots stay, on whichever rank they are") {
  for (const int capacity : {1, 257, 400})
    check_full_gate({3, {2, 2, 200, 0, Keep::heaviest, capacity}, 1}, 5);
}

/// A router with one column of floats: token t of rank r holds `100 * r + t + 1`.
struct Small {
  const Line& mesh;
  moe::Router<Line> router;
  sw::LocalTensor<float, 2, Line> weights = {};
  sw::LocalTensor<float, 2, Line> rows = {};

  Small(const Line& on, moe::Config config) : mesh(on) {
    config.max_row_bytes = 4;
    router = moe::prepare_router(mesh, config);
    top_k_ = config.top_k;
  }

  Floats dispatch(const Ids& ids, Floats values = {}, std::int64_t room = -1) {
    const Shape gate{std::ssize(ids) / top_k_, top_k_};
    values.resize(ids.size(), 1);
    weights = holding(mesh, gate, values);
    rows = filled(mesh, Shape{room < 0 ? router.max_rows() : room, 1}, -1.0F);
    const auto on_device = holding(mesh, gate, ids);
    const auto x =
        holding(mesh, Shape{gate.extent(0), 1}, counting<float>(gate.extent(0), 100 * mesh.rank() + 1));
    router.dispatch(x.local(), on_device.local(), weights.local(), rows.local());
    return read(mesh, rows.local().slice(0, 0, read(mesh, router.offsets()).back()));
  }

  Floats combine() {
    auto y = filled(mesh, Shape{weights.local().extent(0), 1}, -1.0F);
    router.combine(rows.local(), weights.local(), y.local());
    return read(mesh, y.local());
  }

 private:
  int top_k_;
};

TEST_CASE("ranks that receive nothing, or have no tokens, finish") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    Small layer(mesh, {2, 1, 2});
    CHECK(layer.dispatch(mesh.rank() == 0 ? Ids{0, 0} : Ids{0}) ==
          (mesh.rank() == 0 ? Floats{1, 2, 101} : Floats{}));
    CHECK(layer.combine() == (mesh.rank() == 0 ? Floats{1, 2} : Floats{101}));
    CHECK(layer.dispatch({}).empty());
    CHECK(layer.combine().empty());
  });
  harness::launch(Mesh{4}, [](const Line& mesh) {
    Small layer(mesh, {24, 6, 4});
    Ids ids;
    for (int slot = 0; mesh.rank() > 0 && slot < 24; ++slot) ids.push_back(slot % 6);
    CHECK(layer.dispatch(ids).size() == (mesh.rank() == 0 ? 72 : 0));
    const float first = 600.0F * static_cast<float>(mesh.rank());
    CHECK(layer.combine() ==
          (mesh.rank() == 0 ? Floats{} : Floats{first + 6, first + 12, first + 18, first + 24}));
  });
}

TEST_CASE("dropped and repeated ids are ordinary input") {
  harness::launch(Mesh{1}, [](const Line& mesh) {
    Small two(mesh, {2, 2, 3});
    CHECK(two.dispatch({0, -1, -1, 1, 1, 0}) == Floats{1, 3, 2, 3});
    CHECK(read(mesh, two.router.counts()) == Numbers{2, 2});
    CHECK(two.dispatch({-1, -1}, {NAN, NAN}).empty());
    CHECK(two.combine() == Floats{0});
    CHECK(two.dispatch({1, 1}, {0.25, 0.75}) == Floats{1, 1});
    CHECK(two.combine() == Floats{1});
    Small four(mesh, {4, 4, 1});
    CHECK(four.dispatch({0, 0, 0, 0}) == Floats{1, 1, 1, 1});
  });
}

TEST_CASE("capacity keeps the first or the heaviest") {
  harness::launch(Mesh{1}, [](const Line& mesh) {
    CHECK(Small(mesh, {4, 1, 3, 0, Keep::heaviest, 6}).dispatch({2, 2, 2}) == Floats{1, 2, 3});
    Small one(mesh, {2, 1, 3, 0, Keep::heaviest, 1});
    CHECK(one.dispatch({0, 0}, {0.525F, 0.9997F}) == Floats{2});
    CHECK(one.dispatch({0, 0, 0}, {NAN, -INFINITY, NAN}) == Floats{2});
    CHECK(one.dispatch({0, 0}, {-0.0F, 0.0F}) == Floats{1});
  });
  harness::launch(Mesh{2}, [](const Line& mesh) {
    CHECK(Small(mesh, {1, 1, 3, 0, Keep::first, 4}).dispatch({0, 0, 0}) ==
          (mesh.rank() == 0 ? Floats{1, 2, 3, 101} : Floats{}));
  });
}

TEST_CASE("a token's slots are added in slot order, wherever its experts are") {
  for (const int ranks : {1, 3}) {
    harness::launch(Mesh{ranks}, [](const Line& mesh) {
      Small layer(mesh, {3, 3, 1});
      layer.dispatch(mesh.rank() == 0 ? Ids{0, 2, 1} : Ids{}, {1e8, 1, -1e8});
      CHECK(layer.combine() == (mesh.rank() == 0 ? Floats{0} : Floats{}));
    });
  }
}

TEST_CASE("experts are spread evenly by default") {
  harness::launch(Mesh{3}, [](const Line& mesh) {
    const std::vector<int> expected[] = {{0, 1}, {2, 3}, {4}};
    CHECK(std::ranges::equal(Small(mesh, {5}).router.local_experts(), expected[mesh.rank()]));
  });
}

TEST_CASE(
    "one-byte rows go out with their scales, wider ones come back, and the workspace need not be clean") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    sw::Options options = mesh.options();
    options.own_workspace = false;
    auto router = moe::prepare_router(mesh.with_options(options), {2, 2, 2, 6, Keep::heaviest, 8});
    const auto base = static_cast<std::uint8_t>(10 * mesh.rank());
    const auto x = holding(mesh, Shape{2, 3}, counting<std::uint8_t>(6, base));
    const auto scales = holding(mesh, Shape{2, 1}, counting<float>(2, base));
    const auto ids = holding(mesh, Shape{2, 2}, Numbers{0, 1, 1, -1});
    const auto weights = filled(mesh, Shape{2, 2}, 0.5F);
    const auto results = filled(mesh, Shape{4, 3}, sw::BFloat16(mesh.rank() == 0 ? 2.0F : 6.0F));
    check_mentions(error_of<sw::UsageError>([&] { router.route(ids.local(), weights.local()); }),
                   {"workspace_bytes()"});
    for (int call = 0; call < 2; ++call) {
      auto dirty = filled(mesh, Shape{router.workspace_bytes()}, std::byte{0xff});
      const sw::Resources<harness::Backend::Stream> with{
          std::span(dirty.local().data(), static_cast<std::size_t>(router.workspace_bytes()))};
      router.route(ids.local(), weights.local(), with);
      auto rows = filled(mesh, Shape{router.rows(), 3}, std::uint8_t{99});
      auto row_scales = filled(mesh, Shape{router.rows(), 1}, -1.0F);
      auto y = filled(mesh, Shape{2, 3}, sw::BFloat16(-1));
      router.dispatch(x.local(), rows.local(), with);
      write(mesh, dirty.local(), std::vector(with.workspace.size(), std::byte{0xff}));
      router.dispatch(scales.local(), row_scales.local(), with);
      router.combine(results.local(), weights.local(), y.local(), with);
      using Bytes = std::vector<std::uint8_t>;
      CHECK(read(mesh, rows.local()) == (mesh.rank() == 0 ? Bytes{0, 1, 2, 10, 11, 12}
                                                          : Bytes{0, 1, 2, 3, 4, 5, 10, 11, 12, 13, 14, 15}));
      CHECK(read(mesh, row_scales.local()) == (mesh.rank() == 0 ? Floats{0, 10} : Floats{0, 1, 10, 11}));
      CHECK(std::ranges::equal(read(mesh, y.local()), Floats{4, 4, 4, 3, 3, 3}, {},
                               [](float value) { return value; }));
    }
  });
}

TEST_CASE("it runs over one axis, beside a token split on the other") {
  harness::launch(Mesh{2, 2}, [](const auto& mesh) {
    const Line experts = mesh.template submesh<0>();
    const Line tensor = mesh.template submesh<1>();
    auto router = moe::prepare_router(experts, {2, 1, 2, 16});
    auto tokens = holding(mesh, Shape{3, 4}, counting<float>(12, 100 * experts.rank()));
    auto ids = holding(mesh, Shape{3, 1}, Numbers{1, 0, 1});
    const auto part = sw::drop_tokens(tensor, tokens.local());
    CHECK(part.extent(0) == 2 - tensor.rank());
    auto rows = filled(mesh, Shape{4, 4}, -1.0F);
    const auto weights = filled(mesh, Shape{part.extent(0), 1}, 1.0F);
    auto y = filled(mesh, Shape{3, 4}, -1.0F);
    router.dispatch(part, sw::drop_tokens(tensor, ids.local()), rows.local());
    router.combine(rows.local(), weights.local(), sw::drop_tokens(tensor, y.local()));
    sw::gather_tokens(tensor, sw::drop_tokens(tensor, y.local()), y.local());
    CHECK(read(mesh, y.local()) == read(mesh, tokens.local()));

    const auto slots = sw::drop_tokens<1>(tensor, sw::make_view(rows.local().data(), Shape{2, 2, 4}));
    CHECK(slots.shape() == Shape{2, 1, 4});
  });
}

TEST_CASE("a bad id or too little room is an error on every rank, writes no row, and the mesh goes on") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    Small layer(mesh, {4, 1, 2});
    const auto complaint = [&](const Ids& ids, std::int64_t room) {
      const std::string message = error_of<sw::UsageError>([&] { layer.dispatch(ids, {}, room); });
      CHECK(read(mesh, layer.rows.local()) == Floats(static_cast<std::size_t>(room), -1));
      return message;
    };
    check_mentions(complaint({0, mesh.rank() * 4}, 4), {"slot 1 of rank 1", "id 4,", "0 to 3"});
    check_mentions(complaint({mesh.rank() * -2, 0}, 4), {"id -2,"});
    check_mentions(complaint({mesh.rank() * (std::int64_t{1} << 32), 0}, 4), {"id 4294967296,"});
    check_mentions(complaint({2, 3}, 3), {"4 rows are routed to rank 1", "room for 3"});
    check_mentions(error_of<sw::UsageError>([&] { layer.combine(); }), {"no routing"});
    CHECK(layer.dispatch({0, 3}).size() == 2);
  });
}

TEST_CASE("the fixed form reports the same by the next check, and writes no stray row") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    Small layer(mesh, {4, 1, 3, 0, Keep::all, 2, true});
    const auto complaint = [&](const Ids& ids, std::int64_t room) {
      return error_of<sw::UsageError>([&] {
        layer.dispatch(ids, {}, room);
        layer.combine();
        mesh.check();
      });
    };
    check_mentions(complaint({0, mesh.rank() * 9}, 4), {"slot 1 of rank 1", "id 9,"});
    check_mentions(complaint({2, 3}, 3), {"4 rows are routed to rank 1"});
    CHECK(read(mesh, layer.rows.local()) == Floats(3, -1));
    check_mentions(complaint({1, 1, mesh.rank()}, 8), {"rank 1 has 3 slots for expert 1", "capacity is 2"});
    CHECK(layer.dispatch({0, 3}).size() == 2);
    mesh.check();
    check_mentions(error_of<sw::UsageError>([&] { layer.router.host_offsets(); }), {"on the device"});
  });
}

TEST_CASE("bad settings and arguments are refused") {
  harness::launch(Mesh{1}, [](const Line& mesh) {
    const auto refusal = [&](const moe::Config& config) {
      return error_of<sw::Error>([&] { moe::prepare_router(mesh, config); });
    };
    check_mentions(refusal({}), {"experts is 0"});
    check_mentions(refusal({4, 2, 8}), {"max_row_bytes is 0"});
    check_mentions(refusal({4, 2, INT32_MAX, 4}), {"max_tokens", "limit"});
    check_mentions(refusal({4, 2, 8, 4, Keep::first}), {"capacity is 0"});
    check_mentions(refusal({4, 2, 8, 4, Keep::all, 3}), {"drops nothing"});
    check_mentions(refusal({4, 2, 8, 4, Keep::all, 0, false, 1, 0, {0, 0, 0, 0, 0}}),
                   {"names 5 experts", "there are 4"});
    check_mentions(refusal({2, 2, 8, 4, Keep::all, 0, false, 1, 0, {0, 1}}), {"names rank 1"});
    check_mentions(error_of<sw::UsageError>([] { moe::Router<Line>().rows(); }), {"never prepared"});

    auto router = moe::prepare_router(mesh, {2, 2, 3, 16});
    auto x = filled(mesh, Shape{4, 5}, 1.0F);
    auto memory = filled(mesh, Shape{8, 5}, -1.0F);
    auto ids = filled(mesh, Shape{4, 2}, 0);
    const auto tokens = x.local().slice(0, 0, 2).slice(1, 0, 2);
    const auto rows = memory.local().slice(1, 0, 2);
    const auto two = ids.local().slice(0, 0, 2);
    const auto complaint = [&](auto... views) {
      return error_of<sw::Error>([&] { router.dispatch(views...); });
    };
    check_mentions(complaint(x.local().slice(1, 0, 2), ids.local(), rows), {"4 tokens", "max_tokens is 3"});
    check_mentions(complaint(tokens, ids.local().slice(0, 0, 3), rows), {"ids are of 3 tokens"});
    check_mentions(complaint(tokens, two.slice(1, 0, 1), rows), {"top_k is 2"});
    check_mentions(complaint(tokens, two.permute({1, 0}), rows), {"row-major"});
    check_mentions(complaint(tokens.permute({1, 0}), two, rows), {"do not adjoin"});
    check_mentions(complaint(x.local().slice(0, 0, 2), two, memory.local()), {"max_row_bytes is 16"});
    check_mentions(complaint(rows.slice(0, 0, 2), two, rows), {"overlap"});
    router.route(two);
    check_mentions(complaint(tokens, rows.slice(0, 0, 3)), {"has 3 rows", "needs 4"});
    CHECK(read(mesh, memory.local()) == Floats(40, -1));
    check_mentions(error_of<sw::UsageError>(
                       [&] { moe::prepare_router(mesh, {2, 2, 3, 16, Keep::heaviest, 1}).route(two); }),
                   {"needs the weights"});
  });
}

TEST_CASE("ranks that disagree on the router or on a row's type are told so") {
  const harness::Demand checked(harness::demands.checks);
  harness::launch(Mesh{2}, [](const Line& mesh) {
    check_mentions(
        error_of<sw::MismatchError>([&] { Small(mesh, {2, 1, 2, 0, Keep::first, 1 + mesh.rank()}); }),
        {mesh.rank() == 0 ? "capacity 1" : "capacity 2", "another moe::Config"});
    CHECK(read(mesh, Small(mesh, {2}).router.offsets()) == Numbers{0, 0});
  });
  harness::launch(Mesh{2}, [](const Line& mesh) {
    Small layer(mesh, {2, 1, 1});
    layer.dispatch({1 - mesh.rank()});
    auto x = filled(mesh, Shape{1, 1}, 7);
    auto rows = filled(mesh, Shape{1, 1}, 0);
    check_mentions(error_of<sw::MismatchError>([&] {
                     mesh.rank() == 0 ? layer.router.dispatch(x.local(), rows.local())
                                      : (void)layer.combine();
                     wait_for_peer_kernels(mesh);
                   }),
                   {"moe dispatch of int32", "moe combine of float32"});
  });
}

TEST_CASE("Paddle's pieces") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    const auto counts = [&](const Ids& values) { return holding(mesh, Shape{values.size()}, values); };
    const auto gate = [&](const Numbers& values) { return holding(mesh, Shape{values.size()}, values); };
    auto two = counts({9, 9});
    auto other = counts({9, 9});
    moe::limit_by_capacity(mesh, counts({3, 3}).local(), counts({4}).local(), two.local());
    CHECK(read(mesh, two.local()) == Ids{3, 1});

    auto pruned = gate({-1, 0, 0});
    moe::prune_gate_by_capacity(mesh, pruned.local(), counts({1, 5}).local(), pruned.local());
    CHECK(read(mesh, pruned.local()) == Numbers{-1, 0, -1});

    moe::number_count(mesh, gate({1, 7, -1, 1, -3, 0}).local(), two.local());
    CHECK(read(mesh, two.local()) == Ids{1, 2});
    auto pos = counts({9, 9, 9, 9, 9});
    const auto ids = gate({0, -1, -1, 1, 1, 0});
    CHECK(moe::assign_pos(mesh, ids.local(), counts({2, 4}).local(), pos.local()) == 4);
    CHECK(read(mesh, pos.local()) == Ids{0, 5, 3, 4, 9});
    CHECK(moe::count_by_gate(mesh, gate({}).local(), two.local(), other.local()) == 0);

    CHECK(moe::count_by_gate(mesh, gate({}).local(), two.local(), other.local(), {}) == 0);

    const auto complaint = [](const auto& call) { return error_of<sw::Error>(call); };
    const sw::Resources<harness::Backend::Stream> no_time{.timeout = std::chrono::milliseconds(0)};
    for (const std::string& words :
         {complaint([&] { moe::number_count(mesh, ids.local(), two.local(), no_time); }),
          complaint([&] { moe::count_by_gate(mesh, ids.local(), two.local(), other.local(), no_time); }),
          complaint([&] {
            moe::limit_by_capacity(mesh, pruned.local(), 1, two.local(), other.local(), pruned.local(),
                                   no_time);
          })})
      check_mentions(words, {"above 0"});
    check_mentions(
        complaint([&] { moe::assign_pos(mesh, ids.local(), counts({2, 5}).local(), pos.local()); }),
        {"cum_count[1] is 5"});
    check_mentions(
        complaint([&] { moe::assign_pos(mesh, ids.local(), counts({2, 4}).local(), two.local()); }),
        {"room for 2"});
    check_mentions(complaint([&] {
                     moe::count_by_gate(mesh, gate({2 * mesh.rank()}).local(), two.local(), other.local());
                   }),
                   {"rank 1 has the expert id 2"});
    check_mentions(complaint([&] {
                     moe::count_by_gate(mesh, ids.local(), pos.local(), counts({0, 0, 0, 0, 0}).local());
                   }),
                   {"multiple of 2"});
    check_mentions(complaint([&] {
                     moe::limit_by_capacity(mesh, counts({-3}).local(), counts({4}).local(),
                                            counts({0}).local());
                   }),
                   {"negative"});

    const auto in = filled(mesh, Shape{2, 3}, 1.0F);
    auto out = filled(mesh, Shape{2, 3}, -1.0F);
    const auto scatter = [&](const Ids& local, const Ids& global) {
      return complaint([&] {
        moe::global_scatter(mesh, in.local(), counts(local).local(), counts(global).local(), out.local());
      });
    };
    check_mentions(scatter({1, 1}, {1 - mesh.rank(), 1}),
                   {"rank 0 has 1 rows for expert 0 of rank 1, which expects 0"});
    check_mentions(scatter({2, 0}, mesh.rank() == 0 ? Ids{2, 2} : Ids{0, 0}),
                   {"global counts of rank 0", "2 rows"});
    CHECK(read(mesh, out.local()) == Floats(6, -1));
  });
}

}  // namespace moe_test
