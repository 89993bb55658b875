// SPDX-License-Identifier: MIT
// The JSON files that people and Python write: configs, indexes and rules.
#pragma once

#include "file.hpp"
#include "safetensors.hpp"

namespace checkpoint {

using Json = nlohmann::json;

inline std::string read_text(const fs::path& path) {
  std::error_code error;
  const std::uintmax_t bytes = fs::file_size(path, error);
  if (error) refuse(path, error.message());
  if (bytes > most_header_bytes) refuse(path, "it is too large for an index or a config");
  std::string text(bytes, ' ');
  File::open(path).read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

/// Python writes Infinity and NaN, which JSON lacks. Each becomes an empty list of the same length.
inline std::string without_infinities(std::string text) {
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"') {
      while (++at < text.size() && text[at] != '"') at += text[at] == '\\' ? 1 : 0;
      continue;
    }
    for (const std::string_view word : {"-Infinity", "Infinity", "NaN"})
      if (text.compare(at, word.size(), word) == 0)
        text.replace(at, word.size(), word.size(), ' ').replace(at, 2, "[]");
  }
  return text;
}

/// Some programs write 32 as 32.0.
inline void tidy(const fs::path& path, Json& value, int depth = 0) {
  if (depth > 100) refuse(path, "it nests more than 100 deep");
  if (value.is_structured())
    for (Json& each : value) tidy(path, each, depth + 1);
  if (value.is_number_float() && value >= 0 && value < 1e15 && value == value.get<std::uint64_t>())
    value = value.get<std::uint64_t>();
}

inline Json parse_object(const fs::path& path, const std::string& text, bool allows_comments = false) {
  if (text.find('\0') != std::string::npos)
    refuse(path, "it is not a JSON object: it has zero bytes, as UTF-16 does. Save it as UTF-8");
  try {
    Json object = Json::parse(without_infinities(text), nullptr, true, allows_comments);
    if (!object.is_object()) refuse(path, "it is not a JSON object");
    tidy(path, object);
    return object;
  } catch (const Json::exception& error) {
    std::string words = error.what();
    words = words.substr(words.find("] ") + 2);
    refuse(path, "it is not a JSON object: " + words.substr(0, words.find("; last read")));
  }
}

}  // namespace checkpoint
