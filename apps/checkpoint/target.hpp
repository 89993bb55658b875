// SPDX-License-Identifier: MIT
// The files that a run writes: a model's own, rank files, or shards.
#pragma once

#include "output.hpp"
#include "shards.hpp"
#include "transfer.hpp"

namespace checkpoint {

class Target {
 public:
  enum class Format { model, ranks, shards };

  const Format format;
  const Contents contents;

  explicit Target(const Model& model) : format(Format::model), contents(Contents::of_model(model)) {}
  Target(Format kind, const Manifest& manifest)
      : format(kind), contents(kind == Format::ranks ? manifest.contents() : shards_of(manifest)) {
    if (kind == Format::ranks)
      metadata_ = {manifest.version(), "", manifest.json().dump(),
                   std::string(Checksum::digits * contents.files.size(), '0')};
  }

  /// All but the side files.
  void write(Source& source, Output& output, std::int64_t memory_bytes) {
    if (format != Format::model) check_is_alone(output.folder());
    std::vector<Stream> streams;
    std::vector<std::pair<const File*, std::int64_t>> checksum_places;
    for (std::size_t number = 0; number < contents.files.size(); ++number) {
      const File& file = output.add(contents.files[number]);
      const std::string header = header_of(number);
      file.write(0, with_length(header));
      streams.emplace_back(
          file, data_start_after(header),
          format == Format::ranks ? std::optional(Checksum(metadata_.manifest)) : std::nullopt);
      if (format == Format::ranks)
        checksum_places.emplace_back(&file, RankMetadata::checksums_offset(header));
    }
    write_texts(output);
    Transfer::run({source.contents, source.streams}, {contents, streams}, memory_bytes,
                  source.has_replicas_to_compare);
    source.check_checksums();
    std::string checksums;
    for (std::size_t rank = 0; rank < checksum_places.size(); ++rank)
      checksums += streams[rank].checksum(contents.bytes[rank]);
    for (const auto& [file, offset] : checksum_places) file->write(offset, checksums);
  }

 private:
  /// Readers take all such files of a folder as one set.
  void check_is_alone(const fs::path& folder) const {
    if (!rank_files_in(folder).empty())
      refuse(folder, "it has rank files already. Choose another output folder");
    if (format == Format::shards &&
        !names_in(folder, [](const std::string& name) { return name.ends_with(".safetensors"); }).empty())
      refuse(folder, "it has safetensors files already. Choose another output folder");
  }

  std::string header_of(std::size_t file) {
    if (format == Format::model) return contents.model.files[file].header;
    Json header = contents.entries(file);
    metadata_.rank = std::to_string(file);
    header["__metadata__"] = format == Format::ranks ? metadata_.json() : shard_metadata(contents, file);
    return header_text(header);
  }

  void write_texts(Output& output) const {
    for (const auto& [name, text] : contents.model.texts)
      if (format == Format::model || (name == "config.json" && !is_taken(output.folder() / name)))
        output.add(name).write(0, text);
    if (format == Format::ranks)
      output.add(manifest_file_name)
          .write(0, R"({"version":")" + metadata_.version + R"(","manifest":)" + metadata_.manifest + "}\n");
  }

  RankMetadata metadata_;
};

}  // namespace checkpoint
