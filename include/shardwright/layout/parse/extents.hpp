// SPDX-License-Identifier: MIT
// Reads a mesh or a shape: `8x4`, `8, 4`, `(8, 4)`, `Mesh<8, 4>`, `torch.Size([8, 4])` or `dp=8, tp=4`.
#pragma once

#include <vector>

#include "shardwright/layout/parse/characters.hpp"

namespace shardwright::detail::parse {

inline std::string_view without_brackets(std::string_view inner) {
  if (const std::size_t opener = inner.find_first_of("([<{"); opener != std::string_view::npos) {
    const std::string_view name = trimmed(inner.substr(0, opener));
    const std::string_view last = name.substr(name.find_last_of(':') + 1);
    if (name == "torch.size" || last == "mesh" || last == "shape") inner.remove_prefix(opener);
  }
  while (inner.size() > 1 && closer_of(inner[0]) != 0 && inner.ends_with(closer_of(inner[0])))
    inner = trimmed(inner.substr(1, inner.size() - 2));
  return inner;
}

/// Without each `name =`.
inline std::string without_names(std::string_view rest) {
  std::string out;
  while (!rest.empty()) {
    const std::string_view name = take_while(rest, is_alpha);
    if (!name.empty() && (out.empty() || !is_digit(out.back())) && rest.substr(0, 2).find('=') != rest.npos &&
        trimmed(rest).starts_with('=')) {
      rest = trimmed(rest.substr(rest.find('=') + 1));
    } else if (name.empty()) {
      out += rest[0];
      rest.remove_prefix(1);
    } else {
      out += name;
    }
  }
  return out;
}

inline std::vector<Index> read_extents(std::string_view typed) {
  std::string inner = without_names(without_brackets(trimmed(lowered(normalized(typed)))));
  if (inner.ends_with(',')) inner.pop_back();
  if (inner.empty()) refuse({"it is empty. Write extents as 8x4."});
  // One kind of separator only, so that 4,096x4,096 is not read as four extents.
  const auto has = [&](const char* any) { return inner.find_first_of(any) != std::string::npos; };
  const char* const separators = has(",") ? "," : has("x*") ? "x*" : " ";
  std::vector<std::string_view> parts;
  for (std::size_t first = 0, end = 0; end != std::string::npos; first = end + 1) {
    end = inner.find_first_of(separators, first);
    const std::string_view part =
        parts.emplace_back(trimmed(std::string_view(inner).substr(first, end - first)));
    if (part.empty() || !std::ranges::all_of(part, is_digit))
      refuse({part.empty() ? "a number is missing" : in_quotes(part) + " is not a whole number of 0 or more",
              ". Write extents as 8x4 or as 8,4."});
  }
  if (std::ssize(parts) > max_dims)
    fail<LimitError>({"it has ", parts.size(), " extents, and the limit is ", max_dims, "."});
  std::vector<Index> extents(parts.size());
  std::ranges::transform(parts, extents.begin(), number_of);
  return extents;
}

}  // namespace shardwright::detail::parse
