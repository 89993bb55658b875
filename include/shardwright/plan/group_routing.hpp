// SPDX-License-Identifier: MIT
// Routing between any two meshes of a group, on any hosts.
//
// A receiver's supplier is itself, else a holder on its host, else any holder. A host that has no holder
// takes an overlap in slices, which its ranks then share, so that it crosses to that host once. Equals take
// turns by a formula, and not by a tally of all overlaps, so a rank plans in time proportional to its peers.
#pragma once

#include <algorithm>

#include "shardwright/plan/routing.hpp"

namespace shardwright::detail {

class GroupRouting : public Routing {
 public:
  static constexpr bool knows_hosts = true;

  bool forwards = false;  ///< the slices of a sum go to one rank of each other host, which passes them on

  GroupRouting(const Move& move, const Dims& shape, const MoveSite& site, Arena* arena)
      : Routing(move, shape, site), holders_(arena) {
    spreads = (copies != 0 || move.to.repeats()) && (terms > 1 || lopsided_ || !site.hosts.empty());
    forwards = spreads && terms > 1 && !site.hosts.empty();
  }

  /// Cuts long `boxes` in parts for several holders, which evens their load where turns alone would not.
  void open(const Overlaps& overlap, List<Box>& boxes) {
    source_ = overlap.source;
    if (keepers != 0 || !std::ranges::equal(overlap.target.classes, target_.classes)) find_receivers(overlap);
    find_holders();
    size_ = overlap.size();
    if (terms > 1) choose_owners_of_sum();
    box_ = 0;
    if (!boxes_take_turns_) return;
    std::swap(boxes, whole_boxes_);
    boxes.clear();
    for (const Box& whole : whole_boxes_) {
      const Index parts =
          std::clamp(whole.size() / least_part, Index{1}, lesser(holders_.size() / terms, most_parts));
      for (int part = 0; part < parts; ++part) boxes.push_back(whole.slice(part, static_cast<int>(parts)));
    }
  }
  void turn_to_box(int box) { box_ = boxes_take_turns_ ? box : 0; }
  /// The classes of another Overlaps may lie at the same addresses.
  void forget() { target_ = {}; }
  static bool keeps_while_sending() { return false; }
  static int slice_turn() { return 0; }

  int supplier(const Cell&, int receiver) const {
    const Member wanting = receiver_at(receiver);
    if (const Member* self = find(served_, wanting))
      return self->position - from_.offset(self->position, reduced);
    if (terms > 1) return replica((turn_of(receiver) + box_) % (holders_.size() / terms));
    const Members near = on_host(holders_.all(), wanting.host);
    const Members candidates = near.empty() ? holders_.all() : near;
    const Index turn = site_.turn + number_of(to_, to_cuts, target_.holder_offset(0)) * to_.count(copies) +
                       count_before(receivers_, wanting) - count_before(served_, wanting);
    return in_turn(candidates, turn + box_).position;
  }
  int term_holder(int supplier, int term, int receiver) const {
    const int in_line = supplier + from_.nth_offset(term, reduced);
    const int host = receiver_at(receiver).host;
    if (terms == 1 || site_.host(site_.from_rank(in_line)) == host) return in_line;
    const Members near = on_host(holders_.all(), host);
    const Members same_term = std::ranges::equal_range(near, term, {}, &Member::term);
    return same_term.empty() ? in_line : in_turn(same_term, turn_of(receiver)).position;
  }
  bool supplies(const Cell& source, int receiver) const {
    return term_holder(supplier(source, receiver),
                       static_cast<int>(number_on(from_, site_.from_position, reduced)),
                       receiver) == site_.from_position;
  }

  bool list_owners(const Overlaps& overlap, int supplier, List<int>& out) const {
    const Member me = receiver_at(site_.to_position);
    if (terms == 1 && (site_.from_rank(supplier) == me.rank || !takes_slices(receivers_on(me.host))))
      return false;
    return list_fed(overlap, terms > 1 ? 0 : group_of(me.host), out);
  }
  int groups() const { return terms > 1 ? 1 : host_starts_.size() - 1; }
  bool list_fed(const Overlaps&, int group, List<int>& out) const {
    out.clear();
    if (terms > 1) {
      out.append(owners_.all());
      return true;
    }
    const Members members = receivers_of(group);
    const bool sliced = takes_slices(members);
    list_lacking(members, sliced ? slices_among(lacking(members)) : std::ssize(members), out);
    return sliced;
  }
  void list_sharers(const Overlaps&, int slice, List<int>& out) const {
    list_own_host(out);
    const int own = group_of(receiver_at(site_.to_position).host);
    for (int group = 0; terms > 1 && group + 1 < host_starts_.size(); ++group)
      if (group != own) out.push_back(forwarder(receivers_of(group), slice));
  }

