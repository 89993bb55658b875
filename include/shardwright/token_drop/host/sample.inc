// SPDX-License-Identifier: MIT
// Draws the rows of a task, in vectors of `vector_bytes`. See kernels/host/widths.hpp.

inline constexpr bool has_pdep = vector_bytes > 16;
#include "shardwright/token_drop/draw.inc"

/// OneLane, in a vector of `Size` bytes.
template <Index Size>
struct VectorLanes {
  using Word = typename VectorOf<std::uint64_t, Size>::Type;
  static constexpr int count = Size / 8;

  template <class Value>
  SHARDWRIGHT_HOST_DEVICE static Word make(const Value& value) {
    Word word = {};
    SHARDWRIGHT_UNROLL
    for (int lane = 0; lane < count; ++lane) word[lane] = value(lane);
    return word;
  }

  /// g++ makes three multiplications of the plain form.
  [[gnu::always_inline]] SHARDWRIGHT_HOST_DEVICE static Word product(Word word, std::uint32_t factor) {
    const Word factors = Word{} + factor;
#if defined(__SSE2__)
    if constexpr (Size > 16 || compiled_for_avx)
      asm("vpmuludq %2, %1, %0" : "=v"(word) : "v"(word), "v"(factors));
    else
      asm("pmuludq %1, %0" : "+x"(word) : "x"(factors));
#else
    word = (word & 0xffffffffU) * factors;
#endif
    return word;
  }

  [[gnu::always_inline]] SHARDWRIGHT_HOST_DEVICE static bool any(Word word) {
    std::uint64_t all = 0;
    SHARDWRIGHT_UNROLL
    for (int lane = 0; lane < count; ++lane) all |= word[lane];
    return all != 0;
  }

  [[gnu::always_inline]] SHARDWRIGHT_HOST_DEVICE static int ones(const Word& word) {
    int total = 0;
    SHARDWRIGHT_UNROLL
    for (int lane = 0; lane < count; ++lane) total += OneLane::ones(word[lane]);
    return total;
  }
};

template <class Lanes, class I>
void sample_row(const SampleTokens<I>& task, const Coins<Lanes>& coins, const Coins<OneLane>& final_coins,
                IndexRow<I> row) {
  constexpr Index part_tokens = Lanes::count * group_tokens;
  Groups<Lanes> state[remembered_tokens / part_tokens + 1];  // the last serves each later part in turn
  const Index parts = ceil_div(task.indices.length, part_tokens);
  const Index near = lesser(parts, remembered_tokens / part_tokens);
  Selection selection{task.indices.length, task.indices.count};
  for (;; selection = selection.next_attempt(task.indices.count)) {
    for (Index part = 0; part < near; ++part) state[part].replay(part * Lanes::count, selection, coins);
    while (!selection.has_finalists() && selection.tosses < task.most_tosses) {
      for (Index part = 0; part + 1 < near; part += 2)
        coins.template toss<true>(selection.next_toss(), state + part);
      if (near % 2 == 1) coins.toss(selection.next_toss(), state + near - 1);
      Index heads = 0;
      for (Index part = 0; part < near; ++part) heads += state[part].heads();
      for (Index part = near; part < parts; ++part)
        heads += replayed_heads(part * Lanes::count, selection, coins);
      const bool kept = selection.judge(heads);
      for (Index part = 0; part < near; ++part) state[part].settle(kept);
    }
    if (selection.has_finalists()) break;
  }

  const Finalists finalists(selection, final_coins);
  IndexWriter<I> writer(row);
  for (Index part = 0, passed = 0; part < parts; ++part) {
    Groups<Lanes>& groups = state[lesser(part, near)];
    if (part >= near) groups.replay(part * Lanes::count, selection, coins);
    for (int lane = 0; lane < Lanes::count; ++lane) {
      SHARDWRIGHT_UNROLL
      for (int word = 0; word < 2; ++word) {
        const std::uint64_t undecided = groups.undecided(word)[lane];
        writer.template add<lesser(vector_bytes, 32)>(
            groups.kept(word)[lane] | finalists.kept_of(undecided, passed),
            part * part_tokens + lane * group_tokens + Index{word} * 64);
        passed += OneLane::ones(undecided);
      }
    }
  }
}

template <class I>
void sample_rows(Lines, const SampleTokens<I>& task, Index step) {
  Coins<VectorLanes<vector_bytes>> coins(task.seed, step);
  Coins<OneLane> final_coins(task.seed, step);
  for (Index row = 0; row < task.indices.rows(); ++row) {
    coins.move_to(task, row);
    final_coins.move_to(task, row);
    sample_row(task, coins, final_coins, task.indices.row(row));
  }
}
