// SPDX-License-Identifier: MIT
// The rules that say how a model is cut, as data. docs/checkpoint-rules.md has their format.
#pragma once

#include "config.hpp"

namespace checkpoint {

inline constexpr const char* built_in_rules =
#include "built_in_rules.inc"
    ;

using Names = std::vector<std::string>;

/// Where `pattern` is in `name`, as the offsets of its first letter and of what follows it. A pattern is
/// whole components; with a final `.*` any may follow, and otherwise only an ending for which `is_ending`
/// holds.
inline std::optional<std::pair<std::size_t, std::size_t>> find_pattern(std::string_view name,
                                                                       std::string_view pattern,
                                                                       const auto& is_ending) {
  const bool is_open = pattern.ends_with(".*");
  if (is_open) pattern.remove_suffix(2);
  for (std::size_t at = name.find(pattern); at != std::string::npos; at = name.find(pattern, at + 1)) {
    const std::string_view rest = name.substr(at + pattern.size());
    if ((at == 0 || name[at - 1] == '.') && (is_open ? rest.empty() || rest[0] == '.' : is_ending(rest)))
      return std::pair(at, at + pattern.size());
  }
  return {};
}

/// Whether any of the `patterns` is among the components of `name`.
inline bool has_any(const std::string& name, const Names& patterns) {
  const auto any_ending = [](std::string_view rest) { return rest.empty() || rest[0] == '.'; };
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return find_pattern(name, pattern, any_ending).has_value();
  });
}

namespace detail {

/// Reads an object's fields, and refuses any that it was not asked for.
class Fields {
 public:
  explicit Fields(Json object) : rest_(std::move(object)) {
    require(rest_.is_object(), "it is not an object");
  }

  template <class T>
  void read(const char* key, T& into) {
    known_ += std::string(known_.empty() ? "" : ", ") + key;
    if (!rest_.contains(key)) return;
    Json value = std::move(rest_[key]);
    rest_.erase(key);
    if ((std::same_as<T, Names> || std::same_as<T, Json>) && !value.is_array()) value = Json::array({value});
    require(!std::same_as<T, int> || (value.is_number_unsigned() && value <= INT32_MAX),
            "its " + printable(key) + " is not a whole number");
    if constexpr (std::same_as<T, Json>) {
      for (const Json& each : value)
        require(each.is_string() || each.is_number_unsigned(),
                "its " + printable(key) + " is not keys of the config or whole numbers");
      into = value;
    } else {
      try {
        value.get_to(into);
      } catch (const Json::exception&) {
        throw std::runtime_error("its " + printable(key) + " cannot be " + value.dump().substr(0, 100));
      }
    }
  }
  void finish() const {
    if (!rest_.empty())
      throw std::runtime_error("it has " + printable(rest_.begin().key()) + ", which is none of " + known_);
  }

 private:
  Json rest_;
  std::string known_;
};

}  // namespace detail

/// What a dimension is shared out in, such as heads. Its Json fields list keys of the config.
struct Unit {
  Json count = Json::array();
  Json size = Json::array();
  Json total = Json::array();
  Json multiple_of = Json::array();
  bool alone = false;  ///< its layers need nothing of those beside them

  void read(detail::Fields& fields) {
    fields.read("count", count);
    fields.read("size", size);
    fields.read("total", total);
    fields.read("multiple_of", multiple_of);
    fields.read("alone", alone);
  }
  void add(const Unit& later) {
    for (Json Unit::* const keys : {&Unit::count, &Unit::size, &Unit::total, &Unit::multiple_of})
      for (const Json& key : later.*keys) (this->*keys).push_back(key);
    alone = alone || later.alone;
  }
};

struct Rule {
  Names match;
  Names beside;
  Names model_type;
  int dims = 0;
  bool whole = false;
  int dim = -1;
  std::string axes = "oi";
  Names by;  ///< a unit for each segment
  int size = 1;

  char axis() const { return axes[static_cast<std::size_t>(dim)]; }

  void read(detail::Fields& fields) {
    using detail::require;
    fields.read("match", match);
    fields.read("beside", beside);
    fields.read("model_type", model_type);
    fields.read("dims", dims);
    fields.read("whole", whole);
    fields.read("dim", dim);
    fields.read("axes", axes);
    fields.read("by", by);
    fields.read("size", size);
    fields.finish();
    require(!match.empty() && std::ranges::count(match, "") == 0, "it has no \"match\"");
    require(whole ? dim < 0 && by.empty() : dim >= 0 && !by.empty(),
            R"(it needs either "whole", or "dim" and "by")");
    require(whole || (dim < std::ssize(axes) && (axis() == 'o' || axis() == 'i')),
            R"(its "axes" need an o or an i at its "dim")");
    require(size > 0, "its \"size\" is 0");
  }
};

