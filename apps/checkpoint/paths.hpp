// SPDX-License-Identifier: MIT
// Keeps the names that come from files, and the links in a folder, from leading out of that folder.
#pragma once

#include "file.hpp"
#include "safetensors.hpp"

namespace checkpoint {

inline void check_plain_name(const fs::path& folder, const std::string& name) {
  const auto is_odd = [](unsigned char letter) { return letter < ' ' || letter == '/' || letter == '\\'; };
  if (name.empty() || name == "." || name == ".." || std::ranges::any_of(name, is_odd))
    refuse(folder, printable(name) + " is not a plain file name, and could lead out of this folder");
}

/// Whether anything has that name, even a broken link.
inline bool is_taken(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

/// Those that are not hidden and are `wanted`.
inline std::set<std::string> names_in(const fs::path& folder, const auto& wanted) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  if (error) refuse(folder, error.message());
  std::set<std::string> names;
  for (const fs::directory_entry& entry : entries)
    if (const std::string name = entry.path().filename(); !name.starts_with('.') && wanted(name))
      names.insert(name);
  return names;
}

namespace detail {

inline bool is_within(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
}

/// In Hugging Face's cache, the files of `models--NAME/snapshots/REVISION` are links into
/// `models--NAME/blobs`, which may lead on to the `blobs` that all models share.
/// @pre Neither path has links.
inline bool is_blob_of(const fs::path& file, const fs::path& folder) {
  for (fs::path above = folder; above.has_relative_path(); above = above.parent_path()) {
    const fs::path model = above.parent_path();
    if (above.filename() == "snapshots" && model.filename().string().starts_with("models--"))
      return is_within(file, model / "blobs") || is_within(file, model.parent_path() / "blobs");
  }
  return false;
}

}  // namespace detail

/// Where `name` in `folder` really is.
/// @throws std::runtime_error unless that is a regular file of the folder, or a blob of the cache that it is
/// in.
inline fs::path file_inside(const fs::path& folder, const std::string& name) {
  check_plain_name(folder, name);
  std::error_code error;
  fs::path file = fs::canonical(folder / name, error);
  if (error) refuse(folder / name, error.message());
  const fs::path home = fs::canonical(folder);
  if (!detail::is_within(file, home) && !detail::is_blob_of(file, home))
    refuse(folder / name, "it is a link that leads out of the model's folder. Put the file itself there");
  if (!fs::is_regular_file(file)) refuse(folder / name, "it is not a regular file");
  return file;
}

}  // namespace checkpoint
