// SPDX-License-Identifier: MIT
// What only the emulator can show: the calls that are made, and failures on demand.
#include <atomic>
#include <shardwright/dlpack.hpp>
#include <shardwright/nccl.cuh>

#include "emulator/emulator.hpp"
#include "support/checks.hpp"
#include "support/gpu_graph.cuh"
#include "support/typed_move.hpp"

namespace {

using namespace testing;
namespace emulator = sw::emulator;
using emulator::Counters;
using sw::Mesh, sw::Shape;

/// What one prepared call enqueues on rank 0. No rank's call may allocate or wait.
template <class From, class To, class T = float, class MeshType>
Counters calls_of(const MeshType& grid, const sw::DynShape<2>& shape, const sw::Options& options = {}) {
  Counters seen;
  harness::launch(
      grid,
      [&](const auto& mesh) {
        auto x = sw::make_tensor<T, From>(mesh, shape);
        auto y = sw::make_tensor<T, To>(mesh, shape);
        auto call = sw::prepare<T, From, To>(mesh, shape);
        emulator::reset_counters();
        call(x.local(), y.local());
        const Counters made = emulator::counters();
        CHECK(made.device_allocations + made.pinned_allocations + made.host_synchronizations + made.queries +
                  made.splits ==
              0);
        if (made.collectives() == 0) {
          const auto plan = sw::make_plan<From, To>(grid, shape);
          CHECK(made.bytes_sent == plan.elements_sent(mesh.rank()) * sizeof(T));
          CHECK(made.bytes_received == plan.elements_received(mesh.rank()) * sizeof(T));
        }
        if (mesh.rank() == 0) seen = made;
      },
      options);
  return seen;
}

TEST_CASE("a plain collective is one NCCL call and no kernel, however large") {
  const sw::Options tight{.staging_bytes = 64};
  CHECK(calls_of<Sharding<S0>, Sharding<R>>(Mesh{4}, {64, 9}, tight) == Counters{.all_gathers = 1});
  CHECK(calls_of<Sharding<R, S0>, Sharding<R, R>>(Mesh{2, 3}, {6, 9}) == Counters{.all_gathers = 1});
  CHECK(calls_of<Sharding<S1, Partial>, Sharding<S1, R>>(Mesh{2, 3}, {7, 9}, tight) ==
        Counters{.all_reduces = 1});
  CHECK(calls_of<Sharding<Partial, Partial>, Sharding<S0, S0>>(Mesh{2, 2}, {8, 9}, tight) ==
        Counters{.reduce_scatters = 1});
}

TEST_CASE_TEMPLATE("sums of NCCL's types are NCCL's", T, std::int8_t, std::uint64_t, __half, __nv_bfloat16,
                   double, __nv_fp8_e4m3) {
  emulator::set_compute_capability(90);
  CHECK(calls_of<Sharding<Partial>, Sharding<R>, T>(Mesh{3}, {5, 5}) == Counters{.all_reduces = 1});
  emulator::set_compute_capability(80);
}

TEST_CASE("what NCCL would get wrong, or lacks, is ours") {
  CHECK(calls_of<Sharding<PartialOf<sw::Max>>, Sharding<R>>(Mesh{3}, {5, 5}).collectives() == 0);
  CHECK(calls_of<Sharding<Partial>, Sharding<R>, __nv_fp8_e4m3>(Mesh{3}, {5, 5}).collectives() == 0);
  CHECK(calls_of<Sharding<PartialOf<sw::Avg>>, Sharding<R>>(Mesh{3}, {5, 5}) ==
        Counters{.kernel_launches = 1, .all_reduces = 1});
  const harness::Demand ordered(harness::demands.ordered_reductions);
  CHECK(calls_of<Sharding<Partial>, Sharding<R>>(Mesh{3}, {5, 5}).collectives() == 0);
}

TEST_CASE("any other round is one pack kernel, one group and one kernel that unpacks") {
  const Counters uneven = calls_of<Sharding<Partial>, Sharding<S1>>(Mesh{8}, {5, 23});
  CHECK((uneven.kernel_launches == 2 && uneven.groups == 1 && uneven.sends == 7 && uneven.receives == 7));
  // Whole rows travel as they are, so the only kernel copies the rank's own.
  const Counters rows = calls_of<Sharding<S0>, Sharding<R>>(Mesh{3}, {8, 5});
  CHECK((rows.kernel_launches == 1 && rows.groups == 1));
  CHECK(calls_of<Sharding<S0>, Sharding<S1>>(Mesh{3}, {0, 5}) == Counters{});
  CHECK(calls_of<Sharding<Partial>, Sharding<S1>>(Mesh{2}, {64, 5}, {.staging_bytes = 1024}).groups == 3);
}

TEST_CASE("a piece is packed while the one before travels") {
  for (const int columns : {4, 5}) {  // NCCL's own reduce-scatter, and then sends and receives
    on_team(2, [&](const Teammate& own) {
      const GpuRank rank(own.device(), own.rank, 2, own.new_id(), nccl_config(true));
      const auto mesh =
          sw::nccl::make_mesh(rank.communicator, Mesh{2}, {.stream = rank.stream}, {.staging_bytes = 1024});
      const Shape shape{256, columns};
      auto x = filled(mesh, shape, 1.0F);
      auto y = sw::make_tensor<float, Sharding<S1>>(mesh, shape);
      auto call = sw::prepare<float, Sharding<Partial>, Sharding<S1>>(mesh, shape);
      if (own.rank == 0) {
        emulator::start_profile();
        call(x.local(), y.local());
        for (int poll = 0; poll < 3; ++poll) CHECK(cudaStreamQuery(rank.stream) == cudaErrorNotReady);
        CHECK(emulator::stop_profile().kernels == 2);
      }
      own.meet();
      if (own.rank == 1) call(x.local(), y.local());
      CHECK(read(mesh, y.local()) == Floats(static_cast<std::size_t>(y.local().size()), 2));
    });
  }
}

TEST_CASE("ranks with different GPUs make the same calls") {
  emulator::set_compute_capability(90, 0);
  CHECK(calls_of<Sharding<Partial>, Sharding<R>, __nv_fp8_e4m3>(Mesh{3}, {5, 5}).collectives() == 0);
  emulator::set_compute_capability(80);
}

TEST_CASE("memory is freed at once, or after a capture by the next allocation or synchronize") {
  harness::launch(Mesh{1}, [](const Line& mesh) {
    const std::size_t before = emulator::live_allocations();
    for (int way = 0; way < 3; ++way) {
      std::optional doomed(filled(mesh, Shape{4}, 1));
      const Graph graph(mesh.backend().default_stream(), [&] { doomed.reset(); });
      CHECK(emulator::live_allocations() == before + 1);
      if (way == 0) emulator::fail_next_allocation();
      way < 2 ? void(filled(mesh, Shape{4}, 1)) : sw::nccl::synchronize(mesh);
      CHECK(emulator::live_allocations() == before);
    }
  });
}

TEST_CASE("the mesh's communicators block only if its config says so") {
  emulator::set_connects_lazily(true);
  on_gpus(2, true, [](const GpuRank& own) {
    const sw::nccl::Config config{.stream = own.stream, .communicators = nccl_config(true, true)};
    const auto mesh = sw::nccl::make_mesh(own.communicator, Mesh{2}, config,
                                          {.timeout = std::chrono::milliseconds(harness::short_timeout_ms)});
    if (mesh.rank() == 1)
      std::this_thread::sleep_for(std::chrono::milliseconds(harness::short_timeout_ms + 500));
    CHECK_NOTHROW(sw::barrier(mesh));
  });
  emulator::set_connects_lazily(false);
}

TEST_CASE("a failed allocation is an error, and the mesh goes on") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    emulator::fail_next_allocation();
    try {
      sw::make_tensor<float, Sharding<R>>(mesh, Shape{100});
      FAIL("nothing was thrown");
    } catch (const sw::BackendError& error) {
      check_mentions(error.what(), {"cudaMalloc of 400 bytes"});
      CHECK(error.code == cudaErrorMemoryAllocation);
    }
    sw::barrier(mesh);
  });
}

