// SPDX-License-Identifier: MIT
// The Direct planner: intersect what ranks hold with what they want, and move each overlap once.
#pragma once

#include "shardwright/core/schedule.hpp"
#include "shardwright/plan/native.hpp"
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
      List<Strand>& mine = (own_is_source ? sources_ : targets_)[dim];
      mine = StrandFinder(own, dim, window, arena).find_held_by(shape[dim], rank);
      (own_is_source ? targets_ : sources_)[dim] = StrandFinder(other, dim, window, arena).find(shape[dim]);
      link(dim, arena);
      links_in_[dim] = links_[dim].size();
    }
  }

  /// Moves `source` and `target` to the next overlap, or to the first; false if there is none.
  constexpr bool next() {
    if (started_ ? !next_position(link_, links_in_) : links_in_.product() == 0) return false;
    started_ = true;
    for (int dim = 0; dim < link_.count; ++dim) {
      source.strand[dim] = current(dim).source;
      target.strand[dim] = current(dim).target;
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
    const Strand* source;
    const Strand* target;
    int first_run;
    int run_count;
  };

  constexpr const Link& current(int dim) const { return links_[dim][static_cast<int>(link_[dim])]; }

  constexpr void link(int dim, Arena* arena) {
    links_[dim] = List<Link>(arena);
    Runs& runs = runs_[dim] = Runs(arena);
    for (const Strand& from : sources_[dim]) {
      for (const Strand& to : targets_[dim]) {
        const int first = runs.size();
        for (const Run& held : from.runs)
          for (const Run& wanted : to.runs) intersect(held, wanted, runs);
        if (runs.size() > first) links_[dim].push_back({&from, &to, first, runs.size() - first});
      }
    }
  }

  Several<List<Strand>, max_dims> sources_;
  Several<List<Strand>, max_dims> targets_;
  Several<List<Link>, max_dims> links_;
  Several<Runs, max_dims> runs_;
  Dims link_;
  Dims links_in_;
  bool started_ = false;
};

class DirectPlanner {
 public:
  static constexpr Schedule plan(const Move& move, const Dims& shape, int rank, Arena* arena) {
    DirectPlanner planner(move, shape, rank, arena);
    planner.build(move, shape, arena);
    return std::move(planner.schedule_);
  }

 private:
  constexpr DirectPlanner(const Move& move, const Dims& shape, int rank, Arena* arena)
      : grid_(move.grid()),
        routing_(move, shape),
        me_(rank),
        schedule_(
            {rank, move.from.local_dims(shape, rank), move.to.local_dims(shape, rank), 0, routing_.local},
            arena),
        boxes_(arena),
        wanters_(arena),
        owners_(arena),
        shared_sends_(arena),
        shared_receives_(arena) {}

  constexpr void build(const Move& move, const Dims& shape, Arena* arena) {
    for (Overlaps wanted(move, shape, me_, false, arena); wanted.next();) receive(wanted);
    if (!routing_.local && move.from.holds_anything(me_))
      for (Overlaps held(move, shape, me_, true, arena); held.next();) send(held);
    schedule_.end_round(routing_.local ? 0 : grid_.size - 1).divisor = routing_.divisor;
    if (routing_.spreads) {
      schedule_.all_sends.append(shared_sends_.all());
      schedule_.all_receives.append(shared_receives_.all());
      schedule_.end_round(grid_.size - 1).relays = true;
    }
    mark_if_native(schedule_, move, shape, routing_);
  }

  /// Where `rank` stores `box`, a part of `cell`.
  [[gnu::noinline]] constexpr Region locate(int buffer, const Cell& cell, const Box& box, int rank) {
    const Chain* cuts = buffer == input_buffer ? routing_.from_cuts : routing_.to_cuts;
    const Region region{buffer, schedule_.runs.size()};
    for (int dim = 0; dim < box.dims; ++dim) {
      const Strand& strand = *cell.strand[dim];
      const Holder* holder = strand.holders.size() == 1 ? strand.holders.begin()
                                                        : strand.find(grid_.offset(rank, cuts[dim].all));
      schedule_.runs.push_back(holder->holding.locate(box.at[dim]));
    }
    return region;
  }

  /// The same, given where another holder of the cell stores it.
  constexpr Region relocate(const Region& other, const Cell& cell, const Box& box, int rank) {
    return cell.holder_count() == 1 ? other : locate(other.buffer, cell, box, rank);
  }

