// SPDX-License-Identifier: MIT
// The documented names of <shardwright/shardwright.hpp>. Like its neighbours, this file is compiled and never
// run.
#define SHARDWRIGHT_ON_ERROR(error) (void)(error).what()
#include <complex>
#include <ostream>
#include <shardwright/shardwright.hpp>

namespace api {

namespace sw = shardwright;
using std::int64_t;
using Line = sw::threads::DeviceMesh<sw::DynMesh<1>>;
using Plane = sw::threads::DeviceMesh<sw::Mesh<2, sw::dyn>>;
using Matrix = sw::DynShape<2>;
using In = sw::View<const float, 2>;
using Out = sw::View<float, 2>;
using Rows = sw::Sharding<sw::Shard<0>>;
using Columns = sw::Sharding<sw::Shard<-1>>;
using Terms = sw::Sharding<sw::Partial>;
using Whole = sw::Sharding<sw::Replicate>;

template <class... T>
void use(const T&...) {}

// Shapes, meshes and views.

static_assert(sw::Shape<5, sw::dyn>{7}.extent(1) == 7 && sw::Shape{5, 7}.size() == 35 &&
              sw::Shape<>{}.size() == 1);
constexpr sw::Mesh<2, sw::dyn> grid{3};
static_assert(grid.size() == 6 && grid.extent(1) == 3 && grid.coordinate(5, 0) == 1 &&
              grid.rank_at({1, 2}) == 5);
static_assert(sw::max_dims == 8 && sw::max_axes == 8 && sw::max_ranks == 1 << 20 &&
              sw::max_elements == int64_t{1} << 62 && sw::threads::max_ranks == 1024);

void views(float* data) {
  const Out view = sw::make_view(data, sw::Shape{5, 7});
  const In read_only = sw::make_view(data, sw::Shape{5, 7}, {1, 5});
  view(1, 2) = *read_only.data();
  const Matrix shape = view.shape();
  const sw::View<float, 1> row = view.select(0, 1);
  use(shape, row, view.size(), view.extent(0), view.stride(1), view.slice(0, 1, 2), view.slice(1, 0, 3, 2),
      view.permute({1, 0}));
}

void device_meshes(const Plane& mesh) {
  const sw::Options options{.timeout = std::chrono::seconds(1),
                            .staging_bytes = 1 << 20,
                            .own_workspace = false,
                            .native_collectives = false,
                            .eager = false};
  const Plane copy = mesh.with_options(options);
  mesh.with_options({.cache_bytes = 0}).empty_cache();
  const sw::Mesh<2, sw::dyn> ranks = mesh.grid();
  use(copy.options().timeout, ranks, mesh.rank(), mesh.size(), mesh.extent(0), mesh.coordinate(1),
      mesh.submesh<1>(), mesh.submesh<1, 0>());
  mesh.check();
}

void threads() {
  sw::threads::launch(sw::Mesh<3>{}, [](auto& mesh) { sw::barrier(mesh); });
  sw::threads::launch(sw::Mesh{2, 3}, [](auto&) {}, {.staging_bytes = 4096});
  const sw::threads::Group group(sw::Mesh<2>{});
  const sw::threads::DeviceMesh<sw::Mesh<2>> mesh = group.join(0);
  use(mesh, sw::threads::Group(sw::Mesh{2}, sw::Options{}));
}

// Shardings.

template <class Cut>
constexpr int64_t first_part =
    sw::local_shape<sw::Sharding<sw::Shard<0, Cut>>>(sw::Mesh<2>{}, sw::Shape<8>{}, 0).extent(0);
static_assert(first_part<sw::Chunks> == 4 && first_part<sw::Units<3>> == 6 &&
              first_part<sw::Repeated<8>> == 8 && first_part<sw::Sizes<1, 7>> == 1 &&
              first_part<sw::Weights<1, 3>> == 2 && first_part<sw::BlockCyclic<3>> == 5 &&
              first_part<sw::Strided<2>> == 4 &&
              first_part<sw::Segments<sw::Segment<3, sw::Chunks>, sw::Segment<5, sw::Units<4>>>> == 6);
static_assert(std::is_same_v<sw::Partial, sw::PartialOf<sw::Sum>> &&
              std::is_same_v<sw::Replicated<1>, Whole>);
using Nested = sw::Sharding<sw::Shard<0>, sw::Shard<0>, sw::CutOrder<1, 0>>;
static_assert(sw::local_shape<Nested>(sw::Mesh<2, 2>{}, sw::Shape<5>{}, 0).extent(0) == 2);

void run_time_cuts(const Line& mesh, int64_t n, const std::vector<int64_t>& sizes) {
  const auto cut_by = [&](auto cut) {
    const sw::Sharding sharding{sw::shard<0>(cut)};
    use(sw::local_shape(mesh.grid(), sw::Shape{n}, 0, sharding));
    return sharding;
  };
  use(cut_by(sw::BlockCyclic{n}), cut_by(sw::Strided{n}), cut_by(sw::Sizes<sw::dyn>(sizes)),
      cut_by(sw::Weights<sw::dyn>{1, 3}));
  const auto fused = cut_by(sw::Segments{sw::Segment{n, sw::Units{n}}, sw::Segment{n, sw::Repeated{n}}});
  const auto x = sw::make_tensor<float>(mesh, Matrix{n, n}, fused);
  use(sw::redistribute(x, fused), sw::prepare<float>(mesh, x.shape(), fused, Whole{}));
  for (const sw::HeldRun& held : sw::local_runs<Rows>(mesh.grid(), sw::Shape{n}, 0, 0)) {
    const sw::Run run = held.global;
    use(run.start, run.length, run.stride, run.count, held.local, sw::Run{0, 1, 1, 1});
  }
}

// Tensors and prepared calls.

void tensors(const Line& mesh, Out view) {
  sw::Tensor<float, Rows, Matrix, Line> x = sw::make_tensor<float, Rows>(mesh, Matrix{4, 4});
  const Out part = x.local();
  use(part, x.shape(), x.sharding(), x.mesh(), x.global_index(0, 1));
  const auto moved = std::move(x);
  use(sw::from_local<Rows>(mesh, Matrix{4, 4}, view), sw::distribute<Rows>(mesh, view),
      sw::distribute<Rows>(mesh, Matrix{4, 4}, view, {1}), sw::redistribute<Columns>(moved),
      sw::redistribute<Columns, sw::Stepwise>(moved), sw::redistribute_backward<Terms>(moved));
  use(sw::full_tensor(moved).local());
  use(sw::LocalTensor<float, 2, Line>(mesh, Matrix{4, 4}),
      sw::LocalTensor<float, 2, Line>(mesh, {4, 4}, false).local());
}

template <class Call>
void run(Call call, In in, Out out, std::span<std::byte> workspace = {}) {
  call(in, out);
  call(in, out, Matrix{2, 2});
  call(in, out, {.workspace = workspace, .stream = {}, .timeout = std::chrono::seconds(1)});
  call(in, out, Matrix{2, 2}, {.workspace = workspace});
  typename Call::Request request = call.start(in, out);
  request.wait();
  request = call.start(in, out, Matrix{2, 2}, {.workspace = workspace});
  Call other;
  other = std::move(call);
  const int64_t bytes = other.workspace_bytes();
  use(bytes);
}

void prepared_moves(const Line& mesh, In in, Out out) {
  run<sw::Redistribution<float, Rows, Columns, Matrix, Line>>(
      sw::prepare<float, Rows, Columns>(mesh, Matrix{4, 4}), in, out);
  run(sw::prepare<float, Terms, Rows, sw::GatherThenCut>(mesh, Matrix{4, 4}), in, out);
  run(sw::prepare<float>(mesh, sw::make_plan<Rows, Columns, sw::Direct>(mesh.grid(), Matrix{4, 4})), in, out);
  use(sw::Resources<Line::Backend::Stream>{.timeout = std::chrono::seconds(1)});
}

// Collectives.

static_assert(sw::shard_dim_alltoall_shape<0, 1>(sw::Shape{2, 5}, 2) == sw::Shape{4, 3} &&
              sw::shard_dim_alltoall_shape<0, 1>(sw::Shape{2, 5}, 2, 1) == sw::Shape{4, 2});

void one_shot_collectives(const Line& mesh, In in, Out out, const std::vector<int64_t>& counts) {
  sw::all_gather<0>(mesh, in, out);
  sw::reduce_scatter<0>(mesh, in, out);
  sw::reduce_scatter<1, sw::Avg>(mesh, in, out);
  sw::all_reduce(mesh, out);
  sw::all_reduce<sw::Max>(mesh, in, out);
  sw::shard_dim_alltoall<0, 1>(mesh, in, out);
  sw::all_to_all<0>(mesh, in, out);
  sw::all_to_all(mesh, in, counts, out, counts);
  sw::mesh_broadcast(mesh, out);
  sw::mesh_broadcast(mesh, out, {1});
  sw::mesh_scatter<0>(mesh, in, out);
  sw::mesh_scatter<0>(mesh, in, out, {1});
  sw::barrier(mesh);
  sw::check_tensor_meta(mesh, in);
  sw::check_tensor_meta(mesh, in, true);
}

void prepared_collectives(const Line& mesh, In in, Out out, const std::vector<int64_t>& counts) {
  using Copy = sw::Collective<float, 2, Line>;
  const Matrix shape{4, 4};
  run<Copy>(sw::prepare_all_gather<float, 0>(mesh, shape), in, out);
  run<Copy>(sw::prepare_shard_dim_alltoall<float, 0, 1>(mesh, shape), in, out);
  run<Copy>(sw::prepare_all_to_all<float, 0>(mesh, shape), in, out);
  run<Copy>(sw::prepare_mesh_broadcast<float>(mesh, shape, {1}), in, out);
  run<Copy>(sw::prepare_mesh_scatter<float, 0>(mesh, shape, {1}), in, out);
  run<sw::Collective<float, 2, Line, sw::Sum>>(sw::prepare_all_reduce<float>(mesh, shape), in, out);
  run<sw::Collective<float, 2, Line, sw::Min>>(sw::prepare_reduce_scatter<float, 0, sw::Min>(mesh, shape), in,
                                               out);
  use(sw::prepare_all_reduce<sw::Half, sw::Product>(mesh, shape),
      sw::prepare_all_reduce<sw::BFloat16>(mesh, shape),
      sw::prepare_all_reduce<std::complex<double>>(mesh, shape),
      sw::prepare_all_reduce<int, sw::Avg>(mesh, shape));

  sw::RowExchange<float, 2, Line> exchange = sw::prepare_all_to_all_counts<float>(mesh, shape);
  exchange(in, counts, out, counts);
  exchange.start(in, counts, out, counts, {.timeout = std::chrono::seconds(1)}).wait();
  use(exchange.workspace_bytes());
  sw::Barrier<Line> barrier = sw::prepare_barrier(mesh);
  barrier();
  barrier.start({.timeout = std::chrono::seconds(1)}).wait();
}

void padding_and_tokens(const Line& mesh, In in, Out out) {
  const sw::LocalTensor<float, 2, Line> padded = sw::pad_tensor<0>(mesh, in, 1);
  sw::pad_tensor<0>(mesh, in, out);
  use(padded, sw::unpad_tensor<0>(in, 1), sw::fill_empty_tensor_to_shards<0>(std::vector{in}, 2),
      sw::drop_tokens<0>(mesh, in), sw::gather_tokens_backward<0>(mesh, in));
  sw::gather_tokens<0>(mesh, in, out);
  sw::drop_tokens_backward<0>(mesh, in, out);
}

// Plans and their costs.

constexpr auto plan = sw::make_plan<Rows, Columns>(sw::Mesh<3>{}, sw::Shape<6, 6>{});
static_assert(std::is_same_v<decltype(plan), const sw::Plan<Rows, Columns, sw::Mesh<3>, sw::Shape<6, 6>>>);
static_assert(plan.rounds() == 1 && plan.elements_sent(0) == 8 && plan.elements_received(0) == 8);
constexpr sw::Steps steps = sw::steps_of<Rows, Columns, 2>();
static_assert(steps.size() == 1 && steps[0].kind == sw::Step::Kind::all_to_all && steps[0].axis == 0);

void plans(std::ostream& stream) {
  use(plan.mesh(), plan.shape(), plan.from(), plan.to());
  const auto schedule = plan.schedule(0);
  for (int round = 0; round < schedule.rounds(); ++round) {
    for (const auto& send : schedule.sends(round)) use(send.peer, send.elements);
    for (const auto& receive : schedule.receives(round))
      for (const auto& source : schedule.sources(receive)) use(receive.elements, source.peer);
  }
  stream << plan << sw::to_string(plan) << sw::to_string(plan, 0);
  for (const sw::Step& step : sw::make_plan<Rows, Columns, sw::Stepwise>(sw::Mesh{3}, Matrix{6, 6}).steps())
    use(step);
  use(sw::make_backward_plan(plan), sw::make_backward_plan<Terms>(plan));
}

constexpr sw::MeshTopoInfo topology(sw::Mesh<3>{}, 8);
static_assert(sw::MeshTopoInfo(sw::Mesh<3>{}, 8, sw::CostConstants{}).bandwidth[0] == topology.bandwidth[0] &&
              topology.latency[0] > 0);
static_assert(sw::allgather_cost(1, topology, 0) == sw::reduce_scatter_cost(1, topology, 0) &&
              sw::allreduce_cost(1, topology, 0) > 0 && sw::plan_cost<float>(plan, topology) > 0 &&
              sw::redistribute_cost<float, Rows, Columns>(plan.mesh(), plan.shape(), topology) > 0 &&
              sw::spec_to_bytes<float>(plan.shape()) == 144);

// Errors.

template <class... E>
constexpr bool are_errors = (std::derived_from<E, sw::Error> && ...);
static_assert(are_errors<sw::ShapeError, sw::UsageError, sw::LimitError, sw::MismatchError, sw::PeerError,
                         sw::TimeoutError, sw::BackendError> &&
              std::derived_from<sw::Error, std::runtime_error>);
int code_of(const sw::BackendError& error) { return error.code; }

}  // namespace api
