// SPDX-License-Identifier: MIT
// An expert-parallel mixture-of-experts layer, forward and backward: `moe_layer [RANKS]`. It prints its
// inputs, its output and all gradients as JSON, which tests/apps/moe_layer_test.py compares with PyTorch's.
//
// A token takes its two likeliest experts, weighted by their probabilities. An expert is tanh(x A) B.
#include <cmath>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <shardwright/moe.hpp>

namespace {

namespace sw = shardwright;
using Matrix = sw::View<float, 2>;
using Input = sw::View<const float, 2>;
using Rows = sw::Sharding<sw::Shard<0>>;

constexpr long tokens = 23;
constexpr long hidden = 8;
constexpr long inner = 12;
constexpr int experts = 5;
constexpr int top_k = 2;

struct Array {
  std::vector<float> values;
  sw::DynShape<2> shape;

  Array(long rows, long columns) : values(static_cast<std::size_t>(rows * columns)), shape(rows, columns) {}
  Matrix all() { return sw::make_view(values.data(), shape); }
  Input all() const { return sw::make_view(values.data(), shape); }
};

Array wavy(long rows, long columns, float frequency) {
  Array made(rows, columns);
  float phase = 0;
  for (float& value : made.values) value = std::sin(frequency * std::pow(++phase, 2.0F));
  return made;
}

/// c += a b. A real layer would make one call of a grouped GEMM with `router.offsets()`.
void multiply(Input a, Input b, Matrix c) {
  for (long i = 0; i < c.extent(0); ++i)
    for (long j = 0; j < c.extent(1); ++j)
      for (long l = 0; l < a.extent(1); ++l) c(i, j) += a(i, l) * b(l, j);
}

Input transposed(Input matrix) { return matrix.permute({1, 0}); }

/// Each rank uses only its own experts' part of the last two.
struct Parameters {
  Array gate{hidden, experts};
  Array up{experts * hidden, inner};
  Array down{experts * inner, hidden};
};

template <class Device>
class Layer {
 public:
  Parameters gradients;

  Layer(const Device& mesh, const Parameters& parameters)
      : parameters_(parameters),
        router_(mesh, {.experts = experts,
                       .top_k = top_k,
                       .max_tokens = tokens,
                       .max_row_bytes = hidden * sizeof(float),
                       .row_multiple = 4}) {}

  void forward(Input x, Matrix y) {
    choose_experts(x);
    router_.dispatch(x, ids(), rows_.all());
    each_expert([&](int expert, const auto& part) {
      multiply(part(rows_), parameters_.up.all().slice(0, expert * hidden, hidden), part(activations_));
      for (long i = 0; i < part(activations_).size(); ++i)
        part(activations_).data()[i] = std::tanh(part(activations_).data()[i]);
      multiply(part(activations_), parameters_.down.all().slice(0, expert * inner, inner), part(results_));
    });
    router_.combine(results_.all(), weights_.all(), y);
  }

  void backward(Input x, Input y_gradient, Matrix x_gradient) {
    Array result_gradient(router_.rows(), hidden);
    Array weight_gradient(x.extent(0), top_k);
    router_.combine_backward(y_gradient, results_.all(), weights_.all(), result_gradient.all(),
                             weight_gradient.all());
    Array inner_gradient(router_.rows(), inner);
    Array row_gradient(router_.rows(), hidden);
    each_expert([&](int expert, const auto& part) {
      multiply(transposed(part(activations_)), part(result_gradient),
               gradients.down.all().slice(0, expert * inner, inner));
      multiply(part(result_gradient), transposed(parameters_.down.all().slice(0, expert * inner, inner)),
               part(inner_gradient));
      for (long i = 0; i < part(activations_).size(); ++i)
        part(inner_gradient).data()[i] *= 1 - std::pow(part(activations_).data()[i], 2.0F);
      multiply(transposed(part(rows_)), part(inner_gradient),
               gradients.up.all().slice(0, expert * hidden, hidden));
      multiply(part(inner_gradient), transposed(parameters_.up.all().slice(0, expert * hidden, hidden)),
               part(row_gradient));
    });
    router_.dispatch_backward(row_gradient.all(), x_gradient);
    gate_backward(x, weight_gradient.all(), x_gradient);
  }

