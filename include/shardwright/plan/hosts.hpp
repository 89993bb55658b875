// SPDX-License-Identifier: MIT
// Chooses the Direct planner's routing by the hosts that the ranks are on.
#pragma once

#include "shardwright/plan/group_routing.hpp"
#include "shardwright/plan/plan.hpp"

namespace shardwright::detail {

/// The hosts that each line along `axes` reaches, counted over all lines. With no grid it counts the hosts.
inline Index count_hosts(std::span<const int> hosts, const Grid* grid = nullptr, Axes axes = 0) {
  List<Index> pairs;
  for (const int host : hosts)
    pairs.push_back(Index{host} * max_ranks + (grid ? pairs.size() - grid->offset(pairs.size(), axes) : 0));
  std::sort(pairs.begin(), pairs.end());
  return std::unique(pairs.begin(), pairs.end()) - pairs.begin();
}

/// `hosts`, or nothing if ranks share one host or each has its own: then all links are alike.
inline std::span<const int> unequal_links(std::span<const int> hosts) {
  const Index count = count_hosts(hosts);
  return count <= 1 || count == std::ssize(hosts) ? std::span<const int>() : hosts;
}

/// Whether the nearest holders of a sum's terms may differ between cells that one rank holds. The terms could
/// then not travel at equal offsets in their streams.
inline bool has_irregular_terms(const Layout& from) {
  return from.repeats() && from.axes_of(Kind::partial) != 0;
}

/// Whether a route that knows the hosts can send less between them: a holder may be nearer than another, a
/// host may want a copy twice, or a sum may have receivers on two hosts. Irregular terms would need scratch.
inline bool hosts_matter(std::span<const int> hosts, const Move& move, const Dims& shape) {
  const MeshRouting routing(move, shape, {}, nullptr);
  if (routing.local || unequal_links(hosts).empty() || has_irregular_terms(move.from)) return false;
  const Grid& grid = move.grid();
  const auto crosses = [&](Axes axes) {
    return count_hosts(hosts, &grid, axes) > grid.size / grid.count(axes);
  };
  return move.from.repeats() || move.to.repeats() || crosses(routing.replicas) ||
         (routing.terms > 1 ? crosses(routing.copies)
                            : count_hosts(hosts, &grid, routing.copies) < grid.size);
}

/// The Direct planner's schedule for hosts that matter.
inline Schedule schedule_across(std::span<const int> hosts, const Move& move, const Dims& shape, int rank,
                                Arena* arena) {
  return direct_schedule<GroupRouting>(move, shape, rank, hosts, arena);
}

}  // namespace shardwright::detail