  /// The rank of the planning one's host that gets `slice` from its `owner`; -1 if all of them do.
  int forwarder(int owner, int slice) const {
    const int host = receiver_at(site_.to_position).host;
    return receiver_at(owner).host == host ? -1 : forwarder(receivers_on(host), slice);
  }
  /// The receivers on the planning rank's host that need the overlap.
  void list_own_host(List<int>& out) const {
    const Members members = receivers_on(receiver_at(site_.to_position).host);
    out.clear();
    list_lacking(members, std::ssize(members), out);
  }

  // Sums within hosts take the first holder of every term, so that their bits do not depend on the owner.

  /// The first holders on each host, in order of their terms, and the hosts in the order of their first.
  void list_terms_by_host(List<List<int>>& out) const {
    out.clear();
    for (int term = 0; term < terms; ++term) {
      const int position = replica(0) + from_.nth_offset(term, reduced);
      const auto known = std::ranges::find_if(out, [&](const List<int>& others) {
        return site_.host(site_.from_rank(others[0])) == site_.host(site_.from_rank(position));
      });
      (known == out.end() ? out.push_back({}) : *known).push_back(position);
    }
  }
  /// Which of one host's holders adds up their terms for `owner`.
  int adder(const List<int>& holders, int owner) const {
    for (const int position : holders)
      if (site_.from_rank(position) == site_.to_rank(owner)) return position;
    return holders[static_cast<int>(turn_of(owner) % holders.size())];
  }

 private:
  static constexpr Index least_slice = 256;  // in elements; a shorter one is not worth describing
  static constexpr Index slices_each = 16;   // enough for an even load, however many overlaps a cell has
  static constexpr Index least_part = 512;
  static constexpr Index most_parts = 8;

  struct Member {
    int host;
    int term;
    int rank;
    int position;

    friend auto operator<=>(const Member&, const Member&) = default;
  };
  using Members = std::span<const Member>;

  static const Member& in_turn(Members members, Index turn) {
    return members[static_cast<std::size_t>(turn) % members.size()];
  }
  static Members on_host(Members members, int host) {
    return std::ranges::equal_range(members, host, {}, &Member::host);
  }
  static int count_before(const List<Member>& members, const Member& member) {
    return static_cast<int>(std::ranges::lower_bound(members, Member{member.host, 0, member.rank, 0}) -
                            members.begin());
  }
  static const Member* find(const List<Member>& members, const Member& member) {
    const int at = count_before(members, member);
    return at < members.size() && members[at].rank == member.rank ? &members[at] : nullptr;
  }
  Member receiver_at(int position) const {
    return {site_.host(site_.to_rank(position)), 0, site_.to_rank(position), position};
  }
  Members receivers_on(int host) const { return on_host(receivers_.all(), host); }
  Members receivers_of(int group) const {
    return receivers_.part(host_starts_[group], host_starts_[group + 1] - host_starts_[group]);
  }
  int group_of(int host) const {
    const auto start = static_cast<int>(receivers_on(host).data() - receivers_.begin());
    return static_cast<int>(std::ranges::lower_bound(host_starts_, start) - host_starts_.begin());
  }

  /// The position of one of the holders of the first term.
  int replica(Index number) const {
    const int count = from_.count(replicas);
    return root_offset_ + from_.offset(site_.from_position, kept) +
           from_.nth_offset(number % count, replicas) +
           source_.holder_offset(static_cast<int>(number / count));
  }

  void find_holders() {
    holders_.clear();
    served_.clear();
    for (int number = 0, count = source_.holder_count() * from_.count(replicas); number < count; ++number) {
      for (int term = 0; term < terms; ++term) {
        const int position = replica(number) + from_.nth_offset(term, reduced);
        const int rank = site_.from_rank(position);
        const Member& holder = holders_.push_back({site_.host(rank), term, rank, position});
        if (find(receivers_, holder) != nullptr) served_.push_back({holder.host, 0, rank, position});
      }
    }
    std::ranges::sort(holders_);
    std::ranges::sort(served_);
  }

  void find_receivers(const Overlaps& overlap) {
    target_ = overlap.target;
    target_size_ = 1;
    for (int dim = 0; dim < dims_; ++dim) target_size_ *= size_of(target_.classes[dim]->runs.all());
    list_receivers(overlap, positions_);
    receivers_.clear();
    for (const int position : positions_) receivers_.push_back(receiver_at(position));
    std::ranges::sort(receivers_);
    host_starts_.clear();
    for (int i = 0; i <= receivers_.size(); ++i)
      if (i == 0 || i == receivers_.size() || receivers_[i].host != receivers_[i - 1].host)
        host_starts_.push_back(i);
  }

