// SPDX-License-Identifier: MIT
// Views whose dimension goes through a block table.
#include <numeric>
#include <shardwright/reshard.hpp>

#include "support/allocations.hpp"
#include "support/checks.hpp"
#include "support/random_layouts.hpp"
#include "support/thinning.hpp"
#include "support/typed_move.hpp"

namespace paged_test {

using namespace testing;
using sw::Mesh, sw::Shape, sw::DynLayout, sw::DynView;
using sw::detail::Dims, sw::detail::Index;
using Table = std::vector<std::int32_t>;
using Extents = std::vector<std::int64_t>;
const sw::DynElement floats = sw::DynElement::of<float>();

/// A pool whose blocks are outermost in memory, and a rank's part of a tensor in some of them.
struct Pool {
  Table table;
  Extents places;  ///< of the part's elements
  Floats values;
  sw::LocalTensor<float, 1, Line> memory;
  DynView view;

  /// With a `dim` of -1 the part is dense.
  Pool(const Line& mesh, Dice& dice, const Dims& part, int dim, Index length) {
    const Dims block = dim < 0 ? part : part.with(dim, length);
    table.resize(static_cast<std::size_t>(dim < 0 ? 1 : sw::detail::ceil_div(part[dim], length) + 2));
    std::iota(table.begin(), table.end(), 0);
    for (std::size_t i = 1; i < table.size(); ++i)
      std::swap(table[i], table[static_cast<std::size_t>(dice.roll(0, static_cast<int>(i)))]);
    const Dims strides = block.dense_strides();
    for (Dims at{part.count}; std::ssize(places) < part.product(); next_position(at, part)) {
      Index& place = places.emplace_back(
          dim < 0 ? 0 : table[static_cast<std::size_t>(at[dim] / length)] * block.product());
      for (int each = 0; each < part.count; ++each)
        place += (each == dim ? at[each] % length : at[each]) * strides[each];
    }
    values.assign(table.size() * static_cast<std::size_t>(block.product()), -1);
    memory = holding(mesh, Shape{values.size()}, values);
    Extents shape(block.at, block.at + part.count);
    Extents steps(strides.at, strides.at + part.count);
    if (dim >= 0) shape.insert(shape.begin() + dim, std::ssize(table));
    if (dim >= 0) steps.insert(steps.begin() + dim, block.product());
    view = DynView(memory.local().data(), floats, shape, steps);
    if (dim >= 0) view = DynView::paged(view, dim, table);
  }

