// SPDX-License-Identifier: MIT
// Ring attention: each rank keeps its queries, and the blocks of keys and values go round the ring. The next
// block travels while the rank attends to the one that it has. The sequence does not divide evenly.
#include <cmath>
#include <cstdio>
#include <shardwright/shardwright.hpp>
#include <vector>

namespace sw = shardwright;
using Block = sw::View<double, 3>;  // tokens; key and value; channels

constexpr int ranks = 4, length = 50, channels = 8;
constexpr int query = 2;  // after a token's key and value

double element(std::int64_t token, int kind, int channel) {
  return std::sin(static_cast<double>(token * 31 + kind * 17L + channel * 5L));
}

/// Fills `memory` with the keys and values of some tokens.
Block block_of(std::vector<double>& memory, const sw::Run& tokens) {
  const Block block = sw::make_view(memory.data(), sw::Shape{tokens.length, 2, channels});
  for (std::int64_t t = 0; t < tokens.length; ++t)
    for (int i = 0; i < 2 * channels; ++i)
      block(t, i / channels, i % channels) = element(tokens.start + t, i / channels, i % channels);
  return block;
}

/// One query's causal attention, over the blocks that it has seen so far.
struct Attention {
  std::int64_t token;
  double weights = 0;
  double sums[channels] = {};

  void attend(Block block, std::int64_t first) {
    for (std::int64_t t = 0; t < block.extent(0) && first + t <= token; ++t) {
      double score = 0;
      for (int c = 0; c < channels; ++c) score += element(token, query, c) * block(t, 0, c);
      const double weight = std::exp(score / std::sqrt(channels));
      weights += weight;
      for (int c = 0; c < channels; ++c) sums[c] += weight * block(t, 1, c);
    }
  }
};

template <class Device>
void attend_in_ring(const Device& mesh, std::vector<Attention>& queries) {
  const auto tokens_of = [&](int rank) {
    return sw::local_runs<sw::Sharding<sw::Shard<0>>>(mesh.grid(), sw::Shape{length}, (rank + ranks) % ranks,
                                                      0)[0]
        .global;
  };
  const sw::Shape longest{tokens_of(0).length, 2, channels};
  auto shift = sw::prepare_shift<double>(mesh, longest);
  std::vector memory(2, std::vector<double>(static_cast<std::size_t>(longest.size())));
  const sw::Run own = tokens_of(mesh.rank());
  Block held = block_of(memory[0], own);
  for (int step = 0; step < ranks; ++step) {
    const Block next =
        sw::make_view(memory[1].data(), sw::Shape{tokens_of(mesh.rank() - step - 1).length, 2, channels});
    typename decltype(shift)::Request passing;
    if (step + 1 < ranks) passing = shift.start(held, next);
    for (auto at = queries.begin() + own.start; at != queries.begin() + own.end(); ++at)
      at->attend(held, tokens_of(mesh.rank() - step).start);
    passing.wait();
    memory[0].swap(memory[1]);
    held = next;
  }
}

int main() {
  std::vector<Attention> queries;
  queries.reserve(length);
  for (int token = 0; token < length; ++token) queries.push_back({token});
  sw::threads::launch(sw::Mesh{ranks}, [&](auto& mesh) { attend_in_ring(mesh, queries); },
                      {.background_progress = true});

  std::vector<double> memory(std::size_t{length} * 2 * channels);
  const Block all = block_of(memory, {0, length});
  int wrong = 0;
  for (const Attention& found : queries) {
    Attention serial{found.token};
    serial.attend(all, 0);
    for (int c = 0; c < channels; ++c)
      wrong += std::abs(found.sums[c] / found.weights - serial.sums[c] / serial.weights) < 1e-12 ? 0 : 1;
  }
  std::printf("%d of %d outputs differ from the serial run's\n", wrong, length * channels);
  return wrong == 0 ? 0 : 1;
}
