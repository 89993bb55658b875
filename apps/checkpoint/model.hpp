// SPDX-License-Identifier: MIT
// Finds and checks the files of a model: one safetensors file or several with an index, and config.json.
#pragma once

#include "json.hpp"
#include "paths.hpp"

namespace checkpoint {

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

/// @pre `header` has passed parse_header.
inline Json metadata_in(const std::string& header) {
  const Json all = Json::parse(header).value("__metadata__", Json());
  return all.is_object() ? all : Json::object();
}

/// As torch.distributed.checkpoint names the file of one of its ranks.
inline bool is_shard_name(const std::string& name) {
  return name.starts_with("shard-") && name.ends_with(".safetensors");
}

inline void refuse_pickles(const fs::path& folder) {
  if (is_taken(folder / ".metadata"))
    refuse(folder,
           "it is a pickled distributed checkpoint. The command shardwright-checkpoint of the Python package "
           "reads those");
}

namespace detail {

inline void add_file(Model& model, const fs::path& shown, const fs::path& real) {
  check_plain_name(shown.parent_path(), shown.filename());
  about(shown, [&] {
    model.add({shown.filename(), read_header_text(real), real});
    const Json metadata = metadata_in(model.files.back().header);
    require(!metadata.contains("shardwright.rank"),
            "it is one rank's file, and not a whole model. Give its folder to merge or reshard");
    require(!is_shard_name(shown.filename()) || !metadata.contains("DCP_SHARDING_INFO"),
            "it is one shard of a distributed checkpoint, and not a whole model. Give its folder");
  });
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
    const std::set<std::string> names =
        names_in(folder, [&](const std::string& name) { return name.ends_with(ending); });
    if (names.size() > 1) refuse(folder, std::string("it has several ") + ending + " files. Name one");
    if (!names.empty()) return *names.begin();
  }
  refuse_pickles(folder);
  refuse(folder, "it has no safetensors file or index");
}

}  // namespace detail

inline void add_config(Model& model, const fs::path& folder) {
  if (is_taken(folder / "config.json"))
    parse_object(folder / "config.json",
                 model.texts["config.json"] = read_text(file_inside(folder, "config.json")));
}

inline fs::path folder_of(const fs::path& path) {
  return fs::is_directory(path) ? path : path.has_parent_path() ? path.parent_path() : ".";
}

/// `path` is a safetensors file, an index, or their folder. It may itself be a link to anywhere, since the
/// user chose it; every other file must pass `file_inside`.
inline Model read_model(const fs::path& path) {
  const bool is_folder = fs::is_directory(path);
  const fs::path folder = folder_of(path);
  const fs::path entry = folder / (is_folder ? fs::path(detail::entry_of(folder)) : path.filename());
  const fs::path real = is_folder ? file_inside(folder, entry.filename()) : path;
  Model model;
  (entry.extension() == ".json" ? detail::add_index : detail::add_file)(model, entry, real);
  add_config(model, folder);
  return model;
}

/// The config at `path`, or if that is empty the model's own, or else an empty object.
inline Json read_config(const Model& model, const fs::path& path) {
  if (!path.empty()) return parse_object(path, read_text(path));
  const auto own = model.texts.find("config.json");
  return own == model.texts.end() ? Json::object() : parse_object(own->first, own->second);
}

}  // namespace checkpoint
