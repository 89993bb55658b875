// SPDX-License-Identifier: MIT
// Megatron's tensor parallelism for one block: it counts the block's heads or width, and shares those out.
#pragma once

#include "cut.hpp"
#include "quantized.hpp"

namespace checkpoint {

class BlockCutter {
 public:
  /// `stated_heads` counts the language model's query heads in place of the config, unless it is 0.
  BlockCutter(const Block& block, const Rules& rules, std::int64_t stated_heads, int parts)
      : config_(block.config),
        rules_(rules),
        stated_heads_(block.is_of_tower ? 0 : stated_heads),
        parts_(parts) {
    for (const auto& [name, layer] : block.layers)
      if (LayerAxis axis(layer, config_); !axis.followers.empty())
        layers_.push_back({std::move(axis), layer.rule});
    // A layer that is cut along its inputs has one item for each head, where the others may have several.
    std::ranges::partition(layers_, [](const Sized& layer) { return layer.rule->axis() == 'i'; });
    for (const Sized& layer : layers_)
      if (!has_kv_heads(layer)) about(layer.name(), [&] { count(layer); });
    count_kv_heads();
    for (Sized& layer : layers_) about(layer.name(), [&] { measure(layer); });
  }

  /// By tensor.
  std::map<std::string, Cut> cuts() const {
    std::map<std::string, Cut> all;
    for (const Sized& layer : layers_)
      for (const Follower& follower : layer.followers) {
        Cut& cut = all[follower.tensor->name] = {follower.dim};
        for (const std::string& unit : layer.rule->by) {
          Segment& segment = cut.segments.emplace_back(share_out(unit));
          segment.extent = follower.stored_for(segment.extent * layer.item_size);
          for (std::int64_t& number : segment.numbers) number = follower.stored_for(number * layer.item_size);
        }
      }
    return all;
  }

 private:
  struct Sized : LayerAxis {
    const Rule* rule;
    std::int64_t item_size = 0;  ///< the indices of one head, or of one index of a width

    std::string name() const { return "tensor " + printable(followers[0].tensor->name); }
  };

  /// Of one unit.
  struct Items {
    std::int64_t count = 0;
    std::int64_t together = 1;  ///< so many stay on one rank, for the sake of quantization
    std::string counted_by;
  };

  static inline const std::string heads = "heads";

  /// Keys and values have the same heads, though perhaps of different sizes.
  static std::string counted_as(const std::string& unit) {
    return unit == "key_heads" ? "value_heads" : unit;
  }
  static bool is_kv(const std::string& unit) { return counted_as(unit) == "value_heads"; }
  static bool has_kv_heads(const Sized& layer) { return std::ranges::any_of(layer.rule->by, is_kv); }

  [[noreturn]] static void refuse_size(const std::string& cause, const std::string& unit, const char* field) {
    throw std::runtime_error(
        cause + R"(. If the config has it under another key, pass --rules with a file that has {"units": {)" +
        printable(unit) + R"(: {")" + field + R"(": "KEY"}}})");
  }

  void count(const Sized& layer) {
    for (const std::string& name : layer.rule->by) {
      const Unit& unit = rules_.units.at(name);
      Items& items = items_[name];
      if (items.count > 0) continue;
      items.counted_by = layer.name();
      items.count = unit.count.empty() ? count_by_shape(layer, name) : count_by_config(layer, name);
    }
  }

  std::int64_t count_by_shape(const Sized& layer, const std::string& name) const {
    const std::int64_t count = layer.extent / (std::ssize(layer.rule->by) * layer.rule->size);
    const std::vector<std::int64_t> sizes = config_.sizes(rules_.units.at(name).multiple_of);
    if (count == 0 ||
        (!sizes.empty() && std::ranges::none_of(sizes, [&](std::int64_t size) { return count % size == 0; })))
      refuse_size("its " + name + " of " + std::to_string(count) +
                      " is no multiple of any that the config has, " + Json(sizes).dump(),
                  name, "multiple_of");
    return count;
  }

  std::int64_t count_by_config(const Sized& layer, const std::string& name) {
    const Unit& unit = rules_.units.at(name);
    const bool is_stated = name == heads && stated_heads_ > 0;
    const std::int64_t count = is_stated ? stated_heads_ : config_.count(unit.count);
    if (count == 0)
      refuse_size("it is cut by " + name + ", and no config.json counts them. Pass --heads or --config", name,
                  "count");
    if (layer.rule->axis() != 'i') return count;
    if (layer.extent % count != 0)
      throw std::runtime_error("a width of " + std::to_string(layer.extent) + " is not " +
                               std::to_string(count) + " whole " + name);
    if (name == heads) head_size_ = layer.extent / count;
    std::vector<std::int64_t> sizes = config_.sizes(unit.size);
    if (sizes.empty())
      for (const std::int64_t total : config_.sizes(unit.total)) sizes.push_back(total / count);
    if (!is_stated && !sizes.empty() && std::ranges::count(sizes, layer.extent / count) == 0)
      refuse_size("its " + std::to_string(count) + " " + name + " would have a size of " +
                      std::to_string(layer.extent / count) + ", which the config does not have",
                  name, "size");
    return count;
  }

