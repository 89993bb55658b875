// SPDX-License-Identifier: MIT
// The format of a rank's file: a safetensors file whose metadata says how to put the model together again.
#pragma once

#include "contents.hpp"

namespace checkpoint {

inline constexpr int most_ranks = 1024;
/// The manifest again, for rank files that a program has saved without their metadata.
inline constexpr const char* manifest_file_name = "shardwright.json";

inline std::string rank_file_name(int rank, int ranks) {
  char name[64];
  std::snprintf(name, sizeof name, "rank-%05d-of-%05d.safetensors", rank, ranks);
  return name;
}

inline std::set<std::string> rank_files_in(const fs::path& folder) {
  return names_in(folder, [](const std::string& name) {
    return name.starts_with("rank-") && name.ends_with(".safetensors");
  });
}

inline void check_version(const std::string& version) {
  detail::require(version == "1" || version == "2", "its format has version " + printable(version) +
                                                        ", and this program reads versions 1 and 2");
}

/// What all the rank files of one split have in common.
struct Manifest {
  Model model;
  int ranks = 0;
  std::map<std::string, Placement> placements = {};  ///< by tensor; the others are replicated

  const std::vector<const Part*>& parts_of(const TensorInfo& tensor, Parts& parts) const {
    const auto found = placements.find(tensor.name);
    return parts.of(tensor.shape, found == placements.end() ? Placement{} : found->second, ranks);
  }

  /// Of the rank files, as they are written.
  Contents contents() const {
    Contents all{model};
    for (int rank = 0; rank < ranks; ++rank) all.add_file(rank_file_name(rank, ranks));
    for (const ModelTensor* tensor : stored_order(model)) {
      const std::vector<const Part*>& parts = parts_of(*tensor, *all.parts);
      for (std::size_t rank = 0; rank < parts.size(); ++rank)
        if (parts[rank] != nullptr) all.append(*tensor, rank, parts[rank]);
    }
    return all;
  }

  /// The lowest that can say all of it, so that older readers open what they can.
  const char* version() const {
    for (const auto& [name, cuts] : placements)
      if (cuts.size() > 1 || cuts[0].parts > 0 || cuts[0].segments.empty() || cuts[0].is_chunks() ||
          model.tensors.at(name).shape.size() > 2)
        return "2";
    return "1";
  }

  Json json() const {
    Json headers = Json::object(), cuts = Json::object();
    for (const ModelFile& file : model.files) headers[file.name] = file.header;
    for (const auto& [name, placement] : placements)
      cuts[name] = placement.size() == 1 ? Json(placement[0]) : Json(placement);
    return {{"ranks", ranks}, {"headers", headers}, {"texts", model.texts}, {"cuts", cuts}};
  }

  /// Trusts nothing in `json` but the file names, which Output checks.
  static Manifest parse(const Json& json) {
    Manifest manifest{{}, json.at("ranks")};
    detail::require(manifest.ranks >= 1 && manifest.ranks <= most_ranks,
                    "it has " + std::to_string(manifest.ranks) + " ranks");
    for (const auto& [name, header] : json.at("headers").get<std::map<std::string, std::string>>())
      manifest.model.add({name, header});
    json.at("texts").get_to(manifest.model.texts);
    std::int64_t room = std::int64_t{1} << 62;
    for (const auto& [name, tensor] : manifest.model.tensors)
      detail::require((room -= tensor.bytes) >= 0, "its tensors are too large for 64-bit offsets");
    for (const auto& [name, cuts] : json.at("cuts").items()) {
      const Placement& placement = manifest.placements[name] =
          cuts.is_array() ? cuts.get<Placement>() : Placement{cuts.get<Cut>()};
      if (!manifest.fits(manifest.model.find(name), placement))
        throw std::runtime_error("its cut of " + printable(name) + " fits no tensor");
    }
    return manifest;
  }

 private:
  /// Every choice of coordinates must be some rank's, or elements would be in no file.
  bool fits(const ModelTensor* tensor, Placement cuts) const {
    std::ranges::sort(cuts, {}, &Cut::stride);
    std::int64_t spanned = 1;
    for (const Cut& cut : cuts) {
      const auto exists = [&](int coordinate) {
        return coordinate >= 0 && coordinate < cut.parts_among(ranks);
      };
      if (tensor == nullptr || cut.stride < 1 || cut.stride % spanned != 0 ||
          !std::ranges::all_of(cut.only, exists))
        return false;
      if (!cut.segments.empty() &&
          (!cut.only.empty() || !can_be_cut(*tensor) || cut.dim < 0 || cut.dim >= std::ssize(tensor->shape)))
        return false;
      spanned = std::int64_t{cut.stride} * cut.parts_among(ranks);
    }
    return !cuts.empty() && ranks % spanned == 0;
  }
};

/// The part of a rank's header that is Shardwright's.
struct RankMetadata {
  std::string version;
  std::string rank;
  std::string manifest;
  /// Of all ranks, end to end. They tell apart two splits of models that differ only in their values.
  std::string checksums;

  Json json() const {
    return {{"format", "pt"},
            {"shardwright.version", version},
            {"shardwright.rank", rank},
            {"shardwright.manifest", manifest},
            {"shardwright.checksums", checksums}};
  }

  /// Where the checksums are in a file that has this header.
  static std::int64_t checksums_offset(const std::string& header) {
    const std::string key = R"("shardwright.checksums":")";
    return data_start_after(header.substr(0, header.find(key) + key.size()));
  }

  /// Empty if a program has dropped it.
  static std::optional<RankMetadata> from(const Json& metadata) {
    if (!metadata.contains("shardwright.version")) return {};
    const auto field = [&](const std::string& key) {
      detail::require(metadata.contains(key) && metadata[key].is_string(),
                      "its metadata has no \"" + key + "\"");
      return metadata[key].get<std::string>();
    };
    check_version(field("shardwright.version"));
    return {{field("shardwright.version"), field("shardwright.rank"), field("shardwright.manifest"),
             field("shardwright.checksums")}};
  }
};

}  // namespace checkpoint
