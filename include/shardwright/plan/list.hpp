// SPDX-License-Identifier: MIT
// Plans a list of tensors, each between two meshes of one group, as one schedule. Tensors that need the same
// kernel share a bucket until it is full. Every rank decides alike.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "shardwright/layout/dynamic.hpp"
#include "shardwright/plan/exchange.hpp"
#include "shardwright/plan/hosts.hpp"

namespace shardwright::detail {

/// A tensor's move into a target, of which it may be only a part.
struct GroupMove {
  GroupLayout from;
  GroupLayout to;
  Dims shape;
  Dims target_shape;
  Dims offset;  ///< of the tensor in the target
  ElementType source_type;
  ElementType target_type;
  std::string name = {};

  bool converts() const { return source_type != target_type; }
  Needs needs() const {
    Role roles[2][max_axes];
    for (int axis = 0; axis < from.layout.grid.axes; ++axis)
      if (from.layout.grid.extent[axis] > 1) roles[0][axis] = from.layout.on[axis];
    return needs_between(roles[0], roles[1], false);
  }
  bool sums() const { return from.layout.axes_of(Kind::partial) != 0; }
  std::uint64_t layouts_digest() const { return layout_digest(to, layout_digest(from, 0)); }
};

/// A GroupMove in a schedule.
struct ListEntry {
  const GroupMove* move;
  int input;
  int output = 0;
  int kernel = 0;      ///< that reduces and converts it
  int sum_kernel = 0;  ///< that only reduces it
};

class ListPlanner {
 public:
  struct Settings {
    int ranks;
    std::span<const int> hosts;
    bool sums_within_hosts;
    bool staged;          ///< the staged executor may run the schedule
    Index scratch_bytes;  ///< at most, unless that is less than an element of each term
  };

  /// @pre The schedule has the entries' buffers, and no round.
  ListPlanner(Schedule& schedule, const Settings& settings)
      : schedule_(schedule), settings_(settings), hosts_(unequal_links(settings.hosts)) {}

  /// The first round is a barrier, so no rank writes before all have checked their arguments.
  void plan(const std::vector<ListEntry>& entries) {
    add_barrier(schedule_, settings_.ranks);
    schedule_.only_relays_scratch = true;
    // The keys of both maps are the same on every rank.
    std::map<std::tuple<int, int, Index, Index, std::uint64_t>, std::vector<std::pair<ListEntry, Index>>>
        kinds;
    std::map<std::uint64_t, Index> turns;
    for (const ListEntry& entry : entries) {
      const GroupMove& move = *entry.move;
      std::uint64_t digest = move.layouts_digest();
      auto& kind = kinds[{entry.kernel, static_cast<int>(move.source_type.family), move.source_type.bytes,
                          move.target_type.bytes, move.sums() ? digest : 0}];
      for (int dim = 0; dim < move.shape.count; ++dim) digest = digest_of_number(move.shape[dim], digest);
      kind.emplace_back(entry, turns.try_emplace(digest, std::ssize(turns)).first->second++);
    }
    for (const auto& [key, kind] : kinds) {
      for (const auto& [entry, turn] : kind) add(entry, turn);
      close_bucket(kind[0].first);
    }
  }

 private:
  /// A rank looks at all transfers of a round for each piece of it, so a bucket is closed at this size.
  static constexpr Index bucket_bytes = 4 << 20;

  void add(const ListEntry& entry, Index turn) {
    const GroupMove& tensor = *entry.move;
    if (tensor.shape.product() == 0) return;
    const Move move{tensor.from.layout, tensor.to.layout};
    MoveSite site{tensor.from.position_of(schedule_.rank), tensor.to.position_of(schedule_.rank),
                  tensor.target_shape, tensor.offset, hosts_};
    site.from_ranks = tensor.from.ranks;
    site.to_ranks = tensor.to.ranks;
    site.input = entry.input;
    site.output = entry.output;
    site.turn = turn;
    choose_scratch(tensor, site);
    if (site.scratch != SumScratch::none) return add_in_windows(entry, move, site);
    const Index bytes = tensor.shape.product() * tensor.source_type.bytes;
    if (bytes > bucket_bytes - filled_) close_bucket(entry);
    filled_ += bytes;
    if (hosts_.empty() && tensor.shape == tensor.target_shape && tensor.from.ranks == tensor.to.ranks &&
        move.from.grid.extents() == move.to.grid.extents()) {
      add_to_bucket<MeshRouting>(move, tensor.shape, site);
    } else {
      add_to_bucket<GroupRouting>(move, tensor.shape, site);
    }
  }