  /// Receives `box` from the ranks that hold its terms.
  constexpr Region gather(const Overlaps& overlap, const Box& box, int supplier, bool pulled) {
    const Region into = locate(output_buffer, overlap.target, box, me_);
    const Region from = locate(input_buffer, overlap.source, box, supplier);
    schedule_.add_receive(box.size(), into, routing_.terms > 1 ? Combine::reduce : Combine::copy, pulled);
    for (int term = 0; term < routing_.terms; ++term)
      schedule_.add_source(supplier + grid_.nth_offset(term, routing_.reduced), from);
    return into;
  }

  constexpr void receive(const Overlaps& overlap) {
    overlap.list_boxes(boxes_);
    if (grid_.offset(me_, routing_.keepers) != routing_.keeper_offset(overlap.source)) {
      for (const Box& box : boxes_)
        schedule_.add_receive(box.size(), locate(output_buffer, overlap.target, box, me_), routing_.identity);
      return;
    }
    const int supplier = routing_.supplier(overlap.source, me_);
    const bool own = routing_.terms == 1 && supplier == me_;
    if (routing_.spreads && !own) return receive_in_slices(overlap, supplier);
    // `send` adds a rank's copy to itself, beside the sends of the same region, so that it is read once.
    if (own && !routing_.local && !routing_.spreads) return;
    for (const Box& box : boxes_) gather(overlap, box, supplier, false);
  }

  constexpr void receive_in_slices(const Overlaps& overlap, int supplier) {
    routing_.list_owners(overlap.source, overlap.target, me_, owners_);
    for (const Box& box : boxes_) {
      for (int i = 0; i < owners_.size(); ++i) {
        const Box slice = box.slice(i, owners_.size());
        if (slice.size() == 0) continue;
        if (owners_[i] == me_) {
          share(overlap, slice, gather(overlap, slice, supplier, true));
          continue;
        }
        const Region into = locate(output_buffer, overlap.target, slice, me_);
        shared_receives_.push_back({slice.size(), into, Combine::copy, schedule_.all_sources.size(), 1});
        schedule_.all_sources.push_back({owners_[i], relocate(into, overlap.target, slice, owners_[i])});
      }
    }
  }

  /// Passes on the slice that was just received.
  constexpr void share(const Overlaps& overlap, const Box& slice, const Region& from) {
    if (routing_.terms > 1) routing_.list_wanters(overlap.source, overlap.target, me_, wanters_);
    for (const int peer : routing_.terms > 1 ? wanters_ : owners_)
      if (peer != me_)
        shared_sends_.push_back({peer, slice.size(), from, relocate(from, overlap.target, slice, peer), false,
                                 schedule_.all_receives.size() - 1});
  }

  constexpr void send(const Overlaps& overlap) {
    overlap.list_boxes(boxes_);
    if (routing_.spreads) {
      routing_.list_owners(overlap.source, overlap.target, me_, owners_);
    } else {
      routing_.list_wanters(overlap.source, overlap.target, me_, owners_);
    }
    const int first_term = me_ - grid_.offset(me_, routing_.reduced);
    const bool pulled = routing_.spreads || routing_.terms > 1;
    for (const Box& whole : boxes_) {
      Region from;
      Region into;
      bool located = false;
      for (int i = 0; i < owners_.size(); ++i) {
        const int peer = owners_[i];
        if ((peer == me_ && pulled) || routing_.supplier(overlap.source, peer) != first_term) continue;
        const Box box = routing_.spreads ? whole.slice(i, owners_.size()) : whole;
        const Index elements = box.size();
        if (elements == 0) continue;
        if (!located) from = locate(input_buffer, overlap.source, box, me_);
        into = located ? relocate(into, overlap.target, box, peer)
                       : locate(output_buffer, overlap.target, box, peer);
        located = !routing_.spreads;
        if (peer == me_) {
          schedule_.add_receive(elements, into, Combine::copy);
          schedule_.add_source(me_, from);
        } else {
          schedule_.all_sends.push_back({peer, elements, from, into, pulled});
        }
      }
    }
  }

  Grid grid_;
  Routing routing_;
  int me_;
  Schedule schedule_;
  List<Box> boxes_;
  List<int> wanters_;
  List<int> owners_;
  List<Send> shared_sends_;  // the second round, which is found along with the first
  List<Receive> shared_receives_;
};

}  // namespace shardwright::detail
