// SPDX-License-Identifier: MIT
// Failures that NCCL and CUDA would turn into hangs. Each test has two ranks, which may be processes on one
// GPU.
#include <shardwright/moe.hpp>
#include <shardwright/nccl.cuh>

#include "support/checks.hpp"
#include "support/device_data.hpp"
#include "support/gpu_graph.cuh"

namespace failure_test {

using namespace testing;
using sw::Mesh, sw::Shape;
using Ints = std::vector<int>;

constexpr std::chrono::seconds patience(60);  // for a first call, which connects
const sw::Options impatient{.timeout = std::chrono::milliseconds(harness::short_timeout_ms)};

struct Rank : Teammate, GpuRank {
  Rank(const Teammate& own, bool shares)
      : Teammate(own), GpuRank(own.device(), own.rank, own.count, own.new_id(), nccl_config(true, shares)) {}

  Line make_mesh() const { return sw::nccl::make_mesh(communicator, Mesh{2}, {.stream = stream}, impatient); }
};

/// `shares`: the caller's communicator has splitShare.
void on_two_ranks(const std::function<void(const Rank&)>& body, bool shares = false) {
  const bool lazily = sw::emulator::present() && sw::emulator::connects_lazily();
  if (sw::emulator::present()) sw::emulator::set_connects_lazily(true);
  on_team(2, [&](const Teammate& own) { body(Rank(own, shares)); });
  if (sw::emulator::present()) sw::emulator::set_connects_lazily(lazily);
}

/// An all-reduce that both ranks have made once.
struct Sum {
  const Line& mesh;
  sw::LocalTensor<int, 1, Line> x = filled(mesh, Shape{4}, 1);
  decltype(sw::prepare_all_reduce<int>(mesh, Shape{4})) call = sw::prepare_all_reduce<int>(mesh, Shape{4});

