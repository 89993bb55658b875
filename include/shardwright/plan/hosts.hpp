// SPDX-License-Identifier: MIT
// Chooses the Direct planner's routing by the hosts that the ranks are on.
#pragma once

#include "shardwright/plan/group_routing.hpp"
#include "shardwright/plan/plan.hpp"

namespace shardwright::detail {

/// `hosts`, or nothing if ranks share one host or each has its own: then all links are alike.
inline std::span<const int> unequal_links(std::span<const int> hosts) {
  List<int> sorted;
  sorted.append(hosts);
  std::sort(sorted.begin(), sorted.end());
  const auto count = std::unique(sorted.begin(), sorted.end()) - sorted.begin();
  return count <= 1 || count == sorted.size() ? std::span<const int>() : hosts;
}

/// Whether the nearest holders of a sum's terms may differ between cells that one rank holds. The terms could
/// then not travel at equal offsets in their streams.
inline bool has_irregular_terms(const Layout& from) {
  bool repeats = false;
  for (int dim = 0; dim < max_dims; ++dim) repeats = repeats || from.repeats(from.chain(dim));
  return repeats && from.axes_of(Kind::partial) != 0;
}

/// As `schedule_of`, for `unequal_links`. Irregular terms would need scratch, so they ignore the hosts.
template <class Planner, bool SpansHosts>
Schedule schedule_on([[maybe_unused]] std::span<const int> hosts, const Move& move, const Dims& shape,
                     int rank, Arena* arena = nullptr) {
  if constexpr (SpansHosts && !is_stepwise<Planner>) {
    if (!hosts.empty() && !has_irregular_terms(move.from) && !MeshRouting(move, shape, {}, arena).local)
      return direct_schedule<GroupRouting>(move, shape, rank, hosts, arena);
  }
  return schedule_of<Planner>(move, shape, rank, arena);
}

}  // namespace shardwright::detail
