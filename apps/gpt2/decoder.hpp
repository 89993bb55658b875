// SPDX-License-Identifier: MIT
// GPT-2's forward pass on one rank: two all-reduces a block, one for the embedding, and a global argmax.
#pragma once

#include <cmath>
#include <numbers>

#include "state.hpp"

namespace gpt2 {

struct Choice {
  int token = 0;
  float logit = -INFINITY;
};

template <class Device>
class Decoder {
 public:
  /// Collective over `mesh`, whose ranks are those that hold `state`. A call takes up to `most_tokens`.
  Decoder(const Device& mesh, const Network& network, const State& state, std::int64_t most_tokens)
      : network_(network),
        state_(state),
        head_(network.weights.contains("lm_head.weight") ? "lm_head.weight" : "wte.weight"),
        first_token_(state.first_row("wte.weight")),
        hidden_(static_cast<std::size_t>(most_tokens * network.width)),
        normed_(hidden_.size()),
        mixed_(hidden_.size()),
        terms_(mesh, sw::Shape{most_tokens * network.width}),
        choices_(mesh, sw::Shape{mesh.size()}),
        rank_(mesh.rank()),
        all_reduce_(sw::prepare_all_reduce<float>(mesh, terms_.local().shape())),
        all_gather_(sw::prepare_all_gather<Choice, 0>(mesh, choices_.local().shape())) {}

  /// The likeliest token to follow `tokens`, the first of which is at `position`. Collective, and the same
  /// on every rank. @pre The cache holds all earlier positions, and has room for these.
  Choice next(std::span<const int> tokens, std::int64_t position) {
    count_ = std::ssize(tokens);
    embed(tokens, position);
    for (std::int64_t layer = 0; layer < network_.layers; ++layer) {
      const std::string block = block_name(layer);
      normalise(block + "ln_1");
      widen(block + "attn.c_attn");
      attend(block, position);
      add_projection(block + "attn.c_proj", mixed_.data());
      normalise(block + "ln_2");
      widen(block + "mlp.c_fc");
      for (float& value : wide_) value = gelu(value);
      add_projection(block + "mlp.c_proj", wide_.data());
    }
    normalise("ln_f");
    return choose(normed_.data() + (count_ - 1) * network_.width);
  }

 private:
  /// The tanh form, written with one exponential.
  static float gelu(float x) {
    constexpr float slope = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
    return x / (1 + std::exp(-slope * (x + 0.044715F * x * x * x)));
  }

  Matrix rows_of(float* data) const { return {data, count_, network_.width}; }

  /// Sums the ranks' terms in place.
  Matrix summed_terms() {
    const auto terms = terms_.local().slice(0, 0, count_ * network_.width);
    all_reduce_(terms, terms, terms.shape());
    return rows_of(terms.data());
  }

  /// Each token's row comes from the one rank that has it.
  void embed(std::span<const int> tokens, std::int64_t position) {
    const Matrix& words = state_["wte.weight"];
    float* term = terms_.local().data();
    for (const int token : tokens) {
      const std::int64_t row = token - first_token_;
      term = row >= 0 && row < words.rows ? std::copy_n(words.row(row), network_.width, term)
                                          : std::fill_n(term, network_.width, 0.F);
    }
    const Matrix sum = summed_terms();
    std::transform(sum.data, sum.row(count_), state_["wpe.weight"].row(position), hidden_.begin(),
                   std::plus());
  }

  void normalise(const std::string& layer) {
    const float* gain = state_[layer + ".weight"].data;
    const float* bias = state_[layer + ".bias"].data;
    const std::int64_t width = network_.width;
    for (std::int64_t t = 0; t < count_; ++t) {
      const float* x = rows_of(hidden_.data()).row(t);
      float* out = rows_of(normed_.data()).row(t);
      const float mean = std::reduce(x, x + width) / static_cast<float>(width);
      for (std::int64_t i = 0; i < width; ++i) out[i] = x[i] - mean;
      const float variance = std::transform_reduce(out, out + width, out, 0.F) / static_cast<float>(width);
      const float scale = 1 / std::sqrt(variance + network_.epsilon);
      for (std::int64_t i = 0; i < width; ++i) out[i] = out[i] * scale * gain[i] + bias[i];
    }
  }

