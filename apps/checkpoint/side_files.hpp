// SPDX-License-Identifier: MIT
// The files beside a model's weights, such as its tokenizer, which go wherever the weights go.
#pragma once

#include <fnmatch.h>

#include "output.hpp"
#include "rank_format.hpp"

namespace checkpoint {

/// They are named, since a model may lie among files that have nothing to do with it.
inline bool is_side_file(const std::string& name) {
  for (const char* pattern : {"tokenizer*",        "*config.json",       "vocab*",
                              "merges.txt",        "*_tokens*.json",     "*.model",
                              "*.model.v[0-9]*",   "*.tiktoken",         "*.spm",
                              "tekken.json",       "params.json",        "chat_template*",
                              "*.jinja",           "configuration_*.py", "modeling_*.py",
                              "tokenization_*.py", "*processing_*.py",   "LICENSE*",
                              "NOTICE*",           "README.md"})
    if (::fnmatch(pattern, name.c_str(), 0) == 0) return true;
  return false;
}

inline bool holds_weights(const std::string& name) {
  const fs::path ending = fs::path(name).extension();
  return ending == ".safetensors" || ending == ".distcp" || name.ends_with(".index.json") ||
         name == manifest_file_name;
}

/// Copies those that the output lacks, and returns the names of all that it leaves behind.
inline std::vector<std::string> carry_side_files(const fs::path& from, Output& output) {
  std::vector<std::string> left;
  if (fs::equivalent(from, output.folder())) return left;
  for (const std::string& name :
       names_in(from, [](const std::string& each) { return !holds_weights(each); })) {
    std::error_code error;
    if (output.has(name) || fs::equivalent(from / name, output.folder(), error)) continue;
    fs::path path;
    try {
      if (is_side_file(name) && !is_taken(output.folder() / name)) path = file_inside(from, name);
    } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): the weights can do without it
    }
    if (path.empty()) {
      left.push_back(name);
      continue;
    }
    const File input = File::open(path);
    const File& copy = output.add(name);
    std::vector<std::byte> buffer;
    for (std::int64_t at = 0, size = static_cast<std::int64_t>(fs::file_size(path)); at < size;
         at += std::ssize(buffer)) {
      buffer.resize(static_cast<std::size_t>(std::min<std::int64_t>(size - at, 256 << 10)));
      input.read(at, buffer);
      copy.write(at, buffer);
    }
  }
  return left;
}

}  // namespace checkpoint
