// SPDX-License-Identifier: MIT
// The overlaps of the cells of two layouts.
#pragma once

#include "shardwright/plan/routing.hpp"

namespace shardwright::detail {

/// The overlaps of one rank's cells, on one side of a move, with all cells of the other side. Any two ranks
/// visit the overlaps that concern them both in the same order.
class Overlaps {
 public:
  Cell source;
  Cell target;

  /// `own_is_source`: the overlaps of what `rank` holds; else those of what it wants.
  constexpr Overlaps(const Move& move, const Dims& shape, int rank, bool own_is_source, Arena* arena)
      : source{shape.count}, target{shape.count}, link_{shape.count}, links_in_{shape.count} {
    const Layout& own = own_is_source ? move.from : move.to;
    const Layout& other = own_is_source ? move.to : move.from;
    for (int dim = 0; dim < shape.count; ++dim) {
      const Run window = holding_of(own, dim, shape[dim], rank, arena).span();
      List<IndexClass>& mine = (own_is_source ? sources_ : targets_)[dim];
      mine = IndexClassFinder(own, dim, window, arena).find_held_by(shape[dim], rank);
      (own_is_source ? targets_ : sources_)[dim] =
          IndexClassFinder(other, dim, window, arena).find(shape[dim]);
      link(dim, arena);
    }
  }

  /// All the overlaps of a tensor that lies at `offset` in a target; they are in the target's indices.
  constexpr Overlaps(const Layout& from, const Dims& shape, const Layout& to, const Dims& target_shape,
                     const Dims& offset)
      : source{shape.count}, target{shape.count}, link_{shape.count}, links_in_{shape.count} {
    for (int dim = 0; dim < shape.count; ++dim) {
      sources_[dim] = IndexClassFinder(from, dim, interval(0, shape[dim]), nullptr).find(shape[dim]);
      for (IndexClass& index_class : sources_[dim])
        for (Run& run : index_class.runs) run.start += offset[dim];
      targets_[dim] =
          IndexClassFinder(to, dim, interval(offset[dim], shape[dim]), nullptr).find(target_shape[dim]);
      link(dim, nullptr);
    }
  }

  /// Moves `source` and `target` to the next overlap, or to the first; false if there is none.
  constexpr bool next() {
    if (started_ ? !next_position(link_, links_in_) : links_in_.product() == 0) return false;
    started_ = true;
    for (int dim = 0; dim < link_.count; ++dim) {
      source.classes[dim] = current(dim).source;
      target.classes[dim] = current(dim).target;
    }
    return true;
  }

  /// The overlap, in global indices.
  constexpr void list_boxes(List<Box>& out) const {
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
