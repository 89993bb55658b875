// SPDX-License-Identifier: MIT
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "core/memory.hpp"
#include "ptx/kernel.hpp"
#include "ptx/launch.hpp"

namespace shardwright::emulator {

class BlockOrder;
class Profiler;

/// What the blocks of one running launch share.
struct Grid {
  Grid(const Launch& launch, Profiler* profiler);

  /// Counts a taken branch. @throws Failure once the kernel has computed for longer than the deadlock time.
  void count_branch() {
    if (++branches % branches_per_clock_check == 0) check_clock();
  }

  /// Around each stretch in which it runs. A kernel that `waits` has not been computing.
  void resume();
  void suspend(bool waits);

  const Launch& launch;
  /// Null unless the device is being profiled.
  Profiler* profiler;
  const Kernel& kernel;
  bool descending;
  /// What every thread's registers start with.
  std::vector<std::pair<Slot, std::uint64_t>> constants;
  /// The kernel's shared variables and the launch's dynamic shared memory.
  Layout shared;
  /// The allocation that each instruction touched last, so that few accesses need a search.
  std::array<Allocation, 16> recent_allocations{};
  std::uint32_t branches = 0;

 private:
  static constexpr std::uint32_t branches_per_clock_check = 1U << 18;
  void check_clock() const;
  double resumed_seconds_ = 0;
  double computed_seconds_ = 0;  // before that
};

/// One CUDA thread, as the handlers see it.
struct Thread {
  enum class Status : std::uint8_t { runnable, at_warp_operation, at_barrier, exited };

  /// Ends the thread's turn. It goes on at `position`, or after it if that is where it waits.
  const Instruction* pause(Status new_status, const Instruction* position) {
    status = new_status;
    resume = position;
    return nullptr;
  }

  /// Null until the thread's first turn.
  Registers registers = nullptr;
  /// While the thread runs, the instruction that it is executing.
  const Instruction* resume = nullptr;
  Grid* grid = nullptr;
  std::byte* shared = nullptr;
  std::byte* local = nullptr;
  /// The block's count of reads that may be waiting for another block.
  std::uint32_t* global_polls = nullptr;
  /// Null unless races are detected.
  BlockOrder* order = nullptr;
  /// In its block.
  unsigned index = 0;
  std::uint8_t polls = 0;
  Status status = Status::runnable;
  bool carry = false;
};

/// Executes `position`. A handler that ends with this jumps straight to the next one, which the processor
/// predicts better than one central loop. A taken branch must return instead, so that the stack stays
/// bounded.
inline const Instruction* proceed(const Instruction* position, Registers registers, Thread& thread) {
  thread.resume = position;
  return position->execute(position, registers, thread);
}

/// A block that has polled global memory so often lets other blocks run.
inline constexpr std::uint32_t global_polls_per_turn = 2048;

/// Goes on after an instruction that may be part of a spin loop, now and then letting other threads run
/// first.
inline const Instruction* continue_after_poll(const Instruction* self, Thread& thread, bool global) {
  constexpr unsigned polls_per_turn = 16;
  if (global) ++*thread.global_polls;
  return ++thread.polls % polls_per_turn == 0 ? thread.pause(Thread::Status::runnable, self + 1) : self + 1;
}

}  // namespace shardwright::emulator
