// SPDX-License-Identifier: MIT
// Megatron's tensor parallelism, by the names of GPT-2's and Llama's tensors.
#pragma once

#include "cut.hpp"

namespace checkpoint {

class Megatron {
 public:
  /// `heads` counts query heads, and is 0 if unknown. The model must outlive this.
  Megatron(const Model& model, std::int64_t heads, int ranks) : model_(model), heads_(heads), ranks_(ranks) {}

  /// @throws std::runtime_error that names the tensor, if its shape does not fit its name and the heads.
  Cut cut_of(const TensorInfo& tensor) const {
    if (!can_be_cut(tensor)) return {};
    return about("tensor " + printable(tensor.name), [&] {
      Cut cut = by_name(tensor);
      cut.local_shape(tensor.shape, ranks_, 0);  // refuses segments that do not add up
      return cut;
    });
  }

 private:
  /// The cuts of one attention layer's queries, and of its keys or values.
  struct Attention {
    Segment query;
    Segment key;
  };

  static Segment units(std::int64_t extent, std::int64_t unit = 1) { return {extent, "units", {unit}}; }

  Cut by_name(const TensorInfo& tensor) const {
    const bool matrix = tensor.shape.size() == 2;
    const std::int64_t rows = tensor.shape[0];
    const std::int64_t last = tensor.shape.back();
    std::string block;  // what comes before the layer's name
    const auto is = [&](const std::string& layer) {
      const std::string ending = layer + (matrix ? ".weight" : ".bias");
      if (!("." + tensor.name).ends_with("." + ending)) return false;
      block = tensor.name.substr(0, tensor.name.size() - ending.size());
      return true;
    };
    const auto beside = [&](const char* layer) { return matrix_at(block + layer) != nullptr; };

    if (is("wte") || is("embed_tokens") || is("lm_head")) return {0, {units(rows)}};

    // GPT-2 stores its matrices as (in, out). Other models use its mlp names for (out, in).
    if (is("attn.c_attn")) {
      if (last % 3 != 0 || (matrix && last != 3 * rows))
        throw std::runtime_error("GPT-2's fused QKV has shape (n, 3n), and no other layout of it is known");
      const Segment third = units(last / 3, head_size(last / 3));
      return {matrix ? 1 : 0, {third, third, third}};
    }
    if (matrix && is("attn.c_proj") && beside("attn.c_attn")) return {0, {units(rows, head_size(rows))}};
    if (is("mlp.c_fc") && beside("attn.c_attn")) return {matrix ? 1 : 0, {units(last)}};
    if (matrix && is("mlp.c_proj") && beside("attn.c_attn")) return {0, {units(rows)}};

    // Llama stores them as (out, in).
    if (is("gate_proj") || is("up_proj")) return {0, {units(rows)}};
    if (is("gate_up_proj")) return {0, {units(rows / 2), units(rows / 2)}};
    if (matrix && is("down_proj")) return {1, {units(last)}};
    const auto attends = [&](const char* layer) {
      return is(layer) && beside("o_proj") && (beside("k_proj") || beside("qkv_proj"));
    };
    if (attends("q_proj")) return {0, {attention(block).query}};
    if (attends("k_proj") || attends("v_proj")) return {0, {attention(block).key}};
    if (matrix && attends("o_proj")) return {1, {attention(block).query}};
    if (attends("qkv_proj")) {
      const auto [query, key] = attention(block);
      return {0, {query, key, key}};
    }
    return {};
  }

  const TensorInfo* matrix_at(const std::string& layer) const {
    const TensorInfo* weight = model_.find(layer + ".weight");
    return weight != nullptr && can_be_cut(*weight) && weight->shape.size() == 2 ? weight : nullptr;
  }

  std::int64_t head_size(std::int64_t width) const {
    if (heads_ == 0)
      throw std::runtime_error(
          "it is cut by heads, and no config.json counts them. Pass --heads or --config");
    if (width % heads_ != 0)
      throw std::runtime_error("a width of " + std::to_string(width) + " is not " + std::to_string(heads_) +
                               " whole heads");
    return width / heads_;
  }

  /// Every rank gets the key head of each query head that it gets.
  Attention attention(const std::string& block) const {
    const std::int64_t queries = matrix_at(block + "o_proj")->shape[1];
    const TensorInfo* separate = matrix_at(block + "k_proj");
    const std::int64_t keys =
        separate != nullptr ? separate->shape[0] : (matrix_at(block + "qkv_proj")->shape[0] - queries) / 2;
    const std::int64_t head = head_size(queries);
    if (keys < head || keys % head != 0 || queries % keys != 0)
      throw std::runtime_error("keys of width " + std::to_string(keys) + " do not serve equal groups of " +
                               std::to_string(heads_) + " heads of size " + std::to_string(head));
    const std::int64_t group = queries / keys;
    if (group == 1 || ranks_ <= keys / head) return {units(queries, group * head), units(keys, head)};

    // Neighbours hold the same key head, and divide its group of query heads.
    const Cut repeated{0, {{keys, "repeated", {head}}}};
    std::map<std::int64_t, int> holders;
    for (int rank = 0; rank < ranks_; ++rank) ++holders[repeated.held({keys}, ranks_, rank)[0].first];
    Segment query{queries, "sizes", {}};
    for (const auto& [start, count] : holders)
      for (int i = 0; i < count; ++i)
        query.numbers.push_back(head * (group / count + (i < group % count ? 1 : 0)));
    return {query, repeated.segments[0]};
  }

  const Model& model_;
  std::int64_t heads_;
  int ranks_;
};

}  // namespace checkpoint
