// SPDX-License-Identifier: MIT
#pragma once

#include <bit>
#include <cstdint>
#include <span>

#include "ptx/thread.hpp"

/// The second half of the instructions that threads execute together. Their handlers only park the thread,
/// with `resume` at the instruction; the block calls these once all that take part have arrived.
namespace shardwright::emulator {

/// The set bits of a mask, as a range.
struct Lanes {
  std::uint32_t mask;

  [[nodiscard]] Lanes begin() const { return *this; }
  [[nodiscard]] static Lanes end() { return {0}; }
  unsigned operator*() const { return static_cast<unsigned>(std::countr_zero(mask)); }
  void operator++() { mask &= mask - 1; }
  bool operator==(const Lanes&) const = default;
};
inline Lanes lanes_of(std::uint32_t mask) { return {mask}; }

/// Every warp operation has its operands in these places; those it lacks are the sink.
enum WarpOperand : std::uint8_t {
  warp_result,
  warp_predicate,
  warp_value,
  warp_lane,
  warp_segment,
  warp_members
};

inline std::uint32_t member_mask(const Thread& thread) {
  return static_cast<std::uint32_t>(thread.registers[thread.resume->operands[warp_members]]);
}

/// The two need not be at the same place in the code.
inline bool same_warp_operation(const Thread& first, const Thread& second) {
  return first.resume->variant == second.resume->variant && member_mask(first) == member_mask(second);
}

/// Writes the results of the lanes `members` of the warp that starts at `lanes`.
void complete_warp_operation(Thread* lanes, std::uint32_t members);

bool same_barrier(const Thread& first, const Thread& second);

/// Writes the results of a reducing barrier. @pre Each thread is at the same barrier, or has exited.
void complete_block_barrier(std::span<Thread> threads);

}  // namespace shardwright::emulator
