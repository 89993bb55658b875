// SPDX-License-Identifier: MIT
// What holds on every GPU back end, and on no other: streams, graphs and CUDA's types.
#include <complex>

#include "support/checks.hpp"
#include "support/gpu_graph.cuh"
#include "support/random_layouts.hpp"
#include "support/typed_move.hpp"

__global__ void add_one(shardwright::View<float, 2> values) { values(blockIdx.x, threadIdx.x) += 1; }

namespace streams_test {

using namespace testing;
using sw::Mesh, sw::Shape;

TEST_CASE_TEMPLATE("a call is captured in a graph, and replayed in order with the caller's kernels", Planner,
                   sw::Direct, sw::Stepwise) {
  const harness::Demand checked(harness::demands.checks);
  harness::launch(Mesh{3}, [](const Line& mesh) {
    const Shape shape{5, 7};
    auto x = sw::make_tensor<float, Sharding<Partial>>(mesh, shape);
    auto y = sw::make_tensor<float, Sharding<S1>>(mesh, shape);
    auto z = sw::make_tensor<float, Sharding<R>>(mesh, shape);
    auto scatter = sw::prepare<float, Sharding<Partial>, Sharding<S1>, Planner>(mesh, shape);
    auto gather = sw::prepare<float, Sharding<S1>, Sharding<R>, Planner>(mesh, shape);
    const Stream stream;
    const auto step = [&] {
      add_one<<<5, 7, 0, stream.handle>>>(x.local());
      scatter(x.local(), y.local(), {.stream = stream.handle});
      gather.start(y.local(), z.local(), {.stream = stream.handle}).wait();
    };
    step();  // NCCL connects on first use
    const Graph graph(stream.handle, step);
    CHECK(read(mesh, z.local()) == Floats(35, 3));
    for (int i = 0; i < 3; ++i) graph.replay();
    testing::synchronize(mesh, stream.handle);
    mesh.check();
    CHECK(read(mesh, z.local()) == Floats(35, 12));
  });
}

TEST_CASE("a request orders another stream without the host, in a graph too") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    auto x = filled(mesh, Shape{5, 7}, 1.0F);
    auto sum = sw::prepare_all_reduce<float>(mesh, Shape{5, 7});
    const Stream transfers;
    const Stream work;
    sum.start(x.local(), x.local(), {.stream = transfers.handle}).wait(work.handle);
    add_one<<<5, 7, 0, work.handle>>>(x.local());
    testing::synchronize(mesh, work.handle);
    CHECK(read(mesh, x.local()) == Floats(35, 3));

    const Graph graph(work.handle, [&] {
      sum.start(x.local(), x.local(), {.stream = work.handle}).wait(transfers.handle);
      add_one<<<5, 7, 0, transfers.handle>>>(x.local());
      sum.start(x.local(), x.local(), {.stream = transfers.handle}).wait(work.handle);
    });
    graph.replay();
    testing::synchronize(mesh, work.handle);
    CHECK(read(mesh, x.local()) == Floats(35, 14));
  });
}

TEST_CASE("calls on two streams do not share a workspace at once") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    auto call = sw::prepare<float, Sharding<S1>, Sharding<R>>(mesh, Shape{4, 5});
    const Shape part{4, 3 - mesh.rank()};
    const Stream streams[2];
    sw::LocalTensor<float, 2, Line> in[] = {filled(mesh, part, 1.0F), filled(mesh, part, 2.0F)};
    sw::LocalTensor<float, 2, Line> out[] = {filled(mesh, Shape{4, 5}, 0.0F),
                                             filled(mesh, Shape{4, 5}, 0.0F)};
    for (int i = 0; i < 2; ++i) call(in[i].local(), out[i].local(), {.stream = streams[i].handle});
    testing::synchronize(mesh, streams[1].handle);
    CHECK(cudaStreamQuery(streams[0].handle) == cudaSuccess);
    for (int i = 0; i < 2; ++i) CHECK(read(mesh, out[i].local()) == Floats(20, static_cast<float>(i + 1)));
  });
}

template <class T>
T random_term(Dice& dice) {
  const float value = std::ldexp(static_cast<float>(dice.roll(-4000, 4000)) / 1000.3F, dice.roll(-6, 2));
  if constexpr (sw::detail::ComplexLike<T>) {
    return T(value, static_cast<float>(dice.roll(-99, 99)) / 7);
  } else {
    return T(value);
  }
}

template <class T, class Reduction>
void check_same_bits() {
  const auto reduce = [](const auto& mesh) {
    Dice dice(static_cast<unsigned>(mesh.rank()));
    std::vector<T> terms;
    for (int i = 0; i < 1003; ++i) terms.push_back(random_term<T>(dice));
    auto x = holding(mesh, Shape{1003}, terms);
    sw::all_reduce<Reduction>(mesh, x.local());
    return read(mesh, x.local());
  };
  std::vector<T> expected;
  sw::threads::launch(Mesh{4}, [&](const auto& mesh) {
    const std::vector<T> total = reduce(mesh);
    if (mesh.rank() == 0) expected = total;
  });
  harness::launch(Mesh{4}, [&](const Line& mesh) {
    CHECK(std::memcmp(reduce(mesh).data(), expected.data(), 1003 * sizeof(T)) == 0);
  });
}

TEST_CASE_TEMPLATE("ordered reductions give the same bits as threads", T, float, double, __half,
                   __nv_bfloat16, __nv_fp8_e4m3, __nv_fp8_e5m2, std::complex<float>) {
  const harness::Demand ordered(harness::demands.ordered_reductions);
  check_same_bits<T, sw::Avg>();
  if constexpr (sizeof(T) == 4 || sizeof(T) == 8) check_same_bits<T, sw::Product>();
  if constexpr (sizeof(T) == 4) check_same_bits<T, sw::Sum>();
}

}  // namespace streams_test
