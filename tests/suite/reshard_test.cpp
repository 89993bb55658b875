// SPDX-License-Identifier: MIT
// Lists of tensors between meshes: random pairs against a plain reference, the bytes between hosts, and
// misuse.
#include <set>
#include <shardwright/reshard.hpp>

#include "support/allocations.hpp"
#include "support/checks.hpp"
#include "support/device_data.hpp"
#include "support/random_layouts.hpp"

namespace reshard_test {

using namespace testing;
using sw::Mesh, sw::Shape, sw::DynLayout, sw::DynElement, sw::DynView;
using sw::detail::Kind, sw::detail::Op, sw::detail::Rule;
using Floats = std::vector<float>;
using Extents = std::vector<std::int64_t>;
const sw::Shard<0> rows;
const sw::Shard<1> columns;
const sw::Replicate whole;
const DynElement floats = DynElement::of<float>();

sw::DynCut public_cut(const sw::detail::SegmentRule& segment) {
  Extents stated;
  for (int i = 1; i < segment.sums.size(); ++i) stated.push_back(segment.sums[i] - segment.sums[i - 1]);
  switch (segment.rule) {
    case Rule::units: return sw::Units{segment.unit};
    case Rule::repeated: return sw::Repeated{segment.unit};
    case Rule::cyclic: return sw::BlockCyclic{segment.unit};
    case Rule::strided: return sw::Strided{segment.unit};
    case Rule::sizes: return sw::Sizes<sw::dyn>(stated);
    case Rule::weights: return sw::Weights<sw::dyn>(stated);
    default: return sw::Chunks{};
  }
}

/// A random layout on some ranks of the group.
struct Side {
  Layout layout;
  std::vector<int> ranks;
  Dims shape;

  Side(Layout placed, std::vector<int> members, const Dims& extents)
      : layout(std::move(placed)), ranks(std::move(members)), shape(extents) {}

  Side(Dice& dice, int group, const Dims& extents, Op op)
      : ranks(static_cast<std::size_t>(group)), shape(extents) {
    Dims mesh{dice.roll(1, 3)};
    for (int axis = 0, left = group; axis < mesh.count; left /= static_cast<int>(mesh[axis++]))
      mesh[axis] = dice.roll(1, left);
    layout = dice.layout(Grid(mesh), shape);
    for (int axis = 0; axis < mesh.count; ++axis)
      if (layout.on[axis].kind != Kind::shard)
        layout.on[axis] = op != Op::none && dice.roll(0, 2) > 0 ? sw::detail::Placement::partial(op)
                                                                : sw::detail::Placement{};
    std::iota(ranks.begin(), ranks.end(), 0);
    for (int i = 1; i < group; ++i)
      std::swap(ranks[static_cast<std::size_t>(i)], ranks[static_cast<std::size_t>(dice.roll(0, i))]);
    ranks.resize(static_cast<std::size_t>(layout.grid.size));
  }

  int position(int rank) const {
    const auto found = std::ranges::find(ranks, rank);
    return found == ranks.end() ? -1 : static_cast<int>(found - ranks.begin());
  }
  Extents extents() const { return {shape.at, shape.at + shape.count}; }

  DynLayout as_value() const {
    std::vector<sw::DynPlacement> placements;
    for (int axis = 0; axis < layout.grid.axes; ++axis) {
      const auto& on = layout.on[axis];
      std::vector<std::pair<std::int64_t, sw::DynCut>> segments;
      for (const auto& segment : on.cut) segments.emplace_back(segment.extent, public_cut(segment));
      if (on.kind == Kind::shard)
        placements.push_back(sw::DynPlacement::shard(
            on.dim - axis % 2 * shape.count,
            segments[0].first < 0 ? segments[0].second : sw::DynCut::segments(segments)));
      if (on.kind == Kind::replicate) placements.emplace_back(whole);
      if (on.op == Op::sum) placements.emplace_back(sw::Partial{});
      if (on.op == Op::avg) placements.emplace_back(sw::PartialOf<sw::Avg>{});
      if (on.op == Op::product) placements.emplace_back(sw::PartialOf<sw::Product>{});
      if (on.op == Op::max) placements.emplace_back(sw::PartialOf<sw::Max>{});
    }
    return {{layout.grid.extent, layout.grid.extent + layout.grid.axes},
            placements,
            ranks,
            {layout.order, layout.order + layout.grid.axes}};
  }
};

struct Entry {
  std::vector<Side> sources;
  std::shared_ptr<const Side> target;
  int dim = 0;
  int narrowing = 0;  // 1 for BFloat16, 2 for Half
  Floats value;

  Entry(Dice& dice, int group, int most_elements, bool partial) {
    Dims shape = dice.shape(3, most_elements);
    dim = dice.roll(0, shape.count - 1);
    narrowing = dice.roll(0, 2) == 0 ? dice.roll(1, 2) : 0;
    Index joined = 0;
    for (int count = dice.roll(0, 2) == 0 ? 3 : 1; count > 0; --count, shape[dim] = dice.roll(0, 6)) {
      sources.emplace_back(dice, group, shape, partial ? static_cast<Op>(dice.roll(0, 3)) : Op::none);
      joined += shape[dim];
    }
    target = std::make_shared<Side>(dice, group, shape.with(dim, joined), Op::none);
    assemble();
  }

