// SPDX-License-Identifier: MIT
// An NCCL mesh that uses peer kernels within each node, on the emulator: two nodes of two GPUs.
#include <shardwright/moe.hpp>

#include "support/gpu_ranks.cuh"
#include "support/peer_memory.cuh"
#include "support/typed_move.hpp"

namespace hybrid_test {

using namespace testing;
using namespace std::chrono_literals;
namespace emulator = sw::emulator;
using sw::Mesh, sw::Shape;
using Hybrid = sw::nccl::DeviceMesh<sw::DynMesh<2>>;

void on_two_nodes(const std::function<void(const Hybrid&)>& body, std::chrono::milliseconds timeout = 60s) {
  emulator::set_nodes(2);
  const std::shared_ptr<void> restore(nullptr, [](void*) { emulator::set_nodes(); });
  on_gpus(4, true, [&](const GpuRank& own) {
    body(sw::nccl::make_mesh(own.communicator, Mesh{2, 2}, {.stream = own.stream, .peer_bytes = 1 << 20},
                             {.timeout = timeout, .staging_bytes = 4096}));
  });
}

std::size_t nccl_calls() { return emulator::counters().collectives() + emulator::counters().groups; }

TEST_CASE("a node's sub-mesh needs no NCCL, and the others use it") {
  on_two_nodes([](const Hybrid& mesh) {
    Step within(mesh.submesh<1>(), 3000), between(mesh.submesh<0>(), 3000);
    Step all(mesh, 3000);
    emulator::reset_counters();
    within();
    CHECK(emulator::counters() == emulator::Counters{.kernel_launches = 3});
    between();
    CHECK(nccl_calls() > 0);
    all();
    const Graph graph(mesh.backend().default_stream(), [&] {
      within();
      between();
    });
    graph.replay();
    CHECK((within.has_run(2) && between.has_run(2) && all.has_run(1)));
  });
}

TEST_CASE("memory that is registered with the whole mesh serves a node's sub-mesh") {
  on_two_nodes([](const Hybrid& mesh) {
    const OwnFloats memory(mesh.rank(), 4000);
    const auto view = sw::make_view(memory.data, Shape{4000});
    const auto registration = sw::peer::register_memory(mesh, memory.data, 16'000);
    write(mesh, view, Floats(4000, 1));
    sw::all_reduce(mesh.submesh<1>(), view);
    sw::all_reduce(mesh.submesh<0>(), view);
    CHECK(read(mesh, view) == Floats(4000, 4));
  });
}

TEST_CASE("tokens are routed within a node, and between nodes") {
  on_two_nodes([](const Hybrid& mesh) {
    for (const bool is_within : {true, false}) {
      const auto line = is_within ? mesh.submesh<1>() : mesh.submesh<0>();
      auto router = sw::moe::prepare_router(line, {2, 2, 3, 16, sw::moe::Keep::all, 0, true, 4});
      const auto ids = holding(mesh, Shape{3, 2}, std::vector{0, 1, 1, -1, 1, 0});
      const auto weights = filled(mesh, Shape{3, 2}, 1.0F);
      auto x = filled(mesh, Shape{3, 1}, static_cast<float>(mesh.rank()));
      auto rows = filled(mesh, Shape{router.max_rows(), 1}, -1.0F);
      emulator::reset_counters();
      router.dispatch(x.local(), ids.local(), rows.local());
      router.combine(rows.local(), weights.local(), x.local());
      CHECK((nccl_calls() == 0) == is_within);
      const auto own = static_cast<float>(mesh.rank());
      CHECK(read(mesh, x.local()) == Floats{2 * own, own, 2 * own});
    }
  });
}

TEST_CASE("NCCL does not carry to another node what a failed peer kernel has left undone") {
  std::atomic<int> done = 0;
  on_two_nodes(
      [&](const Hybrid& mesh) {
        auto x = filled(mesh, Shape{8}, 1.0F);
        auto sum = sw::prepare_all_reduce<float>(mesh.submesh<1>(), Shape{8});
        auto most = sw::prepare_all_reduce<float, sw::Max>(mesh.submesh<1>(), Shape{8});
        auto between = sw::prepare_all_reduce<float>(mesh.submesh<0>(), Shape{8});
        const Graph graph(mesh.backend().default_stream(), [&] {
          mesh.rank() == 0 ? most(x.local(), x.local()) : sum(x.local(), x.local());
          between(x.local(), x.local());
        });
        graph.replay();
        if (mesh.rank() >= 2) {
          CHECK_THROWS_AS(sw::nccl::synchronize(mesh), sw::TimeoutError);
          ++done;
        } else {
          while (done < 2) std::this_thread::sleep_for(1ms);
          CHECK_THROWS_AS(sw::nccl::synchronize(mesh), sw::MismatchError);
        }
      },
      500ms);
}

TEST_CASE("ranks must agree on whether they use peer kernels") {
  on_gpus(2, true, [](const GpuRank& own) {
    int rank = 0;
    ok(ncclCommUserRank(own.communicator, &rank));
    check_mentions(error_of<sw::MismatchError>(
                       [&] { sw::nccl::make_mesh(own.communicator, Mesh{2}, {.peer_bytes = rank * 4096}); }),
                   {"peer_bytes"});
  });
}

}  // namespace hybrid_test
