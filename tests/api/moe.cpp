// SPDX-License-Identifier: MIT
// The documented names of <shardwright/moe.hpp>.
#include <shardwright/moe.hpp>

namespace api {

namespace sw = shardwright;
namespace moe = sw::moe;
using Line = sw::threads::DeviceMesh<sw::DynMesh<1>>;
using Numbers = sw::View<std::int64_t, 1>;

template <class... T>
void use(const T&...) {}

moe::Router<Line> prepare(const Line& mesh) {
  use(moe::Keep::all, moe::Keep::first);
  return moe::prepare_router(mesh, moe::Config{.experts = 2,
                                               .top_k = 2,
                                               .max_tokens = 4,
                                               .max_row_bytes = 8,
                                               .keep = moe::Keep::heaviest,
                                               .capacity = 4,
                                               .fixed = false,
                                               .row_multiple = 2,
                                               .max_rows = 16,
                                               .owners = {1, 0},
                                               .holders = {},
                                               .scale_block = 128});
}

template <class T, class Id, class Weight>
void layer(moe::Router<Line>& router, sw::View<T, 2> tokens, sw::View<Id, 2> ids, sw::View<Weight, 2> weights,
           std::span<std::byte> workspace) {
  const sw::View<T, 2> rows = tokens;
  router.route(ids);
  router.route(ids, weights, {.workspace = workspace});
  router.dispatch(tokens, rows);
  router.dispatch(tokens, ids, rows, {.workspace = workspace});
  router.dispatch(tokens, ids, weights, rows);
  router.combine(rows, weights, tokens, {.timeout = std::chrono::seconds(1)});
  router.dispatch_backward(rows, tokens);
  const moe::Router<Line>::DispatchRequest dispatched = router.start_dispatch(tokens, rows);
  moe::Router<Line>::CombineRequest<T> summed = router.start_combine(rows, weights, tokens);
  summed = router.start_dispatch_backward(rows, tokens, {.workspace = workspace});
  router.combine_backward(tokens, rows, weights, rows, weights);
  router.combine(rows, weights, tokens, tokens);
  summed = router.start_combine(rows, weights, tokens, tokens, {});
  moe::Router<Line>::RouteRequest routed = router.start_route(ids);
  routed = router.start_route(ids, weights, {});
  moe::Router<Line>::RowsRequest moved = router.start_combine_backward(tokens, rows, weights, rows);
  router.start_weights_backward(weights).wait();
  router.dispatch_quantized(tokens, sw::View<sw::Float8E4M3, 2>(), {});
  moved = router.start_dispatch_quantized(tokens, sw::View<sw::Float8E5M2, 2>(), {}, {});
}

void layers(moe::Router<Line>& router) {
  layer<float, std::int32_t, float>(router, {}, {}, {}, {});
  layer<double, std::int64_t, double>(router, {}, {}, {}, {});
  layer<sw::Half, std::int32_t, float>(router, {}, {}, {}, {});
  layer<sw::BFloat16, std::int32_t, float>(router, {}, {}, {}, {});
  router.dispatch(sw::View<const char, 2>(), sw::View<char, 2>());
}

void queries(const moe::Router<Line>& router) {
  const std::span<const int> experts = router.local_experts();
  const sw::View<const std::int32_t, 1> in_back_end[] = {router.offsets(), router.counts()};
  const std::span<const std::int32_t> on_host[] = {router.host_offsets(), router.host_counts()};
  const moe::Place place = router.places()(0, 0);
  use(experts, in_back_end, on_host, place.rank, place.row, router.max_rows(), router.workspace_bytes(),
      router.rows());
}

void paddles_pieces(const Line& mesh, sw::View<std::int32_t, 2> gate, Numbers count, sw::View<float, 2> rows,
                    sw::View<float, 1> prob) {
  moe::number_count(mesh, gate, count);
  const std::int64_t slots[] = {moe::assign_pos(mesh, gate, count, count),
                                moe::count_by_gate(mesh, gate, count, count),
                                moe::count_by_gate(mesh, gate, count, count, count)};
  use(slots);
  moe::limit_by_capacity(mesh, count, count, count);
  moe::limit_by_capacity(mesh, gate, 4, count, count, gate);
  moe::prune_gate_by_capacity(mesh, gate, count, gate);
  moe::random_routing(mesh, gate, rows, prob, gate);
  moe::global_scatter(mesh, rows, count, count, rows);
  moe::global_gather(mesh, rows, count, count, rows);
}

}  // namespace api
