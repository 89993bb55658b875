// SPDX-License-Identifier: MIT
// The overlaps of the cells of two layouts.
#pragma once

#include "shardwright/layout/index_class.hpp"
#include "shardwright/plan/move.hpp"

namespace shardwright::detail {

constexpr Index size_of(std::span<const Run> runs) {
  Index total = 0;
  for (const Run& run : runs) total += run.size();
  return total;
}

/// A product of index classes, one per dimension.
struct Cell {
  int dims = 0;
  const IndexClass* classes[max_dims] = {};

  /// How many combinations of holders it has; more than one only under repeated cuts.
  constexpr int holder_count() const {
    int total = 1;
    for (int dim = 0; dim < dims; ++dim) total *= classes[dim]->holders.size();
    return total;
  }
  [[gnu::noinline]] constexpr int holder_offset(int index) const {
    int total = 0;
    for (int dim = dims - 1; dim >= 0; --dim) {
      const List<Holder>& holders = classes[dim]->holders;
      total += holders[index % holders.size()].offset;
      index /= holders.size();
    }
    return total;
  }
};

/// The overlaps of one rank's cells, on one side of a move, with all cells of the other side. Any two ranks
/// visit the overlaps that concern them both in the same order.
class Overlaps {
 public:
  Cell source;
  Cell target;

  /// `own_is_source`: the overlaps of what the planning rank holds; else those of what it wants. They are in
  /// the target's indices.
  [[gnu::noinline]] constexpr Overlaps(const Move& move, const Dims& shape, const MoveSite& site,
                                       bool own_is_source, Arena* arena)
      : source{shape.count}, target{shape.count}, link_{shape.count}, links_in_{shape.count} {
    const int position = own_is_source ? site.from_position : site.to_position;
    for (int dim = 0; dim < shape.count; ++dim) {
      const Index offset = site.offset[dim];
      const Index extent = site.target_shape[dim];
      Run span = holding_of(own_is_source ? move.from : move.to, dim, own_is_source ? shape[dim] : extent,
                            position, arena)
                     .span();
      if (!own_is_source) span.start -= offset;
      sources_[dim] =
          IndexClassFinder(move.from, dim, span, arena).find(shape[dim], own_is_source ? position : -1);
      span.start += offset;
      targets_[dim] = IndexClassFinder(move.to, dim, span, arena).find(extent, own_is_source ? -1 : position);
      for (IndexClass& held : sources_[dim]) {
        if (site.window != nullptr) keep_within(held, site.window->at[dim]);
        for (Run& run : held.runs) run.start += offset;
      }
      link(dim, arena);
    }
  }
  [[gnu::noinline]] constexpr ~Overlaps() = default;

  /// Moves `source` and `target` to the next overlap, or to the first; false if there is none.
  [[gnu::noinline]] constexpr bool next() {
    if (started_ ? !next_position(link_, links_in_) : links_in_.product() == 0) return false;
    started_ = true;
    for (int dim = 0; dim < link_.count; ++dim) {
      source.classes[dim] = current(dim).source;
      target.classes[dim] = current(dim).target;
    }
    return true;
  }

  /// The elements of the overlap.
  constexpr Index size() const {
    Index total = 1;
    for (int dim = 0; dim < link_.count; ++dim)
      total *= size_of(runs_[dim].part(current(dim).first_run, current(dim).run_count));
    return total;
  }

  [[gnu::noinline]] constexpr void list_boxes(List<Box>& out) const {
    out.clear();
    Dims run{link_.count};
    Dims runs_in{link_.count};
    for (int dim = 0; dim < run.count; ++dim) runs_in[dim] = current(dim).run_count;
    do {
      Box& box = out.push_back({run.count});
      for (int dim = 0; dim < run.count; ++dim)
        box.at[dim] = runs_[dim][current(dim).first_run + static_cast<int>(run[dim])];
    } while (next_position(run, runs_in));
  }

 private:
  struct Link {
    const IndexClass* source;
    const IndexClass* target;
    int first_run;
    int run_count;
  };

  constexpr const Link& current(int dim) const { return links_[dim][static_cast<int>(link_[dim])]; }

  /// `window` is in the indices in which its first holder stores it.
  [[gnu::cold, gnu::noinline]] static constexpr void keep_within(IndexClass& held, const Run& window) {
    const Holding& holding = held.holders[0].holding;
    const Index end = lesser(window.end(), holding.extent);
    Runs kept(held.runs.arena());
    if (window.start < end) {
      const Index first = holding.global_index(window.start);
      for (const Run& run : held.runs)
        intersect(run, interval(first, holding.global_index(end - 1) + 1 - first), kept);
    }
    held.runs = std::move(kept);
  }

  constexpr void link(int dim, Arena* arena) {
    links_[dim] = List<Link>(arena);
    Runs& runs = runs_[dim] = Runs(arena);
    for (const IndexClass& from : sources_[dim]) {
      for (const IndexClass& to : targets_[dim]) {
        const int first = runs.size();
        for (const Run& held : from.runs)
          for (const Run& wanted : to.runs) intersect(held, wanted, runs);
        if (runs.size() > first) links_[dim].push_back({&from, &to, first, runs.size() - first});
      }
    }
    links_in_[dim] = links_[dim].size();
  }

  Several<List<IndexClass>, max_dims> sources_;
  Several<List<IndexClass>, max_dims> targets_;
  Several<List<Link>, max_dims> links_;
  Several<Runs, max_dims> runs_;
  Dims link_;
  Dims links_in_;
  bool started_ = false;
};

}  // namespace shardwright::detail
