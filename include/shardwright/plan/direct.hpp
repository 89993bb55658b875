// SPDX-License-Identifier: MIT
// The Direct planner: intersect what ranks hold with what they want, and move each overlap once. A rank looks
// only at the overlaps of its own cells, and asks its routing who else takes part in each.
#pragma once

#include "shardwright/plan/mesh_routing.hpp"
#include "shardwright/plan/native.hpp"

namespace shardwright::detail {

/// The rounds that the planner is filling. Tensors that are planned into one bucket share them.
struct Bucket {
  enum Stage {
    first_sums,  ///< into scratch; see SumScratch
    exchange,    ///< from holders to receivers, or to the owners of slices
    share,       ///< from those owners
    forward,     ///< from the ranks that they shared with
    stages
  };

  Several<List<Send>, stages> sends;
  Several<List<Receive>, stages> receives;
  bool used[stages] = {false, true};  ///< the same on every rank

  [[gnu::noinline]] constexpr explicit Bucket(Arena* arena) {
    for (int stage = 0; stage < stages; ++stage) {
      sends[stage] = List<Send>(arena);
      receives[stage] = List<Receive>(arena);
    }
  }
  [[gnu::noinline]] constexpr ~Bucket() = default;

  /// Appends a stage to the schedule as a round. @pre used[stage]
  [[gnu::noinline]] constexpr Round& end_round(int stage, Schedule& schedule, int most_peers) {
    const auto move_to = [](auto& all, auto& more) {
      all.empty() ? void(all = std::move(more)) : all.append(more.all());
    };
    move_to(schedule.all_sends, sends[stage]);
    move_to(schedule.all_receives, receives[stage]);
    Round& round = schedule.end_round(most_peers);
    if (stage == share) round.dependence = Dependence::relays;
    return round;
  }
};

/// It works in positions. Only sends and sources name ranks.
template <class RoutingType>
class DirectPlanner {
  using Stage = Bucket::Stage;
  static constexpr bool knows_hosts = RoutingType::knows_hosts;

 public:
  RoutingType routing;

  constexpr DirectPlanner(Schedule& result, Bucket& bucket, const Move& move, const Dims& shape,
                          const MoveSite& site)
      : routing(move, shape, site, result.runs.arena()),
        schedule_(result),
        bucket_(bucket),
        move_(move),
        shape_(shape),
        site_(site) {}

  /// Adds the move to the bucket. `by_holders`: sums are reduced by the holders of their terms.
  [[gnu::noinline]] constexpr void plan(bool by_holders = false) {
    bucket_.used[Bucket::share] |= routing.spreads || by_holders;
    bucket_.used[Bucket::forward] |= routing.spreads && by_holders;
    if constexpr (knows_hosts) {
      bucket_.used[Bucket::forward] |= routing.forwards;
      bucket_.used[Bucket::first_sums] |= site_.scratch != SumScratch::none;
    }
    const bool sends =
        !routing.local && site_.from_position >= 0 && move_.from.holds_anything(site_.from_position);
    for (const bool sending : {false, true}) {
      if (sending ? !sends : site_.to_position < 0) continue;
      if constexpr (knows_hosts) routing.forget();
      for (Overlaps overlap(move_, shape_, site_, sending, schedule_.runs.arena()); overlap.next();) {
        overlap_ = &overlap;
        overlap.list_boxes(boxes_);
        routing.open(overlap, boxes_);
        if constexpr (!knows_hosts) {
          if (by_holders) {
            hand_over(sending);
            continue;
          }
        }
        sending ? send() : receive();
      }
    }
  }

 private:
  constexpr int me() const { return site_.to_position; }

  /// Where the rank at `position` stores `box`, a part of the overlap, in its input or its output.
  [[gnu::noinline]] constexpr Region locate(bool in_input, const Box& box, int position) {
    const Cell& cell = in_input ? overlap_->source : overlap_->target;
    const Chain* cuts = in_input ? routing.from_cuts : routing.to_cuts;
    const Grid& grid = in_input ? move_.from.grid : move_.to.grid;
    const Region region{in_input ? site_.input : site_.output, schedule_.runs.size(), box.dims};
    for (int dim = 0; dim < box.dims; ++dim) {
      const IndexClass& indices = *cell.classes[dim];
      const Holder* holder = indices.holders.size() == 1 ? indices.holders.begin()
                                                         : indices.find(grid.offset(position, cuts[dim].all));
      Run run = box.at[dim];
      if (in_input) run.start -= site_.offset[dim];
      schedule_.runs.push_back(holder->holding.locate(run));
    }
    return region;
  }
  constexpr Region input_of(int position, const Box& box) { return locate(true, box, position); }
  constexpr Region output_of(int position, const Box& box) { return locate(false, box, position); }
  /// The same, given where another receiver stores it.
  constexpr Region output_of(int position, const Box& box, const Region& other) {
    return overlap_->target.holder_count() == 1 ? other : output_of(position, box);
  }

