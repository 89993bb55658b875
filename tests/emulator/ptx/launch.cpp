// SPDX-License-Identifier: MIT
#include "ptx/launch.hpp"

#include <ctime>
#include <memory>

#include "core/state.hpp"
#include "ptx/block.hpp"
#include "ptx/module.hpp"
#include "ptx/profiler.hpp"

namespace shardwright::emulator {
namespace {

// CUB's look-back spins on earlier blocks. In descending order they have not run, so the spinning blocks stay
// resident; once there are this many, blocks are taken from the low end to let them finish.
constexpr std::size_t resident_block_limit = 32;

// Processor time, so that a busy machine does not make a kernel look stuck.
double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

}  // namespace

Grid::Grid(const Launch& launch, Profiler* profiler)
    : launch(launch),
      profiler(profiler),
      kernel(profiler != nullptr ? profiler->kernel() : *launch.kernel),
      descending(state().order == ThreadOrder::descending),
      constants(kernel.constants),
      shared(kernel.shared) {
  for (Slot axis = 0; axis < 3; ++axis) {
    constants.emplace_back(slots::block_extent + axis, launch.block[axis]);
    constants.emplace_back(slots::grid_extent + axis, launch.grid[axis]);
  }
  constants.emplace_back(slots::dynamic_shared_bytes, launch.dynamic_shared_bytes);
  for (const auto& [slot, name] : kernel.variables) {
    constants.emplace_back(slot, kernel.module->variable(name, launch.device).address);
  }
  if (launch.dynamic_shared_bytes != 0) {
    shared.regions.push_back({kernel.dynamic_shared_offset, launch.dynamic_shared_bytes});
    shared.extent = kernel.dynamic_shared_offset + launch.dynamic_shared_bytes;
  }
}

void Grid::check_clock() {
  const double now = thread_seconds();
  if (first_check_seconds_ < 0) first_check_seconds_ = now;
  if (std::chrono::duration<double>(now - first_check_seconds_) > state().deadlock_time) {
    throw Failure(text("deadlock: a kernel is still running after ", state().deadlock_time.count(), " ms"),
                  cudaErrorLaunchTimeout);
  }
}

void run_grid(const Launch& launch) {
  const auto profile = state().profiles.find(launch.device);
  const auto profiler = profile != state().profiles.end() ? std::make_unique<Profiler>(launch) : nullptr;
  Grid grid(launch, profiler.get());
  // The first `resident` blocks are suspended; those up to `attached` are ready for this grid.
  auto& blocks = immortal<std::vector<std::unique_ptr<Block>>>();
  std::size_t resident = 0;
  std::size_t attached = 0;
  std::uint64_t low = 0;
  std::uint64_t high = std::uint64_t{launch.grid[0]} * launch.grid[1] * launch.grid[2];

  while (low < high || resident != 0) {
    if (low < high) {
      if (resident == blocks.size()) blocks.push_back(std::make_unique<Block>());
      if (resident == attached) blocks[attached++]->attach(grid);
      const bool from_top = grid.descending && resident < resident_block_limit;
      blocks[resident]->start(from_top ? --high : low++);
      if (blocks[resident]->run()) continue;
      ++resident;
      if (from_top) continue;
    }
    for (std::size_t position = resident; position-- > 0;) {
      if (blocks[position]->run()) std::swap(blocks[position], blocks[--resident]);
    }
  }
  if (profiler) profiler->add_to(profile->second);
}

}  // namespace shardwright::emulator
