// SPDX-License-Identifier: MIT
// Meshes that `make_mesh` makes over the caller's all-gather. Under tools/gpu-check the ranks are processes,
// which meet through CUDA IPC; otherwise they are threads.
#include "support/peer_memory.cuh"
#include "support/team.cuh"

namespace processes_test {

using namespace testing;
using namespace std::chrono_literals;
using sw::Mesh, sw::Shape;

void on_ranks(const std::function<void(const Teammate&, std::optional<Line>&)>& body) {
  on_team(3, [&](const Teammate& own) {
    ok(cudaSetDevice(own.device()));
    const Stream stream;
    const auto all_gather = [&](std::span<const std::byte> bytes, std::span<std::byte> all) {
      auto* next = reinterpret_cast<char*>(all.data());
      for (const std::string& part : own.gather({reinterpret_cast<const char*>(bytes.data()), bytes.size()}))
        next += part.copy(next, part.size());
    };
    std::optional<Line> mesh =
        sw::peer::make_mesh(own.rank, all_gather, Mesh{own.count}, {stream.handle, 1 << 20},
                            {.timeout = 5s, .staging_bytes = 256});
    body(own, mesh);
  });
}

TEST_CASE("tensors, registered memory and a graph") {
  on_ranks([](const Teammate& own, std::optional<Line>& mesh) {
    Step step(*mesh, 5000);
    const Graph graph(sw::peer::stream_of(*mesh), std::ref(step));
    step();
    graph.replay();
    CHECK(step.has_run(2));

    const OwnFloats memory(own.device(), 2000);
    const auto view = sw::make_view(memory.data + 400, Shape{1000});
    const auto registration = sw::peer::register_memory(*mesh, view.data(), 4000);
    write(*mesh, view, std::vector(1000, 1.0F));
    sw::all_reduce(*mesh, view);
    CHECK(read(*mesh, view) == std::vector(1000, static_cast<float>(own.count)));
  });
}

TEST_CASE("a rank that has dropped its mesh is named") {
  on_ranks([](const Teammate& own, std::optional<Line>& mesh) {
    if (own.rank != 1)
      check_mentions(error_of<sw::PeerError>([&] { sw::barrier(*mesh); }), {"rank 1, which has left"});
  });
}

TEST_CASE("a rank that is silent is named by the deadline") {
  on_ranks([](const Teammate& own, std::optional<Line>& mesh) {
    if (own.rank != 1)
      check_mentions(error_of<sw::TimeoutError>([&] { sw::barrier(*mesh, {.timeout = 500ms}); }),
                     {"for rank 1"});
    own.meet();
  });
}

TEST_CASE("a process that ends without a word is named by the deadline" *
          doctest::skip(process_setting() == nullptr)) {
  on_ranks([](const Teammate& own, std::optional<Line>& mesh) {
    own.meet();
    if (own.rank == 1) std::_Exit(0);
    std::this_thread::sleep_for(1s);
    check_mentions(error_of<sw::TimeoutError>([&] { sw::barrier(*mesh); }), {"for rank 1"});
    CHECK(cudaDeviceSynchronize() == cudaSuccess);
  });
}

}  // namespace processes_test