  /// From the shapes, since configs do not always say what each layer has. A value head is as large as an
  /// output's.
  void count_kv_heads() {
    const auto has = [](const char* unit) {
      return [unit](const Sized& layer) {
        return layer.rule->axis() == 'o' && std::ranges::count(layer.rule->by, unit) > 0;
      };
    };
    auto layer = std::ranges::find_if(layers_, has("value_heads"));
    if (layer == layers_.end()) layer = std::ranges::find_if(layers_, has("key_heads"));
    if (layer == layers_.end() && !items_.contains(heads)) return;
    const std::int64_t stated = stated_heads_ > 0 ? 0 : config_.count(rules_.units.at("value_heads").count);
    const std::int64_t queries = items_[heads].count;
    Items& items = items_["value_heads"];
    if (layer == layers_.end()) {  // it may use another layer's
      items.count = stated > 0 && queries % stated == 0 ? stated : queries;
      return;
    }
    const Names& by = layer->rule->by;
    if (head_size_ == 0)
      throw std::runtime_error(
          layer->name() + ": no layer beside it is cut along its inputs by heads, so their size is unknown");
    const std::int64_t keys = (layer->extent - std::ranges::count(by, heads) * queries * head_size_) /
                              std::ranges::count_if(by, is_kv);
    items = {keys / head_size_, 1, layer->name()};
    if (items.count < 1 || keys % head_size_ != 0 || queries % items.count != 0 ||
        (by.size() > 1 && stated > 0 && stated != items.count))
      throw std::runtime_error(layer->name() + ": keys of width " + std::to_string(keys) + " do not serve " +
                               (stated > 0 ? std::to_string(stated) + " " : "") + "equal groups of " +
                               std::to_string(queries) + " heads of size " + std::to_string(head_size_));
  }

  void measure(Sized& layer) {
    const Names& by = layer.rule->by;
    std::int64_t count = 0;
    for (const std::string& unit : by) count += items_[counted_as(unit)].count;
    const bool is_by_shape = !is_kv(by[0]) && rules_.units.at(by[0]).count.empty();
    layer.item_size = is_by_shape ? layer.rule->size : layer.extent / std::max<std::int64_t>(count, 1);
    if (count * layer.item_size != layer.extent ||
        (by.size() > 1 && by[0] == heads && head_size_ > 0 && layer.item_size != head_size_))
      throw std::runtime_error("it has " + std::to_string(layer.extent) +
                               " indices where it is cut, which are not " + Json(by).dump() + " as " +
                               items_[counted_as(by[0])].counted_by +
                               " has them. If it is stored in another way, pass --rules with a rule for it");
    const std::int64_t granule = layer.granule();
    for (const std::string& unit : by) {
      Items& items = items_[counted_as(unit)];
      detail::require(by.size() == 1 || items.count * layer.item_size % granule == 0,
                      "its fused parts do not end between blocks of its quantization, so it cannot be cut");
      items.together = std::lcm(items.together, granule / std::gcd(granule, layer.item_size));
    }
  }

  /// In items. Every rank gets the key head of each query head that it gets.
  Segment share_out(const std::string& unit) const {
    const Items& own = items_.at(counted_as(unit));
    if (unit != heads && !is_kv(unit)) return {own.count, "units", {own.together}};
    const Items &queries = items_.at(heads), &keys = items_.at("value_heads");
    const std::int64_t group = queries.count / keys.count;
    if (group == 1 || parts_ <= keys.count || keys.together > 1 || group % queries.together != 0) {
      const std::int64_t together =
          std::lcm(keys.together, queries.together / std::gcd(queries.together, group));
      return {own.count, "units", {unit == heads ? together * group : together}};
    }
    // Neighbours hold the same key head, and divide its group of query heads.
    Segment repeated{keys.count, "repeated", {1}};
    if (unit != heads) return repeated;
    const sw::DynLayout layout = Cut{0, {repeated}}.layout(parts_);
    std::map<std::int64_t, int> holders;
    for (int part = 0; part < parts_; ++part)
      ++holders[layout.local_runs({keys.count}, part, 0)[0].global.start];
    Segment sizes{queries.count, "sizes", {}};
    for (const auto& [start, count] : holders)
      for (int i = 0; i < count; ++i)
        sizes.numbers.push_back(queries.together * even_share(group / queries.together, count, i));
    return sizes;
  }

  const Config& config_;
  const Rules& rules_;
  std::int64_t stated_heads_;
  int parts_;
  std::vector<Sized> layers_;
  std::map<std::string, Items> items_;
  std::int64_t head_size_ = 0;
};

}  // namespace checkpoint
