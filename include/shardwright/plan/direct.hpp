// SPDX-License-Identifier: MIT
// The Direct planner: intersect what ranks hold with what they want, and move each overlap once.
#pragma once

#include "shardwright/core/schedule.hpp"
#include "shardwright/plan/native.hpp"
#include "shardwright/plan/overlaps.hpp"

namespace shardwright::detail {

class DirectPlanner {
 public:
  static constexpr Schedule plan(const Move& move, const Dims& shape, int rank, Arena* arena) {
    DirectPlanner planner(move, shape, rank, arena);
    planner.build(move, shape, planner.routing_.holders_may_own && holders_own(move, shape, arena), arena);
    return std::move(planner.schedule_);
  }

 private:
  static constexpr bool holders_own(const Move& move, const Dims& shape, Arena* arena) {
    if (move.owners != Owners::lighter) return move.owners == Owners::holders;
    Index load[2] = {};
    for (const bool by_holders : {false, true}) {
      DirectPlanner first(move, shape, 0, arena);
      first.build(move, shape, by_holders, arena);
      load[by_holders ? 1 : 0] =
          greater(first.schedule_.elements_sent(), first.schedule_.elements_received());
    }
    return load[1] < load[0] - load[0] / 200;
  }

  constexpr DirectPlanner(const Move& move, const Dims& shape, int rank, Arena* arena)
      : grid_(move.grid()),
        routing_(move, shape),
        me_(rank),
        schedule_(
            {rank, move.from.local_dims(shape, rank), move.to.local_dims(shape, rank), 0, routing_.local},
            arena),
        boxes_(arena),
        receivers_(arena),
        owners_(arena),
        shared_sends_(arena),
        shared_receives_(arena),
        late_sends_(arena),
        late_receives_(arena) {}

  [[gnu::noinline]] constexpr void build(const Move& move, const Dims& shape, bool by_holders, Arena* arena) {
    for (Overlaps wanted(move, shape, me_, false, arena); wanted.next();)
      by_holders ? take_sums(wanted) : receive(wanted);
    if (!routing_.local && move.from.holds_anything(me_))
      for (Overlaps held(move, shape, me_, true, arena); held.next();)
        by_holders ? reduce_terms(held) : send(held);
    schedule_.end_round(routing_.local ? 0 : grid_.size - 1).divisor = routing_.divisor;
    if (routing_.spreads || by_holders) add_round(shared_sends_, shared_receives_).relays = true;
    if (routing_.spreads && by_holders) add_round(late_sends_, late_receives_);
    schedule_.only_relays_scratch = by_holders;
    if (!by_holders) mark_if_native(schedule_, move, shape, routing_);
  }

  constexpr Round& add_round(const List<Send>& sends, const List<Receive>& receives) {
    schedule_.all_sends.append(sends.all());
    schedule_.all_receives.append(receives.all());
    return schedule_.end_round(grid_.size - 1);
  }

  /// Where `rank` stores `box`, a part of `cell`.
  [[gnu::noinline]] constexpr Region locate(int buffer, const Cell& cell, const Box& box, int rank) {
    const Chain* cuts = buffer == input_buffer ? routing_.from_cuts : routing_.to_cuts;
    const Region region{buffer, schedule_.runs.size()};
    for (int dim = 0; dim < box.dims; ++dim) {
      const IndexClass& index_class = *cell.classes[dim];
      const Holder* holder = index_class.holders.size() == 1
                                 ? index_class.holders.begin()
                                 : index_class.find(grid_.offset(rank, cuts[dim].all));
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
    return gather(overlap, box, supplier, pulled, locate(output_buffer, overlap.target, box, me_));
  }
  [[gnu::noinline]] constexpr Region gather(const Overlaps& overlap, const Box& box, int supplier,
                                            bool pulled, const Region& into) {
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
        receive_later(shared_receives_, slice, into,
                      {owners_[i], relocate(into, overlap.target, slice, owners_[i])});
      }
    }
  }

  constexpr void receive_later(List<Receive>& round, const Box& box, const Region& into,
                               const Source& source) {
    round.push_back({box.size(), into, Combine::copy, schedule_.all_sources.size(), 1});
    schedule_.all_sources.push_back(source);
  }

