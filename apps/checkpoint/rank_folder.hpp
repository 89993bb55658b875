// SPDX-License-Identifier: MIT
// Finds the rank files in a folder, and checks that they are all the files of one split.
#pragma once

#include "rank_format.hpp"

namespace checkpoint {

inline std::set<std::string> rank_files_in(const fs::path& folder) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  if (error) refuse(folder, error.message());
  std::set<std::string> names;
  for (const fs::directory_entry& entry : entries)
    if (const std::string name = entry.path().filename();
        name.starts_with("rank-") && name.ends_with(".safetensors"))
      names.insert(name);
  return names;
}

struct RankFolder {
  Manifest manifest;
  RankMetadata shared;  ///< rank 0's
  std::vector<File> files = {};
  std::vector<std::int64_t> data_starts = {};
};

namespace detail {

struct RankHeader {
  fs::path path;
  std::int64_t data_start = 0;
  RankMetadata metadata;
  Json entries;
};

inline RankHeader read_rank_header(const fs::path& folder, const std::string& name) {
  const fs::path path = file_inside(folder, name);
  return about(folder / name, [&] {
    const std::string text = read_header_text(path);
    parse_header(text, fs::file_size(path));
    Json entries = Json::parse(text);
    RankMetadata metadata = RankMetadata::take_from(entries);
    return RankHeader{path, data_start_after(text), std::move(metadata), std::move(entries)};
  });
}

}  // namespace detail

/// Checks all but the checksums, which need the tensors' bytes.
inline RankFolder read_rank_folder(const fs::path& folder) {
  std::set<std::string> names = rank_files_in(folder);
  if (names.empty()) refuse(folder, "it has no files with names like " + rank_file_name(0, 2));
  const std::string first = *names.begin();
  const RankMetadata shared = detail::read_rank_header(folder, first).metadata;
  const std::string damaged = (folder / first).string() + ": its manifest is damaged";
  RankFolder found{about(damaged, [&] { return Manifest::parse(shared.manifest); }), shared};
  const int ranks = found.manifest.ranks;
  if (ranks < 1 || ranks > sw::threads::max_ranks ||
      shared.checksums.size() != Checksum::digits * static_cast<std::size_t>(ranks))
    refuse(damaged, "it does not have a checksum for each of " + std::to_string(ranks) + " ranks");

  for (int rank = 0; rank < ranks; ++rank) {
    const std::string name = rank_file_name(rank, ranks);
    if (names.erase(name) == 0) refuse(folder / name, "it is missing");
    const detail::RankHeader header = detail::read_rank_header(folder, name);
    if (header.metadata.manifest != shared.manifest || header.metadata.checksums != shared.checksums)
      refuse(folder / name, "it comes from another split than " + first);
    if (header.metadata.rank != std::to_string(rank))
      refuse(folder / name,
             "it holds rank " + printable(header.metadata.rank) + ". Was it copied or renamed?");
    if (header.entries != about(damaged, [&] { return found.manifest.entries(rank); }))
      refuse(folder / name, "its tensors are not those that its manifest gives this rank");
    found.files.push_back(File::open(header.path));
    found.data_starts.push_back(header.data_start);
  }
  if (!names.empty())
    refuse(folder, printable(*names.begin()) + " is a duplicate, or comes from another split than " + first);
  return found;
}

}  // namespace checkpoint
