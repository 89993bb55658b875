// SPDX-License-Identifier: MIT
// Ranks compare their lists when they prepare a reshard, since they may be different programs.
#pragma once

#include "shardwright/ops/line_gather.hpp"
#include "shardwright/ops/reshard/list.hpp"

namespace shardwright::detail::reshard {

inline std::string describe(const std::string& name, const GroupMove& part) {
  return text({"tensor \"", name, "\", ", part.shape, " of ", to_text(part.source_type), " from ",
               to_text(part.from), " to ", to_text(part.to),
               part.converts() ? " as " + to_text(part.target_type) : "",
               part.shape == part.target_shape ? "" : text({" at ", part.offset})});
}

inline std::uint64_t entry_digest(const std::string& name, const GroupMove& part) {
  std::uint64_t digest = digest_of(name, part.layouts_digest());
  for (const Dims* dims : {&part.shape, &part.target_shape, &part.offset})
    for (int dim = 0; dim < dims->count; ++dim) digest = digest_of_number((*dims)[dim], digest);
  for (const ElementType& type : {part.source_type, part.target_type})
    digest = digest_of_number(type.bytes, digest_of_number(static_cast<Index>(type.family), digest));
  return digest;
}

/// Raises MismatchError on every rank, and leaves the mesh usable, unless all have the same `digests`, of
/// which `describe(number)` says what each stands for. Returns a digest of them all.
template <class Device, class Describe>
std::uint64_t agree_on(const Device& group, std::vector<std::uint64_t> digests, const Describe& describe) {
  const auto first_unlike = [&](const std::vector<std::uint64_t>& all, std::size_t line,
                                std::size_t per_rank) {
    int rank = 0;
    while (rank < group.size() && all[static_cast<std::size_t>(rank) * per_rank + line] ==
                                      all[static_cast<std::size_t>(group.rank()) * per_rank + line])
      ++rank;
    return rank;
  };
  const std::size_t count = digests.size();
  std::uint64_t whole = 0;
  for (const std::uint64_t digest : digests) whole = digest_of_number(static_cast<Index>(digest), whole);
  const auto heads = gather_lines(group, "prepare_reshard", std::vector<std::uint64_t>{whole, count});
  if (first_unlike(heads, 0, 2) == group.size()) return whole;

  for (std::size_t i = 1; i < heads.size(); i += 2)
    if (heads[i] > digests.size()) digests.resize(heads[i]);
  const std::vector<std::uint64_t> all = gather_lines(group, "prepare_reshard", digests);
  std::size_t line = 0;
  while (line + 1 < digests.size() && first_unlike(all, line, digests.size()) == group.size()) ++line;
  fail<MismatchError>({"ranks disagree on a reshard: rank ", group.rank(), " has ",
                       line < count ? describe(line) : "no more tensors", ", where rank ",
                       first_unlike(all, line, digests.size()),
                       " has something else. Every rank must build the same list."});
}

}  // namespace shardwright::detail::reshard