/// One of the tensors that a layer may have: its weight, its bias, or a part of a quantized weight.
struct Ending {
  Names match;
  Names method;            ///< the quantizations that have it; all if there are none
  std::string axes = "*";  ///< `*` for those of the rule
  bool weight = false;
  std::string packs;  ///< the axis along which several values share an element
  int packed = 0;     ///< how many; if 0, an element's bits over the config's
  Json block_o = Json::array();
  Json block_i = Json::array();
  bool scale = false;
  std::string scattered_if;

  void read(detail::Fields& fields) {
    fields.read("match", match);
    fields.read("method", method);
    fields.read("axes", axes);
    fields.read("weight", weight);
    fields.read("packs", packs);
    fields.read("packed", packed);
    fields.read("block_o", block_o);
    fields.read("block_i", block_i);
    fields.read("scale", scale);
    fields.read("scattered_if", scattered_if);
  }
};

struct Tower {
  Names match;
  std::string config;  ///< its section there; with none it stays whole

  void read(detail::Fields& fields) {
    fields.read("match", match);
    fields.read("config", config);
  }
};

class Rules {
 public:
  std::vector<Rule> rules;
  std::vector<Ending> endings;
  std::vector<Tower> towers;
  std::map<std::string, Unit> units;
  Names quantizations;
  Names layers;
  Names experts;
  Names first_stage;
  Names last_stage;

  /// Those of the file at `path`, if it is not empty, come before the built-in ones.
  explicit Rules(const fs::path& path = {}) {
    if (!path.empty()) add(path, read_text(path));
    add("the built-in rules", built_in_rules);
    for (const Rule& rule : rules)
      for (const std::string& unit : rule.by)
        if (!units.contains(unit))
          refuse(path, "the rule for " + printable(rule.match[0]) + " cuts by " + printable(unit) +
                           ", which is not a unit. They are " + unit_names());
  }

  /// Null for a tensor of the language model.
  const Tower* tower_of(const std::string& name) const {
    const auto found =
        std::ranges::find_if(towers, [&](const Tower& tower) { return has_any(name, tower.match); });
    return found == towers.end() ? nullptr : &*found;
  }

  bool is_scale(const std::string& name) const {
    for (const Ending& ending : endings)
      for (const std::string& text : ending.match)
        if (ending.scale && name.ends_with(text)) return true;
    return false;
  }

 private:
  void add(const fs::path& path, const std::string& text) {
    Json object = parse_object(path, text, true);
    about(path, [&] {
      detail::Fields fields(std::move(object));
      add_list(fields, "rules", rules);
      add_list(fields, "endings", endings);
      add_list(fields, "towers", towers);
      std::map<std::string, Json> named;
      fields.read("units", named);
      for (const auto& [name, unit] : named)
        units[name].add(read_one<Unit>("the unit " + printable(name), unit));
      for (const auto& [key, all] : {std::pair{"quantizations", &quantizations},
                                     {"layers", &layers},
                                     {"experts", &experts},
                                     {"first_stage", &first_stage},
                                     {"last_stage", &last_stage}}) {
        Names more;
        fields.read(key, more);
        all->insert(all->end(), more.begin(), more.end());
      }
      fields.finish();
    });
  }

  template <class T>
  static T read_one(const std::string& what, const Json& object) {
    return about(what, [&] {
      detail::Fields fields(object);
      T value;
      value.read(fields);
      fields.finish();
      return value;
    });
  }

  template <class T>
  static void add_list(detail::Fields& fields, const char* key, std::vector<T>& all) {
    std::vector<Json> objects;
    fields.read(key, objects);
    for (std::size_t i = 0; i < objects.size(); ++i)
      all.push_back(read_one<T>("entry " + std::to_string(i + 1) + " of " + printable(key), objects[i]));
  }

  std::string unit_names() const {
    std::string names;
    for (const auto& [name, unit] : units) names += (names.empty() ? "" : ", ") + name;
    return names;
  }
};

/// The number that follows one of the `lists` in a name, and all that comes before it.
inline std::optional<std::pair<std::string, int>> numbered_in(const std::string& name, const Names& lists) {
  const Names components = components_of(name);
  std::string before;
  for (std::size_t i = 0; i + 1 < components.size(); ++i) {
    before += components[i] + ".";
    if (const auto number = as_index(components[i + 1]);
        number && std::ranges::count(lists, components[i]) > 0)
      return std::pair(before, *number);
  }
  return {};
}

}  // namespace checkpoint