  [[gnu::noinline]] constexpr void add_send(Stage stage, int peer, Index elements, const Region& from,
                                            const Region& into, bool pulled = false) {
    const int relayed = stage == Bucket::share ? bucket_.receives[Bucket::exchange].size() - 1 : -1;
    bucket_.sends[stage].push_back({peer, elements, from, into, pulled, relayed});
  }
  /// Its `sources` are those that `add_source` adds next.
  [[gnu::noinline]] constexpr void add_receive(Stage stage, Index elements, const Region& into,
                                               Combine combine, int sources, bool pulled = false) {
    bucket_.receives[stage].push_back({elements, into, combine, schedule_.all_sources.size(), sources,
                                       pulled || combine == Combine::reduce});
  }
  [[gnu::noinline]] constexpr void add_source(int peer, const Region& from) {
    schedule_.all_sources.push_back({peer, from});
  }
  constexpr void add_copy(Stage stage, Index elements, const Region& into, int peer, const Region& from) {
    add_receive(stage, elements, into, Combine::copy, 1);
    add_source(peer, from);
  }

  /// Receives `box` from the ranks that hold its terms.
  [[gnu::noinline]] constexpr void gather(const Box& box, int supplier, bool pulled, const Region& into) {
    if constexpr (knows_hosts)
      if (site_.scratch != SumScratch::none) return gather_through_scratch(box, supplier, into);
    const Region from = input_of(supplier, box);
    add_receive(Bucket::exchange, box.size(), into, routing.terms > 1 ? Combine::reduce : Combine::copy,
                routing.terms, pulled);
    for (int term = 0; term < routing.terms; ++term) {
      const int holder = routing.term_holder(supplier, term, me());
      add_source(site_.from_rank(holder),
                 knows_hosts && overlap_->source.holder_count() > 1 ? input_of(holder, box) : from);
    }
  }

  /// Sends a slice that is in this rank's output to the other `peers_`.
  [[gnu::noinline]] constexpr void pass_on(Stage stage, const Box& slice, const Region& own) {
    for (const int peer : peers_)
      if (peer != me()) add_send(stage, site_.to_rank(peer), slice.size(), own, output_of(peer, slice, own));
  }
  [[gnu::noinline]] constexpr void take_from(Stage stage, int peer, const Box& slice, const Region& own) {
    add_copy(stage, slice.size(), own, site_.to_rank(peer), output_of(peer, slice, own));
  }

  constexpr Box slice_of(const Box& box, int owner) const {
    return box.slice((owner + routing.slice_turn()) % owners_.size(), owners_.size());
  }

  /// Of one of the `boxes_`, given the overlap's.
  constexpr int supplier_of(const Box& box, int supplier) {
    routing.turn_to_box(static_cast<int>(&box - boxes_.begin()));
    return knows_hosts ? routing.supplier(overlap_->source, me()) : supplier;
  }

  [[gnu::noinline]] constexpr void receive() {
    if (!routing.keeps(overlap_->source)) {
      for (const Box& box : boxes_)
        add_receive(Bucket::exchange, box.size(), output_of(me(), box), routing.identity, 0);
      return;
    }
    const int supplier = routing.supplier(overlap_->source, me());
    if (routing.list_owners(*overlap_, supplier, owners_)) return receive_in_slices(supplier);
    if (routing.terms == 1 && supplier == site_.from_position && routing.keeps_while_sending()) return;
    for (const Box& box : boxes_) gather(box, supplier_of(box, supplier), false, output_of(me(), box));
  }

  constexpr void receive_in_slices(int supplier) {
    for (const Box& box : boxes_) {
      for (int i = 0; i < owners_.size(); ++i) {
        const Box slice = slice_of(box, i);
        if (slice.size() == 0) continue;
        const Region own = output_of(me(), slice);
        if (owners_[i] == me()) {
          gather(slice, supplier_of(box, supplier), true, own);
          routing.list_sharers(*overlap_, i, peers_);
          pass_on(Bucket::share, slice, own);
          continue;
        }
        if constexpr (knows_hosts) {
          const int forwarder = routing.forwarder(owners_[i], i);
          if (forwarder == me()) {
            routing.list_own_host(peers_);
            pass_on(Bucket::forward, slice, own);
          } else if (forwarder >= 0) {
            take_from(Bucket::forward, forwarder, slice, own);
            continue;
          }
        }
        take_from(Bucket::share, owners_[i], slice, own);
      }
    }
  }

