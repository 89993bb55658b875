// SPDX-License-Identifier: MIT
// A model's config as one of its layers sees it.
#pragma once

#include <charconv>
#include <optional>

#include "json.hpp"

namespace checkpoint {

inline std::vector<std::string> components_of(const std::string& name) {
  std::vector<std::string> components;
  for (std::size_t start = 0, end = 0; end != std::string::npos; start = end + 1)
    components.push_back(name.substr(start, (end = name.find('.', start)) - start));
  return components;
}

inline std::optional<int> as_index(const std::string& text) {
  int value = -1;
  const char* const end = text.data() + text.size();
  return std::from_chars(text.data(), end, value).ptr == end && value >= 0 ? std::optional(value)
                                                                           : std::nullopt;
}

/// The `config` must outlive it.
class Config {
 public:
  /// That of the language model if `section` is empty, and else of a tower, which shares only the
  /// quantization.
  Config(const Json& config, const std::string& section, std::optional<int> layer) : layer_(layer) {
    const auto add = [&](const Json& within, const std::string& key) {
      if (within.contains(key) && within[key].is_object()) sections_.insert(sections_.begin(), &within[key]);
    };
    root_ = &config;
    if (section.empty()) {
      sections_.push_back(&config);
      for (const char* key : {"text_config", "llm_config", "language_config"}) add(config, key);
    } else {
      add(config, section);
    }
    if (sections_.empty() || !layer || !sections_[0]->contains("per_layer_config")) return;
    const Json& layers = (*sections_[0])["per_layer_config"];
    for (const auto& each : layers.items())
      if (as_index(each.key()) == layer) add(layers, each.key());
  }

  bool exists() const { return !sections_.empty(); }

  /// Null if it is not set. Dots lead into objects and lists.
  const Json* find(const std::string& key) const {
    std::string path = "/" + key;
    std::ranges::replace(path, '.', '/');
    const Json::json_pointer pointer(path);
    const auto within = [&](const Json* section) {
      return section->contains(pointer) && !section->at(pointer).is_null() ? &section->at(pointer) : nullptr;
    };
    for (const Json* section : sections_)
      if (const Json* found = within(section)) return found;
    return key.starts_with("quantization_config") || key == "model_type" ? within(root_) : nullptr;
  }

  bool is_of_type(const std::string& type) const {
    const auto says_so = [&](const Json* section) {
      return section->contains("model_type") && (*section)["model_type"] == type;
    };
    return says_so(root_) || std::ranges::any_of(sections_, says_so);
  }

  /// The first of the `keys` that is set, or is itself a number; 0 if there is none. A list has an entry for
  /// each layer.
  std::int64_t count(const Json& keys) const {
    for (const Json& key : keys) {
      const Json* value = key.is_string() ? find(key) : &key;
      if (value != nullptr && value->is_array())
        value =
            layer_ && *layer_ < std::ssize(*value) ? &value->at(static_cast<std::size_t>(*layer_)) : nullptr;
      if (value == nullptr) continue;
      if (!value->is_number_integer() || *value < 1 || *value > INT32_MAX)
        throw std::runtime_error("the config's " + key.dump() + " is not a whole number above 0");
      return *value;
    }
    return 0;
  }

  /// Every whole number above 0 that any of the `keys` has.
  std::vector<std::int64_t> sizes(const Json& keys) const {
    std::vector<std::int64_t> all;
    for (const Json& key : keys)
      if (const Json* value = key.is_string() ? find(key) : &key)
        for (const Json& each : *value)
          if (each.is_number_integer() && each >= 1 && each <= INT32_MAX) all.push_back(each);
    return all;
  }

 private:
  const Json* root_;
  std::vector<const Json*> sections_;  // the innermost first
  std::optional<int> layer_;
};

}  // namespace checkpoint