  explicit Sum(const Line& on) : mesh(on) { call.start(x.local(), x.local(), {.timeout = patience}).wait(); }
  void operator()() { call(x.local(), x.local()); }
};

TEST_CASE("a timeout ends the wait for a graph, and a later replay does not hang") {
  on_two_ranks([](const Rank& own) {
    const Line mesh = own.make_mesh();
    Sum sum(mesh);
    const Graph graph(own.stream, [&] { sum(); });
    graph.replay();
    CHECK(read(mesh, sum.x.local()) == Ints(4, 4));
    if (own.rank == 0) {
      graph.replay();
      CHECK_THROWS_AS(sw::nccl::synchronize(mesh), sw::TimeoutError);
      graph.replay();
      CHECK(cudaStreamSynchronize(own.stream) == cudaSuccess);
    }
    own.meet();
  });
}

TEST_CASE("a mesh may end before its graph") {
  on_two_ranks([](const Rank& own) {
    std::optional<Graph> graph;
    {
      const Line mesh = own.make_mesh();
      Sum sum(mesh);
      graph.emplace(own.stream, [&] { sum(); });
      graph->replay();
      CHECK(read(mesh, sum.x.local()) == Ints(4, 4));
    }
    graph.reset();
    own.meet();
    const Line next = own.make_mesh();
    CHECK(read(next, Sum(next).x.local()) == Ints(4, 2));
  });
}

TEST_CASE("a timeout frees the stream, whichever of the mesh's communicators holds it") {
  for (const bool on_first : {true, false}) {
    on_two_ranks([&](const Rank& own) {
      const Line mesh = own.make_mesh();
      const Line reversed(mesh.backend().subset(std::array{1, 0}, {}), Mesh{2}, impatient);
      Sum sum(on_first ? mesh : reversed);
      if (own.rank == 0) {
        sum();
        CHECK_THROWS_AS(sw::nccl::synchronize(mesh), sw::TimeoutError);
        CHECK(cudaStreamSynchronize(own.stream) == cudaSuccess);
      }
      own.meet();
    });
  }
}

TEST_CASE("a timeout leaves the caller's communicator working, although that shares with its children") {
  on_two_ranks(
      [](const Rank& own) {
        const Line mesh = own.make_mesh();
        Sum sum(mesh);
        auto x = filled(mesh, Shape{4}, 1);
        if (own.rank == 0) {
          sum();
          CHECK_THROWS_AS(sw::nccl::synchronize(mesh), sw::TimeoutError);
        }
        own.meet();
        ok(ncclAllReduce(x.local().data(), x.local().data(), 4, ncclInt, ncclSum, own.communicator,
                         own.stream));
        ok(cudaStreamSynchronize(own.stream));
        CHECK(read(mesh, x.local()) == Ints(4, 2));
      },
      true);
}

TEST_CASE("a first connection has a deadline, although the caller's communicator blocks") {
  on_two_ranks([](const Rank& own) {
    const Line mesh = own.make_mesh();
    if (own.rank == 0) CHECK_THROWS_AS(sw::barrier(mesh), sw::TimeoutError);
    own.meet();
  });
}

TEST_CASE("tensors, calls and meshes may be destroyed while any stream is captured") {
  on_two_ranks([](const Rank& own) {
    const Line mesh = own.make_mesh();
    Sum sum(mesh);
    const Stream other;
    for (cudaStream_t stream : {own.stream, other.handle}) {
      std::optional<Line> spare(own.make_mesh());
      std::optional<Sum> doomed(mesh);
      (*doomed)();
      const Graph graph(stream, [&] {
        doomed.reset();
        spare.reset();
        sum.call(sum.x.local(), sum.x.local(), {.stream = stream});
      });
      graph.replay();
      sw::nccl::synchronize(mesh, stream);
    }
    CHECK(read(mesh, sum.x.local()) == Ints(4, 8));
  });
}

TEST_CASE("freeing has a deadline, although a graph is stuck on another stream") {
  on_two_ranks([](const Rank& own) {
    const Line mesh = own.make_mesh();
    Sum sum(mesh);
    std::optional doomed(filled(mesh, Shape{4}, 1));
    const Stream other;
    const Graph graph(other.handle,
                      [&] { sum.call(sum.x.local(), sum.x.local(), {.stream = other.handle}); });
    if (own.rank == 0) {
      graph.replay();
      doomed.reset();
      check_mentions(error_of<sw::TimeoutError>([&] { sw::nccl::synchronize(mesh); }), {"freeing memory"});
      CHECK(cudaStreamSynchronize(other.handle) == cudaSuccess);
    }
    own.meet();
  });
}

TEST_CASE("a kernel's first launch does not wait for a peer that never comes") {
  on_two_ranks([](const Rank& own) {
    const Line mesh = own.make_mesh();
    auto x = filled(mesh, Shape{64}, std::uint16_t{1});
    // NCCL lacks this type, and nothing else here has used this kernel.
    auto call = sw::prepare_all_reduce<std::uint16_t, sw::Product>(mesh, Shape{64});
    sw::prepare_barrier(mesh).start({.timeout = patience}).wait();
    if (own.rank == 0) CHECK_THROWS_AS(call.start(x.local(), x.local()).wait(), sw::TimeoutError);
    own.meet();
  });
}

TEST_CASE("a router's kernels that run after a timeout trust nothing that should have arrived") {
  on_two_ranks([](const Rank& own) {
    const Line mesh = own.make_mesh();
    auto router = sw::moe::prepare_router(mesh, {2, 1, 4, 16, sw::moe::Keep::heaviest, 2, true});
    auto workspace = filled(mesh, Shape{router.workspace_bytes()}, std::byte{0x3f});
    const auto ids = holding(mesh, Shape{4, 1}, Ints{0, 1, 0, 1});
    const auto weights = filled(mesh, Shape{4, 1}, 1.0F);
    const auto x = filled(mesh, Shape{4, 4}, 1.0F);
    auto rows = filled(mesh, Shape{router.max_rows(), 4}, 0.0F);
    router.dispatch(x.local(), ids.local(), weights.local(), rows.local(), {.timeout = patience});
    sw::nccl::synchronize(mesh);
    if (own.rank == 0) {
      const std::span bytes(workspace.local().data(), static_cast<std::size_t>(router.workspace_bytes()));
      router.dispatch(x.local(), ids.local(), weights.local(), rows.local(), {.workspace = bytes});
      CHECK_THROWS_AS(sw::nccl::synchronize(mesh), sw::TimeoutError);
      CHECK(cudaStreamSynchronize(own.stream) == cudaSuccess);
    }
    own.meet();
  });
}

}  // namespace failure_test