  /// Passes on the slice that was just received.
  constexpr void share(const Overlaps& overlap, const Box& slice, const Region& from) {
    if (routing_.terms > 1) routing_.list_receivers(overlap.source, overlap.target, me_, receivers_);
    for (const int peer : routing_.terms > 1 ? receivers_ : owners_)
      if (peer != me_)
        shared_sends_.push_back({peer, slice.size(), from, relocate(from, overlap.target, slice, peer), false,
                                 schedule_.all_receives.size() - 1});
  }

  constexpr void send(const Overlaps& overlap) {
    overlap.list_boxes(boxes_);
    if (routing_.spreads) {
      routing_.list_owners(overlap.source, overlap.target, me_, owners_);
    } else {
      routing_.list_receivers(overlap.source, overlap.target, me_, owners_);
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

  // When holders own a sum, each holder of a term reduces a slice and hands it to one receiver, who shares it
  // in a third round. Slices rotate with the first receiver, so that no holder always gets the longer ones.

  struct Handover {
    Box slice;
    int owner;
    int receiver;
  };
  constexpr Handover handover(const Box& box, int supplier, int term) const {
    return {box.slice((term + receivers_[0]) % routing_.terms, routing_.terms),
            supplier + grid_.nth_offset(term, routing_.reduced), receivers_[term % receivers_.size()]};
  }

  /// Lists the overlap's boxes and receivers, and returns the rank whose first term is used.
  constexpr int open_sum(const Overlaps& overlap) {
    overlap.list_boxes(boxes_);
    routing_.list_receivers(overlap.source, overlap.target, me_, receivers_);
    return routing_.supplier(overlap.source, receivers_[0]);
  }

  [[gnu::noinline]] constexpr void take_sums(const Overlaps& overlap) {
    const int supplier = open_sum(overlap);
    for (const Box& box : boxes_) {
      for (int term = 0; term < routing_.terms; ++term) {
        const auto [slice, owner, receiver] = handover(box, supplier, term);
        if (slice.size() == 0) continue;
        const Region own = locate(output_buffer, overlap.target, slice, me_);
        if (receiver != me_) {
          receive_later(late_receives_, slice, own,
                        {receiver, relocate(own, overlap.target, slice, receiver)});
          continue;
        }
        if (owner != me_)
          receive_later(shared_receives_, slice, own,
                        {owner, schedule_.add_region(first_scratch_buffer, slice.packed())});
        for (const int peer : receivers_)
          if (peer != me_)
            late_sends_.push_back({peer, slice.size(), own, relocate(own, overlap.target, slice, peer)});
      }
    }
  }

  [[gnu::noinline]] constexpr void reduce_terms(const Overlaps& overlap) {
    const int supplier = open_sum(overlap);
    if (supplier != me_ - grid_.offset(me_, routing_.reduced)) return;
    for (const Box& box : boxes_) {
      for (int term = 0; term < routing_.terms; ++term) {
        const auto [slice, owner, receiver] = handover(box, supplier, term);
        if (slice.size() == 0) continue;
        const Region output = locate(output_buffer, overlap.target, slice, receiver);
        const Region total =
            owner == receiver
                ? output
                : schedule_.add_region(owner == me_ ? schedule_.add_scratch_for(slice) : first_scratch_buffer,
                                       slice.packed());
        if (owner != me_) {
          schedule_.all_sends.push_back(
              {owner, slice.size(), locate(input_buffer, overlap.source, slice, me_), total, true});
          continue;
        }
        gather(overlap, slice, supplier, true, total);
        if (receiver != me_)
          shared_sends_.push_back(
              {receiver, slice.size(), total, output, false, schedule_.all_receives.size() - 1});
      }
    }
  }

  Grid grid_;
  Routing routing_;
  int me_;
  Schedule schedule_;
  List<Box> boxes_;
  List<int> receivers_;
  List<int> owners_;
  List<Send> shared_sends_;  // the second round, which is found along with the first
  List<Receive> shared_receives_;
  List<Send> late_sends_;  // the third
  List<Receive> late_receives_;
};

}  // namespace shardwright::detail
