// SPDX-License-Identifier: MIT
// What only the emulator can show of the peer back end: its launches, its bytes, and machines that are not at
// hand.
#include <shardwright/moe.hpp>

#include "support/peer_memory.cuh"
#include "support/typed_move.hpp"

namespace counts_test {

using namespace testing;
namespace emulator = sw::emulator;
using sw::Mesh, sw::Shape;

emulator::Counters counts_of(const auto& work) {
  emulator::reset_counters();
  work();
  return emulator::counters();
}

/// Of this rank's kernels. @pre It has a GPU of its own.
emulator::Profile profile_of(const auto& mesh, const auto& work) {
  sw::peer::synchronize(mesh);
  emulator::start_profile();
  work();
  sw::peer::synchronize(mesh);
  return emulator::stop_profile();
}

/// With each rank on a GPU of its own.
template <class MeshType>
void launch_apart(const MeshType& grid,
                  const std::type_identity_t<std::function<void(Device<MeshType>&)>>& body) {
  harness::launch_on<MeshType>({}, grid, body, harness::options());
}

TEST_CASE("a small collective is one launch, and nothing else") {
  launch_apart(Mesh{3}, [](const Line& mesh) {
    const Shape shape{30, 33};
    auto whole = filled(mesh, shape, 1.0F);
    auto other = filled(mesh, shape, 1.0F);
    auto rows = filled(mesh, Shape{10, 33}, 1.0F);
    auto columns = filled(mesh, Shape{30, 11}, 1.0F);
    const auto check = [](auto call, auto&... tensors) {
      CHECK(counts_of([&] { call(tensors.local()...); }) == emulator::Counters{.kernel_launches = 1});
    };
    check(sw::prepare_all_reduce<float>(mesh, shape), whole, whole);
    check(sw::prepare_all_gather<float, 0>(mesh, shape), rows, whole);
    check(sw::prepare_reduce_scatter<float, 0>(mesh, shape), whole, rows);
    check(sw::prepare_shard_dim_alltoall<float, 0, 1>(mesh, shape), rows, columns);
    check(sw::prepare_mesh_broadcast<float>(mesh, shape), whole, other);
    check(sw::prepare_barrier(mesh));
  });
}

/// A barrier has all of a call's accesses but those to its data.
template <class From, class To>
void check_bytes(const sw::DynMesh<2>& grid, const sw::DynShape<2>& shape, bool sums = false) {
  std::atomic<std::size_t> stored = 0, output_bytes = 0, crossed = 0, planned = 0;
  launch_apart(grid, [&](const Device<sw::DynMesh<2>>& mesh) {
    auto x = sw::make_tensor<float, From>(mesh, shape);
    auto y = sw::make_tensor<float, To>(mesh, shape);
    auto move = sw::prepare<float, From, To>(mesh, shape);
    const emulator::Profile handshake = profile_of(mesh, [&] { sw::barrier(mesh); });
    const emulator::Profile all = profile_of(mesh, [&] { move(x.local(), y.local()); });
    const auto plan = sw::make_plan<From, To>(grid, shape);
    CHECK(all.peer_bytes_loaded <= 4 * static_cast<std::size_t>(plan.elements_received(mesh.rank())));
    if (sums) CHECK(all.peer_bytes_loaded > 0);
    stored += all.bytes_stored - handshake.bytes_stored;
    output_bytes += 4 * static_cast<std::size_t>(y.local().size());
    crossed += all.peer_bytes_loaded + all.peer_bytes_stored - handshake.peer_bytes_stored;
    planned += 4 * static_cast<std::size_t>(plan.elements_sent(mesh.rank()));
  });
  CHECK(stored == output_bytes);
  CHECK(crossed == planned);
  CHECK(planned > 0);
}

TEST_CASE("a redistribute stores each byte of its output once, and only the plan's bytes cross") {
  for (const sw::DynShape<2> shape : {sw::DynShape<2>{48, 96}, {37, 201}}) {
    check_bytes<Sharding<S0, S1>, Sharding<S1, S0>>({2, 3}, shape);
    check_bytes<Sharding<S0, S0>, Sharding<R, R>>({2, 2}, shape);
    check_bytes<Sharding<R, S0>, Sharding<S1, R>>({3, 2}, shape);
    check_bytes<Sharding<S1, R>, Sharding<S0, S0>>({2, 2}, shape);
  }
  check_bytes<Sharding<Partial, S0>, Sharding<R, S0>>({2, 2}, {48, 96}, true);
}

TEST_CASE("an MoE round trip in the fixed form is 4 launches, waits for nothing, and moves only real rows") {
  for (const int tokens : {0, 1, 700}) {
    launch_apart(Mesh{2}, [&](const Line& mesh) {
      constexpr int width = 64;
      auto router = sw::moe::prepare_router(mesh, {8, 2, 1000, 4 * width, sw::moe::Keep::all, 0, true, 4});
      // A token's first slot is for the peer, and its second is dropped.
      std::vector<int> gate;
      for (int token = 0; token < tokens; ++token)
        gate.insert(gate.end(), {4 - 4 * mesh.rank() + token % 3, -1});
      const auto ids = holding(mesh, Shape{tokens, 2}, gate);
      const auto weights = filled(mesh, Shape{tokens, 2}, 2.0F);
      auto x = filled(mesh, Shape{tokens, width}, 1.0F);
      sw::LocalTensor<float, 2, Line> rows(mesh, Shape{router.max_rows(), width}, false);
      CHECK(counts_of([&] {
              router.dispatch(x.local(), ids.local(), rows.local());
              router.combine(rows.local(), weights.local(), x.local());
            }) == emulator::Counters{.kernel_launches = 4});
      CHECK(read(mesh, x.local()) == Floats(static_cast<std::size_t>(tokens * width), 2));

      const emulator::Profile handshake = profile_of(mesh, [&] { sw::barrier(mesh); });
      const emulator::Profile all = profile_of(mesh, [&] {
        router.dispatch(x.local(), rows.local());
        router.combine(rows.local(), weights.local(), x.local());
      });
      CHECK(all.peer_bytes_stored - 2 * handshake.peer_bytes_stored == 4 * width * tokens);
      CHECK(all.peer_bytes_loaded == 4 * width * tokens);
    });
  }
}

TEST_CASE("eight ranks share a GPU whose blocks their grids would fill, beside kernels of the caller's") {
  for (const int blocks : {0, 3}) {
    harness::launch_on<sw::DynMesh<1>>(
        {1, 1, {.heap_bytes = 1 << 20, .blocks = blocks}}, Mesh{8},
        [](Line& mesh) {
          Step step(mesh, 1 << 17);
          step();
          CHECK(step.has_run(1));
        },
        harness::options());
  }
}

TEST_CASE("GPUs that cannot address one another are pointed to NCCL, on every rank") {
  const auto refusal = [] { return error_of<sw::UsageError>([] { launch_apart(Mesh{4}, [](Line&) {}); }); };
  emulator::set_nodes(2);
  check_mentions(refusal(), {"the GPU of rank 0 cannot address the memory of rank 2", "NCCL"});
  emulator::set_nodes(4, false);
  check_mentions(refusal(), {"native atomics", "NCCL"});
  emulator::set_nodes();
}

TEST_CASE("threads leave no memory behind, and processes only their control blocks, even after a failure") {
  for (const int processes : {1, 3}) {
    for (const bool fails : {false, true}) {
      const std::size_t before = emulator::live_allocations();
      harness::launch_on<sw::DynMesh<1>>(
          {32, processes}, Mesh{3},
          [&](Line& mesh) {
            Step step(mesh, fails ? 8 + mesh.rank() : 8);
            step();
            CHECK(sw::detail::goes_well([&] { sw::peer::synchronize(mesh); }) == !fails);
          },
          harness::options());
      CHECK(emulator::live_allocations() - before == (processes == 1 ? 0 : 3));
    }
  }
}

TEST_CASE("a launch that fails on one rank ends the others' wait") {
  launch_apart(Mesh{2}, [](const Line& mesh) {
    if (mesh.rank() == 0)
      return check_mentions(error_of<sw::PeerError>([&] { sw::barrier(mesh); }),
                            {"rank 1, which has failed"});
    emulator::fail_next_launch();
    check_mentions(error_of<sw::BackendError>([&] { sw::barrier(mesh); }), {"a kernel launch"});
  });
}

TEST_CASE("a routing after a failed one ends too") {
  launch_apart(Mesh{2}, [](const Line& mesh) {
    auto router = sw::moe::prepare_router(mesh, {4, 2, 2000, 16, sw::moe::Keep::all, 0, true});
    const auto ids = filled(mesh, Shape{2000, 2}, 1);
    const Graph graph(sw::peer::stream_of(mesh), [&] { router.route(ids.local()); });
    if (mesh.rank() == 1) return;
    graph.replay();
    graph.replay();
    CHECK(cudaStreamSynchronize(sw::peer::stream_of(mesh)) == cudaSuccess);
    check_mentions(error_of<sw::PeerError>([&] { mesh.check(); }), {"moe route", "rank 1"});
  });
}

}  // namespace counts_test
