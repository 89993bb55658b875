// SPDX-License-Identifier: MIT
// What is particular to the NCCL back end and holds on any GPU: streams, graphs and Thrust.
#include <thrust/device_vector.h>

#include <shardwright/nccl.cuh>

#include "backend/cuda/streams_test.cu"
#include "support/checks.hpp"
#include "support/gpu_graph.cuh"
#include "support/typed_move.hpp"

namespace {

using namespace testing;
using sw::Mesh, sw::Shape;

TEST_CASE("a call in several pieces is captured, with its second stream") {
  harness::launch(Mesh{3}, [](const Line& mesh) {
    const Shape shape{60, 9};
    auto x = sw::make_tensor<float, Sharding<Partial>>(mesh, shape);
    auto y = sw::make_tensor<float, Sharding<S1>>(mesh, shape);
    auto z = sw::make_tensor<float, Sharding<R>>(mesh, shape);
    auto scatter = sw::prepare<float, Sharding<Partial>, Sharding<S1>>(mesh, shape);
    sw::Options options = mesh.options();
    options.native_collectives = false;
    auto gather = sw::prepare<float, Sharding<S1>, Sharding<R>>(mesh.with_options(options), shape);
    cudaStream_t stream = mesh.backend().default_stream();
    const auto step = [&] {
      add_one<<<60, 9, 0, stream>>>(x.local());
      scatter(x.local(), y.local());
      gather(y.local(), z.local());
    };
    step();
    const Graph graph(stream, step);
    graph.replay();
    step();
    graph.replay();
    CHECK(read(mesh, z.local()) == Floats(540, 12));
  });
}

TEST_CASE("a rank may change threads, although its stream is cudaStreamPerThread") {
  on_team(2, [](const Teammate& own) {
    const GpuRank rank(own.device(), own.rank, own.count, own.new_id(), nccl_config(true));
    const Line mesh =
        sw::nccl::make_mesh(rank.communicator, Mesh{own.count}, {.stream = cudaStreamPerThread});
    const Shape shape{5, 2 * own.count + 1};
    auto x = filled(mesh, shape, 1.0F);
    auto y = sw::make_tensor<float, Sharding<S1>>(mesh, shape);
    auto z = filled(mesh, shape, -1.0F);
    auto scatter = sw::prepare<float, Sharding<Partial>, Sharding<S1>>(mesh, shape);
    auto gather = sw::prepare<float, Sharding<S1>, Sharding<R>>(mesh, shape);
    std::thread([&] { scatter(x.local(), y.local()); }).join();
    std::thread([&] { gather(y.local(), z.local()); }).join();
    sw::nccl::synchronize(mesh);
    Floats sums(static_cast<std::size_t>(shape.size()));
    ok(cudaMemcpyAsync(sums.data(), z.local().data(), sums.size() * 4, cudaMemcpyDeviceToHost, rank.stream));
    ok(cudaStreamSynchronize(rank.stream));
    CHECK(sums == Floats(sums.size(), static_cast<float>(own.count)));
  });
}

TEST_CASE("Thrust's vectors are buffers") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    const thrust::device_vector<int> part(3, mesh.rank() + 1);
    thrust::device_vector<int> whole(6);
    ok(cudaDeviceSynchronize());
    sw::all_gather<0>(mesh, sw::nccl::make_view(part, Shape{3}), sw::nccl::make_view(whole, Shape{6}));
    CHECK(read(mesh, sw::nccl::make_view(whole, Shape{6})) == std::vector{1, 1, 1, 2, 2, 2});
    check_mentions(error_of<sw::ShapeError>([&] { sw::nccl::make_view(whole, Shape{7}); }), {"has 6"});
  });
}

TEST_CASE("offsets past 32 bits") {
  harness::launch(Mesh{1}, [](const Line& mesh) {
    constexpr std::int64_t stride = (std::int64_t{1} << 31) + 16;
    sw::LocalTensor<char, 1, Line> memory(mesh, Shape{2 * stride + 8}, false);
    auto in = holding(mesh, Shape{3, 5}, counting<char>(15, 1));
    sw::pad_tensor<1>(mesh, in.local(), sw::make_view(memory.local().data(), Shape{3, 8}, {stride, 1}));
    CHECK(read(mesh, memory.local().slice(0, 2 * stride, 8)) ==
          std::vector<char>{11, 12, 13, 14, 15, 0, 0, 0});
  });
}

TEST_CASE("a large collective into a strided view says what to set, and works then") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    auto in = filled(mesh, Shape{20, 40}, static_cast<float>(mesh.rank()));
    auto out = filled(mesh, Shape{40, 40}, -1.0F);
    const auto turned = out.local().permute({1, 0});
    check_mentions(error_of<sw::UsageError>([&] { sw::all_gather<0>(mesh, in.local(), turned); }),
                   {"6400 bytes", "native_collectives"});
    sw::Options options = mesh.options();
    options.native_collectives = false;
    sw::all_gather<0>(mesh.with_options(options), in.local(), turned);
    const Floats values = read(mesh, out.local());
    CHECK((values[19] == 0 && values[20] == 1 && values[40] == 0 && values.back() == 1));
  });
}

}  // namespace
