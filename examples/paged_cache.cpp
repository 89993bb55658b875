// SPDX-License-Identifier: MIT
// Two ranks prefill requests and three others decode them. Each side shards the heads, and keeps its keys and
// values in a pool of blocks. A request's whole cache moves in one entry, between whichever blocks it was
// given.
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <shardwright/reshard.hpp>
#include <vector>

namespace sw = shardwright;

constexpr std::int64_t layers = 3, heads = 8, channels = 4, most_tokens = 100;

/// Stands for what the model computes of a token.
float cached(int request, std::int64_t layer, std::int64_t token, std::int64_t head, std::int64_t channel) {
  return std::sin(static_cast<float>(request + 3 * layer + 5 * token + 7 * head + 11 * channel));
}

/// Stands for a step of decoding: it reads all of one head's cache.
double decode(std::int64_t tokens, const auto& read) {
  double state = 0;
  for (std::int64_t i = 0; i < layers * tokens * channels; ++i)
    state += static_cast<double>(i + 1) * read(i / channels / tokens, i / channels % tokens, i % channels);
  return state;
}

class Cache {
 public:
  std::vector<std::int32_t> table;  ///< the latest request's blocks

  Cache(std::int64_t own_heads, std::int64_t block_tokens)
      : table(static_cast<std::size_t>(2 * most_tokens / block_tokens)),
        memory_(static_cast<std::size_t>(layers * std::ssize(table) * block_tokens * own_heads * channels)),
        pool_(sw::make_view(memory_.data(),
                            sw::Shape{layers, table.size(), block_tokens, own_heads, channels})) {
    std::iota(table.begin(), table.end(), 0);
  }

  float& at(std::int64_t layer, std::int64_t token, std::int64_t head, std::int64_t channel) {
    return pool_(layer, table[static_cast<std::size_t>(token / pool_.extent(2))], token % pool_.extent(2),
                 head, channel);
  }
  sw::DynView view() const { return sw::DynView::paged(pool_, 1, table); }

 private:
  std::vector<float> memory_;
  sw::View<float, 5> pool_;
};

/// Returns how many heads this rank has decoded as a serial run does.
template <class Device>
int serve(const Device& group, const std::vector<std::int64_t>& requests) {
  const sw::DynLayout prefill = sw::parse_layout({2}, "Shard(2)", {0, 1});
  const sw::DynLayout decoding = sw::parse_layout({3}, "Shard(2)", {2, 3, 4});
  const std::vector largest{layers, most_tokens, heads, channels};
  sw::ReshardList list;
  list.add("cache", largest, sw::DynElement::of<float>(), prefill, decoding);
  auto hand_over = sw::prepare_reshard(group, list);

  const bool prefills = prefill.has(group.rank());
  const sw::Run own = (prefills ? prefill : decoding).local_runs(largest, group.rank(), 2)[0].global;
  Cache cache(own.length, prefills ? 16 : 8);
  std::mt19937 random(static_cast<unsigned>(group.rank()));
  int right = 0;
  int request = 0;
  for (const std::int64_t tokens : requests) {
    std::ranges::shuffle(cache.table, random);  // as an allocator would after a while
    for (std::int64_t row = 0; prefills && row < layers * tokens; ++row)
      for (std::int64_t i = 0; i < own.length * channels; ++i)
        cache.at(row / tokens, row % tokens, i / channels, i % channels) =
            cached(request, row / tokens, row % tokens, own.start + i / channels, i % channels);

    const sw::DynView none;
    hand_over({prefills ? cache.view() : none}, {prefills ? none : cache.view()},
              {{layers, tokens, heads, channels}});

    for (std::int64_t head = 0; !prefills && head < own.length; ++head) {
      const auto moved = [&](auto layer, auto token, auto c) { return cache.at(layer, token, head, c); };
      const auto serial = [&](auto layer, auto token, auto c) {
        return cached(request, layer, token, own.start + head, c);
      };
      right += decode(tokens, moved) == decode(tokens, serial) ? 1 : 0;
    }
    ++request;
  }
  return right;
}

int main() {
  const std::vector<std::int64_t> requests{37, 100, 1, 16};
  std::atomic<int> right = 0;
  sw::threads::launch(sw::Mesh{5}, [&](auto& group) { right += serve(group, requests); });
  std::printf("%d heads of %zu requests decode as in the serial run\n", right.load(), requests.size());
  return right == heads * std::ssize(requests) ? 0 : 1;
}