  Entry(const Side& from, const Side& to) : sources{from}, target(std::make_shared<Side>(to)) { assemble(); }

  void assemble() {
    std::vector<reference::Values> wholes;
    for (const Side& source : sources) {
      std::vector<reference::Values> parts;
      for (const int rank : source.ranks) {
        const Floats part = input(source, rank);
        parts.emplace_back(part.begin(), part.end());
      }
      wholes.push_back(reference::assemble(source.layout, source.shape, parts).at(0));
    }
    Index outer = 1;
    for (int before = 0; before < dim; ++before) outer *= target->shape[before];
    for (Index i = 0; i < outer; ++i)
      for (const reference::Values& part : wholes)
        for (Index j = 0, length = std::ssize(part) / outer; j < length; ++j)
          value.push_back(static_cast<float>(part[static_cast<std::size_t>(i * length + j)]));
  }

  /// Sums and averages of these are exact.
  static Floats input(const Side& source, int rank) {
    Floats part;
    if (source.position(rank) < 0) return part;
    const Index term = reference::term_number(source.layout, source.position(rank));
    for (const Index at : reference::positions(source.layout, source.shape, source.position(rank)))
      part.push_back(static_cast<float>(source.layout.grid.size *
                                        ((at * 7 + source.shape.product() + term * (at % 5)) % 1999 - 999)));
    return part;
  }

  std::vector<std::byte> expected(int rank) const {
    std::vector<std::byte> bytes;
    if (target->position(rank) < 0) return bytes;
    const auto append = [&](auto element) {
      std::ranges::copy(std::as_bytes(std::span(&element, 1)), std::back_inserter(bytes));
    };
    for (const Index at : reference::positions(target->layout, target->shape, target->position(rank))) {
      const float exact = value[static_cast<std::size_t>(at)];
      narrowing == 0 ? append(exact) : narrowing == 1 ? append(sw::BFloat16(exact)) : append(sw::Half(exact));
    }
    return bytes;
  }

  /// Each element goes once to each host that wants it and does not have it. @pre No source is Partial.
  Index bytes_that_must_cross(const std::vector<int>& hosts) const {
    const auto on_hosts = [&](const Side& side) {
      std::vector<std::set<int>> found(static_cast<std::size_t>(side.shape.product()));
      for (const int rank : side.ranks)
        for (const Index at : reference::positions(side.layout, side.shape, side.position(rank)))
          found[static_cast<std::size_t>(at)].insert(hosts[static_cast<std::size_t>(rank)]);
      return found;
    };
    const std::vector<std::set<int>> wanted = on_hosts(*target);
    Index outer = 1;
    for (int before = 0; before < dim; ++before) outer *= target->shape[before];
    Index crossings = 0;
    Index first = 0;
    for (const Side& source : sources) {
      const std::vector<std::set<int>> held = on_hosts(source);
      if (held.empty()) continue;
      const Index length = std::ssize(held) / outer;
      for (Index at = 0; at < std::ssize(held); ++at)
        for (const int host : wanted[static_cast<std::size_t>(at / length * (std::ssize(wanted) / outer) +
                                                              first + at % length)])
          crossings += held[static_cast<std::size_t>(at)].contains(host) ? 0 : 1;
      first += length;
    }
    return crossings * (narrowing == 0 ? 4 : 2);
  }
};

template <class T>
DynView bytes_of(sw::View<T, 1> view) {
  return std::span(reinterpret_cast<std::byte*>(view.data()),
                   static_cast<std::size_t>(view.size()) * sizeof(T));
}

using Sums = sw::Reshard<Line, sw::Reduce<float, sw::Avg>, sw::Reduce<float, sw::Max>>;

sw::ReshardList list_of(const std::vector<Entry>& entries) {
  sw::ReshardList list;
  for (const Entry& entry : entries) {
    std::vector<sw::ReshardList::Source> parts;
    for (const Side& source : entry.sources) parts.push_back({source.extents(), source.as_value()});
    const DynElement types[] = {floats, DynElement::of<sw::BFloat16>(), DynElement::of<sw::Half>()};
    list.add_fused(std::to_string(&entry - entries.data()), entry.dim, floats, parts,
                   entry.target->as_value(), types[entry.narrowing]);
  }
  return list;
}

/// If it `plans`, the last call had other shapes.
void check_call(const Line& group, Sums& call, const std::vector<Entry>& entries, bool states_shapes = false,
                bool plans = false) {
  std::vector<sw::LocalTensor<float, 1, Line>> sources;
  std::vector<sw::LocalTensor<std::byte, 1, Line>> targets;
  std::vector<DynView> inputs;
  std::vector<DynView> outputs;
  std::vector<Extents> shapes;
  for (const Entry& entry : entries) {
    for (const Side& source : entry.sources) {
      shapes.push_back(source.extents());
      const Floats values = Entry::input(source, group.rank());
      inputs.push_back(bytes_of(sources.emplace_back(holding(group, Shape{values.size()}, values)).local()));
    }
    outputs.push_back(bytes_of(
        targets.emplace_back(filled(group, Shape{entry.expected(group.rank()).size()}, std::byte{0xee}))
            .local()));
  }
  const long before = allocations;
  states_shapes ? call(inputs, outputs, shapes) : call(inputs, outputs);
  const long made = allocations - before;
  if (!harness::demands.checks && !plans) CHECK(made == 0);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const bool right = read(group, targets[i].local()) == entries[i].expected(group.rank());
    CHECK_MESSAGE(right, "tensor ", i);
  }
}

