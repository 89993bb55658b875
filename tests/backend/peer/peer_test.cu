// SPDX-License-Identifier: MIT
// What is particular to the peer back end and holds on any GPU: the caller's buffers, the heap, graphs and
// failures.
#include <deque>

#include "support/peer_memory.cuh"
#include "support/typed_move.hpp"

namespace peer_test {

using namespace testing;
using namespace std::chrono_literals;
using sw::Mesh, sw::Shape;

/// With `count` floats of its own for each rank.
void launch_with_floats(int ranks, std::size_t count, const sw::Options& options,
                        const std::function<void(const Line&, float*)>& body) {
  need_gpus(1);
  const harness::Machine machine = harness::next_machine();
  std::deque<OwnFloats> memory;
  for (int rank = 0; rank < ranks; ++rank) memory.emplace_back(rank % machine.gpus, count);
  harness::launch_on<sw::DynMesh<1>>(
      machine, Mesh{ranks}, [&](Line& mesh) { body(mesh, memory[mesh.rank()].data); }, options);
}

TEST_CASE(
    "the caller's own buffers are copied while they fit the staging area, and need no copy once registered") {
  launch_with_floats(3, 4000, {.staging_bytes = 4096}, [](const Line& mesh, float* memory) {
    const auto sum = [&](int first, int count) {
      const auto view = sw::make_view(memory + first, Shape{count});
      write(mesh, view, counting<float>(count));
      sw::all_reduce<sw::Max>(mesh, view);
      sw::all_reduce(mesh, view);
      CHECK(read(mesh, view).back() == 3.0F * static_cast<float>(count - 1));
    };
    sum(0, 512);
    const auto too_large = [&](int first) {
      check_mentions(error_of<sw::UsageError>([&] { sum(first, 3000); }),
                     {"24064 bytes of staging", "there are 4096", "register_memory"});
    };
    too_large(0);
    {
      const auto registration = sw::peer::register_memory(mesh, memory + 4, 3500 * 4);
      sum(4, 3000);
      sum(504, 3000);
      too_large(0);
      too_large(5);
      too_large(508);
    }
    too_large(4);
  });
}

TEST_CASE("a receive that is refused after its request was dropped leaves its error for the mesh") {
  launch_with_floats(2, 4000, {.staging_bytes = 4096}, [](const Line& mesh, float* memory) {
    (void)sw::prepare_recv<float>(mesh, Shape{4000}, 1 - mesh.rank())
        .start(sw::make_view(memory, Shape{4000}));
    check_mentions(error_of<sw::UsageError>([&] { mesh.check(); }), {"send and recv", "bytes of staging"});
    mesh.check();
  });
}

TEST_CASE("a prepared call follows registrations as they come and go, and a sub-mesh's serves no other") {
  launch_with_floats(4, 64, harness::options(), [](const Line& mesh, float* memory) {
    const auto pair = Device<sw::DynMesh<2>>(mesh.backend(), Mesh{2, 2}, mesh.options()).submesh<1>();
    const auto view = sw::make_view(memory, Shape{64});
    auto call = sw::prepare_all_reduce<float>(mesh, view.shape());
    write(mesh, view, Floats(64, 1));
    for (int turn = 0; turn < 2; ++turn) {
      const auto registration = turn == 0
                                    ? sw::peer::register_memory(mesh, memory, mesh.rank() == 1 ? 0 : 256)
                                    : sw::peer::register_memory(pair, memory, 256);
      call(view, view);
      sw::all_reduce(pair, view);
    }
    call(view, view);
    CHECK(read(mesh, view) == Floats(64, 256));
  });
}

TEST_CASE("memory that cannot be shared is refused on every rank, and the mesh goes on") {
  launch_with_floats(2, 64, harness::options(), [](const Line& mesh, float* memory) {
    float on_host[4];
    const auto refusal = [&](float* pointer, std::int64_t bytes) {
      return error_of<sw::UsageError>([&] {
        (void)sw::peer::register_memory(mesh, mesh.rank() == 1 ? pointer : memory,
                                        mesh.rank() == 1 ? bytes : 256);
      });
    };
    check_mentions(refusal(on_host, 16), {"rank 1", "cudaMalloc"});
    check_mentions(refusal(memory, std::int64_t{1} << 40), {"rank 1", "one allocation"});
    check_mentions(refusal(memory, -1), {"rank 1"});
    sw::barrier(mesh);
  });
}

TEST_CASE("a workspace of the caller's own serves too") {
  launch_with_floats(3, 1024, harness::options(), [](const Line& mesh, float* memory) {
    auto whole = holding(mesh, Shape{5, 4}, counting<float>(20));
    const auto columns = sw::redistribute<Sharding<S1>, sw::Stepwise>(
        sw::distribute<Sharding<S0>>(mesh, whole.local()),
        {.workspace = std::as_writable_bytes(std::span(memory, 1024))});
    CHECK(read(mesh, sw::full_tensor(columns).local()) == counting<float>(20));
  });
}

TEST_CASE("a full heap says what to raise, and freed memory is used again") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    const Shape half{1 << 20};
    sw::LocalTensor<float, 1, Line> kept(mesh, half, false);
    for (int turn = 0; turn < 3; ++turn) {
      sw::LocalTensor<float, 1, Line> other(mesh, half, false);
      write(mesh, other.local().slice(0, 0, 8), Floats(8, 1));
      sw::prepare_all_reduce<float>(mesh, Shape{8})(other.local().slice(0, 0, 8),
                                                    kept.local().slice(0, 0, 8));
      check_mentions(error_of<sw::LimitError>([&] { filled(mesh, Shape{1}, 0); }),
                     {"8388608", "Config::heap_bytes"});
    }
    CHECK(read(mesh, kept.local().slice(0, 0, 8)) == Floats(8, 2));
  });
}

