// SPDX-License-Identifier: MIT
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "ptx/kernel.hpp"
#include "races/clock.hpp"

/// What the race detector remembers of memory: the accesses that a later one could still race with.
namespace shardwright::emulator {

inline constexpr unsigned cell_bytes = 16;

/// Who makes an access.
struct Agent {
  Epoch epoch;
  int device = 0;

  /// The narrowest scope that includes both.
  [[nodiscard]] Scope scope_with(const Agent& other) const {
    return epoch.shares_block(other.epoch) ? Scope::cta : device == other.device ? Scope::gpu : Scope::sys;
  }
};

struct Access {
  Agent agent;
  /// The instruction; or, without a kernel, the name of the call.
  const Kernel* kernel = nullptr;
  std::size_t position = 0;
  const char* call = nullptr;
  /// A bit for each byte of the cell.
  std::uint16_t bytes = 0;
  bool writes = false;
  Scope scope = Scope::none;
};

/// What a thread that acquires the present value of some bytes comes to know.
struct Release {
  Agent agent;
  std::uint16_t bytes = 0;
  Scope scope = Scope::none;
  std::shared_ptr<const Clock> clock;
};

struct Cell {
  /// Adds `access`, which follows all that `known` covers. With `in_program_order` it also follows its own
  /// thread, and its block's last barrier. @throws Failure if it races with an earlier one.
  void record(const Access& access, const Clock& known, bool in_program_order = true);

  std::vector<Access> accesses;
  std::vector<Release> releases;
};

inline std::uint16_t bytes_of_cell(std::uint64_t address, std::size_t size) {
  return static_cast<std::uint16_t>(((1U << size) - 1) << address % cell_bytes);
}

Cell& global_cell(std::uint64_t address);
void forget_accesses(std::uint64_t address = 0, std::size_t size = SIZE_MAX);

/// Records what the running operation, which is no kernel, does to device or pinned memory.
/// @throws Failure if that is a race.
void record_access(const char* call, const void* pointer, std::size_t size, bool writes);

}  // namespace shardwright::emulator