/// Returns the bytes between hosts.
Index check_list(const Line& group, const std::vector<Entry>& entries, const sw::ReshardConfig& config) {
  Sums call(group, list_of(entries), config);
  CHECK(call.workspace_bytes() <= config.workspace_budget);
  check_call(group, call, entries);
  return call.bytes_between_hosts();
}

TEST_CASE("random meshes and cuts agree with the reference, and a cell crosses to a host once") {
  for (const unsigned seed : sweep_cases(244, harness::thinning * sweep_thinning(), 4)) {
    Dice dice(seed);
    const int ranks = dice.roll(1, 6);
    const bool partial = seed % 2 == 1;
    sw::ReshardConfig config{seed % 3 == 0 ? 1024 * ranks : 1 << 20, {}, dice.roll(0, 1) == 0};
    for (int rank = 0, hosts = dice.roll(1, 3); rank < ranks; ++rank)
      config.hosts.push_back(10 * dice.roll(1, hosts));
    std::vector<Entry> entries;
    for (int i = 0; i < 3; ++i) entries.emplace_back(dice, ranks, i == 0 ? 3000 : 200, partial);
    Index bound = 0;
    for (const Entry& entry : entries) bound += partial ? 0 : entry.bytes_that_must_cross(config.hosts);
    harness::launch(Mesh{ranks}, [&](const Line& group) {
      CAPTURE(seed);
      const Index crossing = check_list(group, entries, config);
      if (!partial) CHECK(crossing == bound);
    });
  }
}

TEST_CASE("experts' weights move from any map of holders to any other in one entry") {
  for (const unsigned seed : sweep_cases(80, harness::thinning * sweep_thinning(), 4)) {
    Dice dice(seed + 4000);
    const int ranks = dice.roll(1, 5);
    std::vector<std::vector<int>> maps[2];
    for (int expert = dice.roll(1, 9); expert > 0; --expert) {
      for (auto& map : maps) {
        std::set<int> holders;
        for (int i = dice.roll(0, 2) == 0 ? 3 : 1; i > 0; --i) holders.insert(dice.roll(0, ranks - 1));
        map.emplace_back(holders.rbegin(), holders.rend());
      }
    }
    const std::int64_t width = seed % 2 == 0 ? 3 : 200;
    std::vector<int> hosts;
    for (int rank = 0; rank < ranks; ++rank) hosts.push_back(seed % 3 == 0 ? rank / 2 : 0);
    harness::launch(Mesh{ranks}, [&](const Line& group) {
      CAPTURE(seed);
      Floats held[2];
      std::vector<DynLayout> layouts;
      for (const int side : {0, 1}) {
        std::int64_t first = 0;
        for (const std::vector<int>& holders : maps[side]) {
          if (std::ranges::count(holders, group.rank()) > 0)
            std::ranges::copy(counting<float>(width, first), std::back_inserter(held[side]));
          first += width;
        }
        const DynLayout stated({ranks}, {sw::DynPlacement::shard(0, sw::DynCut::held_by(maps[side]))});
        layouts.push_back(side == 0 ? stated : sw::parse_layout(to_string(stated)));
      }
      sw::ReshardList list;
      list.add("experts", {std::ssize(maps[0]), width}, floats, layouts[0], layouts[1]);
      const auto in = holding(group, Shape{std::ssize(held[0]) / width, width}, held[0]);
      auto out = filled(group, Shape{std::ssize(held[1]) / width, width}, -1.0F);
      Sums(group, list, {.hosts = hosts})({in.local()}, {out.local()});
      CHECK((read(group, out.local()) == held[1]));
    });
  }
  check_mentions(error_of<sw::ShapeError>([] { sw::DynCut::held_by({{0}, {}}); }), {"one holder or more"});
  check_mentions(
      error_of<sw::ShapeError>([] { sw::parse_layout({2}, "Shard<0, HeldBy<0, 2>>").local_shape({1}, 0); }),
      {"names a holder", "2 ranks"});
}

