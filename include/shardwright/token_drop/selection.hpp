// SPDX-License-Identifier: MIT
// The rule that draws a subset of a row's tokens, for the host and the GPU alike.
//
// Every undecided token tosses a coin. If the heads all fit the places that are left, they are kept;
// otherwise the tails are dropped. That repeats until none or all of the undecided tokens fit. No step
// favours a position, so every subset is equally likely. One Philox block is one toss of a group of 128
// tokens; once no more than that are undecided, they go on as one group, the finalists. A token's fate can be
// worked out again from the verdicts alone, so a row of any length needs no memory.
#pragma once

#include "shardwright/token_drop/philox.hpp"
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

/// A row's random bits. The counter is (group, layer * 2^16 + toss, row, step), and the key is the seed.
template <class Lanes>
class Coins {
 public:
  using Word = typename Lanes::Word;

  SHARDWRIGHT_HOST_DEVICE Coins(std::uint64_t seed, Index step) : generator_(seed), step_(spread(step)) {}

  template <class I>
  SHARDWRIGHT_HOST_DEVICE void move_to(const SampleTokens<I>& task, Index row) {
    layer_ = task.first_layer + row / task.indices.batch;
    row_ = spread(task.first_row + row % task.indices.batch);
  }

  /// Makes toss `number` for `groups[0]`, and for `groups[1]` too if `Pair`.
  template <bool Pair = false, class Tokens>
  [[gnu::always_inline]] SHARDWRIGHT_HOST_DEVICE void toss(int number, Tokens* groups) const {
    const Word second = spread(layer_ << 16 | (number & 0xffff));
    Word block[4] = {groups[0].number(), second, row_, step_};
    if constexpr (Pair) {
      Word other[4] = {groups[1].number(), second, row_, step_};
      generator_.scramble(block, other);
      groups[1].show(other);
    } else {
      generator_.scramble(block);
    }
    groups[0].show(block);
  }

 private:
  SHARDWRIGHT_HOST_DEVICE static Word spread(Index value) {
    return Word{} + static_cast<std::uint64_t>(value);
  }

  Philox<Lanes> generator_;
  Word step_;
  Word row_ = {};
  Index layer_ = 0;
};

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

/// A group of tokens in each lane, as sets of bits: word 0 has its first 64 tokens and word 1 the others.
template <class Lanes>
class Groups {
 public:
  using Word = typename Lanes::Word;

  /// Become the groups from `first` on, after the tosses that `selection` has judged.
  SHARDWRIGHT_HOST_DEVICE void replay(Index first, const Selection& selection, const Coins<Lanes>& coins) {
    number_ = Lanes::make([=](int lane) { return static_cast<std::uint64_t>(first + lane); });
    kept_[0] = kept_[1] = Word{};
    undecided_[0] = undecided_[1] = ~Word{};
    if (const Index rest = selection.length - first * group_tokens; rest < Lanes::count * group_tokens) {
      undecided_[0] = Lanes::make([=](int lane) { return lowest_bits(rest - lane * group_tokens); });
      undecided_[1] = Lanes::make([=](int lane) { return lowest_bits(rest - lane * group_tokens - 64); });
    }
    for (int past = 0; past < selection.tosses && Lanes::any(undecided_[0] | undecided_[1]); ++past) {
      coins.toss(selection.first_toss + past, this);
      settle((selection.verdicts >> past & 1U) != 0);
    }
  }

  SHARDWRIGHT_HOST_DEVICE Word number() const { return number_; }

  /// Takes the block of a toss: bit `i` of its word `w` is heads for token `32 * w + i`.
  [[gnu::always_inline]] SHARDWRIGHT_HOST_DEVICE void show(const Word (&block)[4]) {
    heads_[0] = undecided_[0] & ((block[0] & 0xffffffffU) | block[1] << 32);
    heads_[1] = undecided_[1] & ((block[2] & 0xffffffffU) | block[3] << 32);
  }

  /// How many undecided tokens the last toss gave heads.
  SHARDWRIGHT_HOST_DEVICE int heads() const { return Lanes::ones(heads_[0]) + Lanes::ones(heads_[1]); }

  SHARDWRIGHT_HOST_DEVICE void settle(bool heads_kept) {
    const std::uint64_t all_if_kept = 0 - std::uint64_t{heads_kept};
    kept_[0] |= heads_[0] & all_if_kept;
    kept_[1] |= heads_[1] & all_if_kept;
    undecided_[0] = heads_[0] ^ (undecided_[0] & all_if_kept);
    undecided_[1] = heads_[1] ^ (undecided_[1] & all_if_kept);
  }

  SHARDWRIGHT_HOST_DEVICE const Word& kept(int word) const { return kept_[word]; }
  SHARDWRIGHT_HOST_DEVICE const Word& undecided(int word) const { return undecided_[word]; }

 private:
  SHARDWRIGHT_HOST_DEVICE static std::uint64_t lowest_bits(Index count) {
    return count >= 64 ? ~std::uint64_t{0} : (std::uint64_t{1} << greater(count, 0)) - 1;
  }

  Word number_;
  Word kept_[2];
  Word undecided_[2];
  Word heads_[2];
};

/// The heads of the next toss, in groups whose state was not kept.
template <class Lanes>
SHARDWRIGHT_HOST_DEVICE int replayed_heads(Index first, const Selection& selection,
                                           const Coins<Lanes>& coins) {
  Groups<Lanes> groups;
  groups.replay(first, selection, coins);
  coins.toss(selection.next_toss(), &groups);
  return groups.heads();
}

/// Decides the last undecided tokens, which it knows by their number among them.
class Finalists {
 public:
  /// @pre `selection.has_finalists()`
  SHARDWRIGHT_HOST_DEVICE Finalists(const Selection& selection, const Coins<OneLane>& coins) {
    Selection last{selection.undecided, selection.places, selection.next_toss()};
    Groups<OneLane> group;
    group.replay(0, last, coins);
    while (!last.is_decided()) {
      coins.toss(last.next_toss(), &group);
      group.settle(last.judge(group.heads()));
    }
    low_ = group.kept(0) | (last.places == 0 ? 0 : group.undecided(0));
    high_ = group.kept(1) | (last.places == 0 ? 0 : group.undecided(1));
  }

  /// Those of `tokens` that are kept, if the first of them is finalist number `first`. There are more
  /// finalists than bits only if all share one fate, so the bits wrap round.
  SHARDWRIGHT_HOST_DEVICE std::uint64_t kept_of(std::uint64_t tokens, Index first) const {
    const bool upper = (first & 64) != 0;
    const Index shift = first & 63;
    return deposit((upper ? high_ : low_) >> shift | (upper ? low_ : high_) << 1 << (63 - shift), tokens);
  }

 private:
  /// Moves the lowest bits, in order, to the places of the mask's ones.
  SHARDWRIGHT_HOST_DEVICE static std::uint64_t deposit(std::uint64_t bits, std::uint64_t mask) {
    std::uint64_t placed = 0;
#if defined(__BMI2__) && !defined(__CUDA_ARCH__)
    asm("pdep %2, %1, %0" : "=r"(placed) : "r"(bits), "r"(mask));
#else
    for (; mask != 0; mask &= mask - 1, bits >>= 1) placed |= mask & (0 - mask) & (0 - (bits & 1U));
#endif
    return placed;
  }

  std::uint64_t low_;
  std::uint64_t high_;
};

}  // namespace shardwright::detail