  /// A host's sum for an average could overflow a float with a short exponent, so it is divided first. That
  /// is exact only for a power of two, so other such averages are not summed within hosts.
  void choose_scratch(const GroupMove& tensor, MoveSite& site) const {
    if (!tensor.sums() || hosts_.empty()) return;
    const int divisor = Routing({tensor.from.layout, tensor.to.layout}, tensor.shape, site).divisor;
    const ElementType& type = tensor.source_type;
    const bool may_overflow = divisor > 1 && ((type.family == Family::ieee && type.bytes == 2) ||
                                              type.family == Family::e4m3 || type.family == Family::e5m2);
    if (settings_.sums_within_hosts && (!may_overflow || (divisor & (divisor - 1)) == 0)) {
      site.scratch = SumScratch::host_sums;
      site.hosts_divide = may_overflow;
    } else if (settings_.staged && has_irregular_terms(tensor.from.layout)) {
      site.scratch = SumScratch::terms;
    }
  }

  /// Cuts every rank's input into the same windows, of which each fits the scratch.
  void add_in_windows(const ListEntry& entry, const Move& move, MoveSite site) {
    const GroupMove& tensor = *entry.move;
    schedule_.only_relays_scratch = false;
    const Index copies = site.scratch == SumScratch::terms ? move.from.grid.size : 1;
    const Index room = settings_.scratch_bytes / tensor.source_type.bytes;
    Dims step{tensor.shape.count};
    Dims windows{step.count};
    Index left = greater(room / copies, 1);
    for (int dim = step.count - 1; dim >= 0; left /= step[dim--]) {
      const Index longest = move.from.longest_extent(move.from.chain(dim), tensor.shape[dim]);
      step[dim] = lesser(longest, left);
      windows[dim] = ceil_div(longest, step[dim]);
    }
    Box window{step.count};
    site.window = &window;
    Dims at{step.count};
    do {
      if (filled_ + step.product() * copies > room) close_bucket(entry);
      for (int dim = 0; dim < step.count; ++dim) window.at[dim] = interval(at[dim] * step[dim], step[dim]);
      site.scratch_offset = std::exchange(filled_, filled_ + step.product() * copies);
      add_to_bucket<GroupRouting>(move, tensor.shape, site);
    } while (next_position(at, windows));
  }

  template <class RoutingType>
  void add_to_bucket(const Move& move, const Dims& shape, const MoveSite& site) {
    DirectPlanner<RoutingType> planner(schedule_, bucket_ ? *bucket_ : bucket_.emplace(nullptr), move, shape,
                                       site);
    planner.plan();
    divisor_ = planner.routing.divisor;
    dividing_stage_ = site.hosts_divide ? Bucket::first_sums : Bucket::exchange;
  }

  /// `entry` is of the same kind as those in it.
  void close_bucket(const ListEntry& entry) {
    const GroupMove& tensor = *entry.move;
    for (int stage = 0; bucket_ && stage < Bucket::stages; ++stage) {
      if (!bucket_->used[stage]) continue;
      Round& round = bucket_->end_round(stage, schedule_, settings_.ranks - 1);
      round.kernel = stage == Bucket::first_sums ? entry.sum_kernel
                     : stage == Bucket::exchange ? entry.kernel
                                                 : 0;
      round.message_type =
          stage <= Bucket::exchange && tensor.sums() ? tensor.source_type : tensor.target_type;
      if (stage == dividing_stage_) round.divisor = divisor_;
      if (stage == Bucket::exchange && !bucket_->used[Bucket::first_sums])
        round.dependence = Dependence::none;
    }
    bucket_.reset();
    filled_ = 0;
  }

  Schedule& schedule_;
  Settings settings_;
  std::span<const int> hosts_;
  std::optional<Bucket> bucket_;
  Index filled_ = 0;  // bytes of its tensors; or, if they use scratch, elements of that
  int divisor_ = 1;
  int dividing_stage_ = Bucket::exchange;
};

}  // namespace shardwright::detail