TEST_CASE("the terms of a Partial target make up the tensor, on the source's mesh or another") {
  for (const unsigned seed : sweep_cases(160, harness::thinning * sweep_thinning(), 4)) {
    Dice dice(seed + 2000);
    const int ranks = dice.roll(2, 6);
    Entry entry(dice, ranks, 300, true);
    if (seed % 2 == 0) entry = Entry(entry.sources[0], entry.sources[0]);
    Side target = seed % 2 == 0 ? entry.sources[0] : *entry.target;
    if (seed % 2 == 0) target.layout = dice.layout(target.layout.grid, target.shape);
    const Op op = std::array{Op::sum, Op::sum, Op::avg, Op::max, Op::product}[seed / 2 % 5];
    for (int axis = 0; axis < target.layout.grid.axes; ++axis)
      if (target.layout.on[axis].kind != Kind::shard || is_plain(target.layout.on[axis].cut))
        target.layout.on[axis] = sw::detail::Placement::partial(op);
    if (!sw::detail::goes_well([&] { check_layout(target.layout, target.shape); })) continue;
    sw::ReshardConfig config{1 << 20, {}, seed % 3 == 0};
    for (int rank = 0; rank < ranks; ++rank) config.hosts.push_back(rank % dice.roll(1, 2));

    harness::ByRank outputs(static_cast<std::size_t>(ranks));
    harness::launch(Mesh{ranks}, [&](const Line& group) {
      std::vector<sw::ReshardList::Source> parts;
      std::vector<sw::LocalTensor<float, 1, Line>> memory;
      std::vector<DynView> inputs;
      for (const Side& source : entry.sources) {
        parts.push_back({source.extents(), source.as_value()});
        const Floats values = Entry::input(source, group.rank());
        inputs.push_back(bytes_of(memory.emplace_back(holding(group, Shape{values.size()}, values)).local()));
      }
      sw::ReshardList list;
      list.add_fused("terms", entry.dim, floats, parts, target.as_value());
      auto out = filled(group, Shape{Entry::input(target, group.rank()).size()}, 0.5F);
      Sums(group, list, config).start(inputs, {bytes_of(out.local())}).wait();
      const Floats terms = read(group, out.local());
      outputs[static_cast<std::size_t>(group.rank())] = {terms.begin(), terms.end()};
    });
    harness::share(outputs);
    harness::ByRank by_position;
    for (const int rank : target.ranks) by_position.push_back(outputs[static_cast<std::size_t>(rank)]);
    const auto wholes = reference::assemble(target.layout, target.shape, by_position);
    const bool right = wholes.size() == 1 && std::ranges::equal(wholes.at(0), entry.value);
    REQUIRE_MESSAGE(right, "seed ", seed, ": ", to_string(entry.sources[0].as_value()), " -> ",
                    to_string(target.as_value()));
  }
}

TEST_CASE("on one mesh terms stay with their holders, and those that are made are converted too") {
  harness::launch(Mesh{2}, [](const Line& group) {
    const DynLayout terms = sw::parse_layout({2}, "P");
    sw::ReshardList list;
    list.add("kept", {2}, floats, terms, terms);
    list.add("made", {2}, floats, sw::parse_layout({2}, "S0"), terms, DynElement::of<sw::BFloat16>());
    const auto in = filled(group, Shape{2}, static_cast<float>(group.rank() + 1));
    auto kept = filled(group, Shape{2}, -1.0F);
    auto made = filled(group, Shape{2}, std::uint16_t{1});
    Sums call(group, list, {1 << 20, {0, 1}});
    call({in.local(), in.local().slice(0, 0, 1)}, {kept.local(), bytes_of(made.local())}, {});
    CHECK(call.bytes_between_hosts() == 0);
    CHECK(read(group, kept.local()) == read(group, in.local()));
    using Bits = std::vector<std::uint16_t>;
    CHECK(read(group, made.local()) == (group.rank() == 0 ? Bits{0x3f80, 0x8000} : Bits{0x8000, 0x4000}));
  });
}

TEST_CASE("a prepared list takes smaller shapes, within its workspace") {
  for (const unsigned seed : sweep_cases(80, harness::thinning * sweep_thinning(), 4)) {
    Dice dice(seed + 3000);
    const int ranks = dice.roll(2, 5);
    sw::ReshardConfig config{seed % 3 == 0 ? 1024 * ranks : 1 << 20, {}, seed % 4 < 2};
    for (int rank = 0, hosts = dice.roll(1, 3); rank < ranks; ++rank)
      config.hosts.push_back(dice.roll(1, hosts));
    std::vector<std::vector<Entry>> calls(1);
    while (calls[0].size() < 3) {
      const Entry entry(dice, ranks, 900, seed % 2 == 1);
      const auto takes_any_shape = [](const Side& side) {
        return std::ranges::all_of(side.layout.on, [](const auto& on) {
          return on.cut.empty() || (on.cut[0].extent < 0 && on.cut[0].rule != Rule::sizes);
        });
      };
      if (std::ranges::all_of(entry.sources, takes_any_shape) && takes_any_shape(*entry.target))
        calls[0].push_back(entry);
    }
    for (int smaller = 0; smaller < 2; ++smaller) {
      for (Entry& entry : calls.emplace_back(std::vector(calls[0]))) {
        Side target = *entry.target;
        for (int dim = 0; dim < target.shape.count; ++dim)
          target.shape[dim] = dice.roll(0, static_cast<int>(target.shape[dim]));
        Index joined = 0;
        for (Side& source : entry.sources) {
          source.shape =
              target.shape.with(entry.dim, dice.roll(0, static_cast<int>(source.shape[entry.dim])));
          joined += source.shape[entry.dim];
        }
        target.shape[entry.dim] = joined;
        entry.target = std::make_shared<Side>(target);
        entry.value.clear();
        entry.assemble();
      }
    }
    harness::launch(Mesh{ranks}, [&](const Line& group) {
      CAPTURE(seed);
      Sums call(group, list_of(calls[0]), config);
      check_call(group, call, calls[1], true, true);
      check_call(group, call, calls[1], true, false);
      check_call(group, call, calls[0], false, true);
      check_call(group, call, calls[2], true, true);
    });
  }
}

