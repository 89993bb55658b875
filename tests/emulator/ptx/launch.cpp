// SPDX-License-Identifier: MIT
#include "ptx/launch.hpp"

#include <ctime>
#include <memory>

#include "core/state.hpp"
#include "core/stream.hpp"
#include "ptx/block.hpp"
#include "ptx/module.hpp"
#include "ptx/profiler.hpp"
#include "ptx/residency.hpp"

namespace shardwright::emulator {
namespace {

// Processor time, so that a busy machine does not make a kernel look stuck.
double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

/// Lets the time pass that nothing has moved for.
void pass_device_time() {
  static std::uint64_t activity = 0;
  static std::chrono::steady_clock::time_point since;
  const auto now = std::chrono::steady_clock::now();
  if (std::exchange(activity, state().activity) == state().activity) state().device_time += now - since;
  since = now;
}

class KernelRun : public Operation {
 public:
  explicit KernelRun(std::shared_ptr<const Launch> launch)
      : launch_(std::move(launch)),
        occupancy_(
            occupancy(*launch_->kernel, static_cast<int>(launch_->threads()), launch_->dynamic_shared_bytes)),
        high_(std::uint64_t{launch_->grid[0]} * launch_->grid[1] * launch_->grid[2]) {}

 private:
  using Blocks = std::vector<std::unique_ptr<Block>>;

  /// A kernel that keeps signalling while it spins must still let the others run.
  static constexpr int most_rounds = 1024;

  bool advance(Obstacles& obstacles) override {
    if (!grid_) begin();
    grid_->resume();
    bool waits = false;
    for (int rounds = 0; !waits && rounds < most_rounds && draw(4) != 1; rounds += places_.empty() ? 0 : 1) {
      const std::uint64_t activity = state().activity;
      run_round();
      if (low_ == high_ && places_.empty()) return end();
      waits = state().activity == activity;
    }
    grid_->suspend(waits);
    obstacles.needed = all_pending_work();
    if (!waits) return ++state().activity, false;

    pass_device_time();
    state().kernel_spins = obstacles.host_can_help = true;
    if (obstacles.describe) {
      obstacles.explain(places_.empty()
                            ? text("device ", launch_->device, " has no room for ", launch_->kernel->name)
                            : "a kernel is still running, and spins" + blocks_[0]->describe_wait());
    }
    return false;
  }

  void begin() {
    if (state().profiles.contains(launch_->device)) profiler_ = std::make_unique<Profiler>(*launch_);
    grid_ = std::make_unique<Grid>(*launch_, profiler_.get());
    if (work().chain) before_ = std::make_shared<Clock>(clock());
  }

  bool end() {
    const auto profile = state().profiles.find(launch_->device);
    if (profiler_ && profile != state().profiles.end()) profiler_->add_to(profile->second);
    std::ranges::move(blocks_, std::back_inserter(immortal<Blocks>()));
    blocks_.clear();
    grid_ = nullptr;
    profiler_ = nullptr;
    return true;
  }

  /// Starts a block if there is room, and gives a turn to those that are resident.
  void run_round() {
    if (const int room = free_places(launch_->device, occupancy_); low_ < high_ && room > 0) {
      // CUB's look-back spins on earlier blocks. In descending order they have not run, so the device's last
      // place goes to a block from the low end.
      const bool from_top = grid_->descending && room > 1;
      start(from_top ? --high_ : low_++);
      if (run(places_.size() - 1) || from_top) return;
    }
    for (std::size_t position = places_.size(); position-- > 0;) run(position);
  }

  void start(std::uint64_t index) {
    if (places_.size() == blocks_.size()) {
      auto& spare = immortal<Blocks>();
      if (spare.empty()) spare.push_back(std::make_unique<Block>());
      blocks_.emplace_back(std::move(spare.back()))->attach(*grid_);
      spare.pop_back();
    }
    blocks_[places_.size()]->start(
        index, before_ ? std::make_unique<BlockOrder>(*launch_, work(), before_, index) : nullptr);
    places_.push_back(take_place(launch_->device, occupancy_));
    ++state().activity;
  }

  /// Whether the resident block at `position` has ended.
  bool run(std::size_t position) {
    if (!blocks_[position]->run()) return false;
    if (BlockOrder* order = blocks_[position]->order()) follow(order->end());
    leave_place(launch_->device, occupancy_, std::exchange(places_[position], places_.back()));
    places_.pop_back();
    std::swap(blocks_[position], blocks_[places_.size()]);
    ++state().activity;
    return true;
  }

  std::shared_ptr<const Launch> launch_;
  int occupancy_;
  std::uint64_t low_ = 0;  // the blocks from here to `high_` have not started
  std::uint64_t high_;
  std::unique_ptr<Profiler> profiler_;
  std::unique_ptr<Grid> grid_;
  std::shared_ptr<const Clock> before_;
  Blocks blocks_;                    // the resident ones first
  std::vector<std::size_t> places_;  // the multiprocessor of each of those
};

}  // namespace

Grid::Grid(const Launch& launch, Profiler* profiler)
    : launch(launch),
      profiler(profiler),
      kernel(profiler != nullptr ? profiler->kernel() : *launch.kernel),
      descending(state().seed != 0 ? draw(2) == 1 : state().order == ThreadOrder::descending),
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

void Grid::resume() {
  resumed_seconds_ = thread_seconds();
  recent_allocations = {};  // they may have been freed meanwhile
}

void Grid::suspend(bool waits) {
  check_clock();
  computed_seconds_ = waits ? 0 : computed_seconds_ + thread_seconds() - resumed_seconds_;
}

void Grid::check_clock() const {
  if (std::chrono::duration<double>(computed_seconds_ + thread_seconds() - resumed_seconds_) >
      state().deadlock_time) {
    throw Failure(text("deadlock: a kernel is still running after ", state().deadlock_time.count(), " ms"),
                  cudaErrorLaunchTimeout);
  }
}

OperationPointer operation_for(std::shared_ptr<const Launch> launch) {
  return std::make_shared<KernelRun>(std::move(launch));
}

}  // namespace shardwright::emulator
