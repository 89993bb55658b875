// SPDX-License-Identifier: MIT
// A backward pass is the adjoint of its forward pass.

#include "support/typed_move.hpp"

namespace {

using namespace testing;
using sw::Mesh, sw::Shape;

/// <forward(x), g> = <x, backward(g)> over local buffers, counting replicas of x and of forward(x) once.
template <class From, class To>
void check_adjoint() {
  const Mesh grid{2, 3};
  const Shape shape{5, 4};
  const auto forward = sw::make_plan<From, To>(grid, shape);
  const auto backward = sw::make_backward_plan(forward);
  const sw::detail::Move there = move_of(forward);
  const sw::detail::Move back = move_of(backward);
  harness::ByRank products(6, {0, 0});
  harness::launch(grid, [&](const auto& mesh) {
    const auto run = [&](const auto& plan, const Floats& input) {
      auto in = holding(mesh, sw::local_shape(grid, shape, mesh.rank(), plan.from()), input);
      auto out = sw::make_tensor<float>(mesh, shape, plan.to());
      sw::prepare<float>(mesh, plan).start(in.local(), out.local()).wait();
      return read(mesh, out.local());
    };
    const auto add = [&](double& side, const sw::detail::Layout& layout, const Floats& a, const Floats& b) {
      REQUIRE(a.size() == b.size());

      if (layout.grid.offset(mesh.rank(), layout.axes_of(sw::detail::Kind::replicate)) == 0)
        for (std::size_t i = 0; i < a.size(); ++i)
          side += static_cast<double>(a[i]) * static_cast<double>(b[i]);
    };
    const Floats x = floats_of(reference::input(there.from, sw::detail::dims_of(shape), mesh.rank()));
    Floats g;
    for (const auto position : reference::positions(back.from, sw::detail::dims_of(shape), mesh.rank()))
      g.push_back(static_cast<float>(position * position % 17));
    auto& own = products[static_cast<std::size_t>(mesh.rank())];
    add(own[0], there.to, run(forward, x), g);
    add(own[1], there.from, x, run(backward, g));
  });
  harness::share(products);
  double sides[2] = {};
  for (const auto& own : products) {
    sides[0] += own[0];
    sides[1] += own[1];
  }
  CHECK_MESSAGE(sides[0] == sides[1], to_text(there));
  CHECK(sides[0] != 0);
}

template <class From, class... To>
void check_adjoints() {
  (check_adjoint<From, To>(), ...);
}

TEST_CASE_TEMPLATE("backward is the adjoint", From, Sharding<S0, R>, Sharding<R, Partial>,
                   Sharding<Partial, S1>) {
  // With these, each of the nine changes of placement occurs.
  check_adjoints<From, Sharding<S1, S0>, Sharding<R, R>, Sharding<Partial, Partial>>();
}

TEST_CASE("the gradient of a reduce-scatter is gathered, not divided") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    auto gradient = sw::make_tensor<float, Sharding<S0>>(mesh, Shape{2});
    write(mesh, gradient.local(), {static_cast<float>(mesh.rank() + 1)});
    CHECK(read(mesh, sw::redistribute_backward<Sharding<Partial>>(gradient).local()) == Floats{1, 2});
  });
}

TEST_CASE("a Partial gradient of an all-gather is reduced and scattered") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    auto gradient = sw::make_tensor<float, Sharding<Partial>>(mesh, Shape{2});
    write(mesh, gradient.local(), counting<float>(2, 10 * mesh.rank()));
    CHECK(read(mesh, sw::redistribute_backward<Sharding<S0>>(gradient).local()) ==
          Floats{mesh.rank() == 0 ? 10.0F : 12.0F});
  });
}

}  // namespace