TEST_CASE("bad shapes are refused, and ranks whose shapes differ are told so") {
  const harness::Demand checked(harness::demands.checks);
  harness::launch(Mesh{2}, [](const Line& group) {
    sw::ReshardList list;
    list.add("w", {4}, floats, {{2}, {rows}}, {{2}, {whole}});
    Sums call(group, list);
    auto in = filled(group, Shape{2}, 1.0F);
    auto out = filled(group, Shape{4}, 0.0F);
    const auto complaint = [&](const std::vector<Extents>& shapes) {
      return error_of<sw::ShapeError>([&] { call({in.local()}, {out.local()}, shapes); });
    };
    check_mentions(complaint({{5}}), {"tensor \"w\"", "(5) exceeds (4)"});
    check_mentions(complaint({{2, 2}}), {"(2, 2) exceeds (4)"});
    check_mentions(complaint({}), {"0 shapes", "1 inputs"});
    check_mentions(complaint({{3}}), {"has shape"});
    call({in.local()}, {out.local()});
    CHECK(read(group, out.local()) == Floats(4, 1));
    check_mentions(
        error_of<sw::MismatchError>([&] {
          const std::int64_t size = 4 - 2 * group.rank();
          call.start({in.local().slice(0, 0, size / 2)}, {out.local().slice(0, 0, size)}, {{size}}).wait();
        }),
        {"ranks disagree"});
  });
}

TEST_CASE("a list is reduced and gathered in place, in one flat bucket") {
  for (const sw::ReshardConfig& config : {sw::ReshardConfig{}, {4096, {0, 0, 1}}, {4096, {0, 0, 1}, true}}) {
    harness::launch(Mesh{3}, [&](const Line& group) {
      auto bucket = holding(group, Shape{3008}, counting<float>(3008, group.rank()));
      const DynLayout parts{{3}, {rows}};
      sw::ReshardList reduce;
      sw::ReshardList gather;
      std::vector<DynView> wholes;
      std::vector<DynView> own;
      for (const auto& [first, size] : {std::pair{0, 2}, {2, 3001}, {3003, 5}}) {
        reduce.add("gradient", {size}, floats, {{3}, {sw::Partial{}}}, parts);
        gather.add("weight", {size}, floats, parts, {{3}, {whole}});
        wholes.emplace_back(bucket.local().slice(0, first, size));
        own.emplace_back(sw::drop_tokens<0>(group, bucket.local().slice(0, first, size)));
      }
      Sums(group, reduce, config)(wholes, own);
      Sums gathers(group, gather, config);
      gathers(own, wholes);
      Floats sums = counting<float>(3008, 1);
      for (float& sum : sums) sum *= 3;
      CHECK((read(group, bucket.local()) == sums));
      own[2] = bucket.local().slice(0, 3004 - group.rank() / 2, group.rank() < 2 ? 2 : 1);
      check_mentions(error_of<sw::UsageError>([&] { gathers(own, wholes); }), {"input 2", "overlap"});
    });
  }
}

TEST_CASE("tensors that are large enough for a call of their own") {
  for (const unsigned seed : sweep_cases(26, harness::thinning * sweep_thinning(), 2)) {
    Dice dice(seed + 1000);
    std::vector<Entry> entries;
    while (entries.empty() || entries[0].sources[0].shape.product() < 33000 || entries[0].narrowing != 0)
      entries = {Entry(dice, 4, 60000, seed % 4 == 3)};
    const sw::ReshardConfig config{1 << 18,
                                   seed % 2 == 0 ? std::vector{0, 1, 0, 1} : std::vector{0, 0, 0, 0}};
    harness::launch(
        Mesh{4},
        [&](const Line& group) {
          CAPTURE(seed);
          const Index crossing = check_list(group, entries, config);
          if (seed % 4 != 3) CHECK(crossing == entries[0].bytes_that_must_cross(config.hosts));
        },
        sw::Options{});
  }
}

