// SPDX-License-Identifier: MIT
// Finds and checks the files of a model: one safetensors file or several with an index, and config.json.
#pragma once

#include "paths.hpp"

namespace checkpoint {

using Json = nlohmann::json;

struct ModelFile {
  std::string name;
  std::string header;  ///< byte for byte, with its padding
  fs::path path = {};  ///< empty for a file that is yet to be written
};

struct ModelTensor : TensorInfo {
  std::size_t file = 0;
};

struct Model {
  std::vector<ModelFile> files;
  std::map<std::string, ModelTensor> tensors;
  std::map<std::string, std::string> texts;  ///< the index and config.json, by file name

  void add(const ModelFile& file) {
    const std::uint64_t bytes = file.path.empty() ? any_size : fs::file_size(file.path);
    for (const TensorInfo& tensor : parse_header(file.header, bytes))
      if (!tensors.emplace(tensor.name, ModelTensor{tensor, files.size()}).second)
        throw std::runtime_error("tensor " + printable(tensor.name) + " is also in " +
                                 printable(files[tensors.at(tensor.name).file].name));
    files.push_back(file);
  }

  const ModelTensor* find(const std::string& name) const {
    const auto found = tensors.find(name);
    return found == tensors.end() ? nullptr : &found->second;
  }
};

namespace detail {

inline std::string read_text(const fs::path& path) {
  std::error_code error;
  const std::uintmax_t bytes = fs::file_size(path, error);
  if (error) refuse(path, error.message());
  if (bytes > most_header_bytes) refuse(path, "it is too large for an index or a config");
  std::string text(bytes, ' ');
  File::open(path).read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

inline Json parse_object(const fs::path& path, const std::string& text) {
  Json object = Json::parse(text, nullptr, false);
  if (!object.is_object() || text.find('\0') != std::string::npos) refuse(path, "it is not a JSON object");
  return object;
}

inline void add_file(Model& model, const fs::path& shown, const fs::path& real) {
  check_plain_name(shown.parent_path(), shown.filename());
  about(shown, [&] { model.add({shown.filename(), read_header_text(real), real}); });
}

inline void add_index(Model& model, const fs::path& shown, const fs::path& real) {
  const Json index = parse_object(shown, model.texts[shown.filename()] = read_text(real));
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || map->empty() ||
      !std::all_of(map->begin(), map->end(), [](const Json& file) { return file.is_string(); }))
    refuse(shown, "it has no \"weight_map\" from tensors to file names");
  const fs::path folder = shown.parent_path();
  for (const std::string& name : std::set<std::string>(map->begin(), map->end()))
    add_file(model, folder / name, file_inside(folder, name));
  for (const auto& [name, file] : map->items()) {
    const ModelTensor* tensor = model.find(name);
    if (tensor == nullptr || model.files[tensor->file].name != file.get<std::string>())
      refuse(shown, "it puts tensor " + printable(name) + " in " + printable(file) + ", which lacks it");
  }
}

/// The folder's index, or else its only safetensors file.
inline std::string entry_of(const fs::path& folder) {
  for (const char* ending : {".safetensors.index.json", ".safetensors"}) {
    std::vector<std::string> names;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder))
      if (const std::string name = entry.path().filename(); name.ends_with(ending) && !name.starts_with('.'))
        names.push_back(name);
    if (names.size() > 1) refuse(folder, std::string("it has several ") + ending + " files. Name one");
    if (!names.empty()) return names[0];
  }
  refuse(folder, "it has no safetensors file or index");
}

}  // namespace detail

/// `path` is a safetensors file, an index, or their folder. It may itself be a link to anywhere, since the
/// user chose it; every other file must pass `file_inside`.
inline Model read_model(const fs::path& path) {
  const bool is_folder = fs::is_directory(path);
  const fs::path folder = is_folder ? path : path.has_parent_path() ? path.parent_path() : ".";
  const fs::path entry = folder / (is_folder ? fs::path(detail::entry_of(folder)) : path.filename());
  const fs::path real = is_folder ? file_inside(folder, entry.filename()) : path;
  Model model;
  (entry.extension() == ".json" ? detail::add_index : detail::add_file)(model, entry, real);
  if (is_taken(folder / "config.json")) {
    const std::string text = detail::read_text(file_inside(folder, "config.json"));
    detail::parse_object(folder / "config.json", text);
    model.texts["config.json"] = text;
  }
  return model;
}

/// The config at `path`, or if that is empty the model's own, or else an empty object.
inline Json read_config(const Model& model, const fs::path& path) {
  if (!path.empty()) return detail::parse_object(path, detail::read_text(path));
  const auto own = model.texts.find("config.json");
  return own == model.texts.end() ? Json::object() : Json::parse(own->second);
}

/// The number of query heads, or 0 if the config does not say.
inline std::int64_t heads_of(const Json& config) {
  for (const char* key : {"n_head", "num_attention_heads"}) {
    if (!config.contains(key)) continue;
    if (!config[key].is_number_integer() || config[key].get<std::int64_t>() < 1)
      throw std::runtime_error(std::string("the config's \"") + key + "\" is not a whole number above 0");
    return config[key];
  }
  return 0;
}

}  // namespace checkpoint
