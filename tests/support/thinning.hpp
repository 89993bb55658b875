// SPDX-License-Identifier: MIT
// Which cases a thinned sweep runs. The tools take the seed from the commit, so every case gets its turn.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace testing {

/// Large sweeps keep one case in this many, if the environment asks: the sanitizer builds do.
inline int sweep_thinning() {
  const char* value = std::getenv("SHARDWRIGHT_TEST_THINNING");
  return value == nullptr ? 1 : std::max(1, std::atoi(value));
}

/// From the environment, which all ranks share. It is printed when it is first used.
inline unsigned sweep_seed() {
  static const unsigned seed = [] {
    const char* value = std::getenv("SHARDWRIGHT_TEST_SEED");
    const auto given = static_cast<unsigned>(value == nullptr ? 0 : std::strtoul(value, nullptr, 10));
    std::printf("SHARDWRIGHT_TEST_SEED=%u\n", given);
    std::fflush(stdout);
    return given;
  }();
  return seed;
}

/// For a sweep that draws its cases from one generator: which of `thinning` generators has its turn.
inline unsigned sweep_turn(int thinning) { return sweep_seed() % static_cast<unsigned>(thinning); }

/// For a sweep of `count` numbered cases: a `thinning`th of the numbers, and `extra` more. They are
/// consecutive, so a test may vary its cases by their remainders.
inline std::vector<unsigned> sweep_cases(unsigned count, int thinning, unsigned extra = 0) {
  std::vector<unsigned> numbers(std::min(count, count / static_cast<unsigned>(thinning) + extra));
  unsigned next = sweep_seed() % count;
  for (unsigned& number : numbers) number = next++ % count;
  return numbers;
}

}  // namespace testing