TEST_CASE("small and large tensors follow the order of the ranks, also if both meshes have the same") {
  using sw::detail::Placement;
  using Ranks = std::vector<int>;
  const Ranks in_order{0, 1, 2, 3};
  const Ranks shuffled{2, 0, 3, 1};
  const Placement sum = Placement::partial(Op::sum);
  const Placement by_rows = Placement::shard(0);
  const Placement by_columns = Placement::shard(1);
  const auto on = [](std::initializer_list<Placement> placements) {
    Layout layout(Grid(placements.size() == 1 ? make_dims(4) : make_dims(2, 2)));
    int axis = 0;
    for (const Placement& placement : placements) layout.on[axis++] = placement;
    return layout;
  };
  const std::pair<Layout, Layout> moves[] = {{on({by_rows}), on({by_columns})},
                                             {on({by_columns}), on({Placement{}})},
                                             {on({Placement{}}), on({by_rows})},
                                             {on({sum}), on({by_rows})},
                                             {on({by_rows, by_columns}), on({by_columns, by_rows})},
                                             {on({sum, by_rows}), on({by_columns, Placement{}})}};
  const std::pair<Ranks, Ranks> orders[] = {{shuffled, shuffled}, {in_order, shuffled}, {shuffled, in_order}};
  for (const auto& [from, to] : orders) {
    std::vector<Entry> entries;
    for (const Dims& shape : {make_dims(9, 7), make_dims(190, 175)})
      for (const auto& move : moves)
        if (from == to || shape[0] < 100 || &move == moves)
          entries.emplace_back(Side(move.first, from, shape), Side(move.second, to, shape));
    harness::launch(
        Mesh{4}, [&](const Line& group) { check_list(group, entries, {1 << 20, {0, 0, 0, 0}}); },
        sw::Options{});
  }
}

TEST_CASE("typed layouts and strided views on one mesh, again and again") {
  harness::launch(
      Mesh{2},
      [](const Line& group) {
        sw::ReshardList list;
        list.add("sum", {200, 200}, floats, {Mesh{2}, sw::Sharding<sw::Partial>{}},
                 {Mesh{2}, sw::Sharding<sw::Shard<-1>>{}});
        list.add("turned", {200, 100}, DynElement::bytes(8), {{2}, {rows}}, {{2}, {whole}});
        list.add("scalar", {}, DynElement::of<std::int16_t>(), {{1}, {whole}, {1}}, {{2}, {whole}});
        auto call = sw::prepare_reshard<sw::Reduce<float>>(group, list, {1 << 20, {7, 7}});
        for (const std::int16_t turn : {std::int16_t{1}, std::int16_t{2}}) {
          const auto terms = filled(group, Shape{200, 200}, static_cast<float>(turn + group.rank()));
          const auto half = holding(group, Shape{100, 100}, counting<double>(10000, 10000 * group.rank()));
          const auto one = filled(group, Shape<>{}, turn);
          auto sum = filled(group, Shape{200, 100}, 0.0F);
          auto turned = filled(group, Shape{100, 200}, 0.0);
          auto scalar = filled(group, Shape<>{}, std::int16_t{0});
          const DynView inputs[] = {terms.local(), half.local(),
                                    group.rank() == 1 ? DynView(one.local()) : DynView()};
          const DynView outputs[] = {sum.local(), turned.local().permute({1, 0}), scalar.local()};
          call(inputs, outputs);
          CHECK(read(group, sum.local()) == Floats(20000, static_cast<float>(2 * turn + 1)));
          CHECK(read(group, turned.local())[3 * 200 + 150] == 150 * 100 + 3);
          CHECK(read(group, scalar.local())[0] == turn);
        }
      },
      sw::Options{});
}

TEST_CASE("sums keep Direct's order, unless hosts sum first, which sends less") {
  harness::launch(Mesh{4}, [](const Line& group) {
    const float terms[] = {1, 1e8, -1e8, 1};
    const auto in = filled(group, Shape{600}, terms[group.rank()]);
    auto out = filled(group, Shape{600}, -1.0F);
    sw::ReshardList list;
    list.add("x", {600}, floats, {{4}, {sw::Partial{}}}, {{4}, {whole}});
    for (const bool hosts_first : {false, true}) {
      auto call = sw::prepare_reshard<sw::Reduce<float>>(group, list, {1 << 20, {0, 0, 1, 1}, hosts_first});
      call({in.local()}, {out.local()});
      CHECK(read(group, out.local()) == Floats(600, hosts_first ? 0 : 1));
      CHECK(call.bytes_between_hosts() == 2400 * (hosts_first ? 2 : 3));
    }
  });
}

TEST_CASE("the bits of host sums depend neither on the budget nor on which replica is nearest") {
  harness::launch(Mesh{6}, [](const Line& group) {
    const float terms[] = {1, 1e8, -1e8};
    const auto in = filled(group, Shape{3000}, terms[group.rank() / 2]);
    auto out = filled(group, Shape{3000}, -1.0F);
    sw::ReshardList list;
    list.add("x", Shape{3000}, floats, {{3, 2}, {sw::Partial{}, whole}}, {{6}, {whole}});
    for (const std::int64_t budget : {1 << 14, 1 << 20}) {
      sw::prepare_reshard<sw::Reduce<float>>(group, list, {budget, {0, 0, 1, 0, 1, 1}, true})(
          {in.local()}, {DynView(out.local().data(), floats, {3000})});
      CHECK(read(group, out.local()) == Floats(3000, 1));
    }
  });
}

