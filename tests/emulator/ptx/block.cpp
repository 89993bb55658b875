// SPDX-License-Identifier: MIT
#include "ptx/block.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "core/state.hpp"
#include "ptx/module.hpp"
#include "ptx/synchronization_instructions.hpp"

namespace shardwright::emulator {
namespace {

using limits::warp_size;
using Status = Thread::Status;

Extents unflatten(std::uint64_t index, const Extents& extents) {
  return {static_cast<unsigned>(index % extents[0]), static_cast<unsigned>(index / extents[0] % extents[1]),
          static_cast<unsigned>(index / extents[0] / extents[1])};
}

std::string coordinates(const Extents& index) {
  return text("(", index[0], ", ", index[1], ", ", index[2], ")");
}

}  // namespace

void Block::attach(Grid& grid) {
  grid_ = &grid;
  const Extents& extents = grid.launch.block;
  thread_count_ = grid.launch.threads();
  if (extents != indexed_extents_) {
    indexed_extents_ = extents;
    thread_indices_.resize(thread_count_);
    for (unsigned index = 0; index < thread_count_; ++index)
      thread_indices_[index] = unflatten(index, extents);
  }
  if (threads_.size() < thread_count_) threads_.resize(thread_count_);
  for (unsigned index = 0; index < thread_count_; ++index) threads_[index].registers = nullptr;
  frame_words_ = grid.kernel.slot_count + (grid.kernel.local.extent + 7) / 8;
  if (frames_.size() < frame_words_ * thread_count_) frames_.resize(frame_words_ * thread_count_);
  free_frames_.clear();
  used_frames_ = 0;
}

void Block::start(std::uint64_t index, std::unique_ptr<BlockOrder> order) {
  order_ = std::move(order);
  index_ = unflatten(index, grid_->launch.grid);
  shared_.assign(grid_->shared.extent, std::byte{poison_byte});
  live_threads_ = thread_count_;
  warps_.clear();
  for (unsigned first = 0; first < thread_count_; first += warp_size) {
    const std::uint32_t lanes = ~0U >> (warp_size - std::min(warp_size, thread_count_ - first));
    warps_.push_back({.live = lanes, .runnable = lanes});
  }
}

bool Block::run() {
  global_polls_ = 0;
  const auto warp_count = static_cast<unsigned>(warps_.size());
  while (global_polls_ < global_polls_per_turn) {
    const unsigned first = draw(warp_count);
    for (unsigned turn = 0; turn < warp_count; ++turn)
      run_warp((first + (grid_->descending ? warp_count - 1 - turn : turn)) % warp_count);
    if (live_threads_ == 0) return true;
    if (std::ranges::all_of(warps_, [](const Warp& warp) { return warp.runnable == 0; })) complete_barrier();
  }
  return false;
}

void Block::run_warp(unsigned warp_index) {
  Warp& warp = warps_[warp_index];
  bool spinning = false;
  while (warp.runnable != 0 && !spinning) {
    for (std::uint32_t lanes = warp.runnable; lanes != 0;) {
      const auto lane =
          static_cast<unsigned>(grid_->descending ? 31 - std::countl_zero(lanes) : std::countr_zero(lanes));
      const std::uint32_t bit = 1U << lane;
      lanes ^= bit;
      const unsigned index = warp_index * warp_size + lane;
      run_thread(index);
      Thread& thread = threads_[index];
      if (thread.status == Status::runnable) {
        spinning = true;
        continue;
      }
      warp.runnable ^= bit;
      if (thread.status == Status::at_warp_operation) {
        warp.at_warp_operation |= bit;
      } else if (thread.status == Status::exited) {
        warp.live ^= bit;
        --live_threads_;
        free_frames_.push_back(std::exchange(thread.registers, nullptr));
      }
    }
    if (warp.at_warp_operation != 0) {
      const std::uint32_t released = complete_warp_operations(warp_index);
      warp.at_warp_operation ^= released;
      warp.runnable |= released;
    }
  }
}

inline void Block::run_thread(unsigned index) {
  Thread& thread = threads_[index];
  if (thread.registers == nullptr) begin_thread(index);
  Registers registers = thread.registers;
  const Instruction* position = thread.resume;
  try {
    while (position != nullptr) position = proceed(position, registers, thread);
  } catch (const Failure& failure) {
    fail(failure, index, thread.resume);
  }
}

inline void Block::begin_thread(unsigned index) {
  const Kernel& kernel = grid_->kernel;
  Registers registers = take_frame();
  auto* local = reinterpret_cast<std::byte*>(registers + kernel.slot_count);
  if (kernel.local.extent != 0) std::memset(local, poison_byte, kernel.local.extent);
  threads_[index] = {registers, kernel.code.data(), grid_,        shared_.data(),
                     local,     &global_polls_,     order_.get(), index};
  for (Slot axis = 0; axis < 3; ++axis) {
    registers[slots::thread_index + axis] = thread_indices_[index][axis];
    registers[slots::block_index + axis] = index_[axis];
  }
  if (kernel.reads_lane_registers) {
    const std::uint32_t own = 1U << index % warp_size;
    const std::uint32_t below = own - 1;
    registers[slots::lane] = index % warp_size;
    registers[slots::warp] = index / warp_size;
    std::ranges::copy(std::array{own, below, below | own, ~(below | own), ~below},
                      registers + slots::lane_masks);
  }
}

inline Registers Block::take_frame() {
  if (!free_frames_.empty()) {
    Registers frame = free_frames_.back();
    free_frames_.pop_back();
    return frame;
  }
  Registers frame = &frames_[used_frames_++ * frame_words_];
  for (const auto& [slot, value] : grid_->constants) frame[slot] = value;
  return frame;
}

std::uint32_t Block::complete_warp_operations(unsigned warp_index) {
  const Warp& warp = warps_[warp_index];
  const unsigned first = warp_index * warp_size;
  Thread* const lanes = &threads_[first];
  std::uint32_t released = 0;
  for (std::uint32_t waiting = warp.at_warp_operation; waiting != 0;) {
    const Thread& leader = lanes[std::countr_zero(waiting)];
    std::uint32_t arrived = 0;
    for (const unsigned lane : lanes_of(waiting)) {
      if (same_warp_operation(leader, lanes[lane])) arrived |= 1U << lane;
    }
    waiting ^= arrived;
    if (const std::uint32_t strays = arrived & ~member_mask(leader); strays != 0) {
      fail(Failure("a lane is not in the mask of its own warp operation"), first + std::countr_zero(strays),
           leader.resume);
    }
    if (arrived != (member_mask(leader) & warp.live)) continue;
    complete_warp_operation(lanes, arrived);
    released |= arrived;
  }
  for (const unsigned lane : lanes_of(released)) lanes[lane].pause(Status::runnable, lanes[lane].resume + 1);
  return released;
}

void Block::complete_barrier() {
  const std::span<Thread> threads(threads_.data(), thread_count_);
  const Thread* leader = nullptr;
  for (unsigned index = 0; index < thread_count_; ++index) {
    const Thread& thread = threads[index];
    if (thread.status == Status::exited) continue;
    if (thread.status == Status::at_warp_operation) {
      fail(Failure("deadlock: a warp operation waits for lanes that never reach it"), index, thread.resume);
    }
    if (leader == nullptr) leader = &thread;
    if (!same_barrier(*leader, thread)) {
      fail(Failure("the threads of a block wait at different barriers"), index, thread.resume);
    }
  }
  complete_block_barrier(threads);
  if (order_) order_->pass_barrier();
  for (Thread& thread : threads) {
    if (thread.status != Status::exited) thread.pause(Status::runnable, thread.resume + 1);
  }
  for (Warp& warp : warps_) warp.runnable = warp.live;
}

std::string Block::describe(unsigned thread_index, const Instruction* position) const {
  const Kernel& kernel = grid_->kernel;
  const Origin& origin = kernel.origins[static_cast<std::size_t>(position - kernel.code.data())];
  return text("\n  at ", origin.opcode, " ", kernel.module->locate(origin), "\n  in ", kernel.name,
              "\n  on device ", grid_->launch.device, ", block ", coordinates(index_), ", thread ",
              coordinates(thread_indices_[thread_index]));
}

std::string Block::describe_wait() const {
  const auto warp = std::ranges::find_if(warps_, [](const Warp& each) { return each.runnable != 0; });
  const auto index = static_cast<unsigned>(warp - warps_.begin()) * warp_size + *lanes_of(warp->runnable);
  return describe(index, threads_[index].resume - 1);
}

void Block::fail(const Failure& failure, unsigned thread_index, const Instruction* position) const {
  throw Failure(failure.what() + describe(thread_index, position), failure.code);
}

}  // namespace shardwright::emulator
