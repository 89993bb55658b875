// SPDX-License-Identifier: MIT
// Finds each tensor's rule, and groups tensors into layers and layers into blocks. A layer is a weight with
// its bias and scales. A block is the layers with one parent, such as an attention or an MLP, which are cut
// alike.
#pragma once

#include <numeric>

#include "model.hpp"
#include "rules.hpp"

namespace checkpoint {

/// One tensor of a layer.
struct Member {
  const ModelTensor* tensor;
  const Ending* ending;
  std::string axes;  ///< a letter for each of its dimensions

  /// -1 if it lacks that axis.
  int dim_of(char axis) const {
    const std::size_t dim = axes.find(axis);
    return dim < tensor->shape.size() ? static_cast<int>(dim) : -1;
  }
  std::int64_t extent(int dim) const { return tensor->shape[static_cast<std::size_t>(dim)]; }
};

struct Layer {
  const Rule* rule;
  std::vector<Member> members;
};

struct Block {
  Config config;
  bool is_of_tower;
  std::map<std::string, Layer> layers;
};

/// All that it is given must outlive it.
class BlockFinder {
 public:
  BlockFinder(const Model& model, const Json& config, const Rules& rules)
      : model_(model), config_(config), rules_(rules) {}

  /// By their names. @throws std::runtime_error unless every tensor of every block has a rule.
  std::map<std::string, Block> find() {
    check_quantization();
    std::vector<const ModelTensor*> unknown;
    for (const auto& [name, tensor] : model_.tensors)
      if (!about("tensor " + printable(name), [&] { return add(tensor); })) unknown.push_back(&tensor);
    for (const ModelTensor* tensor : unknown)
      for (std::size_t dot = tensor->name.find('.'); dot != std::string::npos;
           dot = tensor->name.find('.', dot + 1))
        if (const auto block = blocks_.find(tensor->name.substr(0, dot)); block != blocks_.end())
          refuse_unknown(tensor->name, block->first, block->second);
    return std::move(blocks_);
  }

 private:
  void check_quantization() {
    const Config config(config_, "", {});
    const auto text_of = [&](const std::string& key) {
      const Json* value = config.find("quantization_config." + key);
      std::string text = value != nullptr && value->is_string() ? value->get<std::string>() : "";
      std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
      return text;
    };
    method_ = text_of("quant_method");
    if (method_ == "awq" && !text_of("version").empty() && text_of("version") != "gemm")
      method_ += " " + text_of("version");
    if (method_ == "gptq" && text_of("checkpoint_format") == "marlin") method_ += " marlin";
    for (const auto& [name, tensor] : model_.tensors)
      if (name.ends_with(".absmax") || name.ends_with(".SCB")) method_ = "bitsandbytes";
    if (!method_.empty() && std::ranges::count(rules_.quantizations, method_) == 0)
      throw std::runtime_error("the model is quantized by " + printable(method_) +
                               ", whose weights cannot be cut. Split the model before it is quantized, or "
                               "cut it only by --pipeline or --fsdp");
  }

  const Ending* ending_of(std::string_view text) const {
    for (const Ending& ending : rules_.endings)
      if (std::ranges::count(ending.match, text) > 0 &&
          (ending.method.empty() || std::ranges::count(ending.method, method_) > 0))
        return &ending;
    return nullptr;
  }

  /// Whether there is such a tensor or layer. `names` are choices, with `|` between them.
  bool has(const std::string& prefix, const std::string& names) const {
    for (std::size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
      const std::string name = prefix + names.substr(start, (end = names.find('|', start)) - start);
      const auto next = model_.tensors.lower_bound(name + ".");
      if (model_.tensors.contains(name) ||
          (next != model_.tensors.end() && next->first.starts_with(name + ".")))
        return true;
    }
    return false;
  }