TEST_CASE("bad settings are refused") {
  const auto nothing = [](auto&) {};
  check_mentions(error_of<sw::UsageError>([&] { sw::peer::launch(Mesh{2}, {0}, nothing); }),
                 {"2 ranks", "1 devices"});
  check_mentions(error_of<sw::LimitError>([&] { sw::peer::launch(Mesh{33}, std::vector(33, 0), nothing); }),
                 {"at most 32", "NCCL"});
  check_mentions(
      error_of<sw::UsageError>([&] { sw::peer::launch(Mesh{1}, {0}, nothing, {.heap_bytes = 0}); }),
      {"heap_bytes"});
  need_gpus(1);
  check_mentions(error_of<sw::BackendError>([&] { sw::peer::launch(Mesh{2}, {0, -1}, nothing); }),
                 {"cudaSetDevice"});
  check_mentions(error_of<sw::BackendError>(
                     [&] { sw::peer::launch(Mesh{2}, {0, 0}, nothing, {.heap_bytes = INT64_MAX}); }),
                 {"rank 0", "Config::heap_bytes"});
}

TEST_CASE("replays and plain calls mix, differently on each rank") {
  const int replays = sw::emulator::present() ? 12 : 100'000;
  harness::launch(Mesh{3}, [&](const Line& mesh) {
    Step step(mesh, 3000);
    const Graph graph(sw::peer::stream_of(mesh), std::ref(step));
    std::minstd_rand random(static_cast<unsigned>(mesh.rank() + 1));
    for (int turn = 1; turn <= replays; ++turn) {
      random() % 3 == 0 ? step() : graph.replay();
      if (random() % 64 == 0) std::this_thread::sleep_for(random() % 100 * 1us);
      if (turn % 100 == 0) sw::peer::synchronize(mesh);
    }
    CHECK(step.has_run(replays));
  });
}

TEST_CASE("calls of several meshes on several streams take turns") {
  harness::launch(Mesh{2, 2}, [](const auto& mesh) {
    auto x = filled(mesh, Shape{100}, 1.0F);
    auto down = sw::prepare_all_reduce<float>(mesh.template submesh<0>(), Shape{100});
    auto across = sw::prepare_all_reduce<float>(mesh.template submesh<1>(), Shape{100});
    const Stream other;
    for (cudaStream_t stream : {other.handle, cudaStreamPerThread}) {
      down(x.local(), x.local(), {.stream = stream});
      across(x.local(), x.local());
    }
    CHECK(read(mesh, x.local()) == Floats(100, 16));
  });
}