TEST_CASE("an average of halves does not overflow in a host's sum") {
  for (const int ranks : {3, 4}) {
    harness::launch(Mesh{ranks}, [&](const Line& group) {
      sw::ReshardList list;
      list.add("x", {600}, DynElement::of<sw::Half>(), {{ranks}, {sw::PartialOf<sw::Avg>{}}},
               {{ranks}, {whole}});
      std::vector hosts{0, 0, 0, 1};
      hosts.erase(hosts.begin(), hosts.end() - ranks);
      auto call = sw::prepare_reshard<sw::Reduce<sw::Half, sw::Avg>>(group, list, {1 << 20, hosts, true});
      for (const float value : {60000.0F, -65504.0F}) {
        const auto in = filled(group, Shape{600}, sw::Half(value));
        auto out = filled(group, Shape{600}, sw::Half(0));
        call({in.local()}, {out.local()});
        for (const float average : read(group, out.local())) REQUIRE(std::abs(average - value) <= 32);
      }
      if (ranks == 4) CHECK(call.bytes_between_hosts() == 2 * 1200);
    });
  }
}

TEST_CASE("a list that is repeated on the same buffers moves their new values") {
  harness::launch(
      Mesh{2},
      [](const Line& group) {
        constexpr std::int64_t count = 150;
        sw::ReshardList list;
        for (int i = 0; i < count; ++i)
          list.add(std::to_string(i), {64, 64}, floats, {{2}, {rows}}, {{2}, {columns}});
        auto call = sw::prepare_reshard(group, list);
        Floats own[2] = {Floats(count * 2048), Floats(count * 2048)};
        auto memory = filled(group, Shape{2, count * 2048}, 0.0F);
        const auto side = [&](int which) {
          return harness::on_host ? sw::make_view(own[which].data(), Shape{count * 2048})
                                  : memory.local().select(0, which);
        };
        std::vector<DynView> views[2];
        for (int i = 0; i < 2 * count; ++i)
          views[i % 2].push_back(bytes_of(side(i % 2).slice(0, i / 2 * 2048, 2048)));
        for (int turn = 0; turn < (harness::on_host ? 4 : 1); ++turn) {
          Floats values;
          Floats expected;
          for (int i = 0; i < count * 2048; ++i) {
            const int first = turn + i / 2048 * 4096;
            values.push_back(static_cast<float>(first + 2048 * group.rank() + i % 2048));
            const int wanted = first + i % 2048 / 32 * 64 + 32 * group.rank() + i % 32;
            expected.push_back(static_cast<float>(wanted));
          }
          write(group, side(0), values);
          call(views[0], views[1]);
          CHECK((read(group, side(1)) == expected));
        }
      },
      sw::Options{});
}

TEST_CASE("all tensors are checked before any is written, on any rank") {
  const harness::Demand checked(harness::demands.checks);
  harness::launch(Mesh{2}, [](const Line& group) {
    sw::ReshardList list;
    list.add("kept", {4}, floats, {{2}, {whole}}, {{2}, {rows}});
    list.add("moved", {2, 2}, floats, {{2}, {rows}}, {{2}, {columns}, {1, 0}});
    auto call = sw::prepare_reshard(group, list);
    auto in = filled(group, Shape{4}, 1.0F);
    auto row = filled(group, Shape{1, 2}, 1.0F);
    auto first = filled(group, Shape{2}, -1.0F);
    auto second = filled(group, Shape{2, 1}, -1.0F);
    auto numbers = filled(group, Shape{2, 1}, 0);
    const std::vector<DynView> inputs{in.local(), row.local()};
    const auto complaint = [&](const std::vector<DynView>& outputs) {
      return error_of<sw::Error>([&] {
        call(inputs, outputs);
        wait_for_peer_kernels(group);
      });
    };
    check_mentions(complaint({first.local()}), {"1 outputs", "has 2 and 2"});
    check_mentions(complaint({first.local(), row.local()}), {"output 1 (\"moved\")", "(1, 2)", "(2, 1)"});
    check_mentions(complaint({first.local(), {}}), {"has 0 bytes", "8 bytes"});
    check_mentions(complaint({first.local(), numbers.local()}), {"int32", "float32"});
    check_mentions(complaint({first.local(), std::as_const(second).local()}), {"is const"});
    check_mentions(complaint({in.local().slice(0, 1, 2), second.local()}),
                   {"input 0 (\"kept\")", "output 0", "overlap"});
    check_mentions(complaint({first.local(), bytes_of(first.local())}), {"overlap"});

    if (group.rank() == 1) complaint({first.local(), row.local()});
    check_mentions(complaint({first.local(), second.local()}), {"ranks disagree"});
    CHECK(read(group, first.local()) == Floats(2, -1));
  });
}

