// SPDX-License-Identifier: MIT
// The typed suites and the conformance runner on NCCL, real or emulated. SHARDWRIGHT_TEST_NCCL may hold the
// words "ordered", "nonblocking" and "kept". With the last, threads keep their meshes as processes do.
#pragma once

#include "emulator/emulator.hpp"
#include "support/allocations.hpp"
#include "support/harness.hpp"
#include "support/kept_meshes.cuh"

namespace harness {

using Backend = shardwright::detail::nccl::Backend;

inline constexpr int thinning = 8;
inline constexpr bool on_host = false;
inline constexpr int short_timeout_ms = 1500;

inline constexpr int keeping_threads = 12;

inline bool asked_for(const char* word) {
  const char* words = std::getenv("SHARDWRIGHT_TEST_NCCL");
  return words != nullptr && std::strstr(words, word) != nullptr;
}

inline bool in_one_process() { return testing::process_setting() == nullptr; }
inline int most_ranks() {
  if (!in_one_process()) return testing::this_process().count;
  return asked_for("kept") ? keeping_threads : testing::device_count();
}
inline bool shares_counters() { return in_one_process(); }
using Counter = std::atomic<int>;

inline void share(ByRank& values) {
  if (in_one_process()) return;
  const auto me = static_cast<std::size_t>(testing::this_process().rank);
  const std::vector<double> own = me < values.size() ? values[me] : std::vector<double>();
  const auto all = testing::this_process().gather(
      {reinterpret_cast<const char*>(own.data()), own.size() * sizeof(double)});
  for (std::size_t rank = 0; rank < values.size(); ++rank) {
    values[rank].resize(all[rank].size() / sizeof(double));
    all[rank].copy(reinterpret_cast<char*>(values[rank].data()), all[rank].size());
  }
}

/// Never destroyed: at exit, CUDA may be gone before them.
inline testing::KeptMeshes& kept_meshes(const testing::Teammate& own) {
  static testing::KeptMeshes* kept[keeping_threads] = {};
  testing::KeptMeshes*& found = kept[in_one_process() ? own.rank : 0];
  if (found == nullptr) found = new testing::KeptMeshes(own);
  return *found;
}

/// So little staging that even small moves go in several pieces.
inline shardwright::Options options() { return {.staging_bytes = 1024}; }

template <class MeshType>
void launch_ranks(const MeshType& grid,
                  const std::function<void(shardwright::nccl::DeviceMesh<MeshType>&)>& body,
                  const shardwright::nccl::Config& config, const shardwright::Options& settings) {
  if (!in_one_process() || asked_for("kept"))
    return testing::on_team(keeping_threads, [&](const testing::Teammate& own) {
      kept_meshes(own).launch(own, grid, body, config, settings);
    });
  testing::on_gpus(grid.size(), !asked_for("nonblocking"), [&](const testing::GpuRank& own) {
    shardwright::nccl::Config on_stream = config;
    on_stream.stream = own.stream;
    auto mesh = shardwright::nccl::make_mesh(own.communicator, grid, on_stream, settings);
    body(mesh);
  });
}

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
  // The body's type ends here, so that the rest is compiled once for each type of mesh.
  const std::function<void(sw::nccl::DeviceMesh<MeshType>&)> run = std::cref(body);
  launch_ranks(grid, run, config, settings);
}

}  // namespace harness
