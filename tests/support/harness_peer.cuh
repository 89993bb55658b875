// SPDX-License-Identifier: MIT
// The typed suites and the conformance runner on the peer back end, real or emulated, with ranks as threads
// that take the GPUs in turn. On the emulator, SHARDWRIGHT_TEST_PEER may hold the word "varied": each launch
// then has a seed of its own, and the seed also chooses how many GPUs the ranks share, and which ranks meet
// through IPC.
#pragma once

#include <cstring>
#include <functional>
#include <shardwright/peer.cuh>

#include "emulator/emulator.hpp"
#include "support/allocations.hpp"
#include "support/gpus.cuh"
#include "support/harness.hpp"
#include "support/thinning.hpp"

namespace harness {

using Backend = shardwright::detail::peer::Backend;

inline constexpr int thinning = 8;
inline constexpr bool on_host = false;
inline constexpr int short_timeout_ms = 1500;

inline bool in_one_process() { return true; }
inline int most_ranks() { return testing::device_count() > 0 ? 12 : 0; }
inline bool shares_counters() { return true; }
using Counter = std::atomic<int>;
inline void share(ByRank&) {}

inline shardwright::Options options() { return {.staging_bytes = 1 << 20}; }

/// Where a launch's ranks are. Only the emulator lets threads stand for processes.
struct Machine {
  int gpus = testing::device_count();
  int processes = 1;
  shardwright::peer::Config config = {.heap_bytes = 8 << 20};
};

template <class MeshType>
void launch_on(const Machine& machine, const MeshType& grid,
               const std::function<void(shardwright::peer::DeviceMesh<MeshType>&)>& body,
               const shardwright::Options& settings) {
  namespace sw = shardwright;
  testing::need_gpus(1);
  testing::count_only_this_program = true;
  if (sw::emulator::present())
    testing::device_allocations = [] {
      const sw::emulator::Counters made = sw::emulator::counters();
      return static_cast<long>(made.device_allocations + made.pinned_allocations);
    };
  std::vector<int> devices;
  for (int rank = 0; rank < grid.size(); ++rank) devices.push_back(rank % machine.gpus);
  if (machine.processes == 1) return sw::peer::launch(grid, devices, body, machine.config, settings);
  sw::detail::peer::launch(grid, devices, body, machine.config, settings,
                           [&](int rank) { return static_cast<std::uint64_t>(rank % machine.processes); });
}

inline Machine next_machine() {
  static const char* const words = std::getenv("SHARDWRIGHT_TEST_PEER");
  static unsigned launches = 0;
  if (words == nullptr || std::strstr(words, "varied") == nullptr) return {};
  const unsigned seed = testing::sweep_seed() + ++launches;
  shardwright::emulator::set_seed(seed);
  return {std::array{32, 1, 32, 2, 32}[seed % 5], std::array{1, 32, 2}[seed % 3]};
}

template <class MeshType, class Body>
void launch(const MeshType& grid, const Body& body, const shardwright::Options& settings = options()) {
  // The body's type ends here, so that the rest is compiled once for each type of mesh.
  launch_on<MeshType>(next_machine(), grid, std::cref(body), settings);
}

}  // namespace harness
