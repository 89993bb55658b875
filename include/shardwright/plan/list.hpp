// SPDX-License-Identifier: MIT
// Plans a list of tensors, each between two meshes of one group, as one schedule. Tensors that need the same
// kernel share a bucket until it is full. Every rank decides alike.
#pragma once

#include <array>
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
  int joined_dim = 0;
  bool is_fused = false;       ///< the target has other sources too
  Conversion conversion = {};  ///< its factor, and whether it accumulates

  bool converts() const { return source_type != target_type; }
  bool scales() const { return conversion.scales(); }
  bool has_one_mesh() const {
    return !is_fused && from.ranks == to.ranks && from.layout.grid.extents() == to.layout.grid.extents();
  }
  bool makes_partial() const { return to.layout.axes_of(Kind::partial) != 0; }

  /// Terms are kept only on one mesh. Otherwise all are reduced, and the target's are new.
  Needs needs() const {
    Role roles[3][max_axes];  // the source's, the target's, and all Replicate
    for (const int side : {0, 1}) {
      const Layout& layout = side == 0 ? from.layout : to.layout;
      for (int axis = 0; axis < layout.grid.axes; ++axis)
        if (layout.grid.extent[axis] > 1) roles[side][axis] = layout.on[axis];
    }
    if (makes_partial() && has_one_mesh()) return needs_between(roles[0], roles[1], false);
    Needs both = needs_between(roles[0], roles[2], false);
    both.fills = needs_between(roles[2], roles[1], false).fills;
    return both;
  }
  bool sums() const { return needs().reduction != Op::none; }
  std::uint64_t layouts_digest() const { return layout_digest(to, layout_digest(from, 0)); }
};