TEST_CASE("bad lists are refused, and ranks whose lists differ are told which tensor") {
  harness::launch(Mesh{2}, [](const Line& group) {
    const DynLayout two{{2}, {rows}};
    sw::ReshardList list;
    const auto complaint = [](const auto& work) { return error_of<sw::Error>(work); };
    check_mentions(complaint([] { DynLayout({2, 2}, {rows}); }), {"one placement for each"});
    check_mentions(complaint([] { DynLayout({2}, {rows}, {1, 1}); }), {"rank 1", "twice"});
    check_mentions(complaint([] { DynLayout({2}, {rows}, {0}); }), {"needs 2 ranks"});
    check_mentions(complaint([] { DynLayout({1, 2}, {rows, rows}, {}, {1, 1}); }), {"cut order"});
    check_mentions(error_of<sw::ShapeError>([&] { list.add("w", {4}, floats, {{2}, {columns}}, two); }),
                   {"tensor \"w\"", "Shard<1>"});
    check_mentions(
        complaint([&] { list.add("w", {4}, DynElement::of<bool>(), two, {{2}, {sw::Partial{}}}); }),
        {"bool cannot be reduced by Sum"});
    check_mentions(complaint([&] { list.add("w", {4}, DynElement::of<int>(), two, two, floats); }),
                   {"int32 cannot arrive as float32"});
    check_mentions(complaint([&] { list.add_fused("w", 0, floats, {{{4, 2}, two}, {{4, 3}, two}}, two); }),
                   {"cannot be joined"});
    CHECK(DynLayout({2}, {rows}, {5, 3}).local_shape({5, 2}, 3) == Extents{2, 2});
    CHECK(DynLayout({2}, {rows}, {5, 3}).local_runs({5, 2}, 3, 0)[0].global.start == 3);
    check_mentions(complaint([&] { list.add("w", {4}, DynElement::bytes(4), {{2}, {sw::Partial{}}}, two); }),
                   {"cannot be reduced"});
    check_mentions(complaint([&] { list.add("w", {}, floats, two, two); }), {"scalar"});
    CHECK(two.local_shape({5, 2}, 2) == Extents{0, 0});

    sw::prepare_reshard(group, list)({}, {});
    const auto refusal = [&](const auto& add, const sw::ReshardConfig& config = {}) {
      sw::ReshardList longer;
      longer.add("same", {4}, floats, two, two);
      add(longer);
      return complaint([&] { sw::prepare_reshard(group, longer, config); });
    };
    check_mentions(refusal([&](auto& to) { to.add("odd", {4 + group.rank()}, floats, two, two); }),
                   {"ranks disagree", "tensor \"odd\""});
    check_mentions(refusal([&](auto& to) {
                     if (group.rank() == 1) to.add("extra", {4}, floats, two, two);
                   }),
                   {group.rank() == 1 ? "extra" : "no more tensors"});
    check_mentions(refusal([&](auto& to) { to.add("far", {4}, floats, two, {{3}, {rows}}); }),
                   {"\"far\" has rank 2"});
    check_mentions(
        refusal([&](auto& to) { to.add("top", {4}, floats, {{2}, {sw::PartialOf<sw::Max>{}}}, two); }),
        {"Reduce<T, Max>"});
    check_mentions(refusal([&](auto& to) { to.add("terms", {4}, floats, two, {{2}, {sw::Partial{}}}); }),
                   {"has a Partial target", "Reduce<T, Sum>"});
    // Ranks that share memory need no workspace for it.
    const std::string fat =
        refusal([&](auto& to) { to.add("fat", {4}, DynElement::bytes(4000), two, {{2}, {whole}}); }, {4096});
    if (group.backend().has_peer_memory() || group.backend().uses_peer_kernels()) {
      CHECK(fat == "nothing was thrown");
    } else {
      check_mentions(fat, {"\"fat\" does not fit", "It needs"});
    }
    check_mentions(refusal([](auto&) {}, {100}), {"2048 bytes or more"});
    check_mentions(refusal([](auto&) {}, {1 << 20, {0}}), {"hosts has 1 entries"});
    sw::barrier(group);
  });
}

TEST_CASE("a call has a deadline of its own") {
  const harness::Demand checked(harness::demands.checks);
  harness::launch(Mesh{2}, [](const Line& group) {
    auto call = sw::prepare_reshard(group, sw::ReshardList());
    sw::Resources<harness::Backend::Stream> with;
    with.timeout = std::chrono::milliseconds(0);
    check_mentions(error_of<sw::UsageError>([&] { call({}, {}, with); }), {"above 0"});
    with.timeout = std::chrono::milliseconds(30);
    if (group.rank() == 1)
      return std::this_thread::sleep_for(std::chrono::milliseconds(harness::short_timeout_ms));
    CHECK_THROWS_AS((call({}, {}, with), wait_for_peer_kernels(group)), sw::TimeoutError);
  });
}

}  // namespace reshard_test
