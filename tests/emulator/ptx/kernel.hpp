// SPDX-License-Identifier: MIT
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/limits.hpp"
#include "ptx/type.hpp"

namespace shardwright::emulator {

/// An index into a thread's registers. Literals and the addresses of variables have slots too.
/// The bits of a slot above the width of its register are garbage, so every reader truncates.
using Slot = std::uint32_t;
using Registers = std::uint64_t*;

/// The slots that every kernel has.
namespace slots {
inline constexpr Slot thread_index = 0;  // x, y, z, as are the next three
inline constexpr Slot block_extent = 3;
inline constexpr Slot block_index = 6;
inline constexpr Slot grid_extent = 9;
inline constexpr Slot lane = 12;
inline constexpr Slot warp = 13;
inline constexpr Slot lane_masks = 14;  // eq, lt, le, gt, ge
inline constexpr Slot dynamic_shared_bytes = 19;
inline constexpr Slot global_timer = 20;
inline constexpr Slot sink = 21;
inline constexpr Slot first_free = 22;
}  // namespace slots

enum class Space : std::uint8_t { generic, global, shared, local, parameter };

/// From the narrowest. An access without one is weak.
enum class Scope : std::uint8_t { none, cta, gpu, sys };

/// An instruction's part in the memory model.
struct Ordering {
  Scope scope = Scope::none;
  bool acquires : 1 = false;
  bool releases : 1 = false;
  bool returns_value : 1 = false;  ///< `ld` or `atom`. What `red` reads, it cannot acquire
  bool modifies : 1 = false;       ///< `atom` or `red`
  bool non_coherent : 1 = false;
  bool only_orders : 1 = false;  ///< a fence, or a barrier with no result
};

struct Instruction;
struct Thread;
class Module;

/// Executes one instruction for one thread. Returns the next, or null if the thread gives up its turn.
using Handler = const Instruction* (*)(const Instruction* self, Registers registers, Thread& thread);

struct Instruction {
  Handler execute = nullptr;
  /// In the order of the PTX, with vectors flattened.
  std::array<Slot, 6> operands{};
  /// Added to an address; for a branch, the distance to its target.
  std::int64_t offset = 0;
  Type type{};
  Type source_type{};
  /// Which form of the instruction this is; each handler gives it its own meaning.
  std::uint8_t variant = 0;
  std::uint8_t count = 0;
  Space space = Space::generic;
  Rounding rounding = Rounding::nearest_even;
  bool flush_subnormals = false;
  bool saturate = false;
  bool clamp_negative = false;
  /// Whether this load may be what a thread spins on.
  bool polls = false;
  Ordering ordering{};
};

/// A variable's place in its state space.
struct Region {
  std::uint32_t offset = 0;
  std::uint32_t size = 0;
};

/// The variables of one state space. They lie apart, so that an overrun of one does not land in the next.
struct Layout {
  static constexpr std::uint32_t gap_bytes = 64;

  std::vector<Region> regions;
  std::uint32_t extent = 0;
  std::uint32_t declared_bytes = 0;

  [[nodiscard]] std::uint32_t next_offset(std::uint32_t alignment) const {
    return (extent + gap_bytes + alignment - 1) / alignment * alignment;
  }

  std::uint32_t add(std::uint32_t size, std::uint32_t alignment) {
    const std::uint32_t offset = next_offset(alignment);
    regions.push_back({offset, size});
    extent = offset + size;
    declared_bytes += size;
    return offset;
  }

  [[nodiscard]] bool holds(std::uint64_t offset, std::uint32_t size) const {
    for (const Region& region : regions) {
      if (offset - region.offset < region.size && offset - region.offset + size <= region.size) return true;
    }
    return false;
  }
};

/// Where an instruction came from, for messages.
struct Origin {
  std::string_view opcode;
  std::uint32_t file = 0;
  std::uint32_t line = 0;
  /// Whether it is the first of those that one PTX instruction became.
  bool leads = false;
};

/// A parsed `.entry`, with the device functions that it calls expanded in place.
struct Kernel {
  Module* module = nullptr;
  std::string name;
  std::vector<Instruction> code;
  std::vector<Origin> origins;

  Slot slot_count = slots::first_free;
  std::vector<std::pair<Slot, std::uint64_t>> constants;
  /// The slots for the addresses of module variables, which differ between devices.
  std::vector<std::pair<Slot, std::string_view>> variables;
  bool reads_lane_registers = false;

  Layout parameters;
  Layout shared;
  Layout local;
  std::uint32_t dynamic_shared_offset = 0;
  unsigned max_threads = limits::threads_per_block;
  /// The blocks of `max_threads` that its launch bounds keep on a multiprocessor.
  unsigned least_blocks = 1;
};

}  // namespace shardwright::emulator