  /// Numbers the cells of one side so that those that overlap one cell of the other have numbers in a row.
  Index number_of(const Grid& grid, const Chain* cuts, int position) const {
    const bool of_source = cuts == from_cuts;
    Index number = 0;
    for (int dim = 0; dim < dims_; ++dim) {
      Index part = 0;
      for (int level = 0; level < cuts[dim].levels; ++level)
        part = part * grid.extent[cuts[dim].axis[level]] + grid.coordinate(position, cuts[dim].axis[level]);
      const int others = of_source ? to_.count(to_cuts[dim].all) : from_.count(from_cuts[dim].all);
      number = number * greater(grid.count(cuts[dim].all) / others, 1) + part;
    }
    return number;
  }
  /// It depends on the receiver alone, so that all its sums have the same suppliers.
  Index turn_of(int receiver) const {
    return number_on(to_, receiver, copies, number_of(to_, to_cuts, receiver));
  }
  /// The owners of the overlaps of one target cell follow one another.
  Index first_owner(Index slices) const {
    return (site_.turn + number_of(from_, from_cuts, source_.holder_offset(0))) * slices;
  }
  int forwarder(Members members, int slice) const {
    return in_turn(members, first_owner(owners_.size()) + slice).position;
  }

  Index slices_among(Index owners) const {
    const Index enough = ceil_div(slices_each * owners, greater(target_size_ / size_, 1));
    return lesser(owners, lesser(greater(size_ / least_slice, 1), enough));
  }

  /// How many of one host's receivers do not hold the overlap.
  Index lacking(Members members) const {
    return std::ssize(members) - std::ssize(on_host(served_.all(), members[0].host));
  }
  /// Appends up to `count` of them.
  void list_lacking(Members members, Index count, List<int>& out) const {
    const Index first = first_owner(count);
    for (Index i = 0; i < std::ssize(members) && out.size() < count; ++i)
      if (const Member& member = in_turn(members, first + i); terms > 1 || find(served_, member) == nullptr)
        out.push_back(member.position);
  }
  /// A few ranks that fed many would carry all the load.
  bool takes_slices(Members members) const {
    return spreads &&
           (on_host(holders_.all(), members[0].host).empty() || (lopsided_ && lacking(members) >= 3));
  }

  /// If a sum is too small for a slice each, it goes to the hosts that have the most of its terms.
  void choose_owners_of_sum() {
    positions_.clear();
    int most = 1;
    for (const Member* at = holders_.begin();
         size_ / least_slice < receivers_.size() && at != holders_.end();) {
      const Members near = on_host(holders_.all(), at->host);
      int held = 0;
      for (const Member& holder : near) held += &holder == at || holder.term != (&holder - 1)->term ? 1 : 0;
      at += near.size();
      const Members members = site_.hosts.empty() ? Members() : receivers_on(near[0].host);
      if (members.empty() || held < most) continue;
      if (held > std::exchange(most, held)) positions_.clear();
      for (const Member& member : members) positions_.push_back(member.position);
    }
    const int count = positions_.empty() ? receivers_.size() : positions_.size();
    const Index slices = slices_among(count);
    owners_.clear();
    for (Index i = first_owner(slices); owners_.size() < slices; ++i) {
      const auto chosen = static_cast<int>(i % count);
      owners_.push_back(positions_.empty() ? receivers_[chosen].position : positions_[chosen]);
    }
  }

  const Grid& from_ = move_.from.grid;
  const Grid& to_ = move_.to.grid;
  bool lopsided_ = to_.size >= 3 * from_.size || roots != 0;
  bool boxes_take_turns_ = terms == 1 || site_.hosts.empty();  // or else each term has its own nearest holder

  // The overlap at hand.
  Cell source_;
  Cell target_;
  int box_ = 0;
  Index size_ = 0;
  Index target_size_ = 0;
  List<Member> holders_;                   // sorted, as are the next two
  List<Member> served_{holders_.arena()};  // the holders that are receivers too
  List<Member> receivers_{holders_.arena()};
  List<int> host_starts_{holders_.arena()};  // in `receivers_`, and its end
  List<int> positions_{holders_.arena()};
  List<int> owners_{holders_.arena()};  // of a sum
  List<Box> whole_boxes_{holders_.arena()};
};

}  // namespace shardwright::detail
