// SPDX-License-Identifier: MIT
// Where each tensor of a model goes under tensor, expert and pipeline parallelism and FSDP.
#pragma once

#include "tensor_parallel.hpp"

namespace checkpoint {

/// Ranks are numbered by pipeline stage, then by FSDP shard, and then within the group that shares that out
/// by tensor and expert parallelism.
struct Parallelism {
  int ranks = 1;
  int tensor = 1;
  int expert = 1;
  int pipeline = 1;
  int fsdp = 1;

  int group() const { return ranks / pipeline / fsdp; }
  /// The ranks that divide each expert's width.
  int within_expert() const { return std::gcd(tensor, group() / expert); }
};

/// By tensor. Those that it lacks are whole on every rank.
using Placements = std::map<std::string, Placement>;

class Placer {
 public:
  /// `heads` are BlockCutter's `stated_heads`.
  static Placements place(const Model& model, const Json& config, const Rules& rules, const Parallelism& ways,
                          std::int64_t heads) {
    Placer placer(model, rules, ways);
    if (ways.tensor > 1 || ways.expert > 1) placer.cut_blocks(config, heads);
    if (ways.expert > 1) placer.deal_experts();
    if (ways.fsdp > 1) placer.shard_rows();
    if (ways.pipeline > 1) placer.deal_layers();
    return std::move(placer.placements_);
  }

 private:
  Placer(const Model& model, const Rules& rules, const Parallelism& ways)
      : model_(model), rules_(rules), ways_(ways) {}

  void add(const std::string& name, Cut cut, int stride, int parts) {
    if (parts == 1) return;
    cut.stride = stride;
    cut.parts = parts == ways_.ranks ? 0 : parts;
    placements_[name].push_back(std::move(cut));
  }

  /// The part that has item `number` of `count`.
  static int owner_of(int number, int count, int parts) {
    int part = 0;
    for (std::int64_t end = 0; (end += even_share(count, parts, part)) <= number;) ++part;
    return part;
  }

  void cut_blocks(const Json& config, std::int64_t heads) {
    const std::map<std::string, Block> blocks = BlockFinder(model_, config, rules_).find();
    if (blocks.empty() && !model_.tensors.empty())
      throw std::runtime_error("no rule knows any of the model's tensors, such as " +
                               printable(model_.tensors.rbegin()->first) +
                               ", so nothing would be cut. Pass --rules with your own; the command `rules` "
                               "prints the built-in ones");
    for (const auto& [block_name, block] : blocks) {
      bool is_expert = numbered_in(block_name, rules_.experts).has_value();
      for (const auto& [name, layer] : block.layers)
        for (const Member& member : layer.members)
          if (const int dim = member.dim_of('e'); dim >= 0) {
            is_expert = has_experts_ = true;
            add(member.tensor->name, {dim, {{member.extent(dim), "units", {1}}}}, ways_.within_expert(),
                ways_.expert);
          }
      const int parts = is_expert ? ways_.within_expert() : ways_.tensor;
      if (parts == 1) continue;
      for (auto& [name, cut] : BlockCutter(block, rules_, heads, parts).cuts())
        add(name, std::move(cut), 1, parts);
    }
  }

  /// Those that are stored one by one.
  void deal_experts() {
    std::map<std::string, int> counts;
    for (const auto& [name, tensor] : model_.tensors)
      if (const auto expert = numbered_in(name, rules_.experts))
        counts[expert->first] = std::max(counts[expert->first], expert->second + 1);
    detail::require(has_experts_ || !counts.empty(),
                    "the model has no experts, so --expert would cut nothing");
    for (const auto& [name, tensor] : model_.tensors)
      if (const auto expert = numbered_in(name, rules_.experts))
        add(name, {.only = {owner_of(expert->second, counts[expert->first], ways_.expert)}},
            ways_.within_expert(), ways_.expert);
  }

  void shard_rows() {
    for (const auto& [name, tensor] : model_.tensors)
      if (can_be_cut(tensor)) add(name, {0, {{0, "chunks", {}}}}, ways_.group(), ways_.fsdp);
  }

  void deal_layers() {
    const auto layer_of = [&](const std::string& name) {
      const auto layer = numbered_in(name, rules_.layers);
      return layer && rules_.tower_of(name) == nullptr && !has_any(layer->first, rules_.last_stage)
                 ? layer
                 : std::nullopt;
    };
    std::map<std::string, int> counts;
    bool has_own_output = false;
    for (const auto& [name, tensor] : model_.tensors) {
      if (const auto layer = layer_of(name))
        counts[layer->first] = std::max(counts[layer->first], layer->second + 1);
      has_own_output =
          has_own_output || (tensor.shape.size() == 2 && has_any(name, {"lm_head", "embed_out"}));
    }
    if (counts.size() != 1)
      throw std::runtime_error(
          "--pipeline needs one list of layers, and the model has " + Json(counts).dump() +
          R"(. Name others in the "layers" of --rules, or put them in its "last_stage")");
    const int layers = counts.begin()->second, last = ways_.pipeline - 1;
    detail::require(layers > last, "the model has " + std::to_string(layers) + " layers, too few for " +
                                       std::to_string(ways_.pipeline) + " stages");
    for (const auto& [name, tensor] : model_.tensors) {
      std::vector<int> stages;  // with none it is on all
      if (const auto layer = layer_of(name)) {
        stages = {owner_of(layer->second, layers, ways_.pipeline)};
      } else if (rules_.tower_of(name) != nullptr) {
        stages = {0};
      } else if (has_any(name, rules_.last_stage)) {
        stages = {last};
      } else if (has_any(name, rules_.first_stage)) {
        stages = has_own_output ? std::vector{0}
                                : std::vector{0, last};  // tied embeddings are the output layer too
      }
      if (!stages.empty()) add(name, {.only = stages}, ways_.ranks / ways_.pipeline, ways_.pipeline);
    }
  }

  const Model& model_;
  const Rules& rules_;
  Parallelism ways_;
  Placements placements_;
  bool has_experts_ = false;
};

}  // namespace checkpoint