/// A GroupMove in a schedule.
struct ListEntry {
  const GroupMove* move;
  int input;
  int output = 0;
  int kernel = 0;      ///< that reduces, scales and converts it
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
    std::map<std::array<Index, 8>, std::vector<std::pair<ListEntry, Index>>> kinds;
    std::map<std::uint64_t, Index> turns;
    for (const ListEntry& entry : entries) {
      const GroupMove& move = *entry.move;
      std::uint64_t digest = move.layouts_digest();
      auto& kind = kinds[{entry.kernel, static_cast<Index>(move.source_type.family), move.source_type.bytes,
                          static_cast<Index>(move.target_type.family), move.target_type.bytes,
                          move.sums() ? static_cast<Index>(digest) : 0,
                          bits_as<Index>(move.conversion.factor), move.conversion.accumulates ? 1 : 0}];
      for (int dim = 0; dim < move.shape.count; ++dim) digest = digest_of_number(move.shape[dim], digest);
      kind.emplace_back(entry, turns.try_emplace(digest, std::ssize(turns)).first->second++);
    }
    for (const auto& [key, kind] : kinds) {
      for (const auto& [entry, turn] : kind) add(entry, turn);
      close_bucket(kind[0].first);
    }
    schedule_.scratch_bytes = greater(schedule_.scratch_bytes, most_scratch_bytes_);
  }

  /// At these shapes or at smaller ones, no rank sends another more elements in a round.
  static Index longest_stream(const std::vector<ListEntry>& entries) {
    Index all = 0;
    Index longest = 0;
    for (const ListEntry& entry : entries) {
      all = lesser(all, max_elements - 1) + entry.move->shape.product();
      longest = greater(longest,
                        greater(entry.move->shape.product(), bucket_bytes / entry.move->source_type.bytes));
    }
    return lesser(all, longest);
  }

 private:
  /// A rank looks at all transfers of a round for each piece of it, so a bucket is closed at this size.
  static constexpr Index bucket_bytes = 4 << 20;

  /// On another mesh, a new sum or product is kept by coordinate 0, and a term of any other op is a replica.
  void add(const ListEntry& entry, Index turn) {
    const GroupMove& tensor = *entry.move;
    if (tensor.shape.product() == 0) return;
    if (!tensor.makes_partial() || tensor.has_one_mesh()) return add_move(entry, tensor.to, turn);
    GroupLayout keepers = tensor.to;
    Combine identity = Combine::negative_zero;
    for (int axis = 0; axis < keepers.layout.grid.axes; ++axis) {
      const Op op = keepers.layout.on[axis].op;
      if (op == Op::product) identity = Combine::one;
      if (op != Op::none) keepers.layout.on[axis] = {};
      if (has_one_keeper(op)) keepers = keepers.at(axis, 0);
    }
    add_move(entry, keepers, turn);
    const Box all = Box::whole(schedule_.buffers[entry.output].extents);
    if (keepers.position_of(schedule_.rank) < 0 && all.size() > 0 && tensor.offset[tensor.joined_dim] == 0)
      open_bucket().receives[Bucket::exchange].push_back(
          {all.size(), schedule_.add_region(entry.output, all), identity, schedule_.all_sources.size()});
  }

  void add_move(const ListEntry& entry, const GroupLayout& to, Index turn) {
    const GroupMove& tensor = *entry.move;
    const Move move{tensor.from.layout, to.layout};
    // Only MeshRouting keeps terms, and it takes all links to be alike.
    const bool on_one_mesh = tensor.has_one_mesh() && (hosts_.empty() || tensor.makes_partial());
    MoveSite site{tensor.from.position_of(schedule_.rank), to.position_of(schedule_.rank),
                  tensor.target_shape, tensor.offset, on_one_mesh ? std::span<const int>() : hosts_};
    site.from_ranks = tensor.from.ranks;
    site.to_ranks = to.ranks;
    site.input = entry.input;
    site.output = entry.output;
    site.turn = turn;
    choose_scratch(tensor, move, site);
    if (site.scratch != SumScratch::none) return add_in_windows(entry, move, site);
    const Index bytes = tensor.shape.product() * tensor.source_type.bytes;
    if (bytes > bucket_bytes - filled_) close_bucket(entry);
    filled_ += bytes;
    if (on_one_mesh) {
      add_to_bucket<MeshRouting>(move, tensor.shape, site);
    } else {
      add_to_bucket<GroupRouting>(move, tensor.shape, site);
    }
  }

  /// A host's sum for an average could overflow a float with a short exponent, so it is divided first. That
  /// is exact only for a power of two, so other such averages are not summed within hosts.
  void choose_scratch(const GroupMove& tensor, const Move& move, MoveSite& site) const {
    if (!tensor.sums() || site.hosts.empty()) return;
    const int divisor = Routing(move, tensor.shape, site).divisor;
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
    // Smaller shapes may fill a bucket better.
    const Index needed = windows.product() == 1 ? step.product() * copies : greater(room, copies);
    most_scratch_bytes_ = greater(
        most_scratch_bytes_, tensor.source_type.bytes * lesser(windowed_ += needed, greater(room, copies)));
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

  Bucket& open_bucket() { return bucket_ ? *bucket_ : bucket_.emplace(nullptr); }

  template <class RoutingType>
  void add_to_bucket(const Move& move, const Dims& shape, const MoveSite& site) {
    DirectPlanner<RoutingType> planner(schedule_, open_bucket(), move, shape, site);
    planner.plan();
    divisor_ = planner.routing.divisor;
    dividing_stage_ = site.hosts_divide ? Bucket::first_sums : Bucket::exchange;
  }

  /// What is scaled is a sum, if only of one term, and so its receiver's work.
  static void reduce_copies(Bucket& bucket) {
    for (Send& send : bucket.sends[Bucket::exchange]) send.pulled = true;
    for (Receive& receive : bucket.receives[Bucket::exchange]) {
      if (receive.combine == Combine::copy) receive.combine = Combine::reduce;
      receive.pulled = true;
    }
  }

  /// `entry` is of the same kind as those in it.
  void close_bucket(const ListEntry& entry) {
    const GroupMove& tensor = *entry.move;
    const bool computes = tensor.sums() || tensor.scales();
    // A copy loses nothing in the narrower of its two types.
    const bool widens = !computes && tensor.source_type.bytes < tensor.target_type.bytes;
    if (bucket_ && tensor.scales()) reduce_copies(*bucket_);
    for (int stage = 0; bucket_ && stage < Bucket::stages; ++stage) {
      if (!bucket_->used[stage]) continue;
      Round& round = bucket_->end_round(stage, schedule_, settings_.ranks - 1);
      round.kernel = stage == Bucket::first_sums           ? entry.sum_kernel
                     : stage == Bucket::exchange || widens ? entry.kernel
                                                           : 0;
      round.message_type =
          widens || (stage <= Bucket::exchange && computes) ? tensor.source_type : tensor.target_type;
      if (stage == Bucket::exchange) round.conversion = tensor.conversion;
      if (tensor.sums()) round.conversion.reduction = tensor.needs().reduction;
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
  Index filled_ = 0;    // bytes of its tensors; or, if they use scratch, elements of that
  Index windowed_ = 0;  // elements of scratch, for all tensors so far
  Index most_scratch_bytes_ = 0;
  int divisor_ = 1;
  int dividing_stage_ = Bucket::exchange;
};

}  // namespace shardwright::detail
