// SPDX-License-Identifier: MIT
// The counts that a plan reports are those that each executor is seen to move.
#include <doctest/doctest.h>

#include <atomic>

#include "support/deferred_backend.hpp"
#include "support/random_layouts.hpp"

namespace {

namespace sw = shardwright;
using namespace sw::detail;
using testing::Dice;

constexpr int ranks = 6;
constexpr std::size_t room = 1 << 16;

/// Every rank's memory lies in one array, so an address tells whose it is.
alignas(64) float memory[ranks][3][room];
std::atomic<Index> seen_sent[ranks];
std::atomic<Index> seen_received[ranks];
thread_local int this_rank = 0;

/// Counts what a rank's kernels read from, and write to, other ranks.
template <class A>
struct WatchedKernels {
  static void run(const Batch& batch) {
    for (const Job& job : batch.jobs) {
      for (int i = 0; i < job.sources + job.targets; ++i) {
        const auto owner =
            (batch.operands[job.first_operand + i].data - reinterpret_cast<std::byte*>(memory)) /
            Index{sizeof(memory[0])};
        if (owner == this_rank) continue;
        seen_sent[i < job.sources ? owner : this_rank] += job.elements();
        seen_received[i < job.sources ? this_rank : owner] += job.elements();
      }
    }
    host::Kernels<A>::run(batch);
  }
};

template <class Planner, class Device>
void run(const Device& mesh, const Move& move, const Dims& shape) {
  MoveCall<typename Device::Backend> call(mesh.backend(), mesh.options(), {"move", move, shape},
                                          element_type<float>,
                                          schedule_of<Planner>(move, shape, mesh.rank()));
  const auto own = [&](int i) { return reinterpret_cast<std::byte*>(memory[mesh.rank()][i]); };
  const Dims from = call.schedule.buffers[input_buffer].extents;
  const Dims to = call.schedule.buffers[output_buffer].extents;

  call.template check<void>({own(0), from, from.dense_strides()}, {own(1), to, to.dense_strides()}, nullptr,
                            {.workspace = {own(2), sizeof(memory[0][2])}});
  call.template run<Arithmetic<float, Op::sum, true, true, true>>();
}

TEST_CASE_TEMPLATE("reported and moved counts agree", Planner, sw::Direct, sw::Stepwise) {
  Dice dice(10 + testing::sweep_turn(testing::sweep_thinning()));
  const Grid grid(make_dims(2, 3));
  Index total = 0;
  for (int i = 0; i < 300 / testing::sweep_thinning(); ++i) {
    const Dims shape = i % 10 == 0 ? make_dims(1, 900) : dice.shape(2, 900);
    const Move move{dice.layout(grid, shape), dice.layout(grid, shape)};
    CAPTURE(to_text(move));
    const auto compare = [&] {
      for (int rank = 0; rank < ranks; ++rank) {
        const Schedule schedule = schedule_of<Planner>(move, shape, rank);
        REQUIRE(seen_sent[rank].exchange(0) == schedule.elements_sent());
        REQUIRE(seen_received[rank].exchange(0) == schedule.elements_received());
        total += schedule.elements_sent();
      }
    };
    const auto directly = [&](const auto& mesh) {
      this_rank = mesh.rank();
      run<Planner>(mesh, move, shape);
    };
    threads::launch<threads::BasicBackend<WatchedKernels>>(sw::Mesh{ranks}, directly, {.eager = false});
    compare();
    testing::deferred::launch(sw::Mesh{ranks},
                              [&](const auto& mesh) {
                                run<Planner>(mesh, move, shape);
                                seen_sent[mesh.rank()] = mesh.backend().bytes_moved().sent / 4;
                                seen_received[mesh.rank()] = mesh.backend().bytes_moved().received / 4;
                              },
                              {.staging_bytes = 2048});
    compare();
  }
  CHECK(total > 1000);
}

TEST_CASE("the staged executor does nothing before wait, and keeps within its budget") {
  testing::deferred::launch(sw::Mesh{3},
                            [](const auto& mesh) {
                              auto call = sw::prepare_all_reduce<int>(mesh, sw::Shape{100000});
                              CHECK(call.workspace_bytes() <= 4096);
                              std::vector<int> values(100000, 1);
                              const auto view = sw::make_view(values.data(), sw::Shape{100000});
                              auto request = call.start(view, view);
                              CHECK((mesh.backend().pending() > 0 && mesh.backend().bytes_moved().sent == 0 &&
                                     values == std::vector<int>(100000, 1)));
                              request.wait();
                              CHECK(values == std::vector<int>(100000, 3));
                            },
                            {.staging_bytes = 4096});
}

}  // namespace