  /// A receiver takes the boxes of an overlap in order, whichever group it is in.
  [[gnu::noinline]] constexpr void send() {
    Stage stage = Bucket::exchange;
    if constexpr (knows_hosts) {
      if (site_.scratch == SumScratch::host_sums) return send_host_sums();
      if (site_.scratch == SumScratch::terms) stage = Bucket::first_sums;
    }
    for (int group = 0; group < routing.groups(); ++group) {
      const bool sliced = routing.list_fed(*overlap_, group, owners_);
      const bool pulled = sliced || routing.terms > 1;
      for (const Box& whole : boxes_) {
        routing.turn_to_box(static_cast<int>(&whole - boxes_.begin()));
        Region from;
        Region into;
        bool located = false;
        for (int i = 0; i < owners_.size(); ++i) {
          const int peer = owners_[i];
          if ((peer == me() && pulled) || !routing.supplies(overlap_->source, peer)) continue;
          const Box box = sliced ? slice_of(whole, i) : whole;
          const Index elements = box.size();
          if (elements == 0) continue;
          if (!located) from = input_of(site_.from_position, box);
          into = located ? output_of(peer, box, into) : output_of(peer, box);
          located = !sliced;
          if (peer == me()) {
            add_copy(stage, elements, into, schedule_.rank, from);
          } else {
            add_send(stage, site_.to_rank(peer), elements, from, into, pulled);
          }
        }
      }
    }
  }

  // Sums through scratch; see SumScratch.

  /// A host's sum lies in scratch where the adder's own term lies in the window of its input.
  Region host_sum_of(int adder, const Box& box) {
    Box place = schedule_.box(input_of(adder, box));
    Dims extents{box.dims};
    for (int dim = 0; dim < box.dims; ++dim) {
      place.at[dim].start -= site_.window->at[dim].start;
      extents[dim] = site_.window->at[dim].length;
    }
    if (host_sums_ < 0)
      host_sums_ = schedule_.add_scratch(site_.scratch_offset, extents, schedule_.buffers[site_.input].type);
    return schedule_.add_region(host_sums_, place);
  }
  bool is_added(const List<int>& holders) const { return holders.size() > 1 || site_.hosts_divide; }

  void gather_through_scratch(const Box& box, int supplier, const Region& into) {
    List<Source> sources;
    if (site_.scratch == SumScratch::host_sums) {
      List<List<int>> hosts;
      routing.list_terms_by_host(hosts);
      for (const List<int>& holders : hosts) {
        const int adder = routing.adder(holders, me());
        sources.push_back(
            {site_.from_rank(adder), is_added(holders) ? host_sum_of(adder, box) : input_of(adder, box)});
      }
    }
    for (int term = 0; site_.scratch == SumScratch::terms && term < routing.terms; ++term) {
      const int holder = routing.term_holder(supplier, term, me());
      Source& source = sources.push_back({schedule_.rank, input_of(holder, box)});
      if (holder == site_.from_position) continue;
      const Region place =
          schedule_.add_packed(site_.scratch_offset + gathered_, box, schedule_.buffers[site_.input].type);
      gathered_ += box.size();
      add_receive(Bucket::first_sums, box.size(), place, Combine::copy, 1, true);
      add_source(site_.from_rank(holder), std::exchange(source.from, place));
    }
    add_receive(Bucket::exchange, box.size(), into, Combine::reduce, sources.size());
    for (const Source& source : sources) add_source(source.peer, source.from);
  }

  void send_host_sums() {
    const int self = site_.from_position;
    List<List<int>> hosts;
    routing.list_terms_by_host(hosts);
    routing.list_fed(*overlap_, 0, owners_);
    for (const List<int>& holders : hosts) {
      bool is_own = false;
      for (const int holder : holders) is_own = is_own || holder == self;
      for (int i = 0; is_own && i < boxes_.size() * owners_.size(); ++i) {
        const int owner = owners_[i % owners_.size()];
        const Box slice = slice_of(boxes_[i / owners_.size()], i % owners_.size());
        if (slice.size() == 0) continue;
        const int adder = routing.adder(holders, owner);
        const Region term = input_of(self, slice);
        const Region sum = is_added(holders) ? host_sum_of(self, slice) : term;
        if (adder != self) {
          add_send(Bucket::first_sums, site_.from_rank(adder), slice.size(), term, sum, true);
          continue;
        }
        if (is_added(holders)) {
          add_receive(Bucket::first_sums, slice.size(), sum, Combine::reduce, holders.size());
          for (const int holder : holders) add_source(site_.from_rank(holder), term);
        }
        if (owner != me())
          add_send(Bucket::exchange, site_.to_rank(owner), slice.size(), sum, output_of(owner, slice), true);
      }
    }
  }

  // When holders own a sum, each holder of a term reduces a slice and hands it to one receiver, who shares it
  // in a third round. Slices rotate with the first receiver, so that no holder always gets the longer ones.