 private:
  sw::View<int, 2> ids() { return sw::make_view(ids_.data(), weights_.shape); }

  /// `part(array)` is the expert's rows of it.
  void each_expert(const auto& work) {
    std::size_t local = 0;
    for (const int expert : router_.local_experts()) {
      work(expert, [&](Array& array) {
        return array.all().slice(0, router_.host_offsets()[local], router_.host_counts()[local]);
      });
      ++local;
    }
  }

  void choose_experts(Input x) {
    chances_ = Array(x.extent(0), experts);
    weights_ = Array(x.extent(0), top_k);
    ids_.resize(weights_.values.size());
    multiply(x, parameters_.gate.all(), chances_.all());
    for (long token = 0; token < x.extent(0); ++token) {
      const std::span<float> chances(&chances_.all()(token, 0), experts);
      float total = 0;
      for (float& chance : chances) total += chance = std::exp(chance);
      std::multimap<float, int, std::greater<>> ranked;
      for (float& chance : chances) ranked.emplace(chance /= total, static_cast<int>(ranked.size()));
      for (int slot = 0; slot < top_k; ++slot)
        std::tie(weights_.all()(token, slot), ids()(token, slot)) = *std::next(ranked.begin(), slot);
    }
  }

  void gate_backward(Input x, Input weight_gradient, Matrix x_gradient) {
    Array score_gradient(x.extent(0), experts);
    for (long token = 0; token < x.extent(0); ++token)
      for (int slot = 0; slot < top_k; ++slot)
        for (int expert = 0; expert < experts; ++expert)
          score_gradient.all()(token, expert) +=
              weight_gradient(token, slot) * weights_.all()(token, slot) *
              ((ids()(token, slot) == expert ? 1.0F : 0.0F) - chances_.all()(token, expert));
    multiply(transposed(x), score_gradient.all(), gradients.gate.all());
    multiply(score_gradient.all(), transposed(parameters_.gate.all()), x_gradient);
  }

  const Parameters& parameters_;
  sw::moe::Router<Device> router_;
  Array chances_{0, 0};
  Array weights_{0, 0};
  std::vector<int> ids_;
  Array rows_{router_.max_rows(), hidden};
  Array activations_{router_.max_rows(), inner};
  Array results_{router_.max_rows(), hidden};
};

}  // namespace

int main(int argc, char** argv) try {
  const Parameters parameters{wavy(hidden, experts, 0.31F), wavy(experts * hidden, inner, 0.17F),
                              wavy(experts * inner, hidden, 0.23F)};
  const Array x = wavy(tokens, hidden, 0.43F);
  const Array y_gradient = wavy(tokens, hidden, 0.59F);

  sw::threads::launch(sw::Mesh{argc > 1 ? std::atoi(argv[1]) : 3}, [&](const auto& mesh) {
    Array y(tokens, hidden);
    Array x_gradient(tokens, hidden);
    const auto own = [&](auto& array) { return sw::drop_tokens(mesh, array.all()); };
    Layer layer(mesh, parameters);
    layer.forward(own(x), own(y));
    layer.backward(own(x), own(y_gradient), own(x_gradient));

    // Only the gate is shared; the other sums just bring all ranks' parts together for printing.
    for (Array* part : {&layer.gradients.gate, &layer.gradients.up, &layer.gradients.down, &y, &x_gradient})
      sw::all_reduce(mesh, part->all());
    const auto with_gradient = [](const Array& value, const Array& gradient) {
      return nlohmann::json{
          {"columns", value.shape.extent(1)}, {"value", value.values}, {"gradient", gradient.values}};
    };
    const nlohmann::json report{{"x", with_gradient(x, x_gradient)},
                                {"y", with_gradient(y, y_gradient)},
                                {"gate", with_gradient(parameters.gate, layer.gradients.gate)},
                                {"up", with_gradient(parameters.up, layer.gradients.up)},
                                {"down", with_gradient(parameters.down, layer.gradients.down)}};
    if (mesh.rank() == 0) std::cout << report << "\n";
  });
} catch (const sw::Error& error) {
  std::cerr << "moe_layer: " << error.what() << "\n";
  return 1;
}
