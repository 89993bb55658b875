// SPDX-License-Identifier: MIT
// The draw of kept tokens, one token at a time, and the statistics that test draws. It shares no code with
// the library.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

namespace testing::reference {

using Block = std::array<std::uint32_t, 4>;
using Tokens = std::vector<std::int32_t>;

inline Block philox(Block block, std::uint64_t key) {
  auto low = static_cast<std::uint32_t>(key);
  auto high = static_cast<std::uint32_t>(key >> 32);
  for (int round = 0; round < 10; ++round, low += 0x9E3779B9U, high += 0xBB67AE85U) {
    const std::uint64_t p = std::uint64_t{0xD2511F53U} * block[0];
    const std::uint64_t q = std::uint64_t{0xCD9E8D57U} * block[2];
    block = {static_cast<std::uint32_t>(q >> 32) ^ block[1] ^ low, static_cast<std::uint32_t>(q),
             static_cast<std::uint32_t>(p >> 32) ^ block[3] ^ high, static_cast<std::uint32_t>(p)};
  }
  return block;
}

struct DrawnRow {
  std::uint64_t seed;
  std::uint32_t step, row, layer;
};

inline Tokens draw(const DrawnRow& at, int length, int count, int most_tosses = 64) {
  const auto wanted = static_cast<std::size_t>(count);
  Tokens kept;
  Tokens undecided;
  Tokens finalists;
  std::uint32_t toss = 0;
  const auto is_decided = [&] { return kept.size() == wanted || kept.size() + undecided.size() == wanted; };
  const auto play = [&] {
    Tokens heads;
    Tokens tails;
    Block block = {};
    std::uint32_t group = ~0U;
    for (const std::int32_t token : undecided) {
      const auto coin = static_cast<std::uint32_t>(
          finalists.empty() ? token
                            : std::find(finalists.begin(), finalists.end(), token) - finalists.begin());
      if (coin / 128 != group) block = philox({coin / 128, at.layer << 16 | toss, at.row, at.step}, at.seed);
      group = coin / 128;
      ((block[coin / 32 % 4] >> coin % 32 & 1U) != 0 ? heads : tails).push_back(token);
    }
    ++toss;
    if (kept.size() + heads.size() > wanted) return heads;
    kept.insert(kept.end(), heads.begin(), heads.end());
    return tails;
  };
  do {
    kept.clear();
    undecided.resize(static_cast<std::size_t>(length));
    std::iota(undecided.begin(), undecided.end(), 0);
    for (int i = 0; i < most_tosses && undecided.size() > 128 && !is_decided(); ++i) undecided = play();
  } while (undecided.size() > 128 && !is_decided());
  finalists = undecided;
  while (!is_decided()) undecided = play();
  if (kept.size() < wanted) kept.insert(kept.end(), undecided.begin(), undecided.end());
  std::sort(kept.begin(), kept.end());
  return kept;
}

/// Chi-square statistics, as standard deviations from their means.
struct Uniformity {
  double positions;
  double pairs;  ///< of what the positions' counts leave unexplained
};

/// Counts within a subset are not independent, so each sum of squares is divided by its own exact variance.
inline Uniformity uniformity(const Tokens& rows, std::size_t length, std::size_t count) {
  std::vector<double> singles(length);
  std::vector<double> pairs(length * length);
  for (const std::int32_t* row = rows.data(); row != rows.data() + rows.size(); row += count) {
    for (std::size_t i = 0; i < count; ++i) {
      singles[static_cast<std::size_t>(row[i])] += 1;
      double* with_earlier = &pairs[static_cast<std::size_t>(row[i]) * length];
      for (std::size_t j = 0; j < i; ++j) with_earlier[row[j]] += 1;
    }
  }
  const auto n = static_cast<double>(length);
  const auto k = static_cast<double>(count);
  double expected[5] = {static_cast<double>(rows.size()) / k};  // rows that hold so many given tokens
  for (int i = 0; i < 4; ++i) expected[i + 1] = expected[i] * (k - i) / (n - i);
  double of_singles = 0;
  double of_pairs = 0;
  for (std::size_t i = 0; i < length; ++i) {
    of_singles += std::pow(singles[i] - expected[1], 2);
    for (std::size_t j = 0; j < i; ++j) of_pairs += std::pow(pairs[i * length + j] - expected[2], 2);
  }
  of_pairs -= of_singles * (k - 1) * (k - 1) / (n - 2);
  const auto deviations = [](double chi_square, double freedom) {
    return std::abs(chi_square - freedom) / std::sqrt(2 * freedom);
  };
  return {deviations(of_singles / (expected[1] - expected[2]), n - 1),
          deviations(of_pairs / (expected[2] - 2 * expected[3] + expected[4]), n * (n - 3) / 2)};
}

}  // namespace testing::reference
