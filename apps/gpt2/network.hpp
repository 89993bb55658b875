// SPDX-License-Identifier: MIT
// A GPT-2 checkpoint, checked against what the decoder computes. No weights are read here.
#pragma once

#include "../checkpoint/config.hpp"
#include "../checkpoint/model.hpp"

namespace gpt2 {

inline std::string block_name(std::int64_t layer) { return "h." + std::to_string(layer) + "."; }

struct Network {
  checkpoint::Model model;
  std::map<std::string, checkpoint::ModelTensor> weights;  ///< those in use, without "transformer."
  std::int64_t vocabulary = 0, positions = 0, width = 0, layers = 0, heads = 0;
  float epsilon = 0;

  Network(const std::string& path, const std::string& config_path) : model(checkpoint::read_model(path)) {
    checkpoint::about(path, [&] {
      read_config(checkpoint::read_config(model, config_path));
      std::tie(vocabulary, width) = extents_of("wte.weight");
      positions = extents_of("wpe.weight").first;
      use("wte.weight", {vocabulary, width});
      use("wpe.weight", {positions, width});
      if (find("lm_head.weight") != nullptr) use("lm_head.weight", {vocabulary, width});
      use_layer("ln_f", {width});
      for (std::int64_t layer = 0; layer < layers; ++layer) {
        const std::string block = block_name(layer);
        const std::int64_t inner = extents_of(block + "mlp.c_fc.weight").second;
        use_layer(block + "ln_1", {width});
        use_layer(block + "attn.c_attn", {width, 3 * width});
        use_layer(block + "attn.c_proj", {width, width});
        use_layer(block + "ln_2", {width});
        use_layer(block + "mlp.c_fc", {width, inner});
        use_layer(block + "mlp.c_proj", {inner, width});
      }
    });
  }

  std::int64_t head_size() const { return width / heads; }

 private:
  void read_config(const checkpoint::Json& config) {
    heads = checkpoint::Config(config, "", {}).count({"n_head", "num_attention_heads"});
    layers = config.value("n_layer", std::int64_t{0});
    if (heads == 0 || layers < 1)
      throw std::runtime_error("no config.json beside it gives \"n_head\" and \"n_layer\". Pass --config");
    epsilon = config.value("layer_norm_epsilon", 1e-5F);
    const checkpoint::Json only{{"activation_function", "gelu_new"},
                                {"scale_attn_weights", true},
                                {"scale_attn_by_inverse_layer_idx", false}};
    for (const auto& [key, value] : only.items())
      if (config.contains(key) && config[key] != value)
        throw std::runtime_error("the config's \"" + key + "\" must be " + value.dump());
  }

  const checkpoint::ModelTensor* find(const std::string& name) const {
    const checkpoint::ModelTensor* plain = model.find(name);
    return plain != nullptr ? plain : model.find("transformer." + name);
  }

  std::pair<std::int64_t, std::int64_t> extents_of(const std::string& name) const {
    const checkpoint::ModelTensor* tensor = find(name);
    if (tensor == nullptr || tensor->shape.size() != 2 || tensor->bytes == 0 ||
        std::ranges::max(tensor->shape) > INT32_MAX)
      throw std::runtime_error("it is not a GPT-2: it has no matrix " + name);
    return {tensor->shape[0], tensor->shape[1]};
  }

  void use(const std::string& name, const std::vector<std::int64_t>& shape) {
    const checkpoint::ModelTensor* tensor = find(name);
    if (tensor == nullptr || tensor->dtype != "F32" || tensor->shape != shape)
      throw std::runtime_error("it needs a tensor " + name + " of F32 with shape " +
                               checkpoint::Json(shape).dump());
    weights[name] = *tensor;
  }

  void use_layer(const std::string& name, const std::vector<std::int64_t>& shape) {
    use(name + ".weight", shape);
    use(name + ".bias", {shape.back()});
  }
};

}  // namespace gpt2
