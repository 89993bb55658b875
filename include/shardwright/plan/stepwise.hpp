// SPDX-License-Identifier: MIT
// The Stepwise planner: one collective on one mesh axis at a time, over padded buffers of equal size.
// It shares only the cuts' rules with the Direct planner, so each is a check on the other.
#pragma once

#include "shardwright/plan/native.hpp"
#include "shardwright/plan/steps.hpp"

namespace shardwright::detail {

class StepwisePlanner {
 public:
  static constexpr Schedule plan(const Move& move, const Dims& shape, int rank, Arena* arena,
                                 bool use_all_to_all) {
    Steps steps;
    for (const Step& step : steps_between(move.from, move.to, shape.count, use_all_to_all))
      if (move.grid().extent[step.axis] > 1) steps.push_back(step);
    StepwisePlanner planner(move, shape, rank, arena);
    planner.build(steps);
    return std::move(planner.schedule_);
  }

 private:
  /// The cuts that the tensor has between two steps.
  struct Cuts {
    Chain chain[max_dims] = {};
    const Cut* on[max_axes] = {};

    constexpr void apply(const Step& step, const Move& move) {
      if (step.from_dim >= 0) chain[step.from_dim].pop();
      if (step.to_dim < 0) return;
      chain[step.to_dim].push(step.axis);
      on[step.axis] = &move.to.on[step.axis].cut;
    }
  };

  // The workspace holds the tensor before and after a step, and a collective's slots, out and in.
  enum Zone { even_tensor, odd_tensor, outgoing, incoming, zones };

  constexpr StepwisePlanner(const Move& move, const Dims& shape, int rank, Arena* arena)
      : move_(move),
        grid_(move.grid()),
        shape_(shape),
        me_(rank),
        schedule_(rank, move.from.local_dims(shape, rank), move.to.local_dims(shape, rank), arena),
        pieces_(arena),
        before_(schedule_.buffers[input_buffer].extents) {
    schedule_.local = true;
    for (int dim = 0; dim < shape.count; ++dim) cuts_.chain[dim] = move.from.chain(dim);
    for (int axis = 0; axis < grid_.axes; ++axis) cuts_.on[axis] = &move.from.on[axis].cut;
  }

  constexpr void build(const Steps& steps) {
    lay_out_zones(steps);
    if (steps.size() == 0) {
      copy(input_buffer, Box::whole(before_), output_buffer, Box::whole(before_));
      schedule_.end_round(0);
    }
    for (int i = 0; i < steps.size(); ++i) {
      step_ = steps[i];
      n_ = grid_.extent[step_.axis];
      position_ = grid_.coordinate(me_, step_.axis);
      cuts_.apply(step_, move_);
      after_ = extents(cuts_, false);
      to_ = i + 1 == steps.size() ? output_buffer : schedule_.add_scratch(zone_start_[i % 2], after_);
      switch (step_.kind) {
        case Step::Kind::cut: cut(); break;
        case Step::Kind::make_partial: make_partial(); break;
        case Step::Kind::all_reduce: all_reduce(); break;
        default: exchange();
      }
      from_ = to_;
      before_ = after_;
    }
  }

  /// This rank's extents, or bounds on every rank's.
  constexpr Dims extents(const Cuts& cuts, bool bounds) const {
    Dims left = shape_;
    for (int dim = 0; dim < left.count; ++dim) {
      for (int level = 0; level < cuts.chain[dim].levels; ++level) {
        const int axis = cuts.chain[dim].axis[level];
        const int n = grid_.extent[axis];
        left[dim] = bounds ? share_bound(*cuts.on[axis], left[dim], n)
                           : share_size(*cuts.on[axis], left[dim], n, grid_.coordinate(me_, axis));
      }
    }
    return left;
  }

  static constexpr bool uses_slots(const Step& step) {
    return step.kind != Step::Kind::cut && (step.from_dim >= 0 || step.to_dim >= 0);
  }

  /// From bounds, so that zones start at the same place on every rank and a smaller shape always fits.
  constexpr void lay_out_zones(const Steps& steps) {
    Index size[zones] = {};
    Cuts cuts = cuts_;
    for (int i = 0; i < steps.size(); ++i) {
      const Step& step = steps[i];
      Dims slot = extents(cuts, true);
      cuts.apply(step, move_);
      const Dims after = extents(cuts, true);
      if (i + 1 < steps.size()) size[i % 2] = greater(size[i % 2], after.product());
      if (!uses_slots(step)) continue;
      if (step.to_dim >= 0) slot[step.to_dim] = after[step.to_dim];
      const Index all_slots = saturated_product(slot.product(), grid_.extent[step.axis]);
      size[outgoing] = greater(size[outgoing], step.to_dim >= 0 ? all_slots : slot.product());
      size[incoming] = greater(size[incoming], step.from_dim >= 0 ? all_slots : slot.product());
    }
    for (int zone = 0; zone < zones; ++zone) {
      if (size[zone] > max_elements - schedule_.scratch_bytes)
        fail<LimitError>(
            {"Stepwise needs more than 2^62 elements of workspace for shape ", shape_, ". Use Direct."});
      zone_start_[zone] = schedule_.scratch_bytes;
      schedule_.scratch_bytes += round_up(size[zone], 64);
    }
  }

