// SPDX-License-Identifier: MIT
// The steps of docs/tutorial.md, and the short examples of the other pages. It checks each result.
#include <iostream>
#include <shardwright/moe.hpp>
#include <shardwright/reshard.hpp>
#include <thread>

namespace {

namespace sw = shardwright;

using Rows = sw::Sharding<sw::Shard<0>>;
using Columns = sw::Sharding<sw::Shard<1>>;
using Device = sw::threads::DeviceMesh<sw::Mesh<3>>;

void expect(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

void tensors(const Device& mesh) {
  auto x = sw::make_tensor<float, Rows>(mesh, sw::Shape{5, 6});  // 2, 2 and 1 rows
  for (int i = 0; i < x.local().extent(0); ++i)
    for (int j = 0; j < 6; ++j) x.local()(i, j) = static_cast<float>(x.global_index(0, i));
  auto y = sw::redistribute<Columns>(x);  // 5 x 2 on each rank
  expect(y.local()(4, 1) == 4, "tensors");
}

void hot_loop(const Device& mesh) {
  using Terms = sw::Sharding<sw::Partial>;
  std::vector<float> terms(std::size_t{64} * 8, 1);
  std::vector<float> sums(std::size_t{22} * 8);
  auto reduce = sw::prepare<float, Terms, Rows>(mesh, sw::Shape{64, 8});  // the largest shape
  for (const int tokens : {64, 7}) {
    const sw::Shape shape{tokens, 8};
    const auto part = sw::local_shape<Rows>(mesh.grid(), shape, mesh.rank());
    reduce(sw::make_view(terms.data(), shape), sw::make_view(sums.data(), part), shape);
  }
  expect(sums[0] == 3, "hot loop");
}

void cuts(const Device& mesh, std::int64_t head, std::int64_t hidden) {
  const sw::Segment kv{2 * head, sw::Repeated{head}};
  const sw::Sharding qkv{sw::shard<0>(sw::Segments{sw::Segment{6 * head, sw::Units{head}}, kv, kv})};
  auto weight = sw::make_tensor<float>(mesh, sw::Shape{10 * head, hidden}, qkv);
  expect(weight.local().extent(0) == 4 * head, "cuts");
}

constexpr auto plan = sw::make_plan<Rows, Columns>(sw::Mesh<3>{}, sw::Shape<6, 6>{});
static_assert(plan.elements_received(0) == 8);

void new_mesh(const Device& group) {
  const sw::DynLayout trainer({2}, {sw::Shard<0>{}}, {0, 1});  // a mesh of ranks 0 and 1
  const sw::DynLayout server({1}, {sw::Replicate{}}, {2});     // and one of rank 2
  sw::ReshardList list;
  list.add("bias", {4}, sw::DynElement::of<float>(), trainer, server, sw::DynElement::of<sw::BFloat16>());
  auto reshard = sw::prepare_reshard(group, list);

  const float part[2] = {1, 2};
  sw::BFloat16 whole[4] = {};
  std::vector<sw::DynView> inputs(1);
  std::vector<sw::DynView> outputs(1);
  if (trainer.has(group.rank())) inputs[0] = sw::make_view(part, sw::Shape{2});
  if (server.has(group.rank())) outputs[0] = sw::make_view(whole, sw::Shape{4});
  reshard(inputs, outputs, {.timeout = std::chrono::seconds(30)});
  expect(group.rank() < 2 || whole[3] == 2, "new mesh");
}

void experts(const Device& mesh) {
  float values[] = {1, 2, 3, 4};
  const int choices[] = {0, 5, 3, -1};
  const float gates[] = {0.5, 0.5, 2, 0};
  const auto tokens = sw::make_view(values, sw::Shape{2, 2});
  const auto ids = sw::make_view(choices, sw::Shape{2, 2});
  const auto weights = sw::make_view(gates, sw::Shape{2, 2});

  auto router =
      sw::moe::prepare_router(mesh, {.experts = 6, .top_k = 2, .max_tokens = 2, .max_row_bytes = 8});
  sw::LocalTensor<float, 2, Device> rows(mesh, {router.max_rows(), 2});
  router.dispatch(tokens, ids, rows.local());
  // Local expert e now works on counts()(e) rows from offsets()(e) on.
  router.combine(rows.local(), weights, tokens);
  expect(values[0] == 1 && values[3] == 8, "experts");
}

void own_threads() {
  const sw::threads::Group group(sw::Mesh<2>{});
  const auto work = [&](int rank) {
    const sw::threads::DeviceMesh<sw::Mesh<2>> mesh = group.join(rank);
    sw::barrier(mesh);
  };
  std::thread second(work, 1);
  work(0);
  second.join();
}

}  // namespace

int main() {
  sw::threads::launch(sw::Mesh<3>{}, [](auto& mesh) {
    tensors(mesh);
    hot_loop(mesh);
    cuts(mesh, 64, 32);
    new_mesh(mesh);
    experts(mesh);
    const sw::Sharding unequal{sw::shard<0>(sw::Weights{1, 1, 2})};
    expect(sw::local_shape(mesh.grid(), sw::Shape{8}, 2, unequal).extent(0) == 4, "weights");
  });
  own_threads();
  std::cout << sw::to_string(plan, 0);
}
