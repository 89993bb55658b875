// SPDX-License-Identifier: MIT
// Layouts from text, as a config file or a command line gives them.
#pragma once

#include "shardwright/layout/dynamic.hpp"
#include "shardwright/layout/parse/extents.hpp"
#include "shardwright/layout/parse/placements.hpp"

namespace shardwright {
namespace detail::parse {

/// Cuts `phrase` and all that follows from `plain`, and returns what follows.
inline std::optional<std::string> take_suffix(std::string& plain, std::string_view phrase) {
  const std::size_t at = lowered(plain).find(phrase);
  if (at == std::string::npos) return {};
  std::string rest = plain.substr(at + phrase.size());
  plain.resize(at);
  return rest;
}

inline std::vector<int> read_ranks(const std::string& plain) {
  Term list{"of ranks", TermReader::read(plain)};
  if (list.arguments.size() == 1 && list.arguments[0].typed.empty())
    list.arguments = std::vector(std::move(list.arguments[0].arguments));
  std::vector<int> ranks;
  for (const Index rank : numbers_of(list, -1, "of ranks 0 1 2 3")) {
    if (rank < 0 || rank >= max_ranks) refuse({"there is no rank ", rank, "."});
    ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

/// The `mesh` and the `ranks` are empty if the caller gives none.
inline DynLayout read_layout(std::string_view typed, std::vector<Index> mesh, std::vector<int> ranks) {
  std::string plain = normalized(typed);
  if (const auto listed = take_suffix(plain, "of ranks")) {
    const std::vector<int> read = read_ranks(*listed);
    if (!ranks.empty() && ranks != read) refuse({"its ranks are not those that the call gives."});
    ranks = read;
  }
  if (const auto extents = take_suffix(plain, "on mesh")) {
    const std::vector<Index> read = read_extents(*extents);
    if (!mesh.empty() && mesh != read)
      fail<ShapeError>({"its mesh is ", dims_from(read, "a mesh"), ", but the call gives ",
                        dims_from(mesh, "a mesh"), "."});
    mesh = read;
  }
  if (mesh.empty()) refuse({"there is no mesh. Pass one, or end the text as in: on mesh 2x4."});
  const Grid grid(dims_from(mesh, "a mesh"));
  GroupLayout placed =
      Inside::of(DynLayout(GroupLayout{read_sharding(std::move(plain), grid), std::move(ranks)}));
  for (int axis = 0; axis < grid.axes; ++axis) {
    const Placement& on = placed.layout.on[axis];
    if (on.kind != Kind::root) continue;
    if (on.root < 0 || on.root >= grid.extent[axis])
      refuse({"'only at' needs a coordinate from 0 to ", grid.extent[axis] - 1, " on axis ", axis, "."});
    placed = placed.at(axis, on.root);
  }
  return DynLayout(std::move(placed));
}

}  // namespace detail::parse

/// Reads one placement for each axis of `mesh`, spelt as in C++, in PyTorch or in the library's messages:
/// `"S0, Partial()"` or `"[Shard<0, Units<64>>, Replicate]"`. `ranks` are as in DynLayout.
/// @throws UsageError, ShapeError that quote the text and name the cause; LimitError past 1 MiB of text.
inline DynLayout parse_layout(const std::vector<std::int64_t>& mesh, std::string_view text,
                              const std::vector<int>& ranks = {}) {
  return detail::with_context([&] { return detail::parse::read_layout(text, mesh, ranks); },
                              [&] { return "parse_layout " + detail::parse::in_quotes(text); });
}

/// The same for a text that has the mesh, and perhaps the ranks: `"S0, R on mesh 2x2 of ranks 4 5 6 7"`.
inline DynLayout parse_layout(std::string_view text) { return parse_layout({}, text); }

}  // namespace shardwright