  constexpr int peer(int position) const { return me_ + (position - position_) * grid_.stride[step_.axis]; }
  constexpr int divisor() const { return move_.from.on[step_.axis].op == Op::avg ? n_ : 1; }
  constexpr const Cut& old_cut() const { return move_.from.on[step_.axis].cut; }
  constexpr const Cut& new_cut() const { return move_.to.on[step_.axis].cut; }

  /// A coordinate's share of `extent`. `once`: leave out what an earlier coordinate holds too.
  constexpr const List<HeldRun>& pieces(const Cut& cut, Index extent, int position, bool once) {
    pieces_.clear();
    Index base = 0;
    Index stored = 0;
    for (const SegmentRule& segment : cut) {
      const Share share = share_of(segment, segment.extent_within(extent), n_, position);
      for (const Run& run : {share.main, share.rest}) {
        if (run.size() > 0 && (!once || share.first_holder == position))
          pieces_.push_back({{base + run.start, run.length, run.stride, run.count},
                             periodic(stored, run.length, run.length, run.count)});
        stored += run.size();
      }
      base += segment.extent_within(extent);
    }
    return pieces_;
  }

  constexpr Index largest_share(const Cut& cut, Index extent) const {
    Index most = 0;
    for (int position = 0; position < n_; ++position)
      most = greater(most, share_size(cut, extent, n_, position));
    return most;
  }

  [[gnu::noinline]] constexpr void copy(int from, const Box& part, int to, const Box& place,
                                        Combine combine = Combine::copy) {
    if (place.size() == 0) return;
    schedule_.add_receive(place.size(), schedule_.add_region(to, place), combine);
    if (combine == Combine::copy || combine == Combine::split)
      schedule_.add_source(me_, schedule_.add_region(from, part));
  }

  constexpr void cut() {
    const int dim = step_.to_dim;
    const Box all = Box::whole(before_);
    for (const HeldRun& piece : pieces(new_cut(), before_[dim], position_, false))
      copy(from_, all.with(dim, piece.global), to_, all.with(dim, piece.local));
    schedule_.end_round(0);
  }

  constexpr void make_partial() {
    const Op op = move_.to.on[step_.axis].op;
    Combine combine = Combine::copy;
    if (op == Op::sum && move_.floats) {
      combine = Combine::split;
    } else if (has_one_keeper(op) && position_ != 0) {
      combine = op == Op::sum ? Combine::zero : Combine::one;
    }
    copy(from_, Box::whole(before_), to_, Box::whole(before_), combine);
    schedule_.end_round(0).divisor = n_;
  }

  /// Each rank reduces a slice and shares it.
  constexpr void all_reduce() {
    schedule_.local = false;
    const int first_round = schedule_.rounds();
    const Box all = Box::whole(before_);
    const Box mine = all.slice(position_, n_);
    for (int other = 0; other < n_; ++other) {
      const Box slice = all.slice(other, n_);
      if (other != position_ && slice.size() > 0)
        schedule_.all_sends.push_back({peer(other), slice.size(), schedule_.add_region(from_, slice),
                                       schedule_.add_region(to_, slice), true});
    }
    const Region terms = schedule_.add_region(from_, mine);
    const Region total = schedule_.add_region(to_, mine);
    if (mine.size() > 0) {
      schedule_.add_receive(mine.size(), total, Combine::reduce);
      for (int other = 0; other < n_; ++other) schedule_.add_source(peer(other), terms);
    }
    schedule_.end_round(n_ - 1).divisor = divisor();

    for (int other = 0; other < n_; ++other) {
      if (other == position_) continue;
      if (mine.size() > 0) schedule_.all_sends.push_back({peer(other), mine.size(), total, total, false, 0});
      const Box slice = all.slice(other, n_);
      if (slice.size() == 0) continue;
      const Region place = schedule_.add_region(to_, slice);
      schedule_.add_receive(slice.size(), place, Combine::copy);
      schedule_.add_source(peer(other), place);
    }
    schedule_.end_round(n_ - 1).dependence = Dependence::relays;
    Native native{NativeKind::all_reduce};
    native.from = schedule_.add_region(from_, all);
    native.into = schedule_.add_region(to_, all);
    mark_native(schedule_, first_round, native, grid_, 1U << step_.axis);
  }