const sw::Options impatient{.timeout = std::chrono::milliseconds(harness::short_timeout_ms)};

TEST_CASE("a failed launch fails the mesh, and its peer does not hang") {
  harness::launch(
      Mesh{2},
      [](const Line& mesh) {
        auto x = sw::make_tensor<float, Sharding<S0>>(mesh, Shape{5, 5});
        if (mesh.rank() == 0) emulator::fail_next_launch();
        const std::string message = error_of<sw::Error>([&] { sw::redistribute<Sharding<S1>>(x); });
        check_mentions(message, {mesh.rank() == 0 ? "kernel launch failed" : "raise Options::timeout"});
        CHECK_THROWS_AS(sw::barrier(mesh), sw::Error);
      },
      impatient);
}

TEST_CASE("an asynchronous error ends a wait, and check reports it") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    if (mesh.rank() == 1) return;
    auto request = sw::prepare_barrier(mesh).start();
    emulator::inject_async_error(mesh.backend().communicator(), ncclRemoteError);
    check_mentions(error_of<sw::BackendError>([&] { request.wait(); }),
                   {"rank 0", ncclGetErrorString(ncclRemoteError)});
    CHECK_THROWS_AS(mesh.check(), sw::BackendError);
  });
}

TEST_CASE("a call that no peer joins holds up neither destructors nor the caller's communicator") {
  for (const bool blocking : {true, false}) {
    const std::size_t before = emulator::live_allocations();
    std::atomic<bool> over{false};
    on_gpus(2, blocking, [&](const GpuRank& own) {
      {
        const auto mesh = sw::nccl::make_mesh(own.communicator, Mesh{2}, {.stream = own.stream}, impatient);
        if (mesh.rank() == 0) {
          {
            auto x = filled(mesh, Shape{4}, 1);
            sw::prepare_all_reduce<int>(mesh, Shape{4})(x.local(), x.local());
          }
          over = true;
          CHECK_THROWS_AS(mesh.check(), sw::TimeoutError);
        }
        while (!over) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
      sw::barrier(sw::nccl::make_mesh(own.communicator, Mesh{2}, {.stream = own.stream}));
    });
    CHECK(emulator::live_allocations() == before);
  }
}

TEST_CASE("a mesh must fit its communicator") {
  on_gpus(2, true, [](const GpuRank& own) {
    check_mentions(error_of<sw::UsageError>([&] { sw::nccl::make_mesh(own.communicator, Mesh{3}); }),
                   {"needs 3 ranks", "has 2"});
    check_mentions(error_of<sw::UsageError>([&] { sw::nccl::make_mesh(nullptr, Mesh{2}); }), {"null"});
  });
}

TEST_CASE("an environment that makes all communicators share is refused") {
  on_gpus(1, true, [](const GpuRank& own) {
    setenv("NCCL_COMM_SPLIT_SHARE_RESOURCES", "1", 1);
    check_mentions(error_of<sw::UsageError>([&] { sw::nccl::make_mesh(own.communicator, Mesh{1}); }),
                   {"NCCL_COMM_SPLIT_SHARE_RESOURCES=1", "Unset it"});
    unsetenv("NCCL_COMM_SPLIT_SHARE_RESOURCES");
  });
}

TEST_CASE("DLPack names a rank's own GPU, and CUDA's floats") {
  static_assert(sw::dlpack_type<__half>.code == kDLFloat && sw::dlpack_type<__nv_bfloat16>.code == kDLBfloat);
  static_assert(sw::dlpack_type<__nv_fp8_e5m2>.code == sw::detail::dlpack::e5m2_code);
  harness::launch(Mesh{2}, [](const auto& mesh) {
    using Float8 = __nv_fp8_e4m3;
    auto x = sw::make_tensor<Float8, Sharding<S0>>(mesh, Shape{4});
    const Float8* const data = x.local().data();
    const auto managed = sw::to_dlpack(std::move(x));
    CHECK(managed->dl_tensor.device.device_id == mesh.rank());
    CHECK(sw::from_dlpack<Float8, 1>(*managed, sw::dlpack_device(mesh)).data() == data);
    check_mentions(error_of<sw::UsageError>([&] { sw::from_dlpack<Float8, 1>(*managed); }),
                   {"on CUDA device"});
    check_mentions(error_of<sw::UsageError>([&] { sw::from_dlpack<char, 1>(*managed); }), {"float8_e4m3fn,"});
  });
}

}  // namespace
