// SPDX-License-Identifier: MIT
// The rule that draws a subset of a row's tokens, for the host and the GPU alike.
//
// Every undecided token tosses a coin. If the heads all fit the places that are left, they are kept;
// otherwise the tails are dropped. That repeats until none or all of the undecided tokens fit. No step
// favours a position, so every subset is equally likely. One Philox block is one toss of a group of 128
// tokens; once no more than that are undecided, they go on as one group, the finalists. A token's fate can be
// worked out again from the verdicts alone, so a row of any length needs no memory.
#pragma once

#include "shardwright/token_drop/tasks.hpp"

namespace shardwright::detail {

inline constexpr Index group_tokens = 128;

// What a counter has room for.
inline constexpr Index most_drawn_layers = Index{1} << 16;
inline constexpr Index most_drawn_rows = Index{1} << 32;
inline constexpr Index most_drawn_steps = Index{1} << 32;

/// The step that a task draws for, or -1 if its offset takes it out of range.
template <class I>
SHARDWRIGHT_HOST_DEVICE Index step_of(const SampleTokens<I>& task, Fault* fault) {
  const Index offset = task.step_offset == nullptr ? 0 : *task.step_offset;
  if (offset >= -task.step && offset < most_drawn_steps - task.step) return task.step + offset;
  report(fault, task.step_message, task.step, offset);
  return -1;
}

/// The counts and verdicts of one attempt at a row. An attempt that has too many undecided tokens when its
/// verdicts fill their word is rejected, and the next starts afresh: breaking the tie by position is a bias.
struct Selection {
  Index length;
  Index places;
  int first_toss = 0;
  Index undecided = length;
  int tosses = 0;
  std::uint64_t verdicts = 0;  ///< bit `t`: the heads of toss `t` were kept

  SHARDWRIGHT_HOST_DEVICE bool is_decided() const { return places == 0 || places == undecided; }
  SHARDWRIGHT_HOST_DEVICE bool has_finalists() const { return undecided <= group_tokens || is_decided(); }
  SHARDWRIGHT_HOST_DEVICE int next_toss() const { return first_toss + tosses; }
  SHARDWRIGHT_HOST_DEVICE Selection next_attempt(Index count) const { return {length, count, next_toss()}; }

  /// Whether the heads are kept.
  SHARDWRIGHT_HOST_DEVICE bool judge(Index heads) {
    const bool fit = heads <= places;
    const Index kept = heads * fit;  // no branch, since the verdicts are random
    places -= kept;
    undecided = heads + (undecided - 2 * heads) * fit;
    verdicts |= std::uint64_t{fit} << (tosses++ & 63);  // only finalists, who are never replayed, can pass 64
    return fit;
  }
};

inline constexpr bool has_pdep = false;
#include "shardwright/token_drop/draw.inc"

}  // namespace shardwright::detail
