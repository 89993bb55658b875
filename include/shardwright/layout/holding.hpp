// SPDX-License-Identifier: MIT
// Which indices of one dimension a rank holds, and where it stores them.
#pragma once

#include "shardwright/layout/layout.hpp"

namespace shardwright {

/// Indices `global` of a dimension are stored at indices `local`, block for block.
struct HeldRun {
  Run global;
  Run local;

  friend constexpr bool operator==(const HeldRun&, const HeldRun&) = default;
};

namespace detail {

/// Local order is global order, under every cut.
struct Holding {
  List<HeldRun> runs;
  Index extent = 0;

  constexpr Holding() = default;
  constexpr explicit Holding(Arena* arena) : runs(arena) {}

  [[gnu::noinline]] static constexpr Holding whole(Index extent, Arena* arena) {
    Holding all(arena);
    if (extent > 0) all.runs.push_back({interval(0, extent), interval(0, extent)});
    all.extent = extent;
    return all;
  }

  /// Appends the indices that `parent` stores at `picked`, shifted by `base`.
  [[gnu::noinline]] constexpr void append(const Holding& parent, Run picked, Index base) {
    if (picked.size() == 0) return;
    picked.start += base;
    const Run stored = periodic(extent, picked.length, picked.length, picked.count);
    Runs shared(runs.arena());
    for (const HeldRun& held : parent.runs) {
      if (held.local.count == 1 && picked.count == 1) {  // the usual case, which needs no list
        const Index low = greater(held.local.start, picked.start);
        const Index length = lesser(held.local.end(), picked.end()) - low;
        if (length > 0)
          runs.push_back({interval(low - held.local.start + held.global.start, length),
                          interval(low - picked.start + extent, length)});
        continue;
      }
      shared.clear();
      intersect(held.local, picked, shared);
      for (const Run& run : shared)
        runs.push_back({translate(run, held.local, held.global), translate(run, picked, stored)});
    }
    extent += picked.size();
  }

  /// What `coordinate` of `n` is left with when this holding is cut.
  [[gnu::noinline]] constexpr Holding cut_by(const Cut& cut, int n, int coordinate) const {
    Holding part(runs.arena());
    Index base = 0;
    for (const SegmentRule& segment : cut) {
      const Share share = share_of(segment, segment.extent_within(extent), n, coordinate);
      part.append(*this, share.main, base);
      part.append(*this, share.rest, base);
      base += segment.extent_within(extent);
    }
    return part;
  }

  /// The least interval of global indices that covers the holding.
  constexpr Run span() const {
    if (runs.empty()) return {};
    Index low = runs[0].global.start;
    Index high = 0;
    for (const HeldRun& held : runs) {
      low = lesser(low, held.global.start);
      high = greater(high, held.global.end());
    }
    return interval(low, high - low);
  }

  constexpr Index count_below(Index global) const {
    Index total = 0;
    for (const HeldRun& held : runs) total += detail::count_below(held.global, global);
    return total;
  }

  /// Where `part` is stored. @pre It comes from intersecting one of the held runs with others.
  constexpr Run locate(const Run& part) const {
    const HeldRun* held = runs.begin();
    while (held + 1 != runs.end() && !contains(held->global, part.start)) ++held;
    return translate(part, held->global, held->local);
  }

  /// @pre 0 <= local < extent
  constexpr Index global_index(Index local) const {
    const HeldRun* held = runs.begin();
    while (!contains(held->local, local)) ++held;
    return translate(local, held->local, held->global);
  }
};

[[gnu::noinline]] constexpr Holding holding_of(const Layout& layout, int dim, Index extent, int rank,
                                               Arena* arena = nullptr) {
  Holding holding = Holding::whole(extent, arena);
  const Chain cuts = layout.chain(dim);
  for (const int axis : cuts)
    holding =
        holding.cut_by(layout.on[axis].cut, layout.grid.extent[axis], layout.grid.coordinate(rank, axis));
  return holding;
}

}  // namespace detail
}  // namespace shardwright
