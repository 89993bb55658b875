// SPDX-License-Identifier: MIT
// Ranks compare their lists when they prepare a reshard, since they may be different programs.
#pragma once

#include "shardwright/ops/line_gather.hpp"
#include "shardwright/ops/reshard/list.hpp"

namespace shardwright::detail::reshard {

inline std::string describe(const Crossing& part) {
  return text({part.shape, " of ", to_text(part.source_type), " from ", to_text(part.from), " to ",
               to_text(part.to), part.narrows() ? " as " + to_text(part.target_type) : "",
               part.shape == part.target_shape ? "" : text({" at ", part.offset})});
}

/// Raises MismatchError on every rank, and leaves the mesh usable, unless all have the same `lines`. Returns
/// a digest of them.
template <class Device>
std::uint64_t agree_on(const Device& group, const std::vector<std::string>& lines) {
  const auto from_all = [&](const std::vector<std::uint64_t>& own) {
    return gather_lines(group, "prepare_reshard", own);
  };
  const auto first_unlike = [&](const std::vector<std::uint64_t>& all, std::size_t line,
                                std::size_t per_rank) {
    int rank = 0;
    while (rank < group.size() && all[static_cast<std::size_t>(rank) * per_rank + line] ==
                                      all[static_cast<std::size_t>(group.rank()) * per_rank + line])
      ++rank;
    return rank;
  };
  std::vector<std::uint64_t> digests;
  std::uint64_t whole = 0;
  for (const std::string& line : lines)
    whole = digest_of(line, whole) + digests.emplace_back(digest_of(line));
  const std::vector<std::uint64_t> heads = from_all({whole, lines.size()});
  if (first_unlike(heads, 0, 2) == group.size()) return whole;

  for (std::size_t i = 1; i < heads.size(); i += 2)
    digests.resize(std::max<std::size_t>(digests.size(), heads[i]));
  const std::vector<std::uint64_t> all = from_all(digests);
  std::size_t line = 0;
  while (line + 1 < digests.size() && first_unlike(all, line, digests.size()) == group.size()) ++line;
  fail<MismatchError>({"ranks disagree on a reshard: rank ", group.rank(), " has ",
                       line < lines.size() ? lines[line] : "no more tensors", ", where rank ",
                       first_unlike(all, line, digests.size()),
                       " has something else. Every rank must build the same list."});
}

}  // namespace shardwright::detail::reshard
