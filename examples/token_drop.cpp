// SPDX-License-Identifier: MIT
// Trains a stack of layers on two data-parallel ranks while the middle layers drop tokens on a schedule.
#include <cmath>
#include <cstdio>
#include <shardwright/token_drop.hpp>
#include <vector>

namespace sw = shardwright;
using Tokens = sw::View<double, 3>;

constexpr int ranks = 2, batch = 4, length = 64, channels = 8, layers = 4, steps = 40;
constexpr int elements = batch * length * channels;
constexpr sw::TokenSchedule schedule{.min_kept = 16, .max_kept = length, .ramp_steps = 30, .multiple = 8};

/// y = x + weight * tanh(x), in place, on dense tokens.
struct Layer {
  double weight = 0;
  double gradient = 0;
  std::vector<double> input;

  void forward(Tokens x) {
    input.assign(x.data(), x.data() + x.size());
    for (std::size_t i = 0; i < input.size(); ++i) x.data()[i] += weight * std::tanh(input[i]);
  }
  void backward(Tokens dy) {
    gradient = 0;
    for (std::size_t i = 0; i < input.size(); ++i) {
      const double bent = std::tanh(input[i]);
      gradient += dy.data()[i] * bent;
      dy.data()[i] *= 1 + weight * (1 - bent * bent);
    }
  }
};

class Trainer {
 public:
  Layer stack[layers];

  explicit Trainer(const sw::threads::DeviceMesh<sw::Mesh<ranks>>& mesh) : mesh_(mesh) {}

  /// Draws the tokens of both middle layers. Each rank gets its own rows of the global batch's draw.
  void begin(int step) {
    const std::int64_t count = schedule.kept(step);
    indices_ = sw::make_view(index_memory_.data(), sw::Shape{layers - 2, batch, count});
    kept_ = sw::make_view(kept_memory_.data(), sw::Shape{batch, count, channels});
    const sw::TokenDraw draw{.seed = 1, .step = step, .first_row = std::int64_t{batch} * mesh_.rank()};
    sw::sample_kept_tokens(mesh_, draw, length, indices_);
  }

  /// Returns this rank's share of the loss, and leaves its gradient in place of the tokens.
  double forward() {
    for (int i = 0; i < elements; ++i) tokens_.data()[i] = input(i);
    for (int n = 0; n < layers; ++n) run(n, [&](Tokens x) { stack[n].forward(x); });
    double loss = 0;
    for (int i = 0; i < elements; ++i) {
      const double error = tokens_.data()[i] - 2 * input(i);
      loss += error * error / (2.0 * elements * ranks);
      tokens_.data()[i] = error / elements / ranks;
    }
    return loss;
  }

  void backward() {
    for (int n = layers - 1; n >= 0; --n) run(n, [&](Tokens dy) { stack[n].backward(dy); });
  }

  double sum_over_ranks(double value) const {
    sw::all_reduce<sw::Sum>(mesh_, sw::make_view(&value, sw::Shape{1}));
    return value;
  }

 private:
  double input(int i) const { return std::sin(i + mesh_.rank() * elements); }

  /// The first and the last layer see every token. The wrapper serves both directions.
  template <class Pass>
  void run(int layer, const Pass& pass) {
    if (layer == 0 || layer == layers - 1) return pass(tokens_);
    sw::run_on_kept_tokens(mesh_, indices_.select(0, layer - 1), tokens_, kept_, pass);
  }

  sw::threads::DeviceMesh<sw::Mesh<ranks>> mesh_;
  std::vector<double> token_memory_ = std::vector<double>(elements);
  std::vector<double> kept_memory_ = std::vector<double>(elements);
  std::vector<std::int32_t> index_memory_ =
      std::vector<std::int32_t>(std::size_t{layers - 2} * batch * length);
  Tokens tokens_ = sw::make_view(token_memory_.data(), sw::Shape{batch, length, channels});
  Tokens kept_;
  sw::View<std::int32_t, 3> indices_;
};

/// Compares the backward pass with a finite difference.
void check_gradient(Trainer& trainer, Layer& layer, double loss) {
  constexpr double nudge = 1e-7;
  layer.weight += nudge;
  const double slope = (trainer.forward() - loss) / nudge;
  layer.weight -= nudge;
  if (std::abs(slope - layer.gradient) > 1e-6) throw std::runtime_error("a gradient is wrong");
}

int main() {
  sw::threads::launch(sw::Mesh<ranks>{}, [](const auto& mesh) {
    Trainer trainer(mesh);
    for (int step = 0; step < steps; ++step) {
      trainer.begin(step);
      const double share = trainer.forward();
      trainer.backward();
      if (step % 10 == 5) {
        for (Layer& layer : trainer.stack) check_gradient(trainer, layer, share);
        const double loss = trainer.sum_over_ranks(share);
        if (mesh.rank() == 0)
          std::printf("step %2d keeps %2d of %d tokens: loss %.5f\n", step,
                      static_cast<int>(schedule.kept(step)), length, loss);
      }
      for (Layer& layer : trainer.stack) layer.weight -= 0.3 * trainer.sum_over_ranks(layer.gradient);
    }
  });
  constexpr sw::TokenSchedule::Model model{
      .batch = std::int64_t{batch} * ranks, .layers = layers, .dropping_layers = layers - 2};
  std::printf("%d layer-tokens, where keeping all would take %d\n",
              static_cast<int>(schedule.layer_tokens(model, steps)), steps * batch * ranks * layers * length);
}