  [[gnu::cold, gnu::noinline]] constexpr void hand_over(bool sending) {
    routing.list_receivers(*overlap_, peers_);
    if (sending && !routing.supplies(overlap_->source, peers_[0])) return;
    const int supplier = routing.supplier(overlap_->source, peers_[0]);
    for (const Box& box : boxes_) {
      for (int term = 0; term < routing.terms; ++term) {
        const Box slice = box.slice((term + peers_[0]) % routing.terms, routing.terms);
        const int owner = routing.term_holder(supplier, term, 0);
        const int receiver = peers_[term % peers_.size()];
        if (slice.size() > 0)
          sending ? reduce_terms(slice, supplier, owner, receiver) : take_sum(slice, owner, receiver);
      }
    }
  }

  constexpr void take_sum(const Box& slice, int owner, int receiver) {
    const Region own = output_of(me(), slice);
    if (receiver != me()) return take_from(Bucket::forward, receiver, slice, own);
    if (owner != me())
      add_copy(Bucket::share, slice.size(), own, owner,
               schedule_.add_region(first_scratch_buffer, slice.packed()));
    pass_on(Bucket::forward, slice, own);
  }

  constexpr void reduce_terms(const Box& slice, int supplier, int owner, int receiver) {
    const Region output = output_of(receiver, slice);
    const Region total = owner == receiver ? output
                         : owner == me()   ? schedule_.add_packed(schedule_.scratch_bytes, slice)
                                           : schedule_.add_region(first_scratch_buffer, slice.packed());
    if (owner != me())
      return add_send(Bucket::exchange, owner, slice.size(), input_of(me(), slice), total, true);
    gather(slice, supplier, true, total);
    if (receiver != me()) add_send(Bucket::share, receiver, slice.size(), total, output);
  }

  Schedule& schedule_;
  Bucket& bucket_;
  const Move& move_;
  const Dims& shape_;
  const MoveSite& site_;
  const Overlaps* overlap_ = nullptr;
  List<Box> boxes_{schedule_.runs.arena()};
  List<int> owners_{schedule_.runs.arena()};
  List<int> peers_{schedule_.runs.arena()};
  int host_sums_ = -1;  // their buffer
  Index gathered_ = 0;  // elements of scratch
};

/// The schedule of one tensor on one mesh. `MarksNative`: whether to say if it is a standard collective.
template <class RoutingType, bool MarksNative = true>
[[gnu::noinline]] constexpr Schedule direct_schedule(const Move& move, const Dims& shape, int rank,
                                                     std::span<const int> hosts, Arena* arena,
                                                     Owners owners = Owners::lighter) {
  Schedule schedule(rank, move.from.local_dims(shape, rank), move.to.local_dims(shape, rank), arena);
  const MoveSite site{rank, rank, shape, {}, hosts};
  Bucket bucket(arena);
  DirectPlanner<RoutingType> planner(schedule, bucket, move, shape, site);
  if constexpr (!RoutingType::knows_hosts) {
    if (move.owners != Owners::lighter) owners = move.owners;
    if (planner.routing.holders_may_own && owners == Owners::lighter) {
      Index load[2] = {};
      for (const int by_holders : {0, 1}) {
        const Schedule first = direct_schedule<RoutingType, MarksNative>(
            move, shape, 0, {}, arena, by_holders == 1 ? Owners::holders : Owners::receivers);
        load[by_holders] = greater(first.elements_sent(), first.elements_received());
      }
      if (load[1] < load[0] - load[0] / 200) owners = Owners::holders;
    }
    schedule.only_relays_scratch = planner.routing.holders_may_own && owners == Owners::holders;
  }
  planner.plan(schedule.only_relays_scratch);
  schedule.local = planner.routing.local;
  for (int stage = 0; stage < Bucket::stages; ++stage)
    if (bucket.used[stage]) bucket.end_round(stage, schedule, schedule.local ? 0 : move.grid().size - 1);
  schedule.all_rounds[0].divisor = planner.routing.divisor;
  if constexpr (!RoutingType::knows_hosts) {
    const bool all_want_all = move.grid().count(planner.routing.copies) == move.grid().size;
    schedule.shape = shape;
    schedule.form =
        all_want_all && planner.routing.terms == move.grid().size ? Form::all_reduce
        : schedule.rounds() > 1                                   ? Form::any
        : move.grid().count(planner.routing.roots) < move.grid().size || planner.routing.keepers != 0
            ? Form::move
        : all_want_all ? Form::broadcast
                       : Form::scatter;
  }
  if constexpr (MarksNative)
    if (!schedule.only_relays_scratch) mark_if_native(schedule, move, shape, planner.routing);
  return schedule;
}

}  // namespace shardwright::detail