  bool applies(const Rule& rule, const ModelTensor& tensor, const Config& config, std::size_t at) const {
    return (rule.dims == 0 || rule.dims == std::max<std::int64_t>(std::ssize(tensor.shape), 1)) &&
           (rule.model_type.empty() ||
            std::ranges::any_of(rule.model_type,
                                [&](const std::string& type) { return config.is_of_type(type); })) &&
           std::ranges::all_of(
               rule.beside, [&](const std::string& other) { return has(tensor.name.substr(0, at), other); });
  }

  /// False if no rule knows it.
  bool add(const ModelTensor& tensor) {
    const Tower* const tower = rules_.tower_of(tensor.name);
    const auto layer = numbered_in(tensor.name, rules_.layers);
    const Config config(config_, tower != nullptr ? tower->config : "",
                        layer ? std::optional(layer->second) : std::nullopt);
    if (tensor.bytes == 0 || (tower != nullptr && (tower->config.empty() || !config.exists()))) return true;
    for (const Rule& rule : rules_.rules) {
      // A layer that is cut owns all that is under it.
      const auto is_ending = [&](std::string_view rest) {
        return ending_of(rest) != nullptr || (!rule.whole && rest.starts_with('.'));
      };
      for (const std::string& pattern : rule.match) {
        const auto found = find_pattern(tensor.name, pattern, is_ending);
        if (!found || !applies(rule, tensor, config, found->first)) continue;
        if (!rule.whole) add_member(tensor, rule, found->second, {config, tower != nullptr, {}});
        return true;
      }
    }
    return false;
  }

  void add_member(const ModelTensor& tensor, const Rule& rule, std::size_t end, Block&& empty) {
    const std::string layer = tensor.name.substr(0, end);
    const Ending* const ending = ending_of(tensor.name.substr(end));
    if (ending == nullptr)
      throw std::runtime_error(
          "it is a part of a layer that is cut, but of no known kind" +
          (method_.empty() ? ", and the config names no quantization" : " under " + printable(method_)) +
          ". " + advice(tensor.name, layer.substr(0, layer.rfind('.') + 1), rule.by[0]));
    detail::require(tensor.element_bytes > 0, "its elements are smaller than a byte, so it cannot be cut");
    const std::string axes =
        ending->axes == "*" ? rule.axes : rule.axes.substr(0, rule.axes.find_first_of("oi")) + ending->axes;
    const Member member{&tensor, ending, axes};
    if (!ending->axes.empty() &&
        (tensor.shape.size() > axes.size() || (ending->weight && member.dim_of(rule.axis()) < 0)))
      throw std::runtime_error("its shape is " + Json(tensor.shape).dump() + ", but its rule has the axes " +
                               printable(axes) + ". " +
                               advice(tensor.name, layer.substr(0, layer.rfind('.') + 1), rule.by[0]));
    const std::size_t dot = layer.rfind('.');
    const std::string block =
        rules_.units.at(rule.by[0]).alone ? layer : layer.substr(0, dot == std::string::npos ? 0 : dot);
    blocks_.try_emplace(block, std::move(empty))
        .first->second.layers.try_emplace(layer, Layer{&rule, {}})
        .first->second.members.push_back(member);
  }

  std::string advice(const std::string& name, const std::string& parent, const std::string& unit) const {
    std::string own = name.substr(parent.size());
    if (own.ends_with(".weight") || own.ends_with(".bias")) own.resize(own.rfind('.'));
    return R"(If every rank needs all of it, pass --rules with a file that has {"rules": [{"match": )" +
           printable(own) + R"(, "whole": true}]}. If it is to be cut, write "dim": 0, "by": )" +
           printable(unit) + R"( in place of "whole": true)";
  }

  [[noreturn]] void refuse_unknown(const std::string& name, const std::string& block_name,
                                   const Block& block) const {
    throw std::runtime_error("tensor " + printable(name) + " has no rule, but is in " +
                             printable(block_name) + ", which is cut. " +
                             advice(name, block_name + ".", block.layers.begin()->second.rule->by[0]));
  }

  const Model& model_;
  const Json& config_;
  const Rules& rules_;
  std::string method_;
  std::map<std::string, Block> blocks_;
};

}  // namespace checkpoint