  void set(const Floats& part) {
    for (std::size_t i = 0; i < part.size(); ++i) values[static_cast<std::size_t>(places[i])] = part[i];
  }
};

TEST_CASE("random moves between paged and dense views write their blocks and nothing else") {
  for (const unsigned seed : sweep_cases(160, harness::thinning * sweep_thinning(), 4)) {
    Dice dice(seed + 500);
    const Grid grid(sw::detail::make_dims(dice.roll(1, 2), dice.roll(1, 3)));
    const Dims shape = dice.shape(3, seed % 4 == 0 ? 5000 : 300);
    Layout layouts[] = {dice.layout(grid, shape), dice.layout(grid, shape)};
    for (Layout& layout : layouts)
      for (int axis = 0; axis < 2; ++axis)
        if (layout.on[axis].op != sw::detail::Op::none)
          layout.on[axis] = &layout == layouts ? sw::detail::Placement::partial(sw::detail::Op::sum)
                                               : sw::detail::Placement{};
    std::vector<reference::Values> inputs;
    inputs.reserve(static_cast<std::size_t>(grid.size));
    for (int rank = 0; rank < grid.size; ++rank) inputs.push_back(reference::input(layouts[0], shape, rank));
    const reference::Values whole = reference::assemble(layouts[0], shape, inputs).at(0);
    harness::launch(Mesh{grid.size}, [&](const Line& mesh) {
      CAPTURE(seed);
      sw::ReshardList list;
      list.add("kv", Extents(shape.at, shape.at + shape.count), floats, DynLayout({layouts[0], {}}),
               DynLayout({layouts[1], {}}));
      auto call = sw::prepare_reshard<sw::Reduce<float>>(mesh, list);
      Dice own(seed * 8 + static_cast<unsigned>(mesh.rank()));
      for (int turn = 0; turn < 2; ++turn) {
        const auto pool = [&](const Layout& layout) {
          const int dim = own.roll(-1, shape.count - 1);
          return Pool(mesh, own, layout.local_dims(shape, mesh.rank()), dim, own.roll(1, 9));
        };
        Pool in = pool(layouts[0]);
        Pool out = pool(layouts[1]);
        in.set(floats_of(inputs[static_cast<std::size_t>(mesh.rank())]));
        write(mesh, in.memory.local(), in.values);
        Floats expected;
        for (const Index at : reference::positions(layouts[1], shape, mesh.rank()))
          expected.push_back(static_cast<float>(whole[static_cast<std::size_t>(at)]));
        out.set(expected);
        for (int repeat = 0; repeat < 1 + 2 * turn; ++repeat) call({in.view}, {out.view});
        CHECK((read(mesh, out.memory.local()) == out.values));
      }
    });
  }
}

TEST_CASE("a table may change from call to call, and a bad one is refused before anything is written") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    sw::ReshardList list;
    for (const char* name : {"first", "second"})
      list.add(name, {5}, floats, {{2}, {sw::Replicate{}}}, {{2}, {sw::Replicate{}}, {1, 0}});
    auto call = sw::prepare_reshard(mesh, list);
    const auto in = holding(mesh, Shape{5}, counting<float>(5, 1));
    auto pool = filled(mesh, Shape{6, 2}, 0.0F);
    Table first{5, 0, 2, -7};  // no entry past the part is read
    Table second{1, 3, 4};
    const std::vector<DynView> inputs{in.local(), in.local()};
    const std::vector<DynView> outputs{DynView::paged(pool.local(), 0, first),
                                       DynView::paged(pool.local(), 0, second)};
    const auto complaint = [&](std::int32_t block) {
      const std::int32_t right = std::exchange(first[1], block);
      std::string message = error_of<sw::UsageError>([&] { call(inputs, outputs); });
      first[1] = right;
      return message;
    };
    check_mentions(complaint(6), {"entry 1 of the block table of the output 0 (\"first\") is 6", "6 blocks"});
    check_mentions(complaint(-1), {"is -1"});
    check_mentions(complaint(2), {"names block 2 twice"});
    check_mentions(complaint(3), {"overlap"});
    const auto with = [&](const DynView& view) {
      return error_of<sw::ShapeError>([&] { call(inputs, {outputs[0], view}); });
    };
    check_mentions(with(DynView::paged(pool.local(), 0, std::span(second).first(2))),
                   {"2 blocks of 2", "5 indices"});
    check_mentions(with(DynView::paged(sw::make_view(pool.local().data(), Shape{3, 2, 2}), 0, second)),
                   {"(3, 2, 2)", "(5)"});
    check_mentions(error_of<sw::ShapeError>([&] { DynView::paged(in.local(), 0, first); }), {"(5)"});
    CHECK(read(mesh, pool.local()) == Floats(12, 0));

    call(inputs, outputs);
    CHECK(read(mesh, pool.local()) == Floats{3, 4, 1, 2, 5, 0, 3, 4, 5, 0, 1, 2});
    check_mentions(complaint(6), {"is 6"});
    std::swap(first[0], second[2]);
    const long before = allocations;
    auto request = call.start(inputs, outputs);
    first[0] = 99;
    request.wait();
    if (!harness::demands.checks) CHECK(allocations == before);
    CHECK(read(mesh, pool.local()) == Floats{3, 4, 1, 2, 5, 0, 3, 4, 1, 2, 5, 2});
    first[0] = 0;
    first[1] = 4;
    call({in.local().slice(0, 0, 3), DynView()}, outputs, {{3}, {0}});
    CHECK(read(mesh, pool.local()) == Floats{1, 2, 1, 2, 5, 0, 3, 4, 3, 2, 5, 2});
  });
}

TEST_CASE("blocks move within one pool, and convert on the way to another") {
  harness::launch(Mesh{1}, [](const Line& mesh) {
    const DynLayout whole({1}, {sw::Replicate{}});
    sw::ReshardList list;
    list.add("moved", {3}, floats, whole, whole);
    list.add("halved", {3}, floats, whole, whole, sw::DynElement::of<sw::Half>(),
             {.factor = 0.5, .accumulate = true});
    auto pool = holding(mesh, Shape{4, 2}, counting<float>(8));
    auto halves = filled(mesh, Shape{3, 1}, sw::Half(10));
    const Table from{3, 0};
    const Table to{2, 1, 0};
    const DynView source = DynView::paged(pool.local(), -1, from);
    sw::prepare_reshard(mesh, list)(
        {source, source}, {DynView::paged(pool.local(), 0, to), DynView::paged(halves.local(), 0, to)});
    CHECK(read(mesh, pool.local()) == Floats{0, 1, 0, 3, 6, 7, 6, 7});
    const std::vector<sw::Half> found = read(mesh, halves.local());
    CHECK(Floats(found.begin(), found.end()) == Floats{10, 13.5, 13});
  });
}

}  // namespace paged_test
