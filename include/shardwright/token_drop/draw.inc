// SPDX-License-Identifier: MIT
// The tosses of selection.hpp, in any number of lanes. It is included once for the GPU, and once for each
// width of the host's vectors.

#include "shardwright/token_drop/philox.inc"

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
    if constexpr (has_pdep) {
#if defined(__x86_64__) && !defined(__NVCC__)
      asm("pdep %2, %1, %0" : "=r"(placed) : "r"(bits), "r"(mask));
#endif
    } else {
      for (; mask != 0; mask &= mask - 1, bits >>= 1) placed |= mask & (0 - mask) & (0 - (bits & 1U));
    }
    return placed;
  }

  std::uint64_t low_;
  std::uint64_t high_;
};
