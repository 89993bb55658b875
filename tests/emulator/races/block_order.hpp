// SPDX-License-Identifier: MIT
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "races/shadow.hpp"

namespace shardwright::emulator {

struct Launch;

/// Follows the causality order of PTX's memory model through one block: barriers, fences, and release and
/// acquire patterns whose scopes include both threads.
class BlockOrder {
 public:
  /// `before` is what the whole launch follows.
  BlockOrder(const Launch& launch, const Work& work, std::shared_ptr<const Clock> before,
             std::uint64_t block);

  /// `position` is the instruction's. @throws Failure for a race.
  void access(unsigned thread, std::size_t position, Space space, std::uint64_t address, unsigned size,
              bool writes);
  void fence(unsigned thread, const Ordering& ordering);
  void pass_warp_barrier(unsigned first_thread, std::uint32_t lanes);
  void pass_barrier();

  /// All that follows from the launch's end, as far as this block's threads know.
  [[nodiscard]] Clock end();

 private:
  using ClockPointer = std::shared_ptr<const Clock>;
  using ByScope = std::array<ClockPointer, 4>;

  struct ThreadOrder {
    std::uint32_t releases = 0;
    /// Null while it is the block's.
    ClockPointer known;
    /// What it knew at its last fence of each scope.
    ByScope fenced;
    /// What its relaxed reads have seen, by the scope of the fence that would acquire it.
    ByScope seen;
    /// So that a spin loop joins a clock once.
    ClockPointer last_acquired;
  };

  [[nodiscard]] Epoch epoch_of(unsigned thread) const;
  [[nodiscard]] const ClockPointer& known_to(unsigned thread) const;
  /// Ends the thread's epoch, and returns all that has then happened before it.
  ClockPointer release(unsigned thread);
  void acquire_from(const Cell& cell, const Access& read, bool at_once);
  void release_to(Cell& cell, const Access& write, const Ordering& ordering);

  const Launch& launch_;
  Epoch epoch_;  // but for the thread and its releases
  ClockPointer before_;
  ClockPointer known_;
  std::vector<ThreadOrder> threads_;
  std::vector<Cell> shared_;
};

}  // namespace shardwright::emulator