  /// An all-gather, an all-to-all or a reduce-scatter: pad into slots, exchange them, and trim.
  constexpr void exchange() {
    schedule_.local = false;
    slot_ = before_;
    if (step_.from_dim >= 0) slot_[step_.from_dim] = largest_share(old_cut(), after_[step_.from_dim]);
    if (step_.to_dim >= 0) slot_[step_.to_dim] = largest_share(new_cut(), before_[step_.to_dim]);
    const Dims sent = slot_.with(0, slot_[0] * (step_.to_dim >= 0 ? n_ : 1));
    const Dims received = slot_.with(0, slot_[0] * (step_.from_dim >= 0 ? n_ : 1));
    const int out = schedule_.add_scratch(zone_start_[outgoing], sent);
    const int in = schedule_.add_scratch(zone_start_[incoming], received);

    pad_into(out);
    swap_slots(out, in);
    Native native{step_.from_dim < 0 ? NativeKind::reduce_scatter
                  : step_.to_dim < 0 ? NativeKind::all_gather
                                     : NativeKind::all_to_all};
    native.from = schedule_.add_region(out, Box::whole(sent));
    native.into = schedule_.add_region(in, Box::whole(received));
    native.split_dim = step_.to_dim >= 0 ? 0 : -1;
    native.join_dim = step_.from_dim >= 0 ? 0 : -1;
    mark_native(schedule_, schedule_.rounds() - 1, native, grid_, 1U << step_.axis);
    trim_from(in);
  }

  /// Slots lie one after another along dimension 0.
  constexpr Box in_slot(int slot, Box box) const {
    box.at[0].start += slot * slot_[0];
    return box;
  }

  constexpr void pad_into(int out) {
    const int dim = step_.to_dim;
    const Box all = Box::whole(before_);
    for (int slot = 0; slot < (dim >= 0 ? n_ : 1); ++slot) {
      Dims filled = before_;
      if (dim < 0) {
        copy(from_, all, out, all);
      } else {
        for (const HeldRun& piece : pieces(new_cut(), before_[dim], slot, false))
          copy(from_, all.with(dim, piece.global), out, in_slot(slot, all.with(dim, piece.local)));
        filled[dim] = share_size(new_cut(), before_[dim], n_, slot);
      }
      Box rest = Box::whole(slot_);
      for (int d = 0; d < rest.dims; ++d) {
        copy(out, {}, out, in_slot(slot, rest.with(d, interval(filled[d], slot_[d] - filled[d]))),
             Combine::zero);
        rest.at[d] = interval(0, filled[d]);
      }
    }
    schedule_.end_round(0);
  }

  constexpr void swap_slots(int out, int in) {
    const bool splits = step_.to_dim >= 0;
    const bool joins = step_.from_dim >= 0;
    const Box slot = Box::whole(slot_);
    const Index elements = slot.size();
    const Region for_me = schedule_.add_region(out, in_slot(splits ? position_ : 0, slot));
    const Region from_me = schedule_.add_region(in, in_slot(joins ? position_ : 0, slot));
    for (int other = 0; elements > 0 && other < n_; ++other) {
      if (other != position_)
        schedule_.all_sends.push_back({peer(other), elements,
                                       splits ? schedule_.add_region(out, in_slot(other, slot)) : for_me,
                                       from_me, !joins});
      if (joins || other == 0)
        schedule_.add_receive(elements, schedule_.add_region(in, in_slot(other, slot)),
                              joins ? Combine::copy : Combine::reduce);
      schedule_.add_source(peer(other), for_me);
    }
    schedule_.end_round(n_ - 1).divisor = divisor();
  }

  constexpr void trim_from(int in) {
    const int dim = step_.from_dim;
    const Box all = Box::whole(after_);
    if (dim < 0) copy(in, all, to_, all);
    for (int slot = 0; dim >= 0 && slot < n_; ++slot)
      for (const HeldRun& piece : pieces(old_cut(), after_[dim], slot, true))
        copy(in, in_slot(slot, all.with(dim, piece.local)), to_, all.with(dim, piece.global));
    schedule_.end_round(0);
  }

  const Move& move_;
  Grid grid_;
  Dims shape_;
  int me_;
  Schedule schedule_;
  List<HeldRun> pieces_;
  Cuts cuts_;
  Index zone_start_[zones] = {};

  // The step at hand.
  Step step_;
  int n_ = 1;
  int position_ = 0;
  int from_ = input_buffer;
  int to_ = output_buffer;
  Dims before_;
  Dims after_;
  Dims slot_;
};

}  // namespace shardwright::detail
