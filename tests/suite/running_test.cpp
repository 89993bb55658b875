// SPDX-License-Identifier: MIT
// Running a plan: strides, changing shapes, requests, workspace, sub-meshes, lifetimes and gradients.
#include "support/allocations.hpp"
#include "support/checks.hpp"
#include "support/typed_move.hpp"

namespace {

using namespace testing;
using sw::Mesh, sw::Shape;
using Matrix = sw::DynShape<2>;
using Plane = Device<sw::DynMesh<2>>;

template <class S, class MeshType>
Floats part_of(const Device<MeshType>& mesh, const Matrix& shape, float factor = 1) {
  Floats part;
  for (const auto g : reference::positions(sw::detail::checked_layout(S{}, mesh.grid(), shape),
                                           sw::detail::dims_of(shape), mesh.rank()))
    part.push_back(static_cast<float>(g) * factor);
  return part;
}

/// A local matrix that is row-major, transposed, spaced out or reversed, in memory that is otherwise -1.
class Strided {
 public:
  static constexpr int kinds = 4;

  Strided(const Line& mesh, const Matrix& shape, int kind)
      : mesh_(mesh), memory_(filled(mesh, Shape{6 * shape.size() + 2}, -1.0F)) {
    const std::int64_t rows = shape.extent(0);
    const std::int64_t columns = shape.extent(1);
    const std::array<std::int64_t, 2> strides[] = {{columns, 1}, {1, rows}, {6 * columns, 2}, {-columns, -1}};
    view = sw::make_view(memory_.local().data() + (kind == 3 ? shape.size() : 1), shape, strides[kind]);
  }

  void set(const Floats& values) { write(mesh_, memory_.local(), image(values)); }
  bool holds_only(const Floats& values) const { return read(mesh_, memory_.local()) == image(values); }

  sw::View<float, 2> view;

 private:
  Floats image(const Floats& values) const {
    Floats all(static_cast<std::size_t>(memory_.local().size()), -1);
    const auto on_host = sw::make_view(all.data() + (view.data() - memory_.local().data()), view.shape(),
                                       {view.stride(0), view.stride(1)});
    for (std::int64_t i = 0; i < view.size(); ++i)
      on_host(i / view.extent(1), i % view.extent(1)) = values[static_cast<std::size_t>(i)];
    return all;
  }

  const Line& mesh_;
  sw::LocalTensor<float, 1, Line> memory_;
};

template <class From, class To, class Planner = sw::Direct>
void check_strides(float factor) {
  harness::launch(Mesh{3}, [&](const Line& usual) {
    // An engine's collective gets room to stage strided views; without one, the harness's own budget holds.
    for (const auto& [shape, native] :
         {std::pair{Matrix{6, 9}, true}, {Matrix{70, 13}, true}, {Matrix{70, 13}, false}}) {
      sw::Options options = usual.options();
      options.native_collectives = native;
      if (native) options.staging_bytes = 8192;
      const Line mesh = usual.with_options(options);
      auto call = sw::prepare<float, From, To, Planner>(mesh, shape);
      for (int kinds = 0; kinds < Strided::kinds * Strided::kinds; ++kinds) {
        Strided in(mesh, sw::local_shape<From>(mesh.grid(), shape, mesh.rank()),
                   (kinds + mesh.rank()) % Strided::kinds);
        Strided out(mesh, sw::local_shape<To>(mesh.grid(), shape, mesh.rank()),
                    (kinds / Strided::kinds + mesh.rank()) % Strided::kinds);
        in.set(part_of<From>(mesh, shape));
        call(in.view, out.view);
        CHECK(out.holds_only(part_of<To>(mesh, shape, factor)));
        CHECK(in.holds_only(part_of<From>(mesh, shape)));
      }
    }
  });
}

TEST_CASE("every rank's input and output have strides of their own") {
  check_strides<Sharding<S0>, Sharding<S1>>(1);
  check_strides<Sharding<S0>, Sharding<R>>(1);
  check_strides<Sharding<Partial>, Sharding<R>>(3);
  check_strides<Sharding<Partial>, Sharding<S1>>(3);
  check_strides<Sharding<Partial>, Sharding<S0>>(3);
  check_strides<Sharding<Partial>, Sharding<R>, sw::Stepwise>(3);
}

TEST_CASE("an input may repeat one row") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    auto row = holding(mesh, Shape{2}, counting<float>(2, 2 * mesh.rank()));
    auto out = filled(mesh, Shape{4, 2}, -1.0F);
    sw::all_gather<0>(mesh, sw::make_view(row.local().data(), Shape{2, 2}, {0, 1}), out.local());
    CHECK(read(mesh, out.local()) == Floats{0, 1, 0, 1, 2, 3, 2, 3});
  });
}

