// SPDX-License-Identifier: MIT
// Finds the rank files in a folder, and checks that they are all the files of one split.
#pragma once

#include "floats.hpp"
#include "rank_format.hpp"
#include "source.hpp"

namespace checkpoint {

class RankFolder {
 public:
  /// Checks all but the checksums, which need the tensors' bytes. Files that may have `changed` may have
  /// other values and float types, and no metadata. The manifest is then that of `split`, if that is not
  /// empty.
  static Source read(const fs::path& folder, bool changed, const fs::path& split) {
    std::set<std::string> names = rank_files_in(folder);
    if (names.empty()) refuse_pickles(folder);
    if (names.empty()) refuse(folder, "it has no files with names like " + rank_file_name(0, 2));
    RankFolder reader(folder, *names.begin(), changed, split);
    const int ranks = reader.manifest_.ranks;
    for (int rank = 0; rank < ranks; ++rank) {
      const std::string name = rank_file_name(rank, ranks);
      if (names.erase(name) == 0) refuse(folder / name, "it is missing");
      const Header header = Header::read(folder, name);
      about(folder / name, [&] { reader.add(rank, header); });
    }
    if (!names.empty())
      refuse(folder, printable(*names.begin()) + " is a duplicate, or comes from another split than " +
                         reader.first_);
    reader.source_.contents.model = with_types(reader.manifest_.model, std::move(reader.tensors_));
    return std::move(reader.source_);
  }

 private:
  RankFolder(const fs::path& folder, std::string first, bool changed, const fs::path& split)
      : source_{folder, {}}, first_(std::move(first)), changed_(changed) {
    shared_ = metadata_of(folder, first_);
    if (!changed && !shared_) refuse(folder / first_, not_ours);
    manifest_ = !split.empty() ? manifest_in(split)
                : shared_      ? parse(folder / first_, shared_->manifest)
                               : manifest_in(folder);
    expected_ = about(damaged(folder / first_), [&] { return manifest_.contents(); });
    source_.contents.parts = expected_.parts;
    source_.has_replicas_to_compare = changed;
    if (changed || !shared_) return;
    source_.checksums = shared_->checksums;
    if (source_.checksums.size() != Checksum::digits * static_cast<std::size_t>(manifest_.ranks))
      refuse(damaged(folder / first_),
             "it does not have a checksum for each of " + std::to_string(manifest_.ranks) + " ranks");
  }

  static constexpr const char* not_ours =
      "its metadata has no \"shardwright.version\", so `checkpoint split` did not write it. If a program has "
      "saved it anew, pass --changed";

  static std::string damaged(const fs::path& path) { return path.string() + ": its manifest is damaged"; }
  static Manifest parse(const fs::path& path, const std::string& text) {
    return about(damaged(path), [&] { return Manifest::parse(parse_object("it", text)); });
  }
  static std::optional<RankMetadata> metadata_of(const fs::path& folder, const std::string& name) {
    const Json metadata = Header::read(folder, name).metadata;
    return about(folder / name, [&] { return RankMetadata::from(metadata); });
  }

  /// Older splits have it only in their rank files.
  static Manifest manifest_in(const fs::path& folder) {
    if (is_taken(folder / manifest_file_name)) {
      const fs::path path = folder / manifest_file_name;
      const Json saved = parse_object(path, read_text(file_inside(folder, manifest_file_name)));
      about(path, [&] { check_version(saved.value("version", "")); });
      return about(damaged(path), [&] { return Manifest::parse(saved.at("manifest")); });
    }
    if (const std::set<std::string> names = rank_files_in(folder); !names.empty())
      if (const auto metadata = metadata_of(folder, *names.begin()))
        return parse(folder / *names.begin(), metadata->manifest);
    refuse(folder, std::string("its rank files have no metadata, and it has no ") + manifest_file_name +
                       ". Pass --split with the folder that `checkpoint split` wrote");
  }

  void check_metadata(int rank, const Header& header) const {
    const std::optional<RankMetadata> own = RankMetadata::from(header.metadata);
    detail::require(own || changed_, not_ours);
    if (!own) return;
    if (shared_ && (own->manifest != shared_->manifest || own->checksums != shared_->checksums))
      throw std::runtime_error("it comes from another split than " + first_);
    detail::require(own->rank == std::to_string(rank),
                    "it holds rank " + printable(own->rank) + ". Was it copied or renamed?");
  }

  void add(int rank, const Header& header) {
    check_metadata(rank, header);
    const auto file = static_cast<std::size_t>(rank);
    const auto refuse_tensor = [](const std::string& name, const std::string& cause) {
      throw std::runtime_error(
          "its tensors are not those that its manifest gives this rank: " + printable(name) + " " + cause);
    };
    source_.contents.add_file(expected_.files[file]);
    for (const TensorInfo& tensor : header.tensors) {
      const ModelTensor* whole = manifest_.model.find(tensor.name);
      const Piece* piece = whole == nullptr ? nullptr : expected_.find(tensor.name, file);
      if (piece == nullptr) return refuse_tensor(tensor.name, "does not belong here");
      if (tensor.shape != piece->part->shape())
        refuse_tensor(tensor.name, "has shape " + Json(tensor.shape).dump() + ", and not " +
                                       Json(piece->part->shape()).dump());
      const auto [known, is_first] = tensors_.try_emplace(tensor.name, *whole);
      if (is_first && changed_ && float_type(whole->dtype) != nullptr && float_type(tensor.dtype) != nullptr)
        std::tie(known->second.dtype, known->second.element_bytes) =
            std::tie(tensor.dtype, tensor.element_bytes);
      if (tensor.dtype != known->second.dtype)
        refuse_tensor(tensor.name, "is " + tensor.dtype + ", and not " + known->second.dtype);
      const std::int64_t offset = tensor.offset - header.data_start;
      if (!changed_ && offset != piece->offset)
        refuse_tensor(tensor.name, "has moved. If a program has saved it anew, pass --changed");
      source_.contents.add(tensor, {file, offset, piece->part});
    }
    for (const auto& [name, tensor] : manifest_.model.tensors)
      if (expected_.find(name, file) != nullptr &&
          (!source_.contents.pieces.contains(name) || source_.contents.find(name, file) == nullptr))
        refuse_tensor(name, "is missing");
    source_.open(header.path, header.data_start,
                 changed_ || !shared_ ? std::nullopt : std::optional(Checksum(shared_->manifest)));
  }

  Source source_;
  std::string first_;
  bool changed_;
  std::optional<RankMetadata> shared_;  // the first file's
  Manifest manifest_;
  Contents expected_;
  std::map<std::string, ModelTensor> tensors_;  // with the types that the files have
};

}  // namespace checkpoint
