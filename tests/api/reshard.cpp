// SPDX-License-Identifier: MIT
// The documented names of <shardwright/reshard.hpp>.
#include <shardwright/reshard.hpp>

namespace api {

namespace sw = shardwright;
using Line = sw::threads::DeviceMesh<sw::DynMesh<1>>;

template <class... T>
void use(const T&...) {}

void layouts() {
  const sw::DynCut fused = sw::DynCut::segments({{4, sw::Units{2}}, {4, sw::Chunks{}}});
  const std::vector<sw::DynPlacement> placements{sw::Replicate{},
                                                 sw::Partial{},
                                                 sw::PartialOf<sw::Max>{},
                                                 sw::Shard<0>{},
                                                 sw::DynPlacement::shard(1),
                                                 sw::DynPlacement::shard(0, fused)};
  const sw::DynLayout layout({2, 1}, {placements[0], placements[3]}, {1, 0}, {1, 0});
  const sw::Sharding<sw::Shard<0>> rows;
  use(sw::DynLayout({2}, {sw::Shard<0>{}}), sw::DynLayout({2}, {sw::Shard<0>{}}, {1, 0}),
      sw::DynLayout(sw::Mesh{2}, rows), sw::DynLayout(sw::Mesh{2}, rows, {1, 0}));
  const std::vector<std::int64_t> extents = layout.local_shape({8, 2}, 0);
  const std::vector<sw::HeldRun> runs = layout.local_runs({8, 2}, 0, 1);
  use(sw::parse_layout({2}, "S0"), sw::parse_layout({2}, "S0", {1, 0}),
      sw::parse_layout(sw::to_string(layout)));
  use(layout.has(0), extents, runs, sw::DynElement::bytes(3).size());
}

void types(const sw::DynLayout& from, const sw::DynLayout& to, sw::View<float, 3> pool) {
  sw::ReshardList list;
  const sw::DynElement narrow = sw::DynElement::of<sw::Float8E4M3>();
  list.add("summed", {4}, narrow, from, to, sw::DynElement::of<double>(),
           sw::Scaling{.factor = 2, .accumulate = true});
  list.add_fused("scaled", 0, narrow, {{{4}, from}}, to, sw::DynElement::of<sw::Float8E5M2>(),
                 {.block = {4}});
  const std::vector<std::int32_t> table{1, 0};
  use(sw::DynView::paged(pool, 0, table), sw::DynCut::held_by({{0, 1}, {1}}), sw::Float8E5M2(1).bits);
}

void reshards(const Line& group, const sw::DynLayout& from, const sw::DynLayout& to, float* data,
              std::vector<std::byte>& bytes) {
  const sw::DynElement floats = sw::DynElement::of<float>();
  sw::ReshardList list;
  list.add("kept", {4}, floats, from, to);
  list.add("converted", sw::Shape{4}, floats, from, to, sw::DynElement::of<sw::BFloat16>());
  list.add_fused("joined", 0, floats, {sw::ReshardList::Source{{4}, from}, {{4}, from}}, to);
  list.add_fused("both", 0, floats, {{{4}, from}}, to, sw::DynElement::of<sw::Half>());

  const std::vector<sw::DynView> views{
      sw::DynView(),    sw::make_view(data, sw::Shape{4}), bytes,
      std::span(bytes), sw::DynView(data, floats, {4}),    sw::DynView(data, floats, {4}, {2})};
  sw::Reshard<Line> copies = sw::prepare_reshard(group, list);
  copies(views, views);
  copies(views, views, {});
  copies(views, views, {{2}, {2, 2}}, {});
  sw::Reshard<Line>::Request request = copies.start(views, views);
  request = copies.start(views, views, {{2}});
  request.test() ? request.wait() : request.wait({});
  use(group.submesh(0), group.submesh(std::vector{0}), sw::Options{.background_progress = true});
  copies({views[0]}, {views[1]}, {.workspace = bytes, .stream = {}, .timeout = std::chrono::seconds(30)});

  const sw::ReshardConfig config{.workspace_budget = 1 << 20, .hosts = {0, 1}, .sum_within_hosts = true};
  sw::Reshard<Line, sw::Reduce<float>, sw::Reduce<int, sw::Max>> sums;
  sums = sw::prepare_reshard<sw::Reduce<float>, sw::Reduce<int, sw::Max>>(group, list, config);
  sums(views, views);
  use(sums.workspace_bytes(), sums.bytes_between_hosts());
}

}  // namespace api
