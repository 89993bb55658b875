// SPDX-License-Identifier: MIT
// Training steps in the manner of FSDP. Each layer's weights are sharded as floats. They are gathered as
// bfloat16 while the layer before computes, and gradients are averaged from bfloat16 while the backward pass
// goes on.
#include <cmath>
#include <cstdio>
#include <shardwright/reshard.hpp>
#include <vector>

namespace sw = shardwright;
using Floats = std::vector<float>;
using Halves = std::vector<sw::BFloat16>;

constexpr int ranks = 3;
constexpr std::size_t layers = 4, width = 1000;
constexpr int steps = 3;
constexpr float rate = 0.25F;

template <class T>
sw::DynView view(std::vector<T>& values) {
  return sw::make_view(values.data(), sw::Shape{values.size()});
}

Floats wave(std::size_t phase) {
  Floats values(width);
  for (std::size_t i = 0; i < width; ++i) values[i] = std::sin(static_cast<float>(i + 10 * phase));
  return values;
}
Floats batch_of(int rank, int step) { return wave(100 + static_cast<std::size_t>(rank + ranks * step)); }

/// Multiplies by the weights. The loss is half the square of the last result, which is so its own gradient.
Floats forward(const Halves& weights, Floats x) {
  for (std::size_t i = 0; i < width; ++i) x[i] *= weights[i];
  return x;
}
/// Turns the gradient of the result into that of `x`, and gives that of the weights.
Halves backward(const Halves& weights, const Floats& x, Floats& gradient) {
  Halves own(width);
  for (std::size_t i = 0; i < width; ++i) own[i] = sw::BFloat16(gradient[i] * x[i]);
  gradient = forward(weights, gradient);
  return own;
}

std::vector<Floats> train_serially() {
  std::vector<Floats> weights(layers);
  for (std::size_t layer = 0; layer < layers; ++layer) weights[layer] = wave(layer);
  for (int step = 0; step < steps; ++step) {
    std::vector<Halves> rounded;
    rounded.reserve(layers);
    for (const Floats& layer : weights) rounded.emplace_back(layer.begin(), layer.end());
    std::vector sums(layers, Floats(width));
    for (int rank = 0; rank < ranks; ++rank) {
      std::vector<Floats> x{batch_of(rank, step)};
      for (const Halves& layer : rounded) x.push_back(forward(layer, x.back()));
      for (std::size_t layer = layers; layer-- > 0;) {
        const Halves gradient = backward(rounded[layer], x[layer], x.back());
        for (std::size_t i = 0; i < width; ++i) sums[layer][i] += gradient[i];
      }
    }
    for (std::size_t layer = 0; layer < layers; ++layer)
      for (std::size_t i = 0; i < width; ++i) weights[layer][i] -= rate * (sums[layer][i] / ranks);
  }
  return weights;
}

/// Returns whether this rank's shards end up as the `expected` weights.
template <class Device>
bool train(const Device& mesh, const std::vector<Floats>& expected) {
  const auto floats = sw::DynElement::of<float>();
  const auto halves = sw::DynElement::of<sw::BFloat16>();
  const sw::DynLayout sharded = sw::parse_layout({ranks}, "Shard(0)");
  sw::ReshardList up;
  sw::ReshardList down;
  up.add("weights", {width}, floats, sharded, sw::parse_layout({ranks}, "Replicate()"), halves);
  // The average goes straight into the shard, as a step of gradient descent.
  down.add("gradient", {width}, halves, sw::parse_layout({ranks}, "Partial(avg)"), sharded, floats,
           {.factor = -rate, .accumulate = true});
  auto gather = sw::prepare_reshard(mesh, up);
  auto descend = sw::prepare_reshard<sw::Reduce<sw::BFloat16, sw::Avg>>(mesh, down);

  const sw::Run own = sharded.local_runs({width}, mesh.rank(), 0)[0].global;
  const auto shard_of = [&](const Floats& whole) {
    return Floats(whole.begin() + own.start, whole.begin() + own.end());
  };
  std::vector<Floats> shards(layers);
  for (std::size_t layer = 0; layer < layers; ++layer) shards[layer] = shard_of(wave(layer));

  // One layer's weights are in use while the next one's arrive.
  Halves weights(width);
  Halves arriving(width);
  typename decltype(gather)::Request gathering;
  const auto prefetch = [&](std::size_t layer) {
    gathering = gather.start({view(shards[layer])}, {view(arriving)});
  };
  const auto take_weights = [&] {
    gathering.wait();
    weights.swap(arriving);
  };
  for (int step = 0; step < steps; ++step) {
    std::vector<Floats> x{batch_of(mesh.rank(), step)};
    prefetch(0);
    for (std::size_t layer = 0; layer < layers; ++layer) {
      take_weights();
      prefetch(std::min(layer + 1, layers - 1));
      x.push_back(forward(weights, x.back()));
    }
    Halves gradient;
    typename decltype(descend)::Request descending;
    for (std::size_t layer = layers; layer-- > 0;) {
      take_weights();
      if (layer > 0) prefetch(layer - 1);
      Halves next = backward(weights, x[layer], x.back());
      descending.wait();
      gradient = std::move(next);
      descending = descend.start({view(gradient)}, {view(shards[layer])});
    }
    descending.wait();
  }
  for (std::size_t layer = 0; layer < layers; ++layer)
    if (shards[layer] != shard_of(expected[layer])) return false;
  return true;
}

int main() {
  const std::vector<Floats> expected = train_serially();
  std::atomic<int> right = 0;
  sw::threads::launch(sw::Mesh{ranks}, [&](auto& mesh) { right += train(mesh, expected) ? 1 : 0; },
                      {.background_progress = true});
  std::printf("%d of %d ranks have the serial run's weights\n", right.load(), ranks);
  return right == ranks ? 0 : 1;
}
