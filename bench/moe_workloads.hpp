// SPDX-License-Identifier: MIT
// What a `moe/*` name stands for. moe_workloads.py reads the same names.
#pragma once

#include <cmath>
#include <cstdint>
#include <regex>
#include <stdexcept>

#include "measure.hpp"

namespace bench {

/// A name is `moe/KIND/tTOKENS/kTOP_K`, on 2 ranks. `route` sorts a rank's slots by expert under a capacity.
/// `roundtrip` routes, dispatches bfloat16 tokens and combines; its experts are the identity and its weights
/// 1 / k, so the tokens must come back. `skewed` is that with 7 tokens in 8 going to the first 8 experts.
struct MoeWorkload {
  static constexpr int experts = 64;
  static constexpr long hidden = 2048;

  std::string name;
  std::string kind;
  long tokens = 0;
  int top_k = 0;

  explicit MoeWorkload(const std::string& text) : name(text) {
    std::smatch parts;
    if (!std::regex_match(text, parts, std::regex(R"(moe/(route|roundtrip|skewed)/t(64|4096)/k([28]))")))
      throw std::invalid_argument("no such workload: " + text);
    kind = parts[1];
    tokens = std::stol(parts[2]);
    top_k = std::stoi(parts[3]);
  }

  long slots() const { return tokens * top_k; }
  long capacity() const { return (5 * slots() + 4L * experts - 1) / (4L * experts); }
  /// The size of a Buffer of so many rows.
  static long floats(long rows) { return rows * hidden / 2; }

  /// A token's experts are distinct.
  std::vector<std::int32_t> ids(int rank) const {
    std::vector<std::int32_t> all;
    for (long token = 0; token < tokens; ++token) {
      std::uint32_t hash = static_cast<std::uint32_t>(rank * tokens + token + 1) * 2654435761U;
      hash = (hash ^ hash >> 15) * 73244475U;
      hash ^= hash >> 13;
      const std::uint32_t among = kind == "skewed" && hash >> 29 != 0 ? 8 : experts;
      for (std::uint32_t j = 0; j < static_cast<std::uint32_t>(top_k); ++j)
        all.push_back(static_cast<std::int32_t>((hash + j * (hash >> 8 | 1)) % among));
    }
    return all;
  }

  std::vector<float> weights() const {
    return std::vector(static_cast<std::size_t>(slots()), 1 / static_cast<float>(top_k));
  }

  void fill(const Buffer& x, int rank) const {
    for (long i = 0; i < tokens * hidden; ++i) {
      const auto bits = static_cast<std::uint16_t>(
          __builtin_bit_cast(std::uint32_t, static_cast<float>((i + rank) % 31)) >> 16);
      std::memcpy(reinterpret_cast<char*>(x.data()) + 2 * i, &bits, 2);
    }
  }
};

/// The identity experts read and write their rows, off the clock.
template <class Team>
void run_experts(Team& team, void* rows, long count) {
  team.barrier();
  const double start = now();
  rewrite(rows, static_cast<std::size_t>(count * MoeWorkload::hidden * 2));
  team.barrier();
  untimed += now() - start;
}

}  // namespace bench
