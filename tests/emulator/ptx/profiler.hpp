// SPDX-License-Identifier: MIT
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "emulator.hpp"
#include "ptx/thread.hpp"

namespace shardwright::emulator {

/// Watches one launch. Threads run one at a time, so it puts a warp's accesses together afterwards: the n-th
/// time that its lanes execute an instruction is one access.
class Profiler {
 public:
  explicit Profiler(const Launch& launch);

  /// The launch's kernel, with each instruction reporting here before it executes.
  [[nodiscard]] const Kernel& kernel() const { return watched_; }
  /// @pre The launch has ended.
  void add_to(Profile& profile) const;

 private:
  struct Access {
    Space space = Space::global;
    bool stores = false;
    unsigned bytes = 0;
    /// By lane.
    std::map<unsigned, std::uint64_t> addresses;
  };
  struct Watch {
    std::unordered_map<std::size_t, unsigned> executions;
    /// The registers that wait for loads from global memory, and the bytes of those loads.
    std::unordered_set<Slot> awaited;
    double pending = 0;
    /// Over the loads that the thread has waited for together: the sum of their bytes, and of the squares.
    double bytes = 0;
    double squares = 0;

    void wait();
  };

  static const Instruction* observe(const Instruction* self, Registers registers, Thread& thread);
  void note(std::size_t position, const std::uint64_t* registers);
  [[nodiscard]] std::size_t bytes_in_flight() const;

  const Launch& launch_;
  Kernel watched_;
  std::size_t instructions_ = 0;
  /// By the thread's number in the grid.
  std::unordered_map<std::uint64_t, Watch> watches_;
  /// Each block and global address that it has loaded.
  std::set<std::pair<std::uint64_t, std::uint64_t>> loaded_;
  /// By block, warp, instruction and execution.
  std::map<std::tuple<std::uint64_t, unsigned, std::size_t, unsigned>, Access> accesses_;
};

}  // namespace shardwright::emulator