  static void add_to(float* sum, const float* term, std::int64_t count) {
    std::transform(sum, sum + count, term, sum, std::plus());
  }

  /// A layer that is cut by columns: this rank's outputs need nothing from the others.
  void widen(const std::string& layer) {
    const Matrix& weight = state_[layer + ".weight"];
    wide_.resize(static_cast<std::size_t>(count_ * weight.columns));
    multiply(normed_.data(), count_, weight, wide_.data());
    for (std::int64_t t = 0; t < count_; ++t)
      add_to(wide_.data() + t * weight.columns, state_[layer + ".bias"].data, weight.columns);
  }

  /// A layer that is cut by rows: each rank has one term of every output.
  void add_projection(const std::string& layer, const float* x) {
    multiply(x, count_, state_[layer + ".weight"], terms_.local().data());
    const Matrix sum = summed_terms();
    for (std::int64_t t = 0; t < count_; ++t) add_to(sum.row(t), state_[layer + ".bias"].data, sum.columns);
    add_to(hidden_.data(), sum.data, count_ * sum.columns);
  }

  /// Over this rank's heads. Each row of `wide_` has their queries, then keys, then values.
  void attend(const std::string& block, std::int64_t position) {
    const Matrix& keys = state_[block + "keys"];
    const Matrix& values = state_[block + "values"];
    const std::int64_t size = network_.head_size();
    const std::int64_t own = keys.rows * size;
    for (std::int64_t t = 0; t < count_; ++t) {
      const std::int64_t seen = position + t + 1;
      scores_.resize(static_cast<std::size_t>(seen));
      for (std::int64_t head = 0; head < keys.rows; ++head) {
        const float* query = wide_.data() + t * 3 * own + head * size;
        std::copy_n(query + own, size, keys.row(head) + (seen - 1) * size);
        std::copy_n(query + 2 * own, size, values.row(head) + (seen - 1) * size);
        dot_rows({keys.row(head), seen, size}, query, 1 / std::sqrt(static_cast<float>(size)),
                 scores_.data());
        const float highest = std::ranges::max(scores_);
        float total = 0;
        for (float& score : scores_) total += score = std::exp(score - highest);
        for (float& score : scores_) score /= total;
        multiply(scores_.data(), 1, {values.row(head), seen, size}, mixed_.data() + t * own + head * size);
      }
    }
  }

  /// Only each rank's best logit travels. Of equal logits, the lowest token wins.
  Choice choose(const float* x) {
    const Matrix& words = state_[head_];
    scores_.resize(static_cast<std::size_t>(words.rows));
    dot_rows(words, x, 1, scores_.data());
    const auto all = choices_.local();
    all(rank_) = {};
    if (const auto best = std::max_element(scores_.begin(), scores_.end()); best != scores_.end())
      all(rank_) = {static_cast<int>(first_token_ + (best - scores_.begin())), *best};
    all_gather_(all.slice(0, rank_, 1), all);
    const Choice best = *std::ranges::max_element(all.data(), all.data() + all.size(), {}, &Choice::logit);
    if (!std::isfinite(best.logit))
      throw std::runtime_error("the logits are not finite. Are the weights damaged?");
    return best;
  }

  const Network& network_;
  const State& state_;
  std::string head_;
  std::int64_t first_token_;
  std::int64_t count_ = 0;  // tokens in this call
  std::vector<float> hidden_, normed_, mixed_, wide_, scores_;
  sw::LocalTensor<float, 1, Device> terms_;
  sw::LocalTensor<Choice, 1, Device> choices_;
  int rank_;
  sw::Collective<float, 1, Device, sw::Sum> all_reduce_;
  sw::Collective<Choice, 1, Device> all_gather_;
};

}  // namespace gpt2
