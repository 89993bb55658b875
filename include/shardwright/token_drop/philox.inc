// SPDX-License-Identifier: MIT
// Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw (2011). It is part of draw.inc.

/// How many blocks are worked on at once. A `Word` has a 64-bit integer for each of them.
struct OneLane {
  using Word = std::uint64_t;
  static constexpr int count = 1;

  /// Lane `i` holds `value(i)`.
  template <class Value>
  SHARDWRIGHT_HOST_DEVICE static Word make(const Value& value) {
    return value(0);
  }
  /// Of each lane's lower half and `factor`, in full.
  SHARDWRIGHT_HOST_DEVICE static Word product(Word word, std::uint32_t factor) {
    return Word{static_cast<std::uint32_t>(word)} * factor;
  }
  SHARDWRIGHT_HOST_DEVICE static bool any(Word word) { return word != 0; }
  SHARDWRIGHT_HOST_DEVICE static int ones(Word word) {
#if defined(__CUDA_ARCH__)
    return __popcll(word);
#else
    return __builtin_popcountll(word);
#endif
  }
};

/// Holds the keys of all rounds, spread over the lanes.
template <class Lanes>
class Philox {
 public:
  using Word = typename Lanes::Word;

  /// The key's first word is the lower half of `key`.
  SHARDWRIGHT_HOST_DEVICE explicit Philox(std::uint64_t key) {
    for (std::uint32_t round = 0; round < rounds; ++round) {
      keys_[round][0] = Word{} + (static_cast<std::uint32_t>(key) + round * 0x9E3779B9U);
      keys_[round][1] = Word{} + (static_cast<std::uint32_t>(key >> 32) + round * 0xBB67AE85U);
    }
  }

  /// Turns counters into their blocks. Only the lower half of each lane counts, before and after. The rounds
  /// of one block wait for each other, so several blocks together take less time than in turn.
  template <int Round = 0, class... Blocks>
  [[gnu::always_inline]] SHARDWRIGHT_HOST_DEVICE void scramble(Blocks&... blocks) const {
    (mix(blocks, keys_[Round]), ...);
    if constexpr (Round + 1 < rounds) scramble<Round + 1>(blocks...);
  }

 private:
  static constexpr int rounds = 10;

  [[gnu::always_inline]] SHARDWRIGHT_HOST_DEVICE static void mix(Word (&block)[4], const Word (&key)[2]) {
    const Word first = Lanes::product(block[0], 0xD2511F53U);
    const Word second = Lanes::product(block[2], 0xCD9E8D57U);
    block[0] = (second >> 32) ^ (block[1] ^ key[0]);
    block[1] = second;
    block[2] = (first >> 32) ^ (block[3] ^ key[1]);
    block[3] = first;
  }

  Word keys_[rounds][2];
};