TEST_CASE_TEMPLATE("one prepared call takes any smaller shape, and allocates nothing", Planner, sw::Direct,
                   sw::Stepwise) {
  using From = Sharding<Partial, S0>;
  using To = Sharding<S1, R>;
  harness::launch(Mesh{2, 3}, [](const Plane& mesh) {
    auto call = sw::prepare<float, From, To, Planner>(mesh, Matrix{12, 6});
    for (const int rows : {12, 1, 0, 7, 7, 12, 5}) {
      const Matrix shape{rows, rows == 5 ? 3 : 6};
      auto in =
          holding(mesh, sw::local_shape<From>(mesh.grid(), shape, mesh.rank()), part_of<From>(mesh, shape));
      auto out = filled(mesh, sw::local_shape<To>(mesh.grid(), shape, mesh.rank()), -1.0F);
      const long before = allocations;
      if (rows == 12) call(in.local(), out.local());
      if (rows == 7) call.start(in.local(), out.local(), shape).wait();
      if (rows < 7) call(in.local(), out.local(), shape);
      const long made = allocations - before;
      CHECK(made == 0);
      CHECK(read(mesh, out.local()) == part_of<To>(mesh, shape, 2));
    }
    check_mentions(error_of<sw::ShapeError>([&] { call({}, {}, Matrix{13, 6}); }),
                   {"(13, 6) exceeds (12, 6)"});
  });
}

TEST_CASE("ranks wait for many requests in different orders") {
  harness::launch(Mesh{2, 2}, [](const Plane& mesh) {
    using Sum = sw::Collective<float, 1, Plane, sw::Sum>;
    constexpr int count = 30;
    std::vector<Sum> calls;
    std::vector<sw::LocalTensor<float, 1, Plane>> values;
    for (int i = 0; i < count; ++i) {
      const Shape shape{40};
      calls.push_back(i % 3 == 0   ? sw::prepare_all_reduce<float>(mesh, shape)
                      : i % 3 == 1 ? sw::prepare_all_reduce<float>(mesh.submesh<0>(), shape)
                                   : sw::prepare_all_reduce<float>(mesh.submesh<1>(), shape));
      values.push_back(filled(mesh, shape, static_cast<float>(i)));
    }
    std::vector<Sum::Request> requests;
    for (std::size_t i = 0; i < count; ++i)
      requests.push_back(calls[i].start(values[i].local(), values[i].local()));
    const int steps[] = {1, 29, 7, 11};
    for (int i = 0; i < count; ++i)
      requests[static_cast<std::size_t>((i + 1) * steps[mesh.rank()] % count)].wait();
    for (std::size_t i = 0; i < count; ++i)
      CHECK(read(mesh, values[i].local()) == Floats(40, static_cast<float>(i * (i % 3 == 0 ? 4 : 2))));
  });
}

TEST_CASE("a request completes when it is dropped, and outlives its prepared call") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    auto x = filled(mesh, Shape{5}, 1.0F);
    {
      auto call = sw::prepare_all_reduce<float>(mesh, Shape{5});
      const auto request = call.start(x.local(), x.local());
      check_mentions(error_of<sw::UsageError>([&] { call(x.local(), x.local()); }), {"still in flight"});
    }
    auto request = sw::prepare_all_reduce<float>(mesh, Shape{5}).start(x.local(), x.local());
    request.wait();
    request.wait();
    CHECK(read(mesh, x.local()) == Floats(5, 4));
  });
}

