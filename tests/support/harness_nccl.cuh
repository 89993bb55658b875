// SPDX-License-Identifier: MIT
// The typed suites and the conformance runner on NCCL, real or emulated. SHARDWRIGHT_TEST_NCCL may hold the
// words "ordered" and "nonblocking".
#pragma once

#include "emulator/emulator.hpp"
#include "support/allocations.hpp"
#include "support/process_ranks.cuh"

namespace harness {

using Backend = shardwright::detail::nccl::Backend;

inline constexpr int thinning = 8;
inline constexpr bool on_host = false;
inline constexpr int short_timeout_ms = 1500;

inline bool in_one_process() { return testing::ProcessRanks::setting() == nullptr; }
inline int most_ranks() {
  return in_one_process() ? testing::device_count() : testing::ProcessRanks::get().count();
}
inline bool shares_counters() { return in_one_process(); }
using Counter = std::atomic<int>;

inline void share(ByRank& values) {
  if (!in_one_process()) testing::ProcessRanks::get().share(values);
}

inline bool asked_for(const char* word) {
  const char* words = std::getenv("SHARDWRIGHT_TEST_NCCL");
  return words != nullptr && std::strstr(words, word) != nullptr;
}

/// So little staging that even small moves go in several pieces.
inline shardwright::Options options() { return {.staging_bytes = 1024}; }

template <class MeshType, class Body>
void launch(const MeshType& grid, const Body& body, const shardwright::Options& settings = options()) {
  namespace sw = shardwright;
  testing::count_only_this_program = true;
  if (sw::emulator::present())
    testing::device_allocations = [] {
      const sw::emulator::Counters made = sw::emulator::counters();
      return static_cast<long>(made.device_allocations + made.pinned_allocations);
    };
  const sw::nccl::Config config{nullptr, demands.ordered_reductions || asked_for("ordered"), demands.checks};
  if (in_one_process()) {
    return testing::on_gpus(grid.size(), !asked_for("nonblocking"), [&](const testing::GpuRank& own) {
      auto mesh = sw::nccl::make_mesh(own.communicator, grid,
                                      {own.stream, config.ordered_reductions, config.checked}, settings);
      body(mesh);
    });
  }
  testing::ProcessRanks& processes = testing::ProcessRanks::get();
  processes.meet();
  if (const Backend* backend = processes.backend(grid.size(), config)) {
    auto mesh = sw::detail::nccl::with_axes(sw::nccl::DeviceMesh<MeshType>(*backend, grid, settings));
    body(mesh);
    sw::nccl::synchronize(mesh);
  }
}

}  // namespace harness
