// SPDX-License-Identifier: MIT
// The files that a run reads, open and checked as far as their headers go.
#pragma once

#include <deque>

#include "contents.hpp"
#include "stream.hpp"

namespace checkpoint {

struct Source {
  fs::path folder;
  Contents contents;
  std::deque<File> files = {};
  std::vector<Stream> streams = {};
  std::string checksums = {};  ///< of all files, end to end, if they have any
  bool has_replicas_to_compare = false;

  void open(const fs::path& path, std::int64_t data_start, std::optional<Checksum> checksum = {}) {
    streams.emplace_back(files.emplace_back(File::open(path)), data_start, std::move(checksum));
  }

  static Source of_model(const fs::path& path) {
    Source source{folder_of(path), Contents::of_model(read_model(path))};
    for (const ModelFile& file : source.contents.model.files)
      source.open(file.path, data_start_after(file.header));
    return source;
  }

  void check_checksums() {
    for (std::size_t file = 0; file * Checksum::digits < checksums.size(); ++file)
      if (streams[file].checksum(contents.bytes[file]) !=
          checksums.substr(file * Checksum::digits, Checksum::digits))
        refuse(folder / contents.files[file],
               "its checksum is wrong, so it has changed since it was written. If that was meant, pass "
               "--changed");
  }
};

/// One file of a folder.
struct Header {
  fs::path path;
  std::int64_t data_start;
  std::vector<TensorInfo> tensors;
  Json metadata;

  static Header read(const fs::path& folder, const std::string& name) {
    const fs::path path = file_inside(folder, name);
    return about(folder / name, [&] {
      const std::string text = read_header_text(path);
      return Header{path, data_start_after(text), parse_header(text, fs::file_size(path)), metadata_in(text)};
    });
  }
};

}  // namespace checkpoint