TEST_CASE("the caller brings the workspace") {
  sw::Options options = harness::options();
  options.own_workspace = false;
  harness::launch(
      Mesh{2},
      [](const Line& mesh) {
        const Matrix shape{5, 3};
        auto call = sw::prepare<float, Sharding<S0>, Sharding<S1>, sw::Stepwise>(mesh, shape);
        auto in = holding(mesh, sw::local_shape<Sharding<S0>>(mesh.grid(), shape, mesh.rank()),
                          part_of<Sharding<S0>>(mesh, shape));
        auto out = sw::make_tensor<float, Sharding<S1>>(mesh, shape);
        auto scratch = filled(mesh, Shape{call.workspace_bytes()}, std::byte{0xff});
        const std::span workspace(scratch.local().data(), static_cast<std::size_t>(call.workspace_bytes()));
        check_mentions(error_of<sw::UsageError>([&] { call(in.local(), out.local()); }),
                       {"bytes of workspace"});
        check_mentions(error_of<sw::UsageError>(
                           [&] { call(in.local(), out.local(), {.workspace = workspace.first(8)}); }),
                       {"was given 8"});
        for (int again = 0; again < 2; ++again) call(in.local(), out.local(), {.workspace = workspace});
        CHECK(read(mesh, out.local()) == part_of<Sharding<S1>>(mesh, shape));
        CHECK(read(mesh, sw::full_tensor(out).local()) == counting<float>(15));
      },
      options);
}

TEST_CASE("one-shot calls take resources") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    using Rows = Sharding<S0>;
    auto whole = holding(mesh, Shape{4}, counting<float>(4));
    auto scratch = filled(mesh, Shape{1 << 12}, std::byte{});
    const sw::Resources<harness::Backend::Stream> with{.workspace = {scratch.local().data(), 1 << 12},
                                                       .stream = mesh.backend().default_stream()};
    const auto x = sw::distribute<Rows>(mesh, whole.local(), with);
    const auto y = sw::redistribute<Sharding<R>, sw::Stepwise>(x, with);
    CHECK(read(mesh, y.local()) == counting<float>(4));
    const auto z = sw::redistribute<Sharding<R>>(x, {});
    CHECK(read(mesh, z.local()) == counting<float>(4));
    check_mentions(error_of<sw::UsageError>([&] {
                     sw::redistribute<Sharding<R>, sw::Stepwise>(x, {.workspace = with.workspace.first(1)});
                   }),
                   {"bytes of workspace"});

    // Each call looks at the timeout that it is given.
    auto in = filled(mesh, Shape{4}, 1.0F);
    auto half = filled(mesh, Shape{2}, 1.0F);
    const std::vector<std::int64_t> counts{2, 2};
    const sw::Resources<harness::Backend::Stream> none{.timeout = std::chrono::milliseconds(0)};
    const auto refuses = [](const auto& call) {
      check_mentions(error_of<sw::UsageError>(call), {"above 0"});
    };
    refuses([&] { sw::full_tensor(x, none); });
    refuses([&] { sw::redistribute<Sharding<R>>(x, {}, none); });
    refuses([&] { sw::redistribute_backward<Sharding<R>>(x, none); });
    refuses([&] { sw::distribute<Rows>(mesh, Shape{4}, whole.local(), {0}, none); });
    refuses([&] { sw::all_gather<0>(mesh, half.local(), whole.local(), none); });
    refuses([&] { sw::gather_tokens(mesh, half.local(), whole.local(), none); });
    refuses([&] { sw::all_reduce(mesh, whole.local(), none); });
    refuses([&] { sw::all_reduce(mesh, in.local(), whole.local(), none); });
    refuses([&] { sw::reduce_scatter<0>(mesh, in.local(), half.local(), none); });
    refuses([&] { sw::all_to_all(mesh, in.local(), whole.local(), none); });
    refuses([&] { sw::all_to_all(mesh, in.local(), counts, whole.local(), counts, none); });
    refuses([&] { sw::mesh_broadcast(mesh, whole.local(), {0}, none); });
    refuses([&] { sw::mesh_scatter(mesh, in.local(), half.local(), {0}, none); });
    refuses([&] { sw::barrier(mesh, none); });
    refuses([&] { sw::check_tensor_meta(mesh, in.local(), true, none); });
  });
}

TEST_CASE("sub-meshes number their own ranks, in the order of their axes") {
  harness::launch(Mesh<2, 2, sw::dyn>{3}, [](const auto& mesh) {
    const auto turned = mesh.template submesh<2, 0>();
    static_assert(std::is_same_v<typename decltype(turned)::Grid, Mesh<sw::dyn, 2>>);
    CHECK(turned.rank() == mesh.coordinate(2) * 2 + mesh.coordinate(0));
    auto own = filled(mesh, Shape{1}, mesh.rank());
    auto all = filled(mesh, Shape{6}, -1);
    sw::all_gather<0>(turned, own.local(), all.local());
    const int y = 3 * mesh.coordinate(1);
    CHECK(read(mesh, all.local()) == std::vector{y, y + 6, y + 1, y + 7, y + 2, y + 8});
    sw::all_reduce(turned.template submesh<1>(), own.local());
    CHECK(read(mesh, own.local()) == std::vector{2 * (y + mesh.coordinate(2)) + 6});
  });
}

