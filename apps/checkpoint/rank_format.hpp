// SPDX-License-Identifier: MIT
// The format of a rank's file: a safetensors file whose metadata says how to put the model together again.
#pragma once

#include <xxhash.h>

#include <cstdio>

#include "cut.hpp"

namespace checkpoint {

inline constexpr const char* format_version = "1";

inline std::string rank_file_name(int rank, int ranks) {
  char name[64];
  std::snprintf(name, sizeof name, "rank-%05d-of-%05d.safetensors", rank, ranks);
  return name;
}

/// Of a manifest, followed by one rank's tensors.
class Checksum {
 public:
  static constexpr std::size_t digits = 16;

  explicit Checksum(const std::string& manifest) {
    if (!state_) throw std::bad_alloc();
    XXH3_64bits_reset(state_.get());
    add(std::as_bytes(std::span(manifest)));
  }
  void add(std::span<const std::byte> bytes) { XXH3_64bits_update(state_.get(), bytes.data(), bytes.size()); }
  std::string text() const {
    char hex[digits + 1];
    std::snprintf(hex, sizeof hex, "%016llx",
                  static_cast<unsigned long long>(XXH3_64bits_digest(state_.get())));
    return hex;
  }

 private:
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state_{XXH3_createState(), XXH3_freeState};
};

/// What all the rank files of one split have in common.
struct Manifest {
  Model model;
  int ranks = 0;
  std::map<std::string, Cut> cuts = {};  ///< by tensor; the others are replicated

  Cut cut_of(const TensorInfo& tensor) const {
    return cuts.contains(tensor.name) ? cuts.at(tensor.name) : Cut{};
  }

  /// As a rank's file stores them: the widest elements first, which keeps every tensor aligned.
  std::vector<const ModelTensor*> order() const {
    std::vector<const ModelTensor*> tensors;
    tensors.reserve(model.tensors.size());
    for (const auto& [name, tensor] : model.tensors) tensors.push_back(&tensor);
    std::ranges::sort(tensors, {}, [](const ModelTensor* tensor) {
      return std::tuple(-tensor->element_bytes, tensor->file, tensor->offset, std::string_view(tensor->name));
    });
    return tensors;
  }

  /// The header of a rank's file, without its metadata.
  Json entries(int rank) const {
    Json header = Json::object();
    std::int64_t end = 0;
    for (const ModelTensor* tensor : order()) {
      const Cut cut = cut_of(*tensor);
      const auto dim = static_cast<std::size_t>(cut.dim);
      const std::vector<std::int64_t> shape = cut.local_shape(tensor->shape, ranks, rank);
      const std::int64_t start = end;
      end += cut.is_replicated() ? tensor->bytes : tensor->bytes / tensor->shape[dim] * shape[dim];
      header[tensor->name] = {{"dtype", tensor->dtype}, {"shape", shape}, {"data_offsets", {start, end}}};
    }
    return header;
  }

  std::string text() const {
    Json headers = Json::object();
    for (const ModelFile& file : model.files) headers[file.name] = file.header;
    return Json{{"ranks", ranks}, {"headers", headers}, {"texts", model.texts}, {"cuts", cuts}}.dump();
  }

  /// Trusts nothing in `text` but the file names, which Output checks.
  static Manifest parse(const std::string& text) {
    const Json json = Json::parse(text);
    Manifest manifest{{}, json.at("ranks")};
    for (const auto& [name, header] : json.at("headers").get<std::map<std::string, std::string>>())
      manifest.model.add({name, header});
    json.at("texts").get_to(manifest.model.texts);
    json.at("cuts").get_to(manifest.cuts);
    std::int64_t room = std::int64_t{1} << 62;
    for (const auto& [name, tensor] : manifest.model.tensors)
      detail::require((room -= tensor.bytes) >= 0, "its tensors are too large for 64-bit offsets");
    for (const auto& [name, cut] : manifest.cuts) {
      const ModelTensor* tensor = manifest.model.find(name);
      if (tensor == nullptr || !can_be_cut(*tensor) || cut.dim < 0 || cut.dim >= std::ssize(tensor->shape))
        throw std::runtime_error("its cut of " + printable(name) + " fits no tensor");
    }
    return manifest;
  }
};

/// The part of a rank's header that is Shardwright's.
struct RankMetadata {
  std::string rank;
  std::string manifest;
  /// Of all ranks, end to end. They tell apart two splits of models that differ only in their values.
  std::string checksums;

  /// The whole header, padded so that the tensors start at a multiple of 8.
  std::string header_with(Json entries) const {
    entries["__metadata__"] = {{"format", "pt"},
                               {"shardwright.version", format_version},
                               {"shardwright.rank", rank},
                               {"shardwright.manifest", manifest},
                               {"shardwright.checksums", checksums}};
    std::string text = entries.dump();
    text.resize((text.size() + 7) / 8 * 8, ' ');
    detail::require(text.size() <= most_header_bytes, "a rank's header would pass the format's size limit");
    return text;
  }

  /// Takes the metadata out of `header`.
  static RankMetadata take_from(Json& header) {
    const auto field = [&](const std::string& key) {
      Json& metadata = header["__metadata__"];
      detail::require(metadata.is_object() && metadata[key].is_string(),
                      "its metadata has no \"" + key + "\", so `checkpoint split` did not write it");
      return metadata[key].get<std::string>();
    };
    const std::string version = field("shardwright.version");
    detail::require(version == format_version, "its format has version " + printable(version) +
                                                   ", and this program reads version " + format_version);
    RankMetadata taken{field("shardwright.rank"), field("shardwright.manifest"),
                       field("shardwright.checksums")};
    header.erase("__metadata__");
    return taken;
  }
};

}  // namespace checkpoint