TEST_CASE("a list with more buffers than one launch can tell of") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    constexpr int count = 300;
    const sw::DynLayout rows(Mesh{2}, Sharding<S0>{}), whole(Mesh{2}, Sharding<R>{});
    auto in = holding(mesh, Shape{count, 4}, counting<float>(4 * count, 10'000 * mesh.rank()));
    auto out = filled(mesh, Shape{count, 8}, -1.0F);
    sw::ReshardList list;
    std::vector<sw::DynView> inputs, outputs;
    Floats expected;
    for (int i = 0; i < count; ++i) {
      list.add(std::to_string(i), Shape{8}, sw::DynElement::of<float>(), rows, whole);
      inputs.emplace_back(in.local().select(0, i));
      outputs.emplace_back(out.local().select(0, i));
      for (int j = 0; j < 8; ++j) expected.push_back(static_cast<float>(j / 4 * 10'000 + 4 * i + j % 4));
    }
    sw::prepare_reshard(mesh, list)(inputs, outputs);
    CHECK(read(mesh, out.local()) == expected);
  });
}

TEST_CASE("ranks that disagree in a graph are told how, and a strided output stays as it was") {
  harness::launch(Mesh{2}, [](const Line& mesh) {
    auto x = filled(mesh, Shape{4, 4}, 1.0F);
    auto y = filled(mesh, Shape{4, 4}, -1.0F);
    auto sum = sw::prepare_all_reduce<float>(mesh, Shape{4, 4});
    auto most = sw::prepare_all_reduce<float, sw::Max>(mesh, Shape{4, 4});
    const auto turned = y.local().permute({1, 0});
    const Graph graph(sw::peer::stream_of(mesh),
                      [&] { mesh.rank() == 0 ? sum(x.local(), turned) : most(x.local(), turned); });
    graph.replay();
    graph.replay();
    check_mentions(error_of<sw::MismatchError>([&] { sw::peer::synchronize(mesh); }),
                   {"all_reduce<Sum>", "all_reduce<Max>"});
    CHECK(read(mesh, y.local()) == Floats(16, -1));
  });
}

TEST_CASE("the same call on two sub-meshes is a disagreement") {
  harness::launch(Mesh{2, 2}, [](const auto& mesh) {
    const std::string message = error_of<sw::MismatchError>(
        [&] { mesh.rank() == 0 ? sw::barrier(mesh.template submesh<1, 0>()) : sw::barrier(mesh); });
    check_mentions(message, {"rank 0", "different sub-meshes"});
  });
}

TEST_CASE("a kernel gives up by itself, a late peer writes nothing, and the GPU goes on") {
  std::atomic<bool> is_over = false;
  harness::launch(Mesh{2}, [&](const Line& mesh) {
    auto x = filled(mesh, Shape{64}, 1.0F);
    auto call = sw::prepare_all_reduce<float>(mesh.with_options({.timeout = 200ms}), Shape{64});
    const Graph graph(sw::peer::stream_of(mesh), [&] { call(x.local(), x.local()); });
    while (mesh.rank() == 1 && !is_over) std::this_thread::sleep_for(1ms);
    for (int turn = 0; turn < 3; ++turn) graph.replay();
    CHECK(cudaStreamSynchronize(sw::peer::stream_of(mesh)) == cudaSuccess);  // which has no deadline
    is_over = true;
    check_mentions(error_of<sw::TimeoutError>([&] { mesh.check(); }),
                   {"all_reduce<Sum>", "rank 0 waits for rank 1", "200 ms"});
    CHECK(read(mesh, x.local()) == Floats(64, 1));
  });
  harness::launch(Mesh{2}, [](const Line& mesh) {
    Step step(mesh, 8);
    step();
    CHECK(step.has_run(1));
  });
}

TEST_CASE("launch reports a failure that no rank has waited for") {
  const auto run = [] {
    harness::launch(Mesh{2}, [](const Line& mesh) {
      if (mesh.rank() == 0) sw::prepare_barrier(mesh)();
    });
  };
  check_mentions(error_of<sw::PeerError>(run), {"barrier", "rank 1, which has left"});
}

}  // namespace peer_test