TEST_CASE("sub-meshes take their axes at run time") {
  harness::launch(Mesh{2, 3}, [](const Plane& mesh) {
    const auto members = [](const auto& part, int own) {
      const auto mine = filled(part, Shape{1}, own);
      auto all = filled(part, Shape{part.size()}, -1);
      sw::all_gather<0>(part, mine.local(), all.local());
      return read(part, all.local());
    };
    const Plane turned = mesh.submesh(-1, 0);
    const Line flat = mesh.submesh(std::vector{1, 0});
    CHECK(turned.grid() == Mesh{3, 2});
    for (const auto& all : {members(turned, mesh.rank()), members(flat, mesh.rank())})
      CHECK(all == std::vector{0, 3, 1, 4, 2, 5});
    // These two would share a plan if a flattened mesh were taken for the other.
    for (const Line& part : {turned.submesh(0), flat.submesh(0)}) {
      auto count = filled(part, Shape{1}, 1);
      sw::all_reduce(part, count.local());
      CHECK(read(part, count.local()) == std::vector{part.size()});
    }
    check_mentions(error_of<sw::UsageError>([&] { mesh.submesh(2); }), {"(2, 3) has no axis 2"});
    check_mentions(error_of<sw::UsageError>([&] { mesh.submesh(1, -1); }), {"named twice"});
    check_mentions(error_of<sw::UsageError>([&] { mesh.submesh(std::vector<int>()); }), {"one or more"});
  });
}

TEST_CASE("meshes, tensors and prepared calls are members that move") {
  struct Layer {
    Line mesh;
    sw::Tensor<float, Sharding<S0>, Matrix, Line> weight;
    sw::Redistribution<float, Sharding<S0>, Sharding<R>, Matrix, Line> gather;
  };
  harness::launch(Mesh{2}, [](const Line& mesh) {
    Layer first{mesh, sw::make_tensor<float, Sharding<S0>>(mesh, Matrix{3, 2}), {}};
    CHECK(read(mesh, first.weight.local()) == Floats(mesh.rank() == 0 ? 4 : 2, 0));
    check_mentions(error_of<sw::UsageError>([&] { first.gather({}, {}); }), {"never prepared"});
    first.gather = sw::prepare<float, Sharding<S0>, Sharding<R>>(mesh, Matrix{3, 2});
    const auto view = first.weight.local();
    Layer second = std::move(first);
    write(mesh, view, part_of<Sharding<S0>>(mesh, Matrix{3, 2}));
    auto whole = filled(mesh, Matrix{3, 2}, -1.0F);
    second.gather(second.weight.local(), whole.local());
    CHECK(read(second.mesh, whole.local()) == counting<float>(6));
  });
}

TEST_CASE("distribute reads only the source's tensor") {
  harness::launch(Mesh{3, 2}, [](const Plane& mesh) {
    for (const Matrix shape : {Matrix{5, 3}, Matrix{40, 30}}) {
      auto whole = holding(mesh, shape, counting<float>(shape.size()));
      const auto given = mesh.rank() == 5 ? whole.local() : sw::View<float, 2>{};
      CHECK(read(mesh, sw::distribute<Sharding<S1, S0>>(mesh, shape, given, {2, 1}).local()) ==
            part_of<Sharding<S1, S0>>(mesh, shape));
      CHECK(read(mesh, sw::distribute<Sharding<R, R>>(mesh, shape, given, {2, 1}).local()) ==
            counting<float>(shape.size()));
      const auto terms = sw::distribute<Sharding<R, Partial>>(mesh, shape, given, {2, 1});
      CHECK(read(mesh, sw::full_tensor(terms).local()) == counting<float>(shape.size()));
    }
    check_mentions(error_of<sw::UsageError>([&] {
                     sw::distribute<Sharding<R, R>>(mesh, Matrix{1, 1}, sw::View<float, 2>{}, {3, 0});
                   }),
                   {"no coordinate 3 on axis 0"});
  });
}

}  // namespace
