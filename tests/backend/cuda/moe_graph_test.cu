// SPDX-License-Identifier: MIT
// What is particular to the router on a GPU: graphs, streams and CUDA's types.
#include "support/checks.hpp"
#include "support/device_data.hpp"
#include "support/gpu_graph.cuh"
#include "support/moe_reference.hpp"

namespace moe_graph_test {

using namespace testing;
namespace moe = sw::moe;
using sw::Mesh, sw::Shape;
using Floats = std::vector<float>;
using Numbers = std::vector<std::int32_t>;

TEST_CASE("the fixed form is captured in a graph, and routes anew at each replay") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    auto router = moe::prepare_router(mesh, {4, 2, 2, 16, Keep::heaviest, 1, true});
    const auto own = static_cast<float>(mesh.rank());
    std::vector<__nv_fp8_e4m3> values(8, __nv_fp8_e4m3(1 + own));
    values.resize(16, __nv_fp8_e4m3(3 + own));
    const auto x = holding(mesh, Shape{2, 8}, values);
    auto ids = filled(mesh, Shape{2, 2}, -1);
    const auto weights = holding(mesh, Shape{2, 2}, Floats{1, 2, 4, 8});
    auto rows = filled(mesh, Shape{router.max_rows(), 8}, __nv_fp8_e4m3(0.0F));
    const auto results = filled(mesh, Shape{router.max_rows(), 8}, __nv_bfloat16(1 + own));
    auto y = filled(mesh, Shape{2, 8}, __nv_bfloat16(0.0F));
    const Stream own_stream;
    cudaStream_t stream = own_stream.handle;
    const auto step = [&] {
      router.dispatch(x.local(), ids.local(), weights.local(), rows.local(), {.stream = stream});
      router.combine(results.local(), weights.local(), y.local(), {.stream = stream});
    };
    step();  // NCCL connects on first use
    testing::synchronize(mesh, stream);
    auto exact = moe::prepare_router(mesh, {4, 2, 2, 16});
    const Graph graph(stream, [&] {
      step();
      check_mentions(error_of<sw::UsageError>([&] { exact.route(ids.local(), {.stream = stream}); }),
                     {"fixed-capacity form"});
    });

    const auto replay_with = [&](const Numbers& gate) {
      write(mesh, ids.local(), gate);
      graph.replay();
      testing::synchronize(mesh, stream);
      const auto sums = read(mesh, y.local());
      return Floats{static_cast<float>(sums.front()), static_cast<float>(sums.back())};
    };
    CHECK(replay_with({0, 2, 1, 3}) == Floats{5, 20});
    CHECK(static_cast<float>(read(mesh, rows.local()).back()) == 4);
    CHECK(replay_with({3, 0, 3, -1}) == Floats{2, 8});
    CHECK(read(mesh, router.counts()) == (mesh.rank() == 0 ? Numbers{2, 0} : Numbers{0, 2}));
    check_mentions(error_of<sw::UsageError>([&] { replay_with({0, 1, 2, 3 + mesh.rank()}); }),
                   {"rank 1 has the expert id 4"});
    CHECK(replay_with({0, 2, 1, 3}) == Floats{5, 20});
  });
}

TEST_CASE("an error that the caller has left in CUDA does not fail a routing") {
  harness::launch(Mesh{1}, [](const Line& mesh) {
    const auto leave_error = [] { CHECK(cudaSetDevice(-1) == cudaErrorInvalidDevice); };
    const auto ids = holding(mesh, Shape{3, 1}, Numbers{1, 0, 1});
    const auto weights = holding(mesh, Shape{3, 1}, Floats{1, 2, 3});
    leave_error();
    auto router = moe::prepare_router(mesh, {2, 1, 3, 4, Keep::heaviest, 1});
    leave_error();
    router.route(ids.local(), weights.local());
    CHECK(cudaGetLastError() == cudaErrorInvalidDevice);
    CHECK(read(mesh, router.places()) == std::vector<moe::Place>{{-1, -1}, {0, 0}, {0, 1}});
  });
}

}  // namespace moe_graph_test
