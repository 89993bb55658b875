// SPDX-License-Identifier: MIT
// What a set of safetensors files holds of a model, whether they are the model's own, ranks' or shards.
#pragma once

#include "parts.hpp"

namespace checkpoint {

struct Piece {
  std::size_t file;
  std::int64_t offset;  ///< from the end of the file's header
  const Part* part;
};

/// As a rank's file stores them: the widest elements first, which keeps every tensor aligned.
inline std::vector<const ModelTensor*> stored_order(const Model& model) {
  std::vector<const ModelTensor*> tensors;
  tensors.reserve(model.tensors.size());
  for (const auto& [name, tensor] : model.tensors) tensors.push_back(&tensor);
  std::ranges::sort(tensors, {}, [](const ModelTensor* tensor) {
    return std::tuple(-tensor->element_bytes, tensor->file, tensor->offset, std::string_view(tensor->name));
  });
  return tensors;
}

struct Contents {
  Model model;
  std::vector<std::string> files;
  std::vector<std::int64_t> bytes;                   ///< of each file's tensors
  std::map<std::string, std::vector<Piece>> pieces;  ///< by tensor, in the order of the files
  std::shared_ptr<Parts> parts = std::make_shared<Parts>();

  /// The model's own files.
  static Contents of_model(Model whole) {
    Contents contents{std::move(whole)};
    for (const ModelFile& file : contents.model.files) contents.add_file(file.name);
    for (const auto& [name, tensor] : contents.model.tensors)
      contents.add(tensor,
                   {tensor.file, tensor.offset - data_start_after(contents.model.files[tensor.file].header),
                    contents.parts->keep(Part::whole(tensor.shape))});
    return contents;
  }

  void add_file(const std::string& name) {
    files.push_back(name);
    bytes.push_back(0);
  }
  void add(const TensorInfo& tensor, const Piece& piece) {
    pieces[tensor.name].push_back(piece);
    bytes[piece.file] += bytes_of(tensor, *piece.part);
  }
  void append(const TensorInfo& tensor, std::size_t file, const Part* part) {
    add(tensor, {file, bytes[file], part});
  }

  /// Null if the file has nothing of the tensor.
  const Piece* find(const std::string& name, std::size_t file) const {
    const std::vector<Piece>& all = pieces.at(name);
    const auto found = std::ranges::lower_bound(all, file, {}, &Piece::file);
    return found != all.end() && found->file == file ? &*found : nullptr;
  }

  /// The header of a file, without its metadata.
  Json entries(std::size_t file) const {
    Json header = Json::object();
    for (const auto& [name, tensor] : model.tensors)
      if (const Piece* piece = find(name, file))
        header[name] = {{"dtype", tensor.dtype},
                        {"shape", piece->part->shape()},
                        {"data_offsets", {piece->offset, piece->offset + bytes_of(tensor, *piece->part)}}};
    return header;
  }
};

/// A model with new headers. Each tensor's `file` is a place among the `files`, whose metadata is kept.
inline Model laid_out(const std::vector<ModelFile>& files, std::map<std::string, ModelTensor> tensors) {
  Contents contents{{{}, std::move(tensors), {}}};
  for (const ModelFile& file : files) contents.add_file(file.name);
  for (const ModelTensor* tensor : stored_order(contents.model))
    contents.append(*tensor, tensor->file, contents.parts->keep(Part::whole(tensor->shape)));
  Model model;
  for (std::size_t file = 0; file < files.size(); ++file) {
    Json header = contents.entries(file);
    if (Json metadata = metadata_in(files[file].header); !metadata.empty())
      header["__metadata__"] = std::move(metadata);
    model.add({files[file].name, header_text(header)});
  }
  return model;
}

/// That of Hugging Face, for a model of several files.
inline std::string index_text(const Model& model, Json index = Json::object()) {
  std::int64_t total = 0;
  for (const auto& [name, tensor] : model.tensors) {
    index["weight_map"][name] = model.files[tensor.file].name;
    total += tensor.bytes;
  }
  if (!index["metadata"].is_object()) index["metadata"] = Json::object();
  index["metadata"]["total_size"] = total;
  return index.dump(2) + "\n";
}

}  // namespace checkpoint
