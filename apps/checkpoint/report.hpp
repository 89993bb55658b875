// SPDX-License-Identifier: MIT
// What a set of files holds, as text for people.
#pragma once

#include "config.hpp"
#include "contents.hpp"
#include "progress.hpp"

namespace checkpoint {

/// Without the quotes, but still safe to print.
inline std::string bare(const std::string& name) {
  const std::string quoted = Json(name).dump(-1, ' ', true, Json::error_handler_t::replace);
  return quoted.substr(1, quoted.size() - 2);
}

/// As in "3 3 2 2 2", or "16 (64 times)".
inline std::string series_text(const Extents& numbers) {
  std::string text;
  for (auto first = numbers.begin(); first != numbers.end();) {
    const auto last =
        std::find_if(first, numbers.end(), [&](std::int64_t number) { return number != *first; });
    const bool is_long = last - first > 4;
    text += " " + std::to_string(*first) + (is_long ? " (" + std::to_string(last - first) + " times)" : "");
    first = is_long ? last : first + 1;
  }
  return text;
}

/// As in "0-3 8".
inline std::string holders_text(const std::vector<Piece>& pieces) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < pieces.size(); first = ++last) {
    while (last + 1 < pieces.size() && pieces[last + 1].file == pieces[last].file + 1) ++last;
    text += " " + std::to_string(pieces[first].file) +
            (last > first ? "-" + std::to_string(pieces[last].file) : "");
  }
  return text;
}

inline std::string cut_text(const Contents& contents, const TensorInfo& tensor) {
  const std::vector<Piece>& pieces = contents.pieces.at(tensor.name);
  std::string text;
  for (std::size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    Extents counts;
    std::size_t runs = 0;
    for (const Piece& piece : pieces) {
      counts.push_back(piece.part->count(dim));
      runs = std::max(runs, piece.part->held[dim].size());
    }
    if (std::ranges::count(counts, tensor.shape[dim]) < std::ssize(counts))
      text += (text.empty() ? "dim " : "; dim ") + std::to_string(dim) + ":" + series_text(counts) +
              (runs > 1 ? ", in " + std::to_string(runs) + " segments" : "");
  }
  if (text.empty()) text = "whole";
  return pieces.size() == contents.files.size() ? text : text + "; in file" + holders_text(pieces);
}

/// Each tensor's cut, and each file's bytes.
inline void print_contents(const Contents& contents) {
  int width = 0;
  for (const auto& [name, tensor] : contents.model.tensors)
    width = std::max(width, static_cast<int>(std::min<std::size_t>(name.size(), 80)));
  for (const auto& [name, tensor] : contents.model.tensors)
    std::printf("%-*s  %-7s %-20s %s\n", width, bare(name).c_str(), tensor.dtype.c_str(),
                Json(tensor.shape).dump().c_str(), cut_text(contents, tensor).c_str());
  for (std::size_t file = 0; file < contents.files.size(); ++file)
    std::printf("file %zu, %s: %lld bytes (%s)\n", file, bare(contents.files[file]).c_str(),
                static_cast<long long>(contents.bytes[file]), size_text(contents.bytes[file]).c_str());
}

/// Those `replicated` matrices that, with their like in the other layers, are a thousandth of the model or
/// more.
inline void print_large(const Model& model, const std::vector<const ModelTensor*>& replicated) {
  std::int64_t total = 0;
  for (const auto& [name, tensor] : model.tensors) total += tensor.bytes;
  std::map<std::string, std::pair<std::int64_t, int>> kinds;
  for (const ModelTensor* tensor : replicated) {
    if (tensor->shape.size() < 2) continue;
    std::string kind;
    for (const std::string& component : components_of(tensor->name))
      kind += (kind.empty() ? "" : ".") + (as_index(component) ? "*" : component);
    kinds[kind].first += tensor->bytes;
    ++kinds[kind].second;
  }
  std::multimap<std::int64_t, std::string, std::greater<>> lines;
  for (const auto& [kind, sum] : kinds)
    if (sum.first > total / 1000)
      lines.emplace(sum.first,
                    bare(kind) + (sum.second > 1 ? " (" + std::to_string(sum.second) + " tensors)" : ""));
  if (!lines.empty()) std::puts("These large tensors are whole on every rank that has them:");
  for (const auto& [bytes, line] : lines) std::printf("%12s  %s\n", size_text(bytes).c_str(), line.c_str());
}

}  // namespace checkpoint
